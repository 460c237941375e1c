"""What a sweep keeps when one repeat of a point goes wrong."""

import pytest

import xferbench
from xferbench import interrupts
from xferbench.errors import RunError, Unavailable, UsageError
from xferbench.measure import passes
from xferbench.measure.point import Measurement
from xferbench.system import limits
from xferbench.system.facts import THROTTLED_BY_CPU_QUOTA

POINT = {"backend": "shm", "op_type": "write", "target_seg_type": "dram", "total_buffer_size": "4M", "block_size": "4K"}
SWEEP = xferbench.Sweep(num_iter=5, warmup_iter=1, repeats=2, no_ceiling=True, **POINT)


def raise_in_repeat(monkeypatch, number, error):
    calls, repeat = [], Measurement.repeat

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) == number:
            raise error
        repeat(*arguments)

    monkeypatch.setattr(Measurement, "repeat", failing)


@pytest.mark.parametrize(("error", "status"), [(RunError("it broke"), "failed"), (Unavailable("it broke", ""), "ok")])
def test_earlier_repeats_outlast_a_later_one_that_cannot_finish(monkeypatch, error, status):
    raise_in_repeat(monkeypatch, 2, error)
    (point,) = xferbench.run(SWEEP).points
    assert (point.status, point.transfers, len(point.repeats_gb_s)) == (status, 5, 1)
    assert "it broke" in (point.reason or point.warnings[-1])


@pytest.mark.parametrize("earlier", [None, "", "precious"])
def test_a_run_that_is_refused_late_leaves_its_output_as_it_was(monkeypatch, tmp_path, earlier):
    path = tmp_path / "result.json"
    if earlier is not None:
        path.write_text(earlier)
    raise_in_repeat(monkeypatch, 1, UsageError("refused"))
    with pytest.raises(UsageError, match="refused"):
        xferbench.run(SWEEP, output=path)
    assert (path.read_text() if path.exists() else None) == earlier


@pytest.mark.parametrize(("suspensions", "counts"), [(1, True), (2, False)])
def test_a_point_that_was_timed_across_a_suspension_is_measured_again_once(monkeypatch, suspensions, counts):
    answers = [True] * suspensions
    monkeypatch.setattr(interrupts, "resumed_since", lambda _: bool(answers and answers.pop()))
    (point,) = xferbench.run(xferbench.Sweep(num_iter=5, warmup_iter=1, repeats=1, no_ceiling=True, **POINT)).points
    assert (point.transfers, answers) == (5, [])
    assert (interrupts.SUSPENSION_WARNING in point.warnings) != counts and (counts or point.unstable)


@pytest.mark.parametrize("length", [{"num_iter": 5, "repeats": 2}, {"duration": 0.3}])
def test_throttling_early_in_a_point_is_not_forgotten(monkeypatch, length):
    monkeypatch.setattr(passes, "_SOAK_WINDOWS_PER_CHECK", 1)
    periods = iter([0])
    monkeypatch.setattr(limits, "throttled_periods", lambda: next(periods, 1))
    (point,) = xferbench.run(xferbench.Sweep(no_ceiling=True, **length, **POINT)).points
    assert point.placement["initiator"].throttled == [THROTTLED_BY_CPU_QUOTA]
