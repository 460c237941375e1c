"""From the interface that a point names to the hardware ports under it."""

from xferbench.results.model import Placement
from xferbench.system.facts import Host, Port


def interfaces_of(placement: Placement | None) -> list[str]:
    return placement.interface.split(",") if placement and placement.interface else []


def find_port(host: Host, name: str) -> Port | None:
    """An RDMA device's name stands for its first port."""
    return next((port for port in host.ports if port.name in (name, f"{name}:1")), None)


def hardware_under(host: Host, name: str) -> list[Port]:
    """A bond's or a VLAN's ports, or the port itself."""
    found: dict[str, Port] = {}
    names = [name]
    for each in names:
        if (port := find_port(host, each)) and port.members:
            names += [member for member in port.members if member not in names]
        elif port:
            found[port.name] = port
    return list(found.values())
