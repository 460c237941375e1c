"""Lists a machine's parts from its description."""

from xferbench.judge.verdict import Part
from xferbench.system.facts import Gpu, Host, Port


def host_name(host: Host) -> str:
    return host.hostname or host.machine or host.role


def host_part(host: Host) -> Part:
    return Part(host_name(host), "host", host_name(host))


def name_in_fleet(part: Part) -> str:
    """Returns the part's name after its host's, such as "node2 eth1"."""
    return " ".join(dict.fromkeys(filter(None, [part.host, part.name])))


def gpu_part(host: Host, gpu: Gpu) -> Part:
    return Part(host_name(host), "gpu", f"GPU {gpu.index}", address=gpu.pci_address, serial=gpu.serial or "")


def nic_part(host: Host, port: Port) -> Part:
    """Returns the NIC that a port belongs to. An RDMA device and its IP interface are one part."""
    port = next((other for other in host.ports if other.netdev == port.name and other.pci_address), port)
    return Part(host_name(host), "nic", port.nic, address=port.pci_address)


def pcie_switch_part(host: Host, address: str) -> Part:
    return Part(host_name(host), "switch", f"PCIe switch {address}", address=address)


def devices_below(host: Host, switch_address: str) -> tuple[Part, ...]:
    """Returns the GPUs and NICs that share a PCIe switch's uplink."""
    devices = [(gpu_part(host, gpu), gpu.pcie_bridges) for gpu in host.gpus]
    devices += [(nic_part(host, port), port.pcie_bridges) for port in host.ports]
    return tuple(dict.fromkeys(part for part, above in devices if any(up.address == switch_address for up in above)))


def parts_of(host: Host) -> list[Part]:
    """Returns the host itself, its GPUs and its NICs, all untested. Virtual interfaces are no parts."""
    nics = [nic_part(host, port) for port in host.ports if port.pci_address or port.kind == "rdma"]
    return [host_part(host), *(gpu_part(host, gpu) for gpu in host.gpus), *dict.fromkeys(nics)]
