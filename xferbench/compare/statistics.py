"""Whether two sets of speeds differ by more than noise and a threshold. It sees numbers only."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

Runs = Sequence[Sequence[float]]
"""The repeats of each run, as speeds: higher is better."""
BaseAndNew = tuple[Runs, Runs]

FEWEST_REPEATS = 3
ERROR_RATE = 0.05
# The repeats of a run share a process and a few seconds of the machine's life, so a whole run sits high or low.
# That shift is taken to have this share of the repeats' standard deviation, unless several runs show more.
RUN_SHIFT = 0.5
# The whole machine also drifts, over minutes. Two runs cannot show by how much, so where the share of the ceiling
# is there to find a slower path, the speed's shift gets this on top, divided by the number of runs less one.
MACHINE_DRIFT = 1.0
_SHARE_ERROR_PART = 0.8  # of a point's error rate; the speed has the rest
_JOINT_ERROR_RATE = 0.02  # the part of ERROR_RATE that goes to all points' shares together
_MOST_DISTURBED = 2  # repeats that a run's shares leave out
_LEAST_VARIANCE = 1e-18  # of the mean squared; rounded figures can repeat exactly


@dataclass(frozen=True)
class Judgement:
    verdict: Literal["faster", "slower", "same", "unclear"]
    margin: float  # half the 95% interval of the change, as a share of the base


@dataclass(frozen=True)
class _Estimate:
    mean: float
    run_count: int
    variance: float  # of the mean, as far as the repeats show it
    freedom: int  # of that variance
    further_shift: float  # what the runs' means vary beyond it: a variance, as a share of the mean squared


def mean_speed(runs: Runs) -> float:
    """Each run weighs the same, since runs differ more than repeats do."""
    return sum(sum(run) / len(run) for run in runs) / len(runs)


def undisturbed_shares(speeds: Sequence[float], ceilings: Sequence[float]) -> list[float]:
    """One run's speeds over their ceilings, less the repeats in which other load held the two down most."""
    ranked = sorted(zip(speeds, ceilings, strict=True), key=math.prod, reverse=True)
    return [speed / ceiling for speed, ceiling in ranked[: max(FEWEST_REPEATS, len(ranked) - _MOST_DISTURBED)]]


def judge(pairs: Sequence[BaseAndNew], threshold: float, shares: Sequence[BaseAndNew | None] = ()) -> list[Judgement]:
    """For each pair, with at least FEWEST_REPEATS on each side. All of one comparison's pairs go in one call.

    `shares` has the same pairs' `undisturbed_shares`, or None for those without.
    """
    if not pairs:
        return []
    from scipy import stats

    shares = shares or [None] * len(pairs)
    speeds = [
        _estimates(pair, RUN_SHIFT + (MACHINE_DRIFT / (sum(map(len, pair)) - 1) if share else 0))
        for pair, share in zip(pairs, shares, strict=True)
    ]
    p_slower, p_faster = _chances(speeds, threshold)
    same = np.minimum(p_slower, p_faster) > 1 - ERROR_RATE
    moved_together, point_error_rate = (False, False), ERROR_RATE
    if known := {index: share for index, share in enumerate(shares) if share}:
        p_shares = _chances([_estimates(share, RUN_SHIFT) for share in known.values()], threshold)
        for p_speed, p_share in zip((p_slower, p_faster), p_shares, strict=True):
            p_speed[list(known)] = _either(p_speed[list(known)], p_share)
        moved_together = _moved_together(list(known.values()), threshold)
        point_error_rate -= _JOINT_ERROR_RATE
    # Once the points are shown to have moved together, each needs no allowance for their number.
    slower, faster = (
        (stats.false_discovery_control(p) < point_error_rate) | (together & (p < ERROR_RATE))
        for p, together in zip((p_slower, p_faster), moved_together, strict=True)
    )
    _, error, freedom = np.array([_gap(base, new, new.mean / base.mean) for base, new in speeds]).T
    margins = stats.t.ppf(1 - ERROR_RATE / 2, freedom) * error
    return [
        Judgement(
            "slower" if slower[index] else "faster" if faster[index] else "same" if same[index] else "unclear",
            float(margins[index]) / base.mean,
        )
        for index, (base, _) in enumerate(speeds)
    ]


def _chances(estimates: Sequence[tuple[_Estimate, _Estimate]], threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """The p-values for a fall, and for a rise, beyond the threshold."""
    from scipy import stats

    def chance_of_less(ratio: float) -> np.ndarray:
        gap, error, freedom = np.array([_gap(base, new, ratio) for base, new in estimates]).T
        return np.asarray(stats.t.cdf(gap / error, freedom))

    return chance_of_less(1 - threshold), 1 - chance_of_less(1 + threshold)


def _moved_together(pairs: Sequence[BaseAndNew], threshold: float) -> tuple[bool, bool]:
    """Whether the mean change is a fall, or a rise, beyond the threshold.

    The noise of the repeats averages out over the points. A run's shift does not: it may be common to them all.
    """
    from scipy import stats

    estimates = [_estimates(pair, RUN_SHIFT, len(pairs)) for pair in pairs]
    base_means = np.array([base.mean for base, _ in estimates])

    def chance_of_less(ratio: float) -> float:
        gap, error, freedom = np.array([_gap(base, new, ratio) for base, new in estimates]).T
        typical_error = np.sqrt(np.mean((error / base_means) ** 2))
        return float(stats.t.cdf(np.mean(gap / base_means) / typical_error, freedom.sum()))

    return chance_of_less(1 - threshold) < _JOINT_ERROR_RATE, chance_of_less(1 + threshold) > 1 - _JOINT_ERROR_RATE


def _either(p_speed: np.ndarray, p_share: np.ndarray) -> np.ndarray:
    """A weighted Bonferroni test. It counts only if the speed itself is past the threshold: then its p is under 1/2."""
    least = np.minimum(p_speed / (1 - _SHARE_ERROR_PART), p_share / _SHARE_ERROR_PART)
    return np.where(p_speed < 0.5, np.minimum(least, 1), 1)


def _estimates(pair: BaseAndNew, run_shift: float, averaged_points: int = 1) -> tuple[_Estimate, _Estimate]:
    return _estimate(pair[0], run_shift, averaged_points), _estimate(pair[1], run_shift, averaged_points)


def _estimate(runs: Runs, run_shift: float, averaged_points: int) -> _Estimate:
    mean, run_count = mean_speed(runs), len(runs)
    run_means = [sum(run) / len(run) for run in runs]
    freedom = sum(map(len, runs)) - run_count
    repeat_variance = sum(map(_squares, runs, run_means)) / max(freedom, 1)
    run_variance = repeat_variance * sum(1 / len(run) / averaged_points + run_shift**2 for run in runs) / run_count
    seen_run_variance = _squares(run_means, mean) / max(run_count - 1, 1)
    return _Estimate(
        mean=mean,
        run_count=run_count,
        variance=max(run_variance / run_count, _LEAST_VARIANCE * mean**2),
        freedom=freedom or run_count - 1,
        further_shift=max(0.0, seen_run_variance - run_variance) / mean**2,
    )


def _squares(values: Sequence[float], centre: float) -> float:
    return sum((value - centre) ** 2 for value in values)


def _gap(base: _Estimate, new: _Estimate, ratio: float) -> tuple[float, float, float]:
    """new - ratio * base, its standard error, and the Welch-Satterthwaite degrees of freedom."""
    parts = [(new.variance, new.freedom), (ratio**2 * base.variance, base.freedom)]
    if run_freedom := base.run_count + new.run_count - 2:
        # Pooled, since a lone new run shifts as much as the base's runs are seen to.
        shift = sum(side.further_shift * (side.run_count - 1) for side in (base, new)) / run_freedom
        parts.append((shift * (new.mean**2 / new.run_count + (ratio * base.mean) ** 2 / base.run_count), run_freedom))
    total = sum(variance for variance, _ in parts)
    return new.mean - ratio * base.mean, math.sqrt(total), 1 / sum((part / total) ** 2 / n for part, n in parts)
