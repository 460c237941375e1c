"""Whether two sets of speeds differ by more than noise and a threshold. It sees numbers only."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

Runs = Sequence[Sequence[float]]
"""The repeats of each run, as speeds: higher is better."""

FEWEST_REPEATS = 3
ERROR_RATE = 0.05
# The repeats of a run share a process and a few seconds of the machine's life, so a whole run sits high or low.
# That shift is taken to have this share of the repeats' standard deviation, unless several runs show more.
RUN_SHIFT = 0.5
_LEAST_ERROR = 1e-9  # of the mean; rounded figures can repeat exactly


@dataclass(frozen=True)
class Judgement:
    verdict: Literal["faster", "slower", "same", "unclear"]
    margin: float  # half the 95% interval of the change, as a share of the base


@dataclass(frozen=True)
class _Estimate:
    mean: float
    variances: list[tuple[float, int]]  # independent parts of the mean's variance, with their degrees of freedom


def mean_speed(runs: Runs) -> float:
    """Each run weighs the same, since runs differ more than repeats do."""
    return sum(sum(run) / len(run) for run in runs) / len(runs)


def judge(pairs: Sequence[tuple[Runs, Runs]], threshold: float) -> list[Judgement]:
    """For each (base, new), with at least FEWEST_REPEATS on each side. All of one comparison's pairs go in one call."""
    if not pairs:
        return []
    from scipy import stats

    estimates = [(_estimate(base), _estimate(new)) for base, new in pairs]

    def chance_of_less(ratio: float) -> np.ndarray:
        gap, error, freedom = np.array([_gap(base, new, ratio) for base, new in estimates]).T
        return np.asarray(stats.t.cdf(gap / error, freedom))

    p_slower, p_faster = chance_of_less(1 - threshold), 1 - chance_of_less(1 + threshold)
    slower, faster = (stats.false_discovery_control(p) < ERROR_RATE for p in (p_slower, p_faster))
    same = np.minimum(p_slower, p_faster) > 1 - ERROR_RATE
    _, error, freedom = np.array([_gap(base, new, new.mean / base.mean) for base, new in estimates]).T
    margins = stats.t.ppf(1 - ERROR_RATE / 2, freedom) * error
    return [
        Judgement(
            "slower" if slower[index] else "faster" if faster[index] else "same" if same[index] else "unclear",
            float(margins[index]) / base.mean,
        )
        for index, (base, _) in enumerate(estimates)
    ]


def _estimate(runs: Runs) -> _Estimate:
    mean, run_count = mean_speed(runs), len(runs)
    run_means = [sum(run) / len(run) for run in runs]
    variances = []
    from_repeats = 0.0
    if freedom := sum(map(len, runs)) - run_count:
        repeat_variance = sum(_squares(run, centre) for run, centre in zip(runs, run_means, strict=True)) / freedom
        from_repeats = repeat_variance * sum(1 / len(run) + RUN_SHIFT**2 for run in runs) / run_count**2
        variances.append((from_repeats, freedom))
    if run_count > 1:
        from_runs = _squares(run_means, mean) / (run_count - 1) / run_count
        variances.append((max(0.0, from_runs - from_repeats), run_count - 1))
    return _Estimate(mean, [(max(variance, (_LEAST_ERROR * mean) ** 2), freedom) for variance, freedom in variances])


def _squares(values: Sequence[float], centre: float) -> float:
    return sum((value - centre) ** 2 for value in values)


def _gap(base: _Estimate, new: _Estimate, ratio: float) -> tuple[float, float, float]:
    """new - ratio * base, its standard error, and the Welch-Satterthwaite degrees of freedom."""
    parts = new.variances + [(ratio**2 * variance, freedom) for variance, freedom in base.variances]
    total = sum(variance for variance, _ in parts)
    return new.mean - ratio * base.mean, math.sqrt(total), 1 / sum((part / total) ** 2 / n for part, n in parts)
