"""Findings about a path that is much slower one way than the other."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from msgspec import structs

from xferbench.gpu.vendor_info import vendor_info_of
from xferbench.judge import thresholds as t
from xferbench.judge.gpus import used_gpus
from xferbench.judge.result_index import ResultIndex, more_cases, rate_gb_s, transfer_bytes
from xferbench.judge.verdict import Finding
from xferbench.results.end import End
from xferbench.results.link_limits import find_port, interfaces_of
from xferbench.results.model import Share, SweepPoint
from xferbench.wording import format_number


@dataclass(frozen=True)
class _Rates:
    point: SweepPoint
    write_gb_s: float
    read_gb_s: float

    @property
    def ratio(self) -> float:
        return max(self.write_gb_s, self.read_gb_s) / min(self.write_gb_s, self.read_gb_s)

    @property
    def slow_op(self) -> str:
        return "write" if self.write_gb_s < self.read_gb_s else "read"


def find_slow_direction(index: ResultIndex) -> Iterator[Finding]:
    """Reports a link that is much slower one way, from separate writes and reads if it can, else mixed ones."""
    cases = sorted(_uneven_alone(index), key=lambda rates: -rates.ratio) or [*_uneven_together(index)][-1:]
    if not (cases and index.result.hosts):
        return
    worst, sides = cases[0], index.sides(cases[0].point)
    if any(used.others for used in used_gpus(index) if any(used.gpu == side.gpu for side in sides)):
        return
    source, destination = sides if worst.slow_op == "write" else sides[::-1]
    slow_gb_s, fast_gb_s = sorted((worst.write_gb_s, worst.read_gb_s))
    evidence = (
        f"from {_name(worst.point, source)} to {_name(worst.point, destination)}, data moves at "
        f"{format_number(slow_gb_s)} GB/s, and the other way at {format_number(fast_gb_s)} "
        f"({index.name(worst.point)}){more_cases(len(cases) - 1)}"
    )
    title, remedy = "one direction is much slower than the other", _remedy(worst.point, source, destination)
    yield Finding("slow-direction", title, evidence, remedy, about_hardware=True)


def find_lopsided(index: ResultIndex) -> Iterator[Finding]:
    """Reports bidirectional points that cross no link, where one direction takes most of the memory or CPU."""

    def lopsided(point: SweepPoint) -> _Rates | None:
        rates = _both_ways(point, lambda part: part.bandwidth_gb_s)
        return rates if rates and rates.ratio > t.DIRECTIONS_COMPETING.value else None

    if cases := [rates for p in index.most_of_a_series(lopsided) if not _has_link(p) and (rates := lopsided(p))]:
        last = cases[-1]
        yield Finding(
            "lopsided",
            "the two directions get very unequal shares",
            f"{index.name(last.point)} writes {format_number(last.write_gb_s)} and reads "
            f"{format_number(last.read_gb_s)} GB/s ({index.extent([rates.point for rates in cases])})",
            "measure each alone with --traffic stream, to tell a slow direction from two that compete",
        )


def _has_link(point: SweepPoint) -> bool:
    return point.crosses_network or (point.limit_kind in ("pcie", "nvlink", "c2c") and not point.traits.leaves_the_gpus)


def _both_ways(point: SweepPoint, rate_of: Callable[[Share], float]) -> _Rates | None:
    """Returns the write and read rates of a bidirectional point, or None for any other."""
    write, read = (sum(rate_of(part) for part in point.shares if part.op == op) for op in ("write", "read"))
    return _Rates(point, write, read) if point.traffic == "bidirectional" and write and read else None


def _uneven_together(index: ResultIndex) -> Iterator[_Rates]:
    """Yields a typical point of each bidirectional series that is much slower in one direction."""
    for series in index.series.values():
        # Only the largest sizes count, since a small transfer waits for its answer in the slow direction's queue.
        largest = series[-t.JUDGED_SIZES.value :] if _has_link(series[0]) else []
        judged = [_both_ways(point, lambda part: part.active_gb_s or part.bandwidth_gb_s) for point in largest]
        ranked = _ranked_if_agreed(list(filter(None, judged)))
        if ranked and (typical := ranked[len(ranked) // 2]).ratio > t.DIRECTIONS_TOGETHER.value:
            yield typical


def _uneven_alone(index: ResultIndex) -> Iterator[_Rates]:
    """Yields a typical size of each series whose writes and reads, measured separately, differ widely."""

    def key(point: SweepPoint) -> object:
        return index.view.key(structs.replace(point, op=""))

    streams = [point for point in index.transfers if point.traffic == "stream" and _has_link(point)]
    reads = {key(point): point for point in streams if point.op == "read"}
    for series in index.series.values():
        pairs = [(point, reads[key(point)]) for point in series if point.op == "write" and key(point) in reads]
        judged = [_Rates(min(pair, key=rate_gb_s), *map(rate_gb_s, pair)) for pair in pairs if _are_comparable(*pair)]
        ranked = _ranked_if_agreed(judged[-t.JUDGED_SIZES.value :])
        if ranked and (typical := ranked[(len(ranked) - 1) // 2]).ratio > t.DIRECTIONS_ALONE.value:
            yield typical


def _ranked_if_agreed(cases: list[_Rates]) -> list[_Rates]:
    """Returns the cases by rising ratio if all have the same slow direction, and else none."""
    return sorted(cases, key=lambda rates: rates.ratio) if len({rates.slow_op for rates in cases}) == 1 else []


def _are_comparable(write: SweepPoint, read: SweepPoint) -> bool:
    size_bytes, slower_gb_s = transfer_bytes(write), min(rate_gb_s(write), rate_gb_s(read))
    is_usable = size_bytes >= t.BANDWIDTH_BYTES.value or size_bytes / slower_gb_s / 1e9 >= t.BANDWIDTH_S.value
    one_is_emulated = write.traits.emulated_by != read.traits.emulated_by
    # Many small blocks show the cost of a descriptor, which also differs between the two.
    return is_usable and not one_is_emulated and (write.batch == 1 or write.block_bytes >= t.LARGE_BLOCK_BYTES.value)


def _name(point: SweepPoint, side: End) -> str:
    memory = f"GPU {side.gpu.index}" if side.gpu else "DRAM"
    device = ",".join(interfaces_of(point.placement.get(side.role))) if point.crosses_network else memory
    details = ", ".join(filter(None, [side.host.hostname, device]))
    return f"the {side.role} ({details})" if details else f"the {side.role}"


def _remedy(point: SweepPoint, source: End, destination: End) -> str:
    if not point.crosses_network:
        vendor = vendor_info_of(source.host)
        is_pcie = point.limit_kind == "pcie"
        view = f"{vendor.show_pcie_traffic} shows each direction" if is_pcie else f"see {vendor.show_fabric}"
        return f"look for another process that loads that direction of the link ({view}), and check the IOMMU settings"
    interface = next(iter(interfaces_of(point.placement.get(source.role))), "")
    port = find_port(source.host, interface)
    if port and port.kind == "rdma":
        look = f"check the rate limits and the PFC or QoS settings of {interface} on the {source.role}"
    else:
        command = f"tc -s qdisc show dev {interface}" if interface else "tc -s qdisc show"
        look = f"look for shaping with `{command}` on the {source.role}"
    return f"{look}, then for drops and pause frames at the {destination.role}'s port and on the switch between them"
