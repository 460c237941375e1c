"""Compares two fleets part by part: which parts failed or were mended, and which changed their speed."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from statistics import median

from xferbench.judge import thresholds as t
from xferbench.judge.assess import judge_result
from xferbench.judge.compare import statistics
from xferbench.judge.compare.pools import PooledCase, RunSet
from xferbench.judge.fleet import fleet_gpu, fleet_nic
from xferbench.judge.verdict import Part
from xferbench.results.cluster_point import ClusterPoint
from xferbench.results.grouping import grouped

PART_VERDICTS = ("failed", "slower", "still failed", "not retested", "no longer suspected", "mended", "faster", "same")

_End = tuple[Part, str, Hashable]  # a part, "sends" or "receives", and the case


@dataclass
class PartChange:
    """The change in one part. The figures are those of the direction and case in which it changed most."""

    part: Part
    verdict: str
    direction: str = ""
    base_gb_s: float | None = None
    new_gb_s: float | None = None
    note: str = ""

    @property
    def change_percent(self) -> float | None:
        return 100 * (self.new_gb_s / self.base_gb_s - 1) if self.base_gb_s and self.new_gb_s else None


def find_part_changes(base: RunSet, new: RunSet, threshold_percent: float) -> list[PartChange]:
    """Returns a change for each part that both fleets measured or either found at fault, the worst first."""
    before, after = _newest_parts(base), _newest_parts(new)
    if not (before and after):
        return []
    by_size = sorted(_speed_changes(base, new, threshold_percent), key=lambda change: abs(change.change_percent or 0))
    # A part that became slower in one direction is slower, however much it gained in the other.
    changes = {c.part.key: c for c in sorted(by_size, key=lambda c: -PART_VERDICTS.index(c.verdict))}
    for key in before | after:
        was, now = before.get(key), after.get(key)
        if now and now.status == "fail":
            part, verdict, note = now, "still failed" if was and was.status == "fail" else "failed", now.reason
        elif was and was.status == "fail":
            verdict = "mended" if now and now.status == "pass" else "not retested"
            if not (now or was.host) and new.hostnames >= base.hostnames:  # a healthy switch or link is not listed
                verdict = "no longer suspected"
            part, note = was, f"was: {was.reason}"
        else:
            continue
        change = changes.setdefault(key, PartChange(part, verdict))
        change.verdict, change.note = verdict, note
    return sorted(changes.values(), key=lambda c: (PART_VERDICTS.index(c.verdict), c.change_percent or 0))


def ends_of(side: RunSet) -> dict[PooledCase, list[tuple[Part, str]]]:
    """Returns the parts that send and receive in each case of a fleet: NICs, or else hosts, and GPUs within hosts."""
    hosts = {host.hostname: host for _, result in side.runs for host in result.hosts}
    ends = {}
    for case in side.cases:
        if isinstance(point := case.points[0], ClusterPoint):
            parts = [fleet_nic(hosts, name, nic) for _, name, nic in point.ends]
            if point.is_own:
                parts = [parts[0] if gpu is None else fleet_gpu(hosts, point.sender, gpu) for gpu in point.gpus]
            directions = ("sends", "receives") if point.op == "write" else ("receives", "sends")
            ends[case] = list(zip(parts, directions, strict=True))
    return ends


def _newest_parts(side: RunSet) -> dict[tuple[str, str, str], Part]:
    fleets = [result for _, result in side.runs if result.kind == "cluster"]
    newest = max(fleets, key=lambda result: result.started, default=None)
    return {part.key: part for part in judge_result(newest).parts} if newest else {}


def _rates_gb_s(side: RunSet) -> dict[_End, float]:
    """Returns each part's rate with its fastest partners, since a pair is only as fast as its slower end."""
    rates: dict[_End, list[float]] = defaultdict(list)
    for case, ends in ends_of(side).items():
        point = case.points[0]
        if case.figure and point.stage != "load" and not point.is_for_latency:
            alike = point.is_own, point.backend, point.op, point.case, *case.conditions.case.items()
            for part, direction in ends:
                rates[part, direction, alike].append(case.figure)
    least_share = 1 - t.FLEET_TOLERANCE.value / 100
    return {end: median(rate for rate in own if rate >= least_share * max(own)) for end, own in rates.items()}


def _speed_changes(base: RunSet, new: RunSet, threshold_percent: float) -> Iterator[PartChange]:
    """Judges each part's change, both absolute and relative to the typical one, against the scatter of like parts."""
    before, after = _rates_gb_s(base), _rates_gb_s(new)
    by_case = grouped(filter(before.__contains__, after), lambda end: end[2])
    for ends in by_case.values():
        ratios = [after[end] / before[end] for end in ends]
        typical = median(ratios)
        both_ways = [
            statistics.intervals([[estimate] for estimate in statistics.estimates_among_alike(scaled)], scaled)
            for scaled in (ratios, [ratio / typical for ratio in ratios])
        ]
        for end, ratio, *intervals in zip(ends, ratios, *both_ways, strict=True):
            verdict = "slower" if ratio < 1 else "faster"
            is_clear = len(ends) >= statistics.FEWEST_ALIKE and any(i and i.verdict(0) == verdict for i in intervals)
            is_large = 100 * abs(ratio - 1) > threshold_percent
            yield PartChange(end[0], verdict if is_clear and is_large else "same", end[1], before[end], after[end])
