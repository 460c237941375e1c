"""Turns measured speeds into evidence. A slow path is blamed on the smallest part that no healthy path has cleared."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from xferbench.judge import rates
from xferbench.judge import thresholds as t
from xferbench.judge.conditions import is_disturbed
from xferbench.judge.gpus import used_gpus
from xferbench.judge.parts import gpu_part, host_name, host_part, nic_part
from xferbench.judge.result_index import ROLES, ResultIndex, rate_gb_s, transfer_bytes, uses_vram
from xferbench.judge.topology import numa_crossing
from xferbench.judge.verdict import Evidence, Finding, Part, Status
from xferbench.results.end import End
from xferbench.results.link_limits import (
    Crossing,
    crossings_of,
    hardware_under,
    interfaces_of,
    recorded_crossings,
    uses_nics,
)
from xferbench.results.model import RanksPoint, SweepPoint
from xferbench.system.facts import Port
from xferbench.wording import format_number

SLOW = "slow-link", "a link carries less than a healthy one"
MARGINAL = "marginal-link", "a link is a little slow"
_NARROWED_BY = {"pcie": "pcie-link", "nvlink": "nvlink-down"}  # by kind of link, the warning that can explain it
REMEDIES = {
    "pcie": "look for other users of the link and of the host's memory ({0.show_pcie_traffic}), "
    "and check the slot, the IOMMU and ACS settings, and the NUMA node",
    "nvlink": "look for other users of the GPUs, and see {0.show_fabric} and {0.show_fabric_errors}",
    "c2c": "look for other users of the host's memory, and see `nvidia-smi c2c -s`",
    "vram": "look for other users of the GPU, and see its memory clock with {0.show_memory_clock}",
    "ethernet": "look for other traffic, a slower hop or shaping on the way, and check the MTU and `ethtool -S`",
    "rdma": "look for other traffic or a slower hop, check the NIC's PCIe link, and compare with `ib_write_bw`",
    "given": "check --link-gbit-s, and look for other traffic, a slower hop or shaping on the way",
}
GPUDIRECT_REMEDY = (
    "check GPUDirect: that ACS is off on the PCIe switches (a virtual machine needs ATS instead), that nvidia-peermem "
    "or dma-buf works, and that the NIC is the one beside the GPU"
)


@dataclass(frozen=True)
class _Reading:
    """What one series shows of the path that it took."""

    point: SweepPoint  # a typical one of its largest sizes
    status: Status
    crossings: Sequence[Crossing]
    gpus: tuple[Part, ...]  # the source's comes first, as in `nics`
    nics: tuple[Part, ...]
    seen: str = ""  # the evidence, if it was judged against other device pairs rather than against its limit

    @property
    def ends(self) -> tuple[Part, ...]:
        """The parts that this path tests: its NICs if it crosses a network, and otherwise its GPUs."""
        return self.nics if self.is_network else self.gpus

    @property
    def is_network(self) -> bool:
        return bool(self.nics or self.point.crosses_network)

    @property
    def name(self) -> str:
        """Names the kind of transfer as nvbandwidth and perftest do."""
        point = self.point
        if self.is_network:
            name = ("GPUDirect RDMA" if self.gpus else "RDMA") if point.traits.over_rdma else "network"
        elif point.initiator_seg == point.target_seg == "vram":
            name = "P2P" if len(self.gpus) > 1 else "GPU memory"
        elif self.gpus:
            name = "H2D" if self.crossings[0].destination.gpu else "D2H"
        else:
            name = "DRAM" if point.initiator_seg == point.target_seg else f"{point.initiator_seg}/{point.target_seg}"
        return f"{name} both ways" if point.traffic == "bidirectional" else name

    @property
    def route(self) -> tuple[object, ...]:
        """A key that is equal for series whose bytes take the same path, whichever side or backend moves them."""
        memories = tuple((one.source.seg, one.destination.seg) for one in self.crossings)
        senders = tuple(one.source.role for one in self.crossings if self.point.crosses_network)
        return self.name, self.point.limit_path, self.gpus, self.nics, memories, senders


def measured_parts(index: ResultIndex) -> Iterator[Part]:
    """Yields the GPUs, NICs and network links that the run set out to measure."""
    hosts, points = index.result.hosts, [point for point in index.result.points if point.status != "skipped"]
    uuids = {uuid for point in points if isinstance(point, RanksPoint) for uuid in point.gpus}
    yield from (gpu_part(host, gpu) for host in hosts for gpu in host.gpus if gpu.uuid in uuids)
    for point in points:
        if isinstance(point, SweepPoint) and point.moves_data and hosts:
            reading = _read(index, point, "untested")
            yield from (*reading.gpus, *(_tested(index, reading) if reading.is_network else ()))


def check_run(index: ResultIndex, others: Sequence[Evidence]) -> Iterator[Evidence]:
    """Judges each series' path. `others` is the evidence so far, which may already explain a slow one."""
    if not index.result.hosts:
        return
    readings = [_read_series(index, points) for points in index.series.values()]
    healthy = [reading for reading in readings if reading.status == "pass"]
    healthy_routes = {reading.route for reading in healthy}
    slow = [one for one in readings if one.status in ("warn", "fail") and one.route not in healthy_routes]
    judged = {(one.name, one.ends) for one in (*healthy, *slow)}
    for reading in readings:
        if reading.status == "pass":
            seen = rates.describe_rate(reading.name, reading.point)
            gpus = reading.gpus if rates.is_rdma(reading.point) else ()
            yield from (Evidence(part, "pass", seen) for part in (*_tested(index, reading), *gpus))
        elif (reading.name, reading.ends) not in judged:
            seen = f"{reading.name} speed ({rates.why_not_a_test(reading.point)})"
            yield from (Evidence(part, "untested", seen) for part in _tested(index, reading))
    slow += [one for one in _slower_than_their_like(index) if not any(one.point is other.point for other in slow)]
    busy = {gpu_part(used.host, used.gpu) for used in used_gpus(index) if used.others}
    slowest: dict[object, Evidence] = {}
    for reading in sorted(slow, key=lambda one: (one.status != "fail", rate_gb_s(one.point))):
        if loaded := [gpu for gpu in reading.gpus if gpu in busy]:
            seen = f"{reading.name} speed (another process was using the GPU)"
            yield from (Evidence(gpu, "untested", seen, blocks_pass=True) for gpu in loaded)
        else:
            evidence = _blame(index, reading, healthy, slow, others)
            slowest.setdefault((evidence.part, reading.name), evidence)
    yield from slowest.values()


def check_bytes(index: ResultIndex) -> Iterator[Evidence]:
    """Fails each path that delivered wrong bytes. Any part on it may be the cause, and so may its software."""
    for point in index.result.points if index.result.hosts else ():
        if isinstance(point, SweepPoint) and point.mismatch:
            name = f"{point.backend} {point.initiator_seg}/{point.target_seg}"
            remedy = "run it with another backend, to tell the software from the memory and the links"
            yield Evidence(Part(host_name(index.result.hosts[0]), "path", name), "fail", "wrong bytes arrived", remedy)


def _read_series(index: ResultIndex, points: Sequence[SweepPoint]) -> _Reading:
    judged = sorted(list(filter(rates.tests_its_link, points))[-t.JUDGED_SIZES.value :], key=rates.relative_speed)
    point = judged[len(judged) // 2] if judged else points[-1]
    return _read(index, point, rates.judge_point(point) or "untested")


def _read(index: ResultIndex, point: SweepPoint, status: Status, crossings: Sequence[Crossing] = ()) -> _Reading:
    crossings = crossings or recorded_crossings(point, index.result.hosts)
    ends = [end for one in crossings for end in (one.source, one.destination)] or index.sides(point)
    gpus = dict.fromkeys(gpu_part(end.host, end.gpu) for end in ends if end.gpu)
    nics = dict.fromkeys(nic_part(end.host, port) for end in ends for port in _ports(point, end))
    return _Reading(point, status, crossings or [Crossing(0, ends[0], ends[1])], tuple(gpus), tuple(nics))


def _ports(point: SweepPoint, end: End) -> list[Port]:
    """Returns the NICs' ports that carried the point's bytes at one end."""
    if not uses_nics(point):
        return []
    ports = [port for name in interfaces_of(point.placement.get(end.role)) for port in hardware_under(end.host, name)]
    return [port for port in ports if port.is_up and (port.pci_address or port.kind == "rdma")]


def _tested(index: ResultIndex, reading: _Reading) -> tuple[Part, ...]:
    return reading.ends or (_link(index, reading) if reading.is_network else host_part(index.result.hosts[0]),)


def _link(index: ResultIndex, reading: _Reading) -> Part:
    """Returns whatever lies between a path's ends, as one part."""
    hosts = dict(zip(ROLES, map(host_name, index.result.hosts), strict=False))
    names = sorted(end.name for end in reading.ends)
    if len(set(hosts.values())) > 1:
        own = {host: ", ".join(end.name for end in reading.ends if end.host == host) for host in hosts.values()}
        names = [f"{ends} on {host}" if ends else host for host, ends in own.items()]
    return Part(hosts["initiator"], "link", " to ".join(names if len(names) > 1 else hosts))


def _blame(
    index: ResultIndex, slow: _Reading, healthy: list[_Reading], all_slow: list[_Reading], others: Sequence[Evidence]
) -> Evidence:
    """Returns the evidence of a slow path, against the smallest part that must hold the cause."""
    point, status = slow.point, slow.status
    seen = slow.seen or rates.describe_shortfall(slow.name, point)
    for known in sorted(others, key=lambda one: one.status != "fail"):
        explains = known.status == "fail" or known.code == _NARROWED_BY.get(point.limit_kind or "", "port-rate")
        slowed = (known.part, *(() if point.limit_kind in ("nvlink", "vram") else known.slows))
        if explains and any(part in slowed for part in (*slow.gpus, *slow.nics)):
            return Evidence(known.part, known.status, seen, blocks_pass=True)
    remedy = REMEDIES.get("rdma" if rates.is_rdma(point) else point.limit_kind or "pcie", "").format(index.vendor)
    if is_disturbed(point) or numa_crossing(index, point) or len({one.pair for one in slow.crossings}) > 1:
        status = "warn"  # other load, remote NUMA memory or competing pairs explain it as well as a fault would
    part = _shared_part(index, slow, healthy, all_slow)
    if part.kind == "host" and point.limit_kind == "vram":
        status = "warn"  # some models have too few SMs to fill their memory bus
    code, title = SLOW if status == "fail" else MARGINAL
    if slow.seen:
        code, title = "slow-pair", "a device pair is much slower than the others"
        remedy = f"see how that pair is connected with {index.vendor.show_topology} and {index.vendor.show_fabric}"
    elif slow.gpus and slow.nics and rates.is_rdma(point):
        in_dram = [one for one in (*healthy, *all_slow) if not one.gpus and set(one.nics) == set(slow.nics)]
        if not in_dram:
            part = part if part.kind == "link" else _gpudirect_path(slow)
            remedy = f"measure DRAM over the same NICs; if that is healthy, {GPUDIRECT_REMEDY}; else {remedy}"
        elif all(one.status == "pass" for one in in_dram):
            part, remedy = _gpudirect_path(slow), GPUDIRECT_REMEDY
            seen += f", while DRAM over the same NICs gives {format_number(rate_gb_s(in_dram[0].point))}"
            code, title = "gpudirect", "VRAM is slow over a NIC that is healthy with DRAM"
        if _crosses_sockets(slow):
            status, remedy = "warn", "a NIC is on another socket than the GPU; name a near one in --device-list"
            part, code, title = _gpudirect_path(slow), "gpudirect", "the NIC is far from the GPU"
    if code == MARGINAL[0]:
        remedy = f"measure again; if it stays so, {remedy}"
    return Evidence(part, status, seen, remedy, code, title, blocks_pass=True)


def _shared_part(index: ResultIndex, slow: _Reading, healthy: list[_Reading], all_slow: list[_Reading]) -> Part:
    """Returns the one end that the slow paths share, the host if all its parts are slow, or else the link."""
    good = [one.ends for one in healthy if one.name == slow.name]
    bad = {one.ends for one in all_slow if one.name == slow.name}
    is_everywhere = not good and len({end for ends in bad for end in ends}) >= t.FEWEST_LIKE_PARTS.value
    if not slow.point.crosses_network and (is_everywhere or len(slow.ends) > 2):
        return host_part(index.result.hosts[0])
    if len(slow.ends) == 1 and not slow.point.crosses_network:
        return slow.ends[0]
    # An end is to blame if it is slow with several partners and never healthy in that direction, unlike the other end.
    uncleared = [
        end
        for side, end in enumerate(slow.ends)
        if sum(ends[side : side + 1] == (end,) for ends in bad) > 1
        and not any(ends[side : side + 1] == (end,) for ends in good)
    ]
    if len(uncleared) == 1 and all(end in uncleared or any(end in ends for ends in good) for end in slow.ends):
        return uncleared[0]
    return _link(index, slow)


def _gpudirect_path(reading: _Reading) -> Part:
    gpus, nics = (", ".join(sorted({part.name for part in parts})) for parts in (reading.gpus, reading.nics))
    return Part(min(gpu.host for gpu in reading.gpus), "path", f"{gpus} to {nics}")


def _crosses_sockets(reading: _Reading) -> bool:
    ends = [end for one in reading.crossings for end in (one.source, one.destination)]
    nodes = [(end.gpu.numa_node, port.numa_node) for end in ends if end.gpu for port in _ports(reading.point, end)]
    return any(None not in pair and pair[0] != pair[1] for pair in nodes)


def _slower_than_their_like(index: ResultIndex) -> Iterator[_Reading]:
    """Yields the device pairs far below the median, among points of one case or among one point's concurrent pairs."""
    groups: dict[object, list[tuple[float, SweepPoint, Sequence[Crossing]]]] = {}
    for point in index.transfers:
        if uses_vram(point) and not point.shared_gpu and transfer_bytes(point) >= t.BANDWIDTH_BYTES.value:
            fields = index.view.case_fields(point)
            key = (point.limit_path, *(value for name, value in fields.items() if not name.endswith("_device")))
            groups.setdefault(key, []).append((rate_gb_s(point), point, ()))
            for one in point.shares if len({(s.initiator_device, s.target_device) for s in point.shares}) > 1 else ():
                crossings = crossings_of(point, index.result.hosts, [(one.initiator_device, one.target_device, 1)])
                groups.setdefault((key, one.op, one.bytes), []).append((one.active_gb_s or 0, point, crossings))
    for pairs in (pairs for pairs in groups.values() if len(pairs) >= t.FEWEST_LIKE_PARTS.value):
        median_gb_s = statistics.median(pair[0] for pair in pairs)
        for gb_s, point, own in pairs:
            if gb_s < t.LIKE_PAIRS.value * median_gb_s and (own or not rates.tests_its_link(point)):
                reading = _read(index, point, "warn", own)
                seen = f"{reading.name} {format_number(gb_s)} GB/s, and the median pair {format_number(median_gb_s)}"
                yield replace(reading, seen=seen)


def find_other_process(index: ResultIndex) -> Iterator[Finding]:
    busy = [used for used in used_gpus(index) if used.others]
    owners = ["" if index.one_machine else f"the {used.host.role}'s " for used in busy]
    if evidence := [f"{owner}GPU {used.gpu.index} {used.others}" for owner, used in zip(owners, busy, strict=True)]:
        show = index.vendor.show_processes
        remedy = f"find it with {show} (on the host, if this is a container), and measure again when it has ended"
        yield Finding("other-process", "another process is using the GPU or its link", "; ".join(evidence), remedy)
