"""A verdict for each pair of cases, and for the pairs of one route together."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean

from xferbench.compare import statistics
from xferbench.compare.matching import Pair
from xferbench.compare.side import Case
from xferbench.compare.statistics import Interval

VERDICTS = ("failed", "slower", "missing", "unclear", "faster", "same", "new")
"""Worst first."""
_ROUTE = ("backend", "initiator_seg", "target_seg", "method")
# Percentiles and the mean of one pass stray further than rates do, and a clock's tick is much of a short one.
LATENCY_THRESHOLD_PERCENT = 25.0


@dataclass(frozen=True)
class LatencyChange:
    statistic: str  # "p50" or "mean"
    base_us: float
    new_us: float
    interval: Interval  # of speed, so that negative is worse here too
    verdict: str


@dataclass
class Change:
    base: Case | None
    new: Case | None
    verdict: str = "unclear"
    rate_verdict: str | None = None  # what `interval` says
    interval: Interval | None = None  # None if there were too few repeats
    latency: LatencyChange | None = None
    note: str = ""

    @property
    def case(self) -> Case:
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
    def is_slower_in_latency_alone(self) -> bool:
        return self.verdict == "slower" != self.rate_verdict

    @property
    def ceiling_change_percent(self) -> float | None:
        before, after = (
            list(filter(None, map(case.view.headline.ceiling, case.measured))) if case else []
            for case in (self.base, self.new)
        )
        return 100 * (fmean(after) / fmean(before) - 1) if before and after else None


@dataclass(frozen=True)
class Route:
    """The points of one backend between two kinds of memory, taken together."""

    cases: list[Case]  # of NEW
    interval: Interval
    verdict: str

    @property
    def fields(self) -> dict[str, str]:
        return {name: value for name, value in self.cases[0].identity.items() if name in _ROUTE}


_Tested = tuple[Change, Case, Case]


def repeats_of(case: Case | None) -> int:
    return sum(map(len, case.speeds)) if case else 0


def _speed_ratio(base: Case, new: Case) -> float:
    assert base.figure and new.figure
    return new.figure / base.figure if new.view.headline.higher_is_better else base.figure / new.figure


def find_changes(pairs: Sequence[Pair], threshold_percent: float) -> tuple[list[Change], list[Route]]:
    changes, tested = [], []
    for base, new in pairs:
        if new is not None and new.failure:
            changes.append(Change(base, new, "failed", note=new.failure))
        elif base is not None and base.measured and new is not None and new.measured:
            changes.append(Change(base, new))
            if min(repeats_of(base), repeats_of(new)) >= statistics.FEWEST_REPEATS:
                tested.append((changes[-1], base, new))
        elif base is not None and base.measured:
            changes.append(Change(base, new, "missing", note=new.why_unmeasured if new else ""))
        elif new is not None and new.measured:
            changes.append(Change(base, new, "new", note=f"base {base.why_unmeasured}" if base else ""))
    _judge_rates(tested, threshold_percent)
    _judge_latencies(tested, max(threshold_percent, LATENCY_THRESHOLD_PERCENT))
    for change, base, new in tested:
        change.note = "; ".join(_clues(change, base, new, threshold_percent))
    return changes, _judge_routes(tested, threshold_percent)


def _judge_rates(tested: Sequence[_Tested], threshold_percent: float) -> None:
    estimates = [statistics.estimate(base.speeds, new.speeds) for _, base, new in tested]
    ratios = [_speed_ratio(base, new) for _, base, new in tested]
    for (change, _, _), interval in zip(tested, statistics.intervals(estimates, ratios), strict=True):
        change.interval = interval
        change.verdict = change.rate_verdict = interval.verdict(threshold_percent)


def _judge_latencies(tested: Sequence[_Tested], threshold_percent: float) -> None:
    found, estimates = [], []
    for change, base, new in tested:
        statistic = next((name for name in ("p50", "mean") if base.latencies_us(name) and new.latencies_us(name)), None)
        if statistic and base.from_table == new.from_table:  # nixlbench times other things
            before, after = (
                statistics.with_noise_of(case.speeds, [1 / time_us for time_us in case.latencies_us(statistic)])
                for case in (base, new)
            )
            estimates.append(statistics.estimate(before, after))
            found.append((change, statistic, fmean(base.latencies_us(statistic)), fmean(new.latencies_us(statistic))))
    intervals = statistics.intervals(estimates, [base_us / new_us for _, _, base_us, new_us in found])
    for (change, statistic, base_us, new_us), interval in zip(found, intervals, strict=True):
        change.latency = LatencyChange(statistic, base_us, new_us, interval, interval.verdict(threshold_percent))
        if change.latency.verdict == "slower":
            change.verdict = "slower"


def _judge_routes(tested: Sequence[_Tested], threshold_percent: float) -> list[Route]:
    by_route: dict[object, list[tuple[Case, Case]]] = {}
    for _, base, new in tested:
        key = tuple(
            (case.kind, case.conditions.key, *map(case.identity.get, _ROUTE), *map(len, case.speeds))
            for case in (base, new)
        )
        by_route.setdefault(key, []).append((base, new))
    groups = [pairs for pairs in by_route.values() if len(pairs) > 1]
    estimates = [
        statistics.estimate(*(statistics.together([pair[side].speeds for pair in pairs]) for side in (0, 1)))
        for pairs in groups
    ]
    ratios = [geometric_mean(_speed_ratio(*pair) for pair in pairs) for pairs in groups]
    return [
        Route([new for _, new in pairs], interval, interval.verdict(threshold_percent))
        for pairs, interval in zip(groups, statistics.intervals(estimates, ratios), strict=True)
    ]


def _clues(change: Change, base: Case, new: Case, threshold_percent: float) -> list[str]:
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
