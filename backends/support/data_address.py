"""The IP address and the network devices that this side's data uses."""

import ipaddress
import socket
from collections.abc import Sequence

from xferbench.backends.contract import Setup
from xferbench.backends.data_options import DataOptions
from xferbench.errors import RunError, Unavailable
from xferbench.gpu import driver
from xferbench.results.rails import rails_of
from xferbench.system import network, pcie, ports
from xferbench.system.facts import Gpu, Host, Port

NO_EFFECT = "had no effect: the data crossed no port"


def devices_for(setup: Setup) -> tuple[str, ...]:
    """Returns this side's network devices. If --device-list has one entry per GPU, GPU k gets only entry k."""
    devices = setup.options.device_list
    if setup.seg == "vram" and len(devices) == driver.device_count():
        return (devices[setup.device],)
    return devices


def default_rdma_ports(setup: Setup) -> list[Port]:
    """Returns the RDMA ports for a side that names none: its rails that are up, or else any that can carry data.

    With `--device-list all`, VRAM takes the rails of its own GPU, if that has any.
    """
    host = Host(role=setup.role, pid=0, ports=ports.describe_ports())
    working = [port for port in host.ports if port.kind == "rdma" and port.is_up and not port.is_management]
    if not (working := [port for port in working if port.obstacle != "no access"]):
        return []
    for index, device in enumerate(driver.devices()):
        address = device.pci_address
        gpu = Gpu(index=index, name="", uuid="", pci_address=address, numa_node=pcie.numa_node(address))
        gpu.pci_path = pcie.path_to(address)
        host.gpus.append(gpu)
    rails = rails_of(host)
    if setup.seg == "vram" and "all" in setup.options.device_list:
        rails = {nic: gpu for nic, gpu in rails.items() if gpu == setup.device} or rails
    return [port for port in working if port.nic in rails] or working


def named_address(setup: Setup) -> str | None:
    """Returns the IP address that --data-address or --device-list selects, or None if neither is given."""
    devices = [name for name in devices_for(setup) if name != "all"]
    if not devices:
        return _resolved(setup.options)
    if len(devices) > 1 or (address := network.address_of(devices[0])) is None:
        usable = ", ".join(name for _, name in socket.if_nameindex() if network.address_of(name))
        raise Unavailable(
            f"--device-list {','.join(devices)}: this backend sends over one interface with an IP address",
            f"name one of the {setup.role}'s ({usable}), or use --backend nixl for RDMA devices",
        )
    return _resolved(setup.options) or address


def _resolved(options: DataOptions) -> str | None:
    if (wanted := options.data_address) is None:
        return None
    try:
        return str(socket.getaddrinfo(wanted.strip("[]"), 0, type=socket.SOCK_STREAM)[0][4][0])
    except OSError as error:
        raise RunError(f"--data-address {wanted} cannot be resolved: {error.strerror}") from None


def single_data_address(setup: Setup, address: str | None = None) -> str:
    """Returns this side's data address, never a wildcard, for libraries that tell the peer what they bind."""
    address = address or _resolved(setup.options) or setup.local_address
    return setup.local_address if ipaddress.ip_address(address).is_unspecified else address


def interface_to_listen_on(address: str, library: str, remedy: str) -> str:
    """Returns the interface of `address`, for a library that takes an interface and listens on its first address.

    Raises Unavailable if that is another address. `remedy` says how to allow the interface, with {} for its name.
    """
    if (interface := network.interface_of(address)) is None:
        raise RunError(f"no interface of this host has the data address {address}")
    ip = ipaddress.ip_address(address.partition("%")[0])
    first = network.address_of(interface, ip.version)
    if not ip.is_loopback and first != str(ip):
        raise Unavailable(
            f"{library} cannot listen on {address} alone, as it takes the first address of {interface}, {first}",
            f"use that address, or allow it with {remedy.format(interface)}",
        )
    return interface


def socket_variables(address: str, library: str, prefix: str) -> dict[str, str]:
    """Returns the variables PREFIX_IFNAME and PREFIX_FAMILY, which keep NCCL's or NVSHMEM's sockets to `address`."""
    interface = interface_to_listen_on(address, library, prefix + "_IFNAME=={} and no --data-address")
    is_ipv6 = ":" in address and interface != network.LOOPBACK  # both libraries pass over ::1
    return {f"{prefix}_IFNAME": f"={interface}", f"{prefix}_FAMILY": "AF_INET6" if is_ipv6 else "AF_INET"}


def require_route(setup: Setup, source: str, peer: str) -> None:
    """Raises RunError if the IP route to `peer` avoids the chosen device, where connecting could just hang."""
    if (interface := network.route_interface(peer, source)) is not None:
        check_choice(setup.options, setup.role, [interface])


def check_choice(options: DataOptions, role: str, carriers: list[str], described: Sequence[Port] = ()) -> list[str]:
    """Raises RunError if data takes an interface that the user did not choose. Returns lesser mismatches as warnings.

    `carriers` are the interfaces and RDMA ports that the data takes, and `described` are all of the host's.
    """
    choices = {}
    if options.device_list and "all" not in options.device_list:
        choices[f"--device-list {','.join(options.device_list)}"] = set(options.device_list)
    if (holder := network.interface_of(_resolved(options) or "")) not in (None, network.LOOPBACK):
        choices[f"--data-address {options.data_address}, of {holder},"] = {str(holder)}
    warnings = []
    for option, chosen in choices.items():
        chosen.update(ports.rdma_ports_under(chosen, described))
        others = [name for name in carriers if not {name, name.partition(":")[0]} & chosen]
        if not carriers or others == [network.LOOPBACK]:
            warnings.append(f"the {role}'s {option} {NO_EFFECT}")
        elif wrong := [name for name in others if ":" not in name]:
            raise RunError(
                f"the {role}'s {option} is not honoured: its route to the peer goes through {', '.join(wrong)}; give "
                "both sides a --device-list or --data-address on one network, or add a route"
            )
        elif others:
            warnings.append(f"the {role}'s {option} was not kept to: {', '.join(others)} carried data")
    return warnings
