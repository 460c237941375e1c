"""Works out, from the hosts' descriptions, which links a point's bytes cross and what those could carry."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

from xferbench.gpu import vendor_info
from xferbench.results.end import End
from xferbench.results.model import Placement, SweepPoint
from xferbench.system.facts import NVSWITCH, Gpu, Host, Port
from xferbench.system.pcie import as_it_runs, link_gb_s

GPU_KINDS = ("pcie", "nvlink", "c2c", "vram")

_TIMING_SLACK = 1.02  # timing error alone can put a measured rate this far above its limit


@dataclass(frozen=True)
class DirectedLink:
    """One direction of one link. Transfers whose paths hold an equal DirectedLink share its bandwidth."""

    kind: str  # becomes the point's `limit_kind`, such as "pcie"
    name: str  # goes into the point's `limit_path`, such as "PCIe 5.0 x16"
    gb_s: float
    link_id: Hashable  # tells links of one kind apart, such as (machine, port)
    direction: str = ""


@dataclass(frozen=True)
class Crossing:
    """The bytes that one device pair moves one way."""

    pair: int
    source: End
    destination: End
    weight: float = 1.0


NetworkLinks = Callable[[Crossing], list[DirectedLink]]


def crossings_of(point: SweepPoint, hosts: Sequence[Host], pairs: Sequence[tuple[int, int, float]]) -> list[Crossing]:
    """Returns a crossing for each pair and direction, or none if an end is neither DRAM nor a GPU that its host lists.

    Each of `pairs` holds the initiator's device, the target's device, and a weight.
    """
    crossings = []
    for pair, (near_device, far_device, weight) in enumerate(pairs):
        near = End(hosts[0], point.initiator_seg, near_device, "initiator")
        far = End(hosts[-1], point.target_seg, far_device, "target")
        if not all(end.gpu or end.seg == "dram" for end in (near, far)):
            return []
        # Ping-pong uses the two directions in turn, so one direction's rate is its limit.
        for op in ("write", "read") if point.traffic == "bidirectional" else (point.op,):
            crossings.append(Crossing(pair, *((far, near) if op == "read" else (near, far)), weight))
    return crossings


def recorded_crossings(point: SweepPoint, hosts: Sequence[Host]) -> list[Crossing]:
    """Returns the crossings of a measured point, weighted by the bytes that each device pair moved."""
    parts = [share for share in point.shares if share.op == point.shares[0].op]
    pairs = [(part.initiator_device, part.target_device, float(part.bytes)) for part in parts if part.bytes > 0]
    return crossings_of(point, hosts, pairs or [(point.initiator_device, point.target_device, 1.0)]) if hosts else []


def set_limit(
    point: SweepPoint, crossings: Sequence[Crossing], network: NetworkLinks = lambda _: [], in_step: bool = False
) -> None:
    """Sets the point's `limit_*` fields to what its links could carry, or to None if that is not known.

    With `in_step`, the crossings' rates keep the ratio of their weights, so the first full link holds them all back.
    """
    point.limit_gb_s = point.limit_path = point.limit_kind = None
    paths = [_path(point, crossing, network) for crossing in crossings]
    if not point.moves_data or not paths or not all(paths):
        return
    gb_s, full = _max_min_rate(paths, [crossing.weight if in_step else 1.0 for crossing in crossings], in_step)
    if full[0].kind in GPU_KINDS and (point.bandwidth_gb_s or 0) > _TIMING_SLACK * gb_s:
        return  # the bytes cannot have gone that way: a cache served them, or a virtual machine reports a false link
    point.limit_gb_s, point.limit_path, point.limit_kind = gb_s, _name(full), full[0].kind


def _max_min_rate(
    paths: list[list[DirectedLink]], weights: list[float], in_step: bool
) -> tuple[float, list[DirectedLink]]:
    """Shares the links among the paths by max-min fairness. Returns the total rate and the links that fill up."""
    room_gb_s = {link: link.gb_s for path in paths for link in path}
    rising, total_gb_s = list(zip(paths, weights, strict=True)), 0.0
    full: list[DirectedLink] = []
    while rising and not (in_step and full):
        loads: dict[DirectedLink, float] = {}
        for path, weight in rising:
            for link in path:
                loads[link] = loads.get(link, 0) + weight
        step = min(room_gb_s[link] / load for link, load in loads.items())
        total_gb_s += step * sum(weight for _, weight in rising)
        for link, load in loads.items():
            room_gb_s[link] -= step * load
        stops = [next((link for link in path if room_gb_s[link] <= 1e-9 * link.gb_s), None) for path, _ in rising]
        full += dict.fromkeys(filter(None, stops))
        rising = [flow for flow, stop in zip(rising, stops, strict=True) if stop is None]
    return total_gb_s, full


def _name(full: list[DirectedLink]) -> str:
    names = []
    for name, count in Counter(link.name for link in full).items():
        alike = [link for link in full if link.name == name]
        links = len({link.link_id for link in alike})
        counted_name = f"{links} x {name}" if links > 1 else name
        names.append(f"{counted_name}, both ways" if count > links else counted_name)
    return " and ".join(names)


def _path(point: SweepPoint, crossing: Crossing, network: NetworkLinks) -> list[DirectedLink]:
    """Returns the links that a crossing uses, or none if an unknown link might be the narrowest."""
    source, destination = crossing.source, crossing.destination
    one_machine = source.host.machine == destination.host.machine
    if source.gpu and destination.gpu and point.traits.over_gpu_ipc and not one_machine:
        return _nvlink_path(source, destination)  # a rack that is one NVLink domain
    ports = network(crossing)
    if not (one_machine or ports):
        return []
    out, into = _host_path(source, "out"), _host_path(destination, "in")
    if source.gpu and destination.gpu and not ports and not point.traits.leaves_the_gpus:
        if source.gpu.uuid == destination.gpu.uuid:
            return _within_card(point, source.gpu)
        if nvlinks := _nvlink_path(source, destination):
            return nvlinks
        # At best, peer traffic turns at the first shared PCIe switch (with ACS, at the CPU), so shared links are idle.
        common = {link.link_id for link in out} & {link.link_id for link in into}
        return [link for link in out + into if link.link_id not in common] if out and into else []
    if ports and ports[0].kind in ("rdma", "pcie"):  # a NIC beside the GPU takes its data before it reaches the bridges
        out, into = out[:1], into[:1]
    # Ports come first, so that both directions of a tie are named alike.
    return ports + out + into


def memory_bus_gb_s(gpu: Gpu) -> float:
    """Returns the rated bandwidth of the GPU's memory, or 0 if it is unknown."""
    return gpu.memory_gb_s or 2 * (gpu.memory_clock_mhz or 0) * (gpu.memory_bus_bits or 0) / 8e3  # double data rate


def _within_card(point: SweepPoint, gpu: Gpu) -> list[DirectedLink]:
    bus_gb_s = memory_bus_gb_s(gpu)
    if not bus_gb_s or point.pool_bytes < gpu.l2_bytes:
        return []
    return [DirectedLink("vram", "GPU memory", bus_gb_s / 2, gpu.uuid)]  # each byte is read, then written


def _host_path(end: End, direction: str) -> list[DirectedLink]:
    """Returns the links between an end's GPU and its CPU, the GPU's own first. DRAM has none."""
    if (gpu := end.gpu) is None:
        return []
    if rate_gb_s := max((link.gb_s or 0 for link in gpu.c2c_links), default=0):
        return [DirectedLink("c2c", "NVLink-C2C", rate_gb_s * len(gpu.c2c_links), gpu.uuid, direction)]
    links: list[tuple[int | None, int | None, Hashable, str]] = [
        # A virtual machine does not see the slot, so the width in use is all that it knows of how that is wired.
        (gpu.pcie_max_generation, (gpu.passthrough and gpu.pcie_width) or gpu.pcie_max_width, gpu.uuid, ""),
        *((up.generation, up.width, (end.host.machine, up.address), " bridge") for up in gpu.pcie_bridges),
    ]
    return [
        DirectedLink("pcie", f"PCIe {generation}.0 x{width}{suffix}", gb_s, link, direction)
        for generation, width, link, suffix in links
        if (gb_s := link_gb_s(generation, width)) > 0
    ]


def _nvlink_path(source: End, destination: End) -> list[DirectedLink]:
    near, far = source.gpu, destination.gpu
    assert near and far
    # A link that is down tells neither its rate nor its far end, so those of the machine's working links stand in.
    working = [link for end in (source, destination) for gpu in end.host.gpus for link in gpu.nvlinks if link.up]
    rate_gb_s = max((link.gb_s or 0 for link in working), default=0)
    if not (rate_gb_s and near.nvlinks and far.nvlinks):
        return []
    if any(link.peer == NVSWITCH for link in working):
        return [
            DirectedLink("nvlink", f"NVLink x{count} (NVSwitch)", rate_gb_s * count, gpu.uuid, direction)
            for gpu, direction in ((near, "out"), (far, "in"))
            for count in [len(gpu.wired_nvlinks)]
        ]
    peers = {link.peer for link in near.nvlinks if link.up}
    if far.pci_address not in peers:
        return []
    count = len(near.wired_nvlinks) if len(peers) == 1 else sum(link.peer == far.pci_address for link in near.nvlinks)
    name = f"{vendor_info.vendor_info_of(source.host).fabric} x{count}"
    return [DirectedLink("nvlink", name, rate_gb_s * count, frozenset((near.uuid, far.uuid)), near.uuid)]


def uses_nics(point: SweepPoint) -> bool:
    """Whether the bytes crossed a network, or looped back within an RDMA NIC."""
    return bool(point.crosses_network or (point.traits.rdma_ports and point.traits.copies_once))


def interfaces_of(placement: Placement | None) -> list[str]:
    return placement.interface.split(",") if placement and placement.interface else []


def pcie_bound(end: End, rates_gb_s: Mapping[str, float]) -> tuple[float, str] | None:
    """Returns what these ports can carry together and the link's name, if a PCIe link allows less than their rates.

    A NIC's link counts as it runs now, since it does not slow down at rest. The switches above it count only for
    DRAM, because a GPU's data may turn before them.
    """
    below: dict[tuple[str, int, int] | None, float] = {}  # the ports' rates, summed by their narrowest link
    for name, gb_s in rates_gb_s.items():
        port = find_port(end.host, name)
        links = [port.pcie_link, *([] if end.gpu else port.pcie_bridges)] if port and port.pcie_link else []
        # The functions of one card share its link.
        keys = [(link.address.rpartition(".")[0], *as_it_runs(link)) for link in links]
        narrowest = min(reversed(keys), key=lambda key: link_gb_s(*key[1:]), default=None)
        below[narrowest] = below.get(narrowest, 0) + gb_s
    full = {key: link_gb_s(*key[1:]) for key, gb_s in below.items() if key and 0 < link_gb_s(*key[1:]) < gb_s}
    if not full:
        return None
    _, generation, width = next(iter(full))
    return sum((below | full).values()), f"PCIe {generation}.0 x{width}"


def find_port(host: Host, name: str) -> Port | None:
    """Returns the host's port of that name, if any. An RDMA device's name means its first port."""
    return next((port for port in host.ports if port.name in (name, f"{name}:1")), None)


def hardware_under(host: Host, name: str) -> list[Port]:
    """Returns the physical ports under a bond or a VLAN, or the named port itself if it has no members."""
    found: dict[str, Port] = {}
    names = [name]
    for port_name in names:  # grows as members are found
        if (port := find_port(host, port_name)) and port.members:
            names += [member for member in port.members if member not in names]
        elif port:
            found[port.name] = port
    return list(found.values())
