"""Describes this machine's network interfaces and RDMA ports, with their current and highest rates."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from xferbench.system import ethtool, pcie, verbs
from xferbench.system.facts import Host, Port
from xferbench.system.limits import read_text

SYSFS = Path("/sys")
EFA_DRIVER = "efa"

# These drivers report a speed that is fictitious, or that is not the share which the hypervisor grants.
_VIRTUAL_DRIVERS = ("virtio_net", "hv_netvsc", "vmxnet3", "vif", "ena", "gve", "mana", "netdevsim")
_LINK_LAYERS = {"1": "Ethernet", "32": "InfiniBand"}  # by ARP hardware type
_RDMA_RATE = re.compile(r"([\d.]+) Gb/sec \((\d+)X")
_FULL_WIDTH = 4  # a port on one lane has a fault, while two lanes are normal for HDR100 or NDR200
_MANAGEMENT_GBIT_S, _MANAGEMENT_LANES = 100, 4  # the most that a port which manages NVSwitches has


def describe_ports() -> list[Port]:
    """Describes this machine's ports, and whether this process can use the RDMA ports among them."""
    described = read_ports(SYSFS, ethtool.fastest_mode_gbit_s)
    rdma_ports = [port for port in described if port.kind == "rdma"]
    provided = verbs.devices_with_provider() if rdma_ports else set()
    for port in rdma_ports:
        device = port.name.partition(":")[0]
        if not verbs.can_open(device, SYSFS):
            port.obstacle = "no access"
        elif device not in provided:
            port.obstacle = "no provider"
    return described


def read_ports(sysfs: Path, fastest_mode_gbit_s: Callable[[str], float | None]) -> list[Port]:
    """Describes the ports in a sysfs tree. The function gives an interface's highest rate, which sysfs lacks."""
    interfaces = {
        folder.name: _interface(folder, fastest_mode_gbit_s)
        for folder in sorted(sysfs.glob("class/net/*/"))
        if folder.name != "lo"
    }
    rdma_ports = [_rdma_port(folder, interfaces) for folder in sorted(sysfs.glob("class/infiniband/*/ports/*"))]
    _infer_built_rates(rdma_ports)
    for port in rdma_ports:
        if port.link_layer == "InfiniBand" and port.netdev in interfaces:
            interfaces[port.netdev].built_gbit_s = port.built_gbit_s
            interfaces[port.netdev].is_management = port.is_management
    return [*interfaces.values(), *rdma_ports]


def has_peermem() -> bool:
    """Returns whether a module is loaded that lets NICs register NVIDIA's VRAM without dma-buf."""
    return any((SYSFS / "module" / name).exists() for name in ("nvidia_peermem", "nv_peer_mem"))


@functools.cache
def is_management(port: Path) -> bool:
    """Returns whether the RDMA port with this sysfs folder manages the NVSwitches or its own card.

    Such a port looks active and reaches no other host, and reading its counters fills the kernel's log with errors.
    """
    device = port.parent.parent
    if re.fullmatch(r"smi\d+", device.name):
        return True
    rate = _RDMA_RATE.match(read_text(port / "rate"))
    if read_text(port / "link_layer") != "InfiniBand" or not rate or float(rate[1]) > _MANAGEMENT_GBIT_S:
        return False
    function = (device / "device").resolve()
    # Only some of a card's functions carry the mark, and only root can read it.
    if any("SMDL=SW_MNG" in read_text(vpd) for vpd in function.parent.glob(f"{function.name[:-1]}?/vpd")):
        return True
    # No card for data is built with a PCIe link that carries under half of what its port does.
    generation, width = pcie.own_generation(function), pcie.own_width(function) or 0
    return width <= _MANAGEMENT_LANES and 0 < 8 * pcie.link_gb_s(generation, width) < _MANAGEMENT_GBIT_S / 2


def nics_without_rdma(sysfs: Path) -> list[str]:
    """Returns the cards on the PCI bus that have no RDMA device, unlike others of their model, and no guest owns."""

    def model(function: Path) -> tuple[str, ...]:
        return tuple(read_text(function / name) for name in ("vendor", "device", "subsystem_device"))

    models = {model(function) for function in sysfs.glob("class/infiniband/*/device") if read_text(function / "device")}
    return [
        function.name
        for function in sorted(sysfs.glob("bus/pci/devices/*.0") if models else ())
        if model(function) in models
        and not ((function / "infiniband").exists() or (function / "physfn").exists())
        and (function / "driver").resolve().name != "vfio-pci"
    ]


def nixl_can_use_rdma(host: Host) -> bool:
    """Returns whether the host has an RDMA port that NIXL can use. NIXL's wheel brings its own mlx5 provider."""
    return any(
        port.is_usable or (port.is_up and (port.obstacle, port.driver) == ("no provider", "mlx5_core"))
        for port in host.ports
        if port.kind == "rdma" and not port.is_management
    )


def rdma_ports_under(interfaces: Iterable[str], described: Sequence[Port]) -> list[str]:
    members, names = {port.name: port.members for port in described}, list(interfaces)
    for name in names:  # a VLAN may lie on a bond, and that on ports
        names += [member for member in members.get(name, ()) if member not in names]
    return [port.name for port in described if port.kind == "rdma" and port.netdev in names]


def folder_of(port: str) -> Path:
    device, is_rdma, number = port.partition(":")
    return SYSFS / (f"class/infiniband/{device}/ports/{number}" if is_rdma else f"class/net/{device}")


def _interface(folder: Path, fastest_mode_gbit_s: Callable[[str], float | None]) -> Port:
    port = _port_with_location(folder, name=folder.name, kind="ethernet", state=read_text(folder / "operstate"))
    port.link_layer = _LINK_LAYERS.get(read_text(folder / "type"), "")
    port.mtu_bytes = int(mtu) if (mtu := read_text(folder / "mtu")).isdigit() else None
    lower = sorted(link.name.removeprefix("lower_") for link in folder.glob("lower_*"))
    port.members = read_text(folder / "bonding/active_slave").split() or lower or _partition_parents(folder)
    is_hardware = (folder / "device").exists() and (folder / "device/driver").resolve().name not in _VIRTUAL_DRIVERS
    if is_hardware and not port.members:
        mbit_s = read_text(folder / "speed")
        port.gbit_s = int(mbit_s) / 1000 if mbit_s.isdigit() and int(mbit_s) else None
        port.built_gbit_s = max(fastest_mode_gbit_s(port.name) or 0, port.gbit_s or 0) or None
    return port


def _partition_parents(folder: Path) -> list[str]:
    """Returns the parent of an InfiniBand partition's interface (ib0 for ib0.8001), which has no `lower_` link."""
    parent = read_text(folder / "iflink")
    return [
        sibling.name
        for sibling in folder.glob("device/net/*")
        if parent and sibling.name != folder.name and read_text(sibling / "ifindex") == parent
    ]


def _rdma_port(folder: Path, interfaces: dict[str, Port]) -> Port:
    device = folder.parent.parent
    state = read_text(folder / "state").rpartition(":")[2].strip().lower()  # "4: ACTIVE"
    port = _port_with_location(
        device, name=f"{device.name}:{folder.name}", kind="rdma", state="up" if state == "active" else state
    )
    port.link_layer, port.board = read_text(folder / "link_layer"), read_text(device / "board_id")
    port.netdev = read_text(folder / "gid_attrs/ndevs/0") or _sibling_interface(device, folder.name)
    netdev = interfaces.get(port.netdev or "")
    port.firmware, port.is_management = read_text(device / "fw_ver"), is_management(folder)
    port.mtu_bytes = netdev.mtu_bytes if netdev else None
    if is_hardware := (device / "device").exists():
        port.driver, port.acs_bridges = (device / "device/driver").resolve().name, pcie.acs_bridges(device / "device")
    if netdev and (netdev.members or not is_hardware):  # over a bond, or in software
        port.members = [netdev.name]
    elif port.is_up and is_hardware and (rate := _RDMA_RATE.match(read_text(folder / "rate"))):
        port.gbit_s = float(rate[1])
        if port.link_layer == "InfiniBand":
            port.built_gbit_s = port.gbit_s * (_FULL_WIDTH if rate[2] == "1" else 1)
        elif netdev and netdev.gbit_s:
            port.gbit_s, port.built_gbit_s = netdev.gbit_s, netdev.built_gbit_s
        else:
            port.built_gbit_s = port.gbit_s
    return port


def _sibling_interface(device: Path, number: str) -> str | None:
    folders = [netdev for netdev in sorted(device.glob("device/net/*")) if not _partition_parents(netdev)]
    return next((netdev.name for netdev in folders if read_text(netdev / "dev_port") == str(int(number) - 1)), None)


def _infer_built_rates(ports: list[Port]) -> None:
    """Sets each InfiniBand port's highest rate to the best among boards of its model, since sysfs has no maximum."""
    boards = [port for port in ports if port.link_layer == "InfiniBand" and port.board and not port.members]
    for port in boards:
        port.built_gbit_s = max(other.built_gbit_s or 0 for other in boards if other.board == port.board) or None


def _port_with_location(folder: Path, *, name: str, kind: str, state: str) -> Port:
    device, port = (folder / "device").resolve(), Port(name=name, kind=kind, state=state)
    if slot := next((path for path in (device, *device.parents) if pcie.ADDRESS.fullmatch(path.name)), None):
        port.pci_address, port.numa_node, port.pci_path = slot.name, pcie.numa_node(slot), pcie.path_to(slot)
        port.pcie_link, port.pcie_bridges = pcie.own_link(slot), pcie.bridges_above(slot)
        port.pcie_card_generation, port.pcie_card_width = pcie.own_generation(slot), pcie.own_width(slot)
    return port
