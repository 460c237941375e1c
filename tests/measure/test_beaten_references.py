"""A reference that is slower than its point is timed again, and is left out if it stays slower."""

import itertools
from types import SimpleNamespace

import pytest

from xferbench import Sweep, run
from xferbench.kinds.kv.point import KvPoint
from xferbench.kinds.kv.study import KvCase
from xferbench.measure import reference_copy
from xferbench.measure.calibration import brief_rate_gb_s
from xferbench.results.model import SweepPoint

ONE_POINT = {"op_type": "write", "block_size": "64K", "total_buffer_size": "4M", "measure_time": 0.004}


@pytest.mark.parametrize(("slow_timings", "expected_gb_s"), [(1, 1e6), (2, None)])
def test_a_beaten_copy_gets_a_second_chance(monkeypatch, slow_timings, expected_gb_s):
    monkeypatch.setattr(reference_copy.cpu_copy, "candidates", lambda _: ["memcpy"])
    rates_gb_s = itertools.chain([1e-9] * slow_timings, itertools.repeat(1e6))
    monkeypatch.setattr(reference_copy, "brief_rate_gb_s", lambda *_: next(rates_gb_s))
    (point,) = run(Sweep(backend="tcp", **ONE_POINT)).points
    assert (point.ceiling_gb_s, point.ceiling_is_own) == (expected_gb_s, False)


def test_a_plain_copy_is_its_own_reference():
    (point,) = run(Sweep(backend="shm", **ONE_POINT)).points
    assert point.ceiling_is_own
    assert point.ceiling_gb_s >= point.bandwidth_gb_s * 0.999


@pytest.mark.parametrize(("one_piece_gb_s", "shown_gb_s"), [(3.0, 3.0), (1.0, None)])
def test_one_piece_is_shown_only_if_pages_do_not_beat_it(one_piece_gb_s, shown_gb_s):
    case = {"backend": "shm", "op": "write", "initiator_seg": "dram", "target_seg": "dram", "block_bytes": 1}
    point = KvPoint(**case, batch=8, model="tiny", tokens=1, page_size=1, kv_dtype="bf16", bandwidth_gb_s=2.0)
    KvCase.add_reference(None, point, SweepPoint(**case, batch=1, bandwidth_gb_s=one_piece_gb_s))
    assert point.one_piece_gb_s == shown_gb_s


def test_a_trial_ends_early_only_if_it_is_far_behind():
    def bursts_against(to_beat_gb_s):
        def run_at_1_gb_s(counts):
            bursts.append(counts)
            return [SimpleNamespace(started_ns=0, ended_ns=1000 * counts[0])]

        bursts, lanes = [], [SimpleNamespace(op="write", bytes_per_turn=1000)]
        pair = SimpleNamespace(case=SimpleNamespace(depth=1), lanes=lanes, run=run_at_1_gb_s)
        assert brief_rate_gb_s(pair, 1e-3, to_beat_gb_s) == pytest.approx(1)
        return len(bursts)

    assert bursts_against(0) == bursts_against(1.1) > bursts_against(2)
