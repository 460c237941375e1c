import math

import numpy as np
import pytest
from scipy import stats

from xferbench.compare import statistics
from xferbench.compare.statistics import judge


def runs(random, mean, count=1, repeats=5, noise=0.04, shift=0.02):
    return [list(mean * random.normal(random.normal(1, shift), noise, repeats)) for _ in range(count)]


def slower_points(pairs, threshold=0.05):
    return [index for index, each in enumerate(judge(pairs, threshold)) if each.verdict == "slower"]


def test_without_a_shift_between_runs_the_margin_is_welchs(monkeypatch):
    monkeypatch.setattr(statistics, "RUN_SHIFT", 0)
    base, new = [9.0, 10.5, 10.0, 10.5], [9.9, 10.2, 9.7, 10.1, 10.1]
    interval = stats.ttest_ind(new, base, equal_var=False).confidence_interval()
    assert judge([([base], [new])], 0.05)[0].margin == pytest.approx(interval.high / 10)


def test_many_points_raise_no_more_false_alarms_than_the_error_rate():
    random = np.random.default_rng(1)
    sweeps = [[(runs(random, 10), runs(random, 10)) for _ in range(40)] for _ in range(100)]
    assert sum(bool(slower_points(pairs, threshold=0)) for pairs in sweeps) <= 7


def test_one_slow_point_is_found_among_many():
    random = np.random.default_rng(2)
    means = [7 if index == 17 else 10 for index in range(120)]
    assert slower_points([(runs(random, 10, noise=0.02), runs(random, each, noise=0.02)) for each in means]) == [17]


def test_runs_that_disagree_widen_the_margin_however_tight_their_repeats():
    def tight(*means):
        return [[mean * each for each in (0.999, 1, 1.001)] for mean in means]

    assert slower_points([(tight(10, 10.01, 9.99), tight(8.5))]) == [0]
    assert slower_points([(tight(8.5, 10, 11.5), tight(8.5))]) == []


def test_a_lone_run_is_no_surer_than_one_of_the_other_sides():
    base = [[mean * each for each in (0.999, 1, 1.001)] for mean in (9, 11) * 10]
    assert slower_points([(base, base[:1])]) == []


def test_figures_that_repeat_exactly_are_judged():
    judgements = judge([([[10.0] * 3], [[rate] * 3]) for rate in (7.0, 10.0, 13.0)], 0.05)
    assert [each.verdict for each in judgements] == ["slower", "same", "faster"]
    assert all(math.isfinite(each.margin) for each in judgements)


def drifting(random, share, drift=0.0, noise=0.1, ceiling_noise=0.02):
    """A run's speeds and shares, on a machine whose own speed changes from run to run and from repeat to repeat."""
    machine = 10 * random.normal(1, drift) * random.normal(1, 0.1, 5)
    speeds = share * machine * random.normal(random.normal(1, noise / 2), noise, 5)
    return [list(speeds)], [statistics.undisturbed_shares(speeds, machine * random.normal(1, ceiling_noise, 5))]


def alarms(random, share, **noises):
    """Of 100 comparisons with 30 points."""
    count = 0
    for _ in range(100):
        points = [(drifting(random, 1, **noises), drifting(random, share, **noises)) for _ in range(30)]
        speeds, shares = ([(base[part], new[part]) for base, new in points] for part in (0, 1))
        count += any(each.verdict == "slower" for each in judge(speeds, 0.05, shares))
    return count


@pytest.mark.parametrize("noises", [{"drift": 0.15, "noise": 0.02}, {"ceiling_noise": 0}, {"ceiling_noise": 0.1}])
def test_shares_raise_no_more_false_alarms_than_the_error_rate(noises):
    assert alarms(np.random.default_rng(3), 1, **noises) <= 5


def test_shares_find_a_slower_path_on_a_drifting_machine():
    assert alarms(np.random.default_rng(4), 0.7, drift=0.15, noise=0.02) == 100


def test_points_that_are_unclear_alone_are_slower_if_all_fell_together():
    base, fallen, level = ([[mean * each for each in (0.9, 1, 1.1)]] for mean in (1, 0.7, 1))

    def verdicts(pairs):
        return {each.verdict for each in judge(pairs, 0.05, shares=pairs)}

    assert verdicts([(base, fallen)] * 30) == {"slower"}
    assert verdicts([(base, fallen)] * 10 + [(base, level)] * 20) == {"unclear"}
    assert verdicts([(fallen, base)] * 30) == {"faster"}


def test_shares_leave_out_the_two_most_disturbed_repeats_but_keep_three():
    speeds, ceilings = [8, 2, 8, 8, 9], [10, 10, 3, 10, 10]
    assert statistics.undisturbed_shares(speeds, ceilings) == [0.9, 0.8, 0.8]
    assert statistics.undisturbed_shares(speeds[:3], ceilings[:3]) == [0.8, 8 / 3, 0.2]
