"""Gives a verdict on each pair of cases, and on each series of them together."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, geometric_mean, median

from xferbench.judge.compare import statistics
from xferbench.judge.compare.matching import Pair
from xferbench.judge.compare.pools import PooledCase
from xferbench.judge.compare.statistics import Estimate, Interval
from xferbench.results.grouping import grouped
from xferbench.results.model import Point, RanksPoint, SweepPoint

VERDICTS = ("failed", "slower", "missing", "unclear", "faster", "same", "new")  # The worst comes first.


@dataclass(frozen=True)
class LatencyChange:
    statistic: str  # This is "p50" or "mean".
    base_us: float
    new_us: float
    interval: Interval  # It is a change in speed, so negative means a longer latency.
    verdict: str


@dataclass(frozen=True)
class FigureChange:
    """The change in one of the further figures that a kind compares besides its headline figure."""

    title: str
    unit: str
    base: float
    new: float
    interval: Interval  # It is a change in speed, so negative is worse.
    verdict: str


@dataclass(kw_only=True)
class Judged:
    verdict: str = "unclear"
    rate_verdict: str | None = None  # This is the verdict on the headline figure alone.
    interval: Interval | None = None  # It is None if the noise is unknown, so that nothing can be judged.
    latency: LatencyChange | None = None
    figures: list[FigureChange] = field(default_factory=list)

    @property
    def is_judged(self) -> bool:
        return self.interval is not None

    @property
    def slower_figures(self) -> list[str]:
        """The titles of the figures, other than the headline, that are judged slower."""
        titles = ["latency"] if self.latency and self.latency.verdict == "slower" else []
        return titles + [figure.title for figure in self.figures if figure.verdict == "slower"]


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
        """The change in speed from BASE to NEW. Negative means slower, even where the figure is a time."""
        if self.base is None or self.new is None or self.verdict in ("failed", "missing", "new"):
            return None
        return 100 * (_speed_ratio(self.base, self.new) - 1)

    @property
    def reference_change_percent(self) -> float | None:
        before, after = (
            list(filter(None, map(case.view.headline.ceiling, case.measured))) if case else []
            for case in (self.base, self.new)
        )
        return 100 * (fmean(after) / fmean(before) - 1) if before and after else None


@dataclass
class SeriesChange(Judged):
    """The change in the points of one backend between two kinds of memory, taken together."""

    cases: list[PooledCase]  # These are NEW's cases.

    @property
    def fields(self) -> dict[str, str]:
        case = self.cases[0]
        return {name: value for name, value in case.identity.items() if name in case.view.route_fields}


_Pair = tuple[PooledCase, PooledCase]
_Pairs = list[_Pair]
_Spreads = Sequence[float | None]  # BASE's spread within a run, and then NEW's
_SERIES_SHARE_OF_SPREAD = 0.6  # Only this share of a point's spread remains once a series is averaged.

_FEWEST_WINDOWS = 3
_MOST_STALLED_SHARE = 0.1


def repeats_of(case: PooledCase | None) -> int:
    return sum(map(len, case.speeds)) if case else 0


def _speed_ratio(base: PooledCase, new: PooledCase) -> float:
    assert base.figure and new.figure
    return new.figure / base.figure if new.view.headline.higher_is_better else base.figure / new.figure


def find_changes(pairs: Sequence[Pair], threshold_percent: float) -> tuple[list[Change], list[SeriesChange]]:
    changes, tested = [], []
    for base, new in pairs:
        if new is not None and new.failure:
            changes.append(Change(base, new, verdict="failed", note=new.failure))
        elif base is not None and base.measured and new is not None and new.measured:
            changes.append(Change(base, new))
            tested.append((changes[-1], base, new))
        elif base is not None and base.measured:
            changes.append(Change(base, new, verdict="missing", note=new.why_unmeasured if new else ""))
        elif new is not None and new.measured:
            changes.append(Change(base, new, verdict="new", note=f"base {base.why_unmeasured}" if base else ""))
    tested_pairs = [(base, new) for _, base, new in tested]
    by_series = grouped(tested_pairs, lambda pair: tuple(map(_series_key, pair)))
    spreads: dict[_Pair, _Spreads] = {}
    for series in by_series.values():
        spreads.update(zip(series, _spreads(series), strict=True))
    among_alike = _estimates_among_alike(tested_pairs)
    _judge([(change, [(base, new)]) for change, base, new in tested], spreads, among_alike, threshold_percent)
    _judge_other_figures(tested, threshold_percent)
    for change, base, new in tested:
        change.note = "; ".join(_clues(change, base, new, threshold_percent))
    # A cluster's points are not judged together, as good hosts would hide a bad one.
    together = [series for series in by_series.values() if len(series) > 1 and not series[0][1].view.fleet]
    judged = [(SeriesChange([new for _, new in series]), series) for series in together]
    _judge(judged, spreads, {}, threshold_percent)
    return changes, [change for change, _ in judged]


def _spreads(series: _Pairs) -> list[_Spreads]:
    """Returns each pair's spreads, raised to at least the series' median, since ten windows can agree by chance."""
    sides = []
    for cases in zip(*series, strict=True):
        own = [case.spread_of(case.view.headline) for case in cases]
        usual = _median(own)
        sides.append([None if usual is None else max(spread or 0, usual) for spread in own])
    # A few stalled points in a series are noise of unknown size. Many are a change in the path.
    stalled = [position for position, pair in enumerate(series) if _has_stalled(*pair)]
    if len(stalled) <= _MOST_STALLED_SHARE * len(series):
        for position in stalled:
            sides[1][position] = math.inf
    return list(zip(*sides, strict=True))


def _has_stalled(base: PooledCase, new: PooledCase) -> bool:
    """Returns whether NEW stalled: its pass held too few windows, although its own warm-up had set their length."""
    before, after = (sum(getattr(point, "windows", 0) for point in case.measured) for case in (base, new))
    return 0 < after < _FEWEST_WINDOWS <= before / 2


def _median(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


def _estimates_among_alike(pairs: _Pairs) -> dict[_Pair, Estimate]:
    """Estimates the noise of a cluster's unrepeated points from the scatter among similar points."""
    groups: dict[object, _Pairs] = {}
    for base, new in pairs:
        if new.view.fleet and not _is_repeated([(base, new)]):
            groups.setdefault((new.kind, new.view.fleet.likeness(new.points[0])), []).append((base, new))
    estimates: dict[_Pair, Estimate] = {}
    for group in groups.values():
        if len(group) >= statistics.FEWEST_ALIKE:
            ratios = [_speed_ratio(*pair) for pair in group]
            estimates.update(zip(group, statistics.estimates_among_alike(ratios), strict=True))
    return estimates


def _drift(pairs: _Pairs) -> statistics.Drift:
    return statistics.HOST_DRIFT if all(_is_host_bound(case.points[0]) for case in pairs[0]) else statistics.LINK_DRIFT


def _is_host_bound(point: Point) -> bool:
    """Whether one host's CPUs and DRAM set the rate, with no GPU or network on the way."""
    if isinstance(point, SweepPoint):
        return not (point.crosses_network or point.limit_gb_s or "vram" in (point.initiator_seg, point.target_seg))
    return not isinstance(point, RanksPoint) or point.device == "cpu"


def _is_repeated(pairs: _Pairs) -> bool:
    return min(map(repeats_of, pairs[0])) >= statistics.FEWEST_REPEATS


def _series_key(case: PooledCase) -> tuple[object, ...]:
    """Returns what the cases of a series share. It includes the repeat counts, as points are averaged by repeat."""
    return (case.kind, case.conditions.key, *map(case.identity.get, case.view.route_fields), *map(len, case.speeds))


def _judge(
    items: Sequence[tuple[Judged, _Pairs]],
    spreads: Mapping[_Pair, _Spreads],
    among_alike: Mapping[_Pair, Estimate],
    threshold_percent: float,
) -> None:
    """Fills in each item's intervals and verdict, from the geometric mean of its pairs."""
    rates, timed, times = [], [], []
    for item, pairs in items:
        sides = list(zip(*pairs, strict=True))
        base, new = (statistics.averaged([case.speeds for case in side], geometric_mean) for side in sides)
        spread, drift = spreads[pairs[0]], _drift(pairs).point
        if len(pairs) > 1:
            medians = map(_median, zip(*(spreads[pair] for pair in pairs), strict=True))
            spread, drift = [value and value * _SERIES_SHARE_OF_SPREAD for value in medians], _drift(pairs).series
        repeated = [statistics.estimate([(a.speeds, b.speeds) for a, b in pairs])] if _is_repeated(pairs) else []
        rates.append([statistics.estimate_from_spreads(base, new, spread, drift), *repeated])
        if pairs[0] in among_alike:
            rates[-1].append(among_alike[pairs[0]])
        if statistic := _common_statistic(pairs):
            base_us, new_us = (_latencies_us(side, statistic) for side in sides)
            base, new = ([[1 / time_us] for time_us in side] for side in (base_us, new_us))
            drift = math.hypot(drift, statistics.LATENCY_DRIFT)
            times.append([statistics.estimate_from_spreads(base, new, spread, drift, statistics.TIME_COLLAPSE)])
            times[-1] += [statistics.estimate_of_times(base_us, new_us, rate) for rate in repeated]
            timed.append((item, statistic, fmean(base_us), fmean(new_us)))

    ratios = [geometric_mean(_speed_ratio(*pair) for pair in pairs) for _, pairs in items]
    for (item, _), interval in zip(items, statistics.intervals(rates, ratios), strict=True):
        if interval:
            item.interval = interval
            item.verdict = item.rate_verdict = interval.verdict(threshold_percent)
    intervals = statistics.intervals(times, [before_us / after_us for _, _, before_us, after_us in timed])
    for (item, statistic, before_us, after_us), interval in zip(timed, intervals, strict=True):
        if interval:
            verdict = interval.verdict(threshold_percent)
            item.latency = LatencyChange(statistic, before_us, after_us, interval, verdict)
            if verdict == "slower":
                item.verdict = "slower"


def _judge_other_figures(tested: Sequence[tuple[Change, PooledCase, PooledCase]], threshold_percent: float) -> None:
    found, estimates, ratios = [], [], []
    for change, base, new in tested:
        for figure in new.view.also_compared:
            before, after = base.speeds_of(figure), new.speeds_of(figure)
            if not before or not after:
                continue
            drift = _drift([(base, new)]).point
            # Only BASE's spread counts, since the wide spread of an overloaded NEW would hide its loss.
            spreads = base.spread_of(figure), None
            collapse = statistics.RATE_COLLAPSE if figure.higher_is_better else statistics.TIME_COLLAPSE
            estimates.append([statistics.estimate_from_spreads(before, after, spreads, drift, collapse)])
            was, now = base.mean_of(figure), new.mean_of(figure)
            ratios.append(now / was if figure.higher_is_better else was / now)
            found.append((change, figure, was, now))
    for (change, figure, was, now), interval in zip(found, statistics.intervals(estimates, ratios), strict=True):
        if interval:
            verdict = interval.verdict(threshold_percent)
            change.figures.append(FigureChange(figure.title, figure.unit, was, now, interval, verdict))
            if verdict == "slower":
                change.verdict = "slower"


def _common_statistic(pairs: _Pairs) -> str | None:
    if any(base.from_table != new.from_table for base, new in pairs):  # nixlbench's latency is defined differently.
        return None
    cases = [case for pair in pairs for case in pair]
    return next((name for name in ("p50", "mean") if all(case.latencies_us(name) for case in cases)), None)


def _latencies_us(cases: Sequence[PooledCase], statistic: str) -> list[float]:
    """Returns, for each run, the geometric mean of the cases' latencies."""
    return list(map(geometric_mean, zip(*(case.latencies_us(statistic) for case in cases), strict=True)))


def _clues(change: Change, base: PooledCase, new: PooledCase, threshold_percent: float) -> list[str]:
    """Returns notes on what else moved, which help to tell a change in the code from one in the machine."""
    clues = []
    if (latency := change.latency) and latency.verdict == "slower":
        clues.append(f"{latency.statistic} latency was {latency.base_us:.4g} us; is {latency.new_us:.4g}")
    for figure in change.figures:
        if figure.verdict == "slower":
            clues.append(f"{figure.title} was {figure.base:.4g} {figure.unit}; is {figure.new:.4g}")
    if change.verdict in ("slower", "faster"):
        paths = [" or ".join(sorted({point.path for point in case.measured if point.path})) for case in (base, new)]
        if all(paths) and paths[0] != paths[1]:
            clues.append(f"path was {paths[0]}; is {paths[1]}")
    has_moved = abs(change.change_percent or 0) > threshold_percent
    if has_moved and abs(percent := change.reference_change_percent or 0) > 2 * threshold_percent:
        clues.append(f"reference copy {percent:+.0f}%")
    return clues
