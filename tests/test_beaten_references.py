"""A reference that is slower than its point is timed again, and is no ceiling if it stays slower."""

import itertools

import pytest

from xferbench import Sweep, run
from xferbench.measure import ceiling

ONE_POINT = {"op_type": "write", "block_size": "64K", "total_buffer_size": "4M", "measure_time": 0.004}


@pytest.mark.parametrize(("slow_timings", "expected_gb_s"), [(1, 1e6), (2, None)])
def test_a_beaten_copy_gets_a_second_chance(monkeypatch, slow_timings, expected_gb_s):
    monkeypatch.setattr(ceiling.cpu_copy, "candidates", lambda _: ["memcpy"])
    rates_gb_s = itertools.chain([1e-9] * slow_timings, itertools.repeat(1e6))
    monkeypatch.setattr(ceiling, "brief_rate_gb_s", lambda *_: next(rates_gb_s))
    (point,) = run(Sweep(backend="tcp", **ONE_POINT)).points
    assert (point.ceiling_gb_s, point.ceiling_is_own) == (expected_gb_s, False)


def test_a_plain_copy_is_its_own_ceiling():
    (point,) = run(Sweep(backend="shm", **ONE_POINT)).points
    assert point.ceiling_is_own
    assert point.ceiling_gb_s >= point.bandwidth_gb_s * 0.999
