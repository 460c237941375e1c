"""Findings that explain a gap to the limit or the reference copy. Each gap gets the most specific one that fits."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from xferbench.judge import thresholds as t
from xferbench.judge.conditions import is_disturbed
from xferbench.judge.rates import tests_its_link
from xferbench.judge.result_index import ResultIndex, more_cases, rate_gb_s, transfer_bytes, uses_vram
from xferbench.judge.verdict import Finding
from xferbench.results.link_limits import hardware_under, interfaces_of
from xferbench.results.model import SweepPoint
from xferbench.results.yardsticks import fills_limit, limit_path, reference_gb_s, unbeaten
from xferbench.settings import option_name
from xferbench.system.facts import Port
from xferbench.system.ports import EFA_DRIVER
from xferbench.wording import format_number, format_share

_RENEWING_OPTIONS = ("recreate_xfer", "reregister_mem")
_FAR_BELOW = "far-below-ceiling"


def find_gaps(index: ResultIndex) -> Iterator[Finding]:
    cases: dict[tuple[str, str], list[tuple[SweepPoint, Finding]]] = {}
    is_noisy_run = 2 * sum(map(is_disturbed, index.transfers)) > len(index.transfers)
    for points in index.series.values():
        for point, finding in _explain_series(index, points):
            if not (is_noisy_run or is_disturbed(point)) or (_share(point) or 0) < t.BEYOND_NOISE_SHARE.value:
                cause = finding.remedy if finding.code == _FAR_BELOW else ""  # the other codes have one cause each
                cases.setdefault((finding.code, cause), []).append((point, finding))
    for alike in cases.values():
        point, finding = min(alike, key=lambda case: _share(case[0]) or 0)
        yield replace(finding, evidence=f"{_gap(index, point)}{finding.evidence}{more_cases(len(alike) - 1)}")


def _explain_series(index: ResultIndex, points: Sequence[SweepPoint]) -> Iterator[tuple[SweepPoint, Finding]]:
    """Yields a series' slow points with their findings, whose evidence continues a sentence on the point's rate."""
    judged = _typical_of_largest(points)
    if _is_emulated(index, judged):
        yield judged, _far_below(index, judged)
        return
    per_descriptor = [(point, cost_s) for point in points if (cost_s := _per_descriptor_s(index, point, points))]
    if per_descriptor:
        point, cost_s = min(per_descriptor, key=lambda case: _share(case[0]) or 0)
        yield point, _descriptor_cost(index, point, cost_s)
    if any(point is judged for point, _ in per_descriptor) or (share := _share(judged)) is None:
        return
    if judged.traffic == "ping-pong" and transfer_bytes(judged) < t.LARGE_BLOCK_BYTES.value:
        return  # a small ping-pong measures latency, not bandwidth
    if share < t.GAP_SHARE.value and (role := _saturated_role(judged)):
        yield judged, _saturated_core(index, judged, role)
    elif share < t.FAR_BELOW_SHARE.value and (judged.engine or not tests_its_link(judged)):  # else slow-link reports it
        yield judged, _far_below(index, judged)


def _yardstick(point: SweepPoint) -> tuple[float, str]:
    """Returns the lower of the point's limit and reference copy with its name, or 0 GB/s if neither applies to it."""
    limit_gb_s = unbeaten(point.limit_gb_s, point.bandwidth_gb_s) if fills_limit(point) else None
    both = {f"its limit ({limit_path(point)})": limit_gb_s, "the reference copy": reference_gb_s(point)}
    return min(((gb_s, name) for name, gb_s in both.items() if gb_s), default=(0, ""))


def _gap(index: ResultIndex, point: SweepPoint) -> str:
    """Describes a point's rate as a share of its limit or reference copy."""
    rate, (gb_s, name) = f"{index.name(point)} reaches {format_number(point.bandwidth_gb_s)} GB/s", _yardstick(point)
    times = gb_s / rate_gb_s(point)
    share = f"1/{times:.0f}" if times > 100 else format_share(1, times)
    return f"{rate}, {share} of {name} of {format_number(gb_s)}" if gb_s else rate


def _share(point: SweepPoint) -> float | None:
    return rate_gb_s(point) / gb_s if (gb_s := _yardstick(point)[0]) else None


def _rank(point: SweepPoint) -> float:
    """Returns the point's share of its yardstick as a sort key. Without one, it is first if small, and else last."""
    return _share(point) or (0 if point.limit_gb_s and not fills_limit(point) else math.inf)


def _typical_of_largest(points: Sequence[SweepPoint]) -> SweepPoint:
    """Returns the median of the largest points, or the best if all are so small that they show only fixed costs."""
    large = [point for point in points if point.block_bytes >= t.LARGE_BLOCK_BYTES.value]
    large = large or [point for point in points if transfer_bytes(point) >= t.LARGE_BLOCK_BYTES.value]
    largest = (large or points)[-t.JUDGED_SIZES.value :]
    ranked = sorted(largest, key=_rank)
    return ranked[len(ranked) // 2] if large else ranked[-1]


def _is_local(index: ResultIndex, point: SweepPoint) -> bool:
    """Whether both sides are on one machine with no network between them, as two containers may have."""
    return index.one_machine and not point.crosses_network


def _is_emulated(index: ResultIndex, point: SweepPoint) -> bool:
    is_emulated = bool(point.traits.emulated_by) and uses_vram(point) and _is_local(index, point)
    return is_emulated and (_share(point) or 0) < t.FAR_BELOW_SHARE.value


def _per_descriptor_s(index: ResultIndex, point: SweepPoint, series: Sequence[SweepPoint]) -> float | None:
    """Returns the time that each block adds, or None unless the blocks' overhead is most of the transfer's time.

    That overhead is what is left beside the cost of the bytes and the cost of any transfer.
    """
    has_many_small = point.batch >= t.FEWEST_DESCRIPTORS.value and point.block_bytes < t.LARGE_BLOCK_BYTES.value
    is_slow = (_share(point) or 0) < t.GAP_SHARE.value
    if not (has_many_small and is_slow and (unsplit_gb_s := _unsplit_gb_s(index, point, series))):
        return None
    shortest = min(series, key=lambda other: (other.batch, _seconds(other)))
    rest_s, fixed_s = (_seconds(other) - transfer_bytes(other) / unsplit_gb_s / 1e9 for other in (point, shortest))
    if shortest.batch * t.TELLING_SIZE_RATIO.value <= point.batch:
        rest_s -= max(fixed_s, 0)
    if point.traits.one_launch:  # the launch costs as much for one block as for thousands
        rest_s -= t.GPU_START_S.value
    return rest_s / point.batch if rest_s > _seconds(point) / 2 else None


def _unsplit_gb_s(index: ResultIndex, point: SweepPoint, series: Sequence[SweepPoint]) -> float:
    """Returns the rate that this path is known to reach when descriptors cost little, or 0 if none is known."""
    if one_piece_gb_s := index.view.one_piece_gb_s(point):
        return one_piece_gb_s
    if point.traits.direct and point.ceiling_gb_s:
        return point.ceiling_gb_s  # the same engine will do, as only the number of blocks is compared
    largest_bytes = max(other.block_bytes for other in series)
    known_gb_s = max(map(rate_gb_s, series)) if largest_bytes >= t.TELLING_SIZE_RATIO.value * point.block_bytes else 0
    if point.traits.copies_once and largest_bytes < t.LARGE_BLOCK_BYTES.value:
        # This is a low guess, as no large block was measured.
        return max(known_gb_s, t.FAR_BELOW_SHARE.value * _yardstick(point)[0])
    return known_gb_s


def _seconds(point: SweepPoint) -> float:
    return transfer_bytes(point) / rate_gb_s(point) / 1e9


def _descriptor_cost(index: ResultIndex, point: SweepPoint, cost_s: float) -> Finding:
    remedy = "use larger blocks or pages, or merge neighbouring ones"
    could_switch = not point.traits.one_launch and not any(other.traits.lacks_kernels for other in index.transfers)
    if uses_vram(point) and _can_run(index, point, ipc := index.vendor.ipc_backend) and could_switch:
        advice = f"--backend {ipc} --engine kernel moves a whole batch in one launch"
        if "dram" in (point.initiator_seg, point.target_seg):
            advice += ", and with --max-sms 8 leaves most of the GPU to a model"
        tried = [other for other in _same_case_on(index, point, ipc) if other.traits.one_launch]
        remedy = "; ".join(filter(None, [remedy, _unless_tried(advice, point, tried)]))
    evidence = f"; each of its {point.batch} blocks adds {format_number(cost_s * 1e6)} us"
    return Finding("descriptor-cost", "the cost per descriptor dominates", evidence, remedy)


def _saturated_role(point: SweepPoint) -> str | None:
    """Returns the side that spends a full core on moving the bytes, if any. Spinning in a wait does not count."""
    traits = point.traits
    is_dma = traits.over_rdma or (uses_vram(point) and not traits.over_sockets)
    is_one_stream = point.traffic == "stream" and point.threads <= 1 and not point.shares
    if is_dma or not is_one_stream or point.block_bytes < t.LARGE_BLOCK_BYTES.value:
        return None
    latency_us = point.latency_us.mean if point.latency_us else 0
    works_in_post = bool(latency_us) and (point.post_us or 0) >= t.BUSY_POST_SHARE.value * latency_us
    is_working = {
        "initiator": traits.waits == "asleep" or (works_in_post and traits.waits != "in post"),
        "target": not traits.target_spins,
    }
    busy = {
        role: cores
        for role, placement in point.placement.items()
        if is_working.get(role)
        and t.SATURATED_CORES.value <= (cores := placement.cpu_cores or 0) < 2 * t.SATURATED_CORES.value
    }
    return max(busy, key=busy.__getitem__, default=None)


def _saturated_core(index: ResultIndex, point: SweepPoint, role: str) -> Finding:
    evidence = f", while the {role} spends {point.placement[role].cpu_cores:.2f} cores on moving the bytes"
    direct = _advise_direct(index, point, "does less work for each byte")
    remedies = {
        "spread the work with --num-threads 2 or more, on CPUs of their own": _has_spare_cpus(index),
        direct: direct,
        "--backend verbs leaves the work to the RDMA devices": _could_use_rdma(index, point),
    }
    remedy = _possible(remedies) or "the run has no CPU to spare, so only more or faster ones would raise the rate"
    return Finding("core-saturated", "one core is saturated", evidence, remedy)


def _possible(remedies: Mapping[str, object]) -> str:
    return "; ".join(remedy for remedy, is_possible in remedies.items() if is_possible)


def _has_spare_cpus(index: ResultIndex) -> bool:
    """Whether the hosts have enough CPUs for a second thread on each side."""
    needed = 4 if index.one_machine else 2
    return all(min(host.cpu_count or needed, host.limits.cpu_cores or needed) >= needed for host in index.result.hosts)


def _could_use_rdma(index: ResultIndex, point: SweepPoint) -> bool:
    has_devices = [any(map(_suits_verbs, host.ports)) for host in index.result.hosts]
    return bool(has_devices) and all(has_devices) and not _is_local(index, point) and not point.traits.over_rdma


def _suits_verbs(port: Port) -> bool:
    return port.kind == "rdma" and port.is_usable and not port.is_management and port.driver != EFA_DRIVER


def _can_run(index: ResultIndex, point: SweepPoint, direct: str) -> bool:
    """Whether a backend that maps the peer's memory could take the point's route."""
    route = (direct, point.initiator_seg, point.target_seg)
    states = {p.status for p in index.result.points if (p.backend, p.initiator_seg, p.target_seg) == route}
    was_refused = states == {"skipped"} or direct in point.passed_over
    return _is_local(index, point) and point.target_seg in ("dram", "vram") and not was_refused


def _advise_direct(index: ResultIndex, point: SweepPoint, benefit: str) -> str:
    """Returns advice to use a backend that maps the peer's memory, or an empty string if that would not help."""
    direct = index.vendor.ipc_backend if uses_vram(point) else "shm"
    if point.traits.direct or not _can_run(index, point, direct):
        return ""
    return _unless_tried(f"--backend {direct} {benefit}", point, _same_case_on(index, point, direct))


def _same_case_on(index: ResultIndex, point: SweepPoint, backend: str) -> list[SweepPoint]:
    """Returns the points that measured the same case on `backend`, with any engine."""
    key = index.view.key(point)
    return [
        other
        for other in index.transfers
        if other.backend == backend
        and index.view.key(structs.replace(other, backend=point.backend, engine=point.engine)) == key
    ]


def _unless_tried(advice: str, point: SweepPoint, tried: Sequence[SweepPoint]) -> str:
    """Returns `advice` if no point has `tried` it. Otherwise it describes their rate if better, or returns ""."""
    if not tried:
        return advice
    best = max(tried, key=rate_gb_s)
    name = f"{best.backend}'s {best.engine} engine" if best.engine else best.backend
    outcome = f"{name} moved the same blocks at {format_number(best.bandwidth_gb_s)} GB/s in this run"
    return outcome if rate_gb_s(best) > rate_gb_s(point) else ""


def _far_below(index: ResultIndex, point: SweepPoint) -> Finding:
    # Older files do not say whether a network lay between two sides on one machine.
    caveat = ", unless the sides are in separate containers" if point.crosses_network is None else ""
    direct, is_local = _advise_direct(index, point, f"takes the direct route{caveat}"), _is_local(index, point)
    can_overlap = point.traffic != "ping-pong"
    if is_local and point.traits.local_remedy:
        remedy = point.traits.local_remedy
    elif _is_emulated(index, point):
        instead = direct or "`xferbench doctor` shows the routes that there are"
        remedy = f"{point.traits.emulated_by} found no direct route and emulates one; {instead}"
    elif fastest := _fastest_of_unequal_nics(index, point):
        remedy = f"the data is spread over NICs of unequal rates; name the fastest with --device-list {fastest}"
    elif point.renew and (given := [name for name in _RENEWING_OPTIONS if name in index.result.options]):
        remedy = f"every transfer is prepared anew; keep handles, or drop {' and '.join(map(option_name, given))}"
    elif point.beside:
        remedy = "the GEMM holds the GPU; without --engine, the engine and its SMs are chosen beside it"
        if not point.engine or point.traits.holds_sms != "throughout" or point.initiator_seg == point.target_seg:
            remedy = "drop --beside to see the path by itself"
    elif point.traits.max_sms:
        remedy = "raise --max-sms"
    elif point.block_bytes < t.LARGE_BLOCK_BYTES.value and not index.view.one_piece_gb_s(point):
        deeper = "raise --pipeline-depth, or " if can_overlap else ""
        remedy = f"fixed costs weigh on blocks this small; {deeper}see the path with --block-size 4M"
    elif point.engine and point.traits.direct:
        remedy = "drop --engine, so that the fastest is taken"
    elif direct:
        remedy = direct
    elif is_local:
        remedy = "look for other load on the machine, and pin both sides with --initiator-cpus and --target-cpus"
    else:
        remedy = _possible({
            "raise --pipeline-depth": can_overlap,
            "raise --num-threads": can_overlap and _has_spare_cpus(index),
            "check the MTU, and look for a slower hop, a shaper or other traffic on the route": True,
            "use --backend verbs over RDMA": _could_use_rdma(index, point),
        })  # fmt: skip
    evidence = f", through {point.path}" if point.path else ""
    return Finding(_FAR_BELOW, "a path is far below what it could carry", evidence, remedy)


def _fastest_of_unequal_nics(index: ResultIndex, point: SweepPoint) -> str | None:
    """Returns the initiator's fastest NIC, if those that carried the point's data differ in rate."""
    names = interfaces_of(point.placement.get("initiator")) if index.result.hosts else []
    rates = {name: sum(port.gbit_s or 0 for port in hardware_under(index.result.hosts[0], name)) for name in names}
    return max(rates, key=rates.__getitem__) if len(set(rates.values())) > 1 else None
