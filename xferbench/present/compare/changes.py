"""A verdict for each pair of cases, and for the pairs of one route together."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean

from xferbench.present.compare import statistics
from xferbench.present.compare.matching import Pair
from xferbench.present.compare.pools import PooledCase
from xferbench.present.compare.statistics import Interval

VERDICTS = ("failed", "slower", "missing", "unclear", "faster", "same", "new")
"""Worst first."""


@dataclass(frozen=True)
class LatencyChange:
    statistic: str  # "p50" or "mean"
    base_us: float
    new_us: float
    interval: Interval  # of speed, so that negative is worse here too
    verdict: str


@dataclass(kw_only=True)
class Judged:
    verdict: str = "unclear"
    rate_verdict: str | None = None  # what `interval` says
    interval: Interval | None = None  # None if there were too few repeats
    latency: LatencyChange | None = None

    @property
    def is_slower_in_latency_alone(self) -> bool:
        return self.verdict == "slower" != self.rate_verdict


@dataclass
class Change(Judged):
    base: PooledCase | None
    new: PooledCase | None
    note: str = ""

    @property
    def case(self) -> PooledCase:
        case = self.new or self.base
        assert case is not None
        return case

    @property
    def change_percent(self) -> float | None:
        """Of speed, so that negative is worse for a time too."""
        if self.base is None or self.new is None or self.verdict in ("failed", "missing", "new"):
            return None
        return 100 * (_speed_ratio(self.base, self.new) - 1)

    @property
    def ceiling_change_percent(self) -> float | None:
        before, after = (
            list(filter(None, map(case.view.headline.ceiling, case.measured))) if case else []
            for case in (self.base, self.new)
        )
        return 100 * (fmean(after) / fmean(before) - 1) if before and after else None


@dataclass
class RouteChange(Judged):
    """The points of one backend between two kinds of memory, taken together."""

    cases: list[PooledCase]  # of NEW

    @property
    def fields(self) -> dict[str, str]:
        case = self.cases[0]
        return {name: value for name, value in case.identity.items() if name in case.view.route_fields}


_Pairs = list[tuple[PooledCase, PooledCase]]


def repeats_of(case: PooledCase | None) -> int:
    return sum(map(len, case.speeds)) if case else 0


def _speed_ratio(base: PooledCase, new: PooledCase) -> float:
    assert base.figure and new.figure
    return new.figure / base.figure if new.view.headline.higher_is_better else base.figure / new.figure


def find_changes(pairs: Sequence[Pair], threshold_percent: float) -> tuple[list[Change], list[RouteChange]]:
    changes, tested = [], []
    for base, new in pairs:
        if new is not None and new.failure:
            changes.append(Change(base, new, verdict="failed", note=new.failure))
        elif base is not None and base.measured and new is not None and new.measured:
            changes.append(Change(base, new))
            if min(repeats_of(base), repeats_of(new)) >= statistics.FEWEST_REPEATS:
                tested.append((changes[-1], base, new))
        elif base is not None and base.measured:
            changes.append(Change(base, new, verdict="missing", note=new.why_unmeasured if new else ""))
        elif new is not None and new.measured:
            changes.append(Change(base, new, verdict="new", note=f"base {base.why_unmeasured}" if base else ""))
    _judge([(change, [(base, new)]) for change, base, new in tested], threshold_percent)
    _judge_among_alike(changes, threshold_percent)
    by_route: dict[object, _Pairs] = {}
    for change, base, new in tested:
        change.note = "; ".join(_clues(change, base, new, threshold_percent))
        if not new.view.fleet:  # good hosts would hide a bad one
            by_route.setdefault((_route_key(base), _route_key(new)), []).append((base, new))
    routes = [(RouteChange([new for _, new in pairs]), pairs) for pairs in by_route.values() if len(pairs) > 1]
    _judge(routes, threshold_percent)
    return changes, [route for route, _ in routes]


def _judge_among_alike(changes: Sequence[Change], threshold_percent: float) -> None:
    """A fleet's pairs are seldom repeated, but there are many of them."""
    groups: dict[object, list[tuple[Change, float]]] = {}
    for change in changes:
        case, percent = change.case, change.change_percent
        if case.view.fleet and change.interval is None and percent is not None:
            likeness = (case.kind, case.view.fleet.likeness(case.points[0]))
            groups.setdefault(likeness, []).append((change, max(1 + percent / 100, 1e-9)))
    large = [group for group in groups.values() if len(group) >= statistics.FEWEST_ALIKE]
    estimates = [each for group in large for each in statistics.estimates_among_alike([ratio for _, ratio in group])]
    judged = [each for group in large for each in group]
    intervals = statistics.intervals(estimates, [ratio for _, ratio in judged])
    for (change, _), interval in zip(judged, intervals, strict=True):
        change.interval = interval
        change.verdict = change.rate_verdict = interval.verdict(threshold_percent)


def _route_key(case: PooledCase) -> tuple[object, ...]:
    """With the counts of repeats, since points are averaged repeat by repeat."""
    return (case.kind, case.conditions.key, *map(case.identity.get, case.view.route_fields), *map(len, case.speeds))


def _judge(subjects: Sequence[tuple[Judged, _Pairs]], threshold_percent: float) -> None:
    """Fills in each one's intervals and verdict, from the geometric mean of its pairs."""
    rates = [statistics.estimate([(base.speeds, new.speeds) for base, new in pairs]) for _, pairs in subjects]
    ratios = [geometric_mean(_speed_ratio(*pair) for pair in pairs) for _, pairs in subjects]
    for (subject, _), interval in zip(subjects, statistics.intervals(rates, ratios), strict=True):
        subject.interval = interval
        subject.verdict = subject.rate_verdict = interval.verdict(threshold_percent)

    timed, estimates = [], []
    for (subject, pairs), rate in zip(subjects, rates, strict=True):
        if statistic := _common_statistic(pairs):
            base_us, new_us = (_latencies_us(side, statistic) for side in zip(*pairs, strict=True))
            estimates.append(statistics.estimate_of_times(base_us, new_us, rate))
            timed.append((subject, statistic, fmean(base_us), fmean(new_us)))
    intervals = statistics.intervals(estimates, [before_us / after_us for _, _, before_us, after_us in timed])
    for (subject, statistic, before_us, after_us), interval in zip(timed, intervals, strict=True):
        subject.latency = LatencyChange(statistic, before_us, after_us, interval, interval.verdict(threshold_percent))
        if subject.latency.verdict == "slower":
            subject.verdict = "slower"


def _common_statistic(pairs: _Pairs) -> str | None:
    if any(base.from_table != new.from_table for base, new in pairs):  # nixlbench times other things
        return None
    cases = [case for pair in pairs for case in pair]
    return next((name for name in ("p50", "mean") if all(case.latencies_us(name) for case in cases)), None)


def _latencies_us(cases: Sequence[PooledCase], statistic: str) -> list[float]:
    """For each run, the geometric mean over the cases."""
    return list(map(geometric_mean, zip(*(case.latencies_us(statistic) for case in cases), strict=True)))


def _clues(change: Change, base: PooledCase, new: PooledCase, threshold_percent: float) -> list[str]:
    """What else moved, to tell a change in the code from one in the machine."""
    clues = []
    if (latency := change.latency) and latency.verdict == "slower":
        clues.append(f"{latency.statistic} latency was {latency.base_us:.4g} us; is {latency.new_us:.4g}")
    if change.verdict in ("slower", "faster"):
        paths = [" or ".join(sorted({point.path for point in case.measured if point.path})) for case in (base, new)]
        if all(paths) and paths[0] != paths[1]:
            clues.append(f"path was {paths[0]}; is {paths[1]}")
    has_moved = abs(change.change_percent or 0) > threshold_percent
    if has_moved and abs(percent := change.ceiling_change_percent or 0) > 2 * threshold_percent:
        clues.append(f"reference copy {percent:+.0f}%")
    return clues
