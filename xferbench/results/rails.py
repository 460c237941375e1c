"""Tells the NICs that serve a host's GPUs (its rails) from its storage, management and spare ports."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence

from xferbench.results.grouping import grouped
from xferbench.results.link_limits import hardware_under
from xferbench.system.facts import Gpu, Host, Port
from xferbench.system.pcie import link_gb_s

_FEWEST_DOWN_RAILS = 4  # this many like cards are no spares, even if all of them are down
_SWITCH_DEPTH = 2  # paths that share a root bus and a root port meet in a PCIe switch


def rails_of(host: Host) -> dict[str, int | None]:
    """Returns each rail's NIC, up or down, with the index of its GPU. That is None if the host lists no GPUs.

    The rails are the set of like RDMA cards with the most bandwidth, without their spare ports and without
    cards that lie further from the GPUs than the others.
    """
    ports = sorted(_without_spare_ports(_widest_set(host)), key=lambda port: (port.pci_address, port.name))
    if not (host.gpus and ports):
        return {port.nic: None for port in ports}
    groups = grouped(_beside_gpus(ports, host.gpus), lambda port: nearest_gpus(port, host.gpus))
    per_gpu = max(1, round(statistics.median_high(len(group) / len(gpus) for gpus, group in groups.items())))
    rails: dict[str, int] = {}
    for gpus, group in groups.items():
        # Where some GPUs have more cards than the rest, the extra ones serve storage, and mostly have two ports.
        ranked = sorted(group, key=lambda port: (len(_on_card(port, host.ports)), not port.is_up, -(port.gbit_s or 0)))
        kept = [port for port in group if port in ranked[: per_gpu * len(gpus)]]
        rails |= {port.nic: gpus[number * len(gpus) // len(kept)] for number, port in enumerate(kept)}
    return dict(sorted(rails.items(), key=lambda rail: rail[1]))


def rail_ports_of(host: Host) -> list[Port]:
    """Returns the RDMA ports of the host's rails, up or down."""
    rails = rails_of(host)
    return [port for port in host.ports if port.kind == "rdma" and port.nic in rails]


def other_nics(host: Host) -> list[str]:
    """Returns the usable RDMA NICs that are no rails, such as those for storage."""
    rails = rails_of(host)
    return [port.nic for port in _data_ports(host) if port.is_usable and port.nic not in rails]


def nearest_gpus(port: Port, gpus: Sequence[Gpu]) -> tuple[int, ...]:
    """Returns the GPUs that share the most PCIe bridges with the port, or else its NUMA node, in address order."""
    nearness = {gpu.index: (_shared_depth(port, gpu), gpu.numa_node == port.numa_node) for gpu in gpus}
    best = max(nearness.values(), default=None)
    return tuple(gpu.index for gpu in sorted(gpus, key=lambda gpu: gpu.pci_address) if nearness[gpu.index] == best)


def shares_switch(port: Port, gpu: Gpu) -> bool:
    return _shared_depth(port, gpu) >= _SWITCH_DEPTH


def card_of(port: Port) -> str:
    """Returns a name that is equal for all ports of one card."""
    return port.pci_address.rpartition(".")[0] or port.name


def _shared_depth(port: Port, gpu: Gpu) -> int:
    return len(set(port.pci_path) & set(gpu.pci_path))


def _data_ports(host: Host) -> list[Port]:
    return [port for port in host.ports if port.kind == "rdma" and not port.is_management]


def _on_card(port: Port, ports: Iterable[Port]) -> list[Port]:
    return [other for other in ports if other.kind == "rdma" and card_of(other) == card_of(port)]


def _widest_set(host: Host) -> list[Port]:
    """Returns the set of like ports with the most bandwidth. A port that is down counts at the rate of its model."""
    models = grouped(
        _data_ports(host),
        lambda port: (port.link_layer, bool(port.members), port.board, port.pcie_card_generation, port.pcie_card_width),
    )
    sets: dict[tuple[str, bool, float], list[Port]] = defaultdict(list)
    for (link_layer, is_bond, *_), ports in models.items():
        gbit_s = max(sum(wire.built_gbit_s or 0 for wire in hardware_under(host, port.name)) for port in ports)
        if not any(port.is_up for port in ports):
            card_gb_s = link_gb_s(ports[0].pcie_card_generation, ports[0].pcie_card_width)
            fastest_gbit_s = 8 * card_gb_s or max(port.built_gbit_s or 0 for port in host.ports)
            gbit_s = fastest_gbit_s if len(set(map(card_of, ports))) >= _FEWEST_DOWN_RAILS else 0
        sets[link_layer, is_bond, gbit_s] += ports

    def rank(key: tuple[str, bool, float]) -> tuple[float, bool, bool]:
        link_layer, _, gbit_s = key
        cards = set(map(card_of, sets[key]))
        return gbit_s * len(cards), any(port.is_up for port in sets[key]), link_layer == "InfiniBand"

    return sets[max(sets, key=rank)] if sets else []


def _without_spare_ports(ports: list[Port]) -> list[Port]:
    """Leaves out the cards' second (or first) ports, if those are down on most cards whose other port is up."""
    positions = grouped(ports, lambda port: (port.pci_address.rpartition(".")[2], port.name.partition(":")[2]))
    spare = []
    for alike in positions.values():
        unused = [port for port in alike if not port.is_up and any(other.is_up for other in _on_card(port, ports))]
        if 2 * len(unused) > len(alike):
            spare += [port for port in alike if not port.is_up]
    return [port for port in ports if port not in spare]


def _beside_gpus(ports: list[Port], gpus: Sequence[Gpu]) -> list[Port]:
    """Returns the ports on the GPUs' own PCIe switches if most GPUs have one there, and otherwise all of them."""
    near = [port for port in ports if any(shares_switch(port, gpu) for gpu in gpus)]
    unserved = sum(not any(shares_switch(port, gpu) for port in near) for gpu in gpus)
    return near if 2 * unserved < len(gpus) and unserved != len(ports) - len(near) else ports
