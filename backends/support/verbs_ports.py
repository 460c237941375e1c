"""Chooses the RDMA port and the GID that one side of a verbs connection uses."""

import ipaddress
import socket
from collections.abc import Sequence
from dataclasses import replace

from xferbench.backends.contract import Setup
from xferbench.backends.data_options import DataOptions
from xferbench.backends.support.data_address import default_rdma_ports, devices_for, single_data_address
from xferbench.errors import Unavailable
from xferbench.system import network, ports, verbs
from xferbench.system import verbs_abi as abi
from xferbench.system.facts import Port


def usable_ports(described: Sequence[Port], role: str, names: Sequence[str] = ()) -> list[Port]:
    """Returns the ports that can carry reliable connections, or raises Unavailable with the reason why none can.

    `names` narrows the choice to these RDMA devices and ports, and to the ports under these IP interfaces.
    """
    found = [port for port in described if port.kind == "rdma" and not port.is_management]
    if not found:
        raise Unavailable(
            f"the {role} has no RDMA device", "use --backend tcp, or in a container add --device /dev/infiniband"
        )
    if chosen := set(names) - {"all"}:
        known, wanted = ", ".join(port.name for port in found), {*chosen, *ports.rdma_ports_under(chosen, described)}
        if not (found := [port for port in found if {port.name, port.name.partition(":")[0]} & wanted]):
            raise Unavailable(f"the {role} has no RDMA port at {', '.join(sorted(chosen))}", f"name one of {known}")
    if all(port.driver == ports.EFA_DRIVER for port in found):
        raise Unavailable(
            f"the {role}'s {found[0].name} is EFA, which has no reliable connections",
            "use --backend nixl --nixl-backend LIBFABRIC",
        )
    if not (usable := [port for port in found if port.is_usable and port.driver != ports.EFA_DRIVER]):
        states = ", ".join(f"{port.name}: {port.obstacle if port.is_up else port.state}" for port in found)
        lacks_library = any(port.obstacle == "no provider" for port in found)
        remedy = verbs.INSTALL_REMEDY if lacks_library else "`xferbench doctor` says what to do"
        raise Unavailable(f"the {role} has no usable RDMA port ({states})", remedy)
    return usable


def choose_port(setup: Setup, peer_link_layer: str | None = None, peer_port: str = "") -> Port:
    """Returns the port that the user named, or else a rail: the GPU's own, or for DRAM the peer's namesake."""
    described, names = ports.describe_ports(), devices_for(setup)
    if len(names) > 1:
        raise Unavailable(
            f"--device-list {','.join(names)}: verbs takes one NIC on each side, or one for each GPU",
            "name one, or use --backend nixl to spread a transfer over several",
        )
    interface = network.interface_of(address := single_data_address(setup))
    if not names and setup.options.data_address:
        names = (interface or address,)
    under_address = ports.rdma_ports_under([interface or ""], described)
    rails = {port.name for port in default_rdma_ports(replace(setup, options=DataOptions(device_list=("all",))))}
    return max(
        usable_ports(described, setup.role, names),
        key=lambda port: (
            port.link_layer == peer_link_layer,
            port.name in rails,
            port.gbit_s or 0,
            port.name in under_address,
            port.name == peer_port,
        ),
    )


def address_in(gid: bytes) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    address = ipaddress.IPv6Address(gid)
    return address.ipv4_mapped or address


def choose_gid(
    table: Sequence[abi.IbvGidEntry], port: Port, setup: Setup, index: int | None, peer_gid: bytes | None
) -> abi.IbvGidEntry:
    """Returns the GID with this `index`, or else the best one for reaching the peer."""
    if port.link_layer == "Ethernet":  # iWARP's GIDs have InfiniBand's type
        table = [entry for entry in table if entry.gid_type != abi.IBV_GID_TYPE_IB]
    if not (allowed := [entry for entry in table if index in (None, entry.gid_index)]):
        known = ", ".join(f"{entry.gid_index} ({address_in(bytes(entry.gid))})" for entry in table)
        raise Unavailable(
            f"the {setup.role}'s {port.name} has no {'RoCE GID' if index is None else f'GID {index}'}",
            f"give --gid-index one of {known}" if table else "give its interface an IP address; iWARP is not supported",
        )
    if port.link_layer != "Ethernet":
        return allowed[0]
    named_interfaces = {number for number, name in socket.if_nameindex() if name in devices_for(setup)}
    data_address = single_data_address(setup)

    def preference(entry: abi.IbvGidEntry) -> tuple[bool, ...]:
        address = address_in(bytes(entry.gid))
        return (
            entry.gid_type == abi.IBV_GID_TYPE_ROCE_V2,
            entry.ndev_ifindex in named_interfaces,
            peer_gid is None or address.version == address_in(peer_gid).version,
            str(address) == data_address,
            not address.is_link_local,
            address.version == 4,
        )

    return max(allowed, key=preference)
