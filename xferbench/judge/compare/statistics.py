"""Computes confidence intervals for NEW's speed relative to BASE's, from plain numbers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import NamedTuple

from xferbench import packages

Runs = Sequence[Sequence[float]]
"""It holds the repeats of each run as speeds, so higher is better."""


class Drift(NamedTuple):
    point: float
    series: float  # This is the drift of the mean of many points.


FEWEST_REPEATS = 3
FEWEST_ALIKE = 6
# This is the one-sided chance that any interval of a family is wrong. Rates and latencies, of points and of series,
# are four families.
ERROR_RATE = 0.025
# The repeats of a run share a process and the same few seconds, so a whole run sits high or low.
# That shift is taken to have this share of the repeats' standard deviation, unless several runs show more.
RUN_SHIFT = 0.5
# One stalled repeat makes any standard deviation huge, so no interval goes further than this past all that was seen.
_BEYOND_EXTREMES = math.log(1.5)
_BEYOND_LATENCIES = math.log(5)  # Latencies get a wider bound, since a run gives only one.
_LEAST_RUN_FREEDOM = 4  # These degrees of freedom take six runs, counting both sides.
_LONE_LATENCY_ERROR = 0.1
_TICK_US = 0.01  # The shortest latencies come in steps of the clock, and can repeat exactly.
# For normal noise, these are the ratio of standard to median absolute deviation, and the latter's efficiency.
_PER_MEDIAN_DEVIATION, _MEDIAN_EFFICIENCY = 1.4826, 0.37
_LEAST_ALIKE_ERROR = 0.005
# Drift is the standard deviation of log speed between runs, beyond what windows show. docs/compare.md has the data.
LINK_DRIFT = Drift(point=0.10, series=0.07)
HOST_DRIFT = Drift(point=0.27, series=0.20)  # Other programs and virtual machines share the CPUs and DRAM.
LATENCY_DRIFT = 0.25  # A latency drifts by this much on top of the rate's drift.
# A change by this factor counts whatever the noise.
RATE_COLLAPSE = 9.0
TIME_COLLAPSE = 30.0


@dataclass(frozen=True)
class Estimate:
    """An estimate of the logarithm of NEW's speed over BASE's, with its standard error and degrees of freedom."""

    centre: float
    error: float
    freedom: float
    lowest: float = -math.inf
    highest: float = math.inf


@dataclass(frozen=True)
class Interval:
    """A change in speed with its confidence interval, all in percent."""

    change: float
    low: float
    high: float

    def verdict(self, threshold_percent: float) -> str:
        if self.high < -threshold_percent:
            return "slower"
        if self.low > threshold_percent:
            return "faster"
        return "same" if -threshold_percent <= self.low and self.high <= threshold_percent else "unclear"

    def detectable_loss(self, threshold_percent: float) -> float:
        """Returns the smallest loss of speed, in percent, that would be judged slower at this level of noise."""
        return 100 - (100 - threshold_percent) * (100 + self.change) / max(100 + self.high, 1e-300)

    def margin(self, threshold_percent: float) -> float:
        """Returns a symmetric margin, such that the change plus or minus it gives the same verdict as the interval."""
        down, up = self.change - self.low, self.high - self.change
        margins = {"slower": up, "faster": down, "same": min(down, up), "unclear": max(down, up)}
        return margins[self.verdict(threshold_percent)]


def estimate(points: Sequence[tuple[Runs, Runs]]) -> Estimate:
    """Estimates the geometric mean change of `points` from their repeats, of which it needs FEWEST_REPEATS.

    Each point is a pair of BASE's and NEW's runs, and all points come from the same runs.
    """
    logs = [[[list(map(math.log, run)) for run in runs] for runs in point] for point in points]
    before, after = (averaged(side, fmean) for side in zip(*logs, strict=True))
    means = [list(map(fmean, runs)) for runs in (before, after)]
    repeat_variance, freedom = _pooled_variance([*before, *after])
    # The repeats' noise averages out over the points. A run's shift does not: it is common to them all.
    point_variance = median(_pooled_variance([*base, *new])[0] for base, new in logs)
    shift_variance = RUN_SHIFT**2 * max(point_variance, repeat_variance)
    run_variance = repeat_variance * fmean(1 / len(run) for run in (*before, *after)) + shift_variance
    seen_variance, run_freedom = _pooled_variance(means)
    if seen_variance > run_variance or not freedom:
        # Satterthwaite's rule, for the part that the repeats explain and the part that only the runs show.
        explained = run_variance / seen_variance if seen_variance else 0
        freedom = 1 / (explained**2 / max(freedom, 1) + (1 - explained) ** 2 / run_freedom)
        run_variance = seen_variance
    return Estimate(
        centre=fmean(means[1]) - fmean(means[0]),
        error=math.sqrt(run_variance * (1 / len(before) + 1 / len(after))),
        freedom=freedom,
        lowest=min(map(min, after)) - max(map(max, before)) - _BEYOND_EXTREMES,
        highest=max(map(max, after)) - min(map(min, before)) + _BEYOND_EXTREMES,
    )


def estimate_from_spreads(
    base: Runs, new: Runs, spreads: Sequence[float | None], drift: float, collapse: float = RATE_COLLAPSE
) -> Estimate:
    """Estimates the change from each side's spread within a run, for any number of repeats.

    A repeat's windows are close in time, so their spread does not average out within it. If no spread is known,
    only a change by more than the factor `collapse` shows.
    """
    logs = [[list(map(math.log, run)) for run in runs] for runs in (base, new)]
    means = [list(map(fmean, runs)) for runs in logs]
    seen_variance, run_freedom = _pooled_variance(means)
    repeat_variance, _ = _pooled_variance([*logs[0], *logs[1]])
    known = [spread for spread in spreads if spread is not None]
    variance = 0.0
    for runs, spread in zip(logs, spreads, strict=True):
        spread = max(known, default=math.inf) if spread is None else spread
        expected = max(spread**2, repeat_variance) * fmean(1 / len(run) for run in runs) + drift**2
        # The more runs there are, the more their own scatter replaces what was expected.
        blended = (_LEAST_RUN_FREEDOM * expected + run_freedom * seen_variance) / (_LEAST_RUN_FREEDOM + run_freedom)
        variance += max(blended, seen_variance) / len(runs)
    centre, reach = fmean(means[1]) - fmean(means[0]), math.log(collapse)
    return Estimate(centre, math.sqrt(variance), math.inf, centre - reach, centre + reach)


def averaged(points: Sequence[Runs], mean: Callable[[Sequence[float]], float]) -> Runs:
    """Returns the `mean` over points that come from the same runs, repeat by repeat."""
    return [list(map(mean, zip(*run, strict=True))) for run in zip(*points, strict=True)]


def _pooled_variance(groups: Sequence[Sequence[float]]) -> tuple[float, float]:
    """Returns the variance within the groups, and its degrees of freedom."""
    freedom = sum(len(group) - 1 for group in groups)
    squares = sum((value - mean) ** 2 for group in groups for mean in [fmean(group)] for value in group)
    return squares / max(freedom, 1), freedom


def estimate_of_times(base_us: Sequence[float], new_us: Sequence[float], rates: Estimate) -> Estimate:
    """Estimates the change in a latency, given once a run. With too few runs, it borrows the noise of `rates`."""
    before, after = ([-math.log(time_us) for time_us in times_us] for times_us in (base_us, new_us))
    variance, freedom = _pooled_variance([before, after])
    error = math.sqrt(variance * (1 / len(before) + 1 / len(after)))
    least_error = _TICK_US / min(fmean(base_us), fmean(new_us))
    if freedom < _LEAST_RUN_FREEDOM:
        least_error, freedom = max(least_error, rates.error, _LONE_LATENCY_ERROR), rates.freedom
    centre = fmean(after) - fmean(before)
    lowest, highest = min(after) - max(before) - _BEYOND_LATENCIES, max(after) - min(before) + _BEYOND_LATENCIES
    return Estimate(centre, max(error, least_error), freedom, lowest, highest)


def estimates_among_alike(ratios: Sequence[float]) -> list[Estimate]:
    """Estimates the changes of unrepeated points that are equally noisy, taking their scatter as the noise."""
    logs = list(map(math.log, ratios))
    usual = median(logs)
    error = _PER_MEDIAN_DEVIATION * median(abs(log - usual) for log in logs) * math.hypot(1, RUN_SHIFT)
    # A change that all points share may be drift, so it widens the error.
    error = max(math.hypot(error, min(abs(usual), LINK_DRIFT.series)), _LEAST_ALIKE_ERROR)
    return [Estimate(log, error, _MEDIAN_EFFICIENCY * len(logs)) for log in logs]


def intervals(estimates: Sequence[Sequence[Estimate]], ratios: Sequence[float]) -> list[Interval | None]:
    """Returns the narrowest interval from each list of estimates, or None where there is nothing to judge by.

    The intervals hold all at once (Bonferroni). Each is widened to contain its ratio of the reported figures.
    """
    confidence = 1 - ERROR_RATE / max(len(estimates), 1)
    found: list[Interval | None] = []
    for choices, ratio in zip(estimates, ratios, strict=True):
        ends = [_ends(choice, confidence) for choice in choices]
        low, high = map(math.exp, min(ends, key=lambda pair: pair[1] - pair[0]))
        interval = Interval(*(100 * (value - 1) for value in (ratio, min(low, ratio), max(high, ratio))))
        knows_noise = any(math.isfinite(choice.error) for choice in choices)
        found.append(interval if knows_noise or interval.verdict(0) != "unclear" else None)
    return found


def _ends(estimate: Estimate, confidence: float) -> tuple[float, float]:
    packages.require("scipy", "comparing runs")
    from scipy.special import ndtri, stdtrit

    quantile = stdtrit(estimate.freedom, confidence) if math.isfinite(estimate.freedom) else ndtri(confidence)
    reach = estimate.error * float(quantile)
    return max(estimate.centre - reach, estimate.lowest), min(estimate.centre + reach, estimate.highest)
