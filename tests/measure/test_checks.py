"""Faulty backends prove that the checks can fail, and that the clock waits for delivery."""

import contextlib
import json
import re
import time

import numpy as np
import pytest

from tests.fixtures.harness import SMALL
from xferbench.core.pattern import Expectation
from xferbench.memory.dram import DramRegion, in_parts

FAULTY = "run --backend faulty --block-size 4K,8K --batch-size 4 --num-iter 20 --warmup-iter 5 --no-ceiling"


@pytest.mark.parametrize(
    ("engine", "options", "block", "offset"),
    [
        ("flip", "--op-type write", 2, 1234),
        ("flip", "--op-type read --layout scattered", 2, 1234),
        ("swap", "--op-type write", 1, 0),
        ("drop", "--op-type read", 2, 0),
        ("overrun", "--op-type write", 3, 8192),
        ("overrun", "--op-type read --layout strided", 0, 8192),
        ("lazy", "--op-type write", 0, 0),
        ("once", "--op-type write --cache hot", 0, 0),
    ],
)
def test_a_wrong_transfer_fails_the_run_and_earlier_points_survive(cli, plugins, engine, options, block, offset):
    outcome = cli(FAULTY, "--engine", engine, options, *SMALL, env=plugins)
    assert outcome.status == 1
    found = re.search(r"block (\d+) .* offset (\d+): expected 0x(..), found 0x(..)", outcome.error)
    assert (int(found[1]), int(found[2])) == (block, offset)
    assert found[3] != found[4]
    good, bad = outcome.points
    assert (outcome.result["status"], good["status"], good["verified"]) == ("failed", "ok", True)
    assert (bad["status"], bad["verified"], bad["bandwidth_gb_s"]) == ("failed", False, None)
    assert (bad["mismatch"]["block"], bad["mismatch"]["stray"]) == (block, engine == "overrun")


@pytest.mark.parametrize("data_format", ["json", "csv"])
def test_a_failure_exits_1_in_every_format_and_stdout_stays_whole(cli, plugins, data_format):
    outcome = cli(FAULTY, "--engine raise --format", data_format, *SMALL, env=plugins)
    assert outcome.status == 1
    assert "the wire fell out" in outcome.error
    if data_format == "json":
        assert json.loads(outcome.stdout) == outcome.result
    else:
        assert len(outcome.stdout.splitlines()) == 3


@pytest.mark.system
def test_a_backend_that_blocks_for_ever_ends_with_phase_size_and_batch(cli, plugins):
    running = cli.start(FAULTY, "--engine block --timeout 2", *SMALL, env=plugins)
    outcome = running.finish(limit_s=30)
    assert outcome.status == 1
    assert re.search(r"stalled.*warming up.*block 8 KiB, batch 4", outcome.error)
    assert [point["status"] for point in outcome.points] == ["ok", "failed"]
    time.sleep(0.2)
    assert not cli.survivors()


@pytest.mark.system
def test_an_import_that_holds_the_gil_past_the_timeout_is_not_taken_for_a_freeze(cli, plugins):
    cli(
        FAULTY, "--engine healthy --timeout 1.5", *SMALL, env=plugins | {"FAULTY_HOLDS_THE_GIL_S": "3"}
    ).verified_points()


def test_the_clock_runs_until_a_late_delivery(cli, plugins):
    options = "run --backend faulty --engine late --block-size 8K --op-type write --num-iter 3 --warmup-iter 0"
    (point,) = cli(options, *SMALL, env=plugins).verified_points()
    assert point["seconds"] >= 3 * 0.05
    assert point["latency_us"]["p50"] >= 50_000 > point["phases_us"]["post"]["p50"]


def test_a_step_in_the_rate_marks_the_point_unstable(cli, plugins):
    options = "run --backend faulty --engine step --block-size 8K --op-type write --duration 0.25 --no-ceiling"
    (point,) = cli(options, *SMALL, env=plugins).verified_points()
    assert point["seconds"] >= 0.25
    assert any("unstable" in warning for warning in point["warnings"])


def test_a_stall_shows_in_the_worst_window_and_the_longest_latency(cli, plugins):
    options = "run --backend faulty --engine stall --block-size 8K --op-type write --no-ceiling --total-buffer-size 4M"
    (soak,) = cli(options, "--duration 0.5", env=plugins).verified_points()
    assert soak["worst_window_gb_s"] < 0.8 * soak["bandwidth_gb_s"]
    (fixed,) = cli(options, "--num-iter 110 --warmup-iter 0", env=plugins).verified_points()
    assert fixed["latency_us"]["max"] >= 100_000 > fixed["latency_us"]["p50"]


def test_a_long_stretch_is_checked_in_parts_that_leave_no_byte_out(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 2})
    offset, size_bytes = 4099, (25 << 20) + 5
    parts = in_parts(lambda start, length: (start, start + length), offset, size_bytes)
    assert [start for start, _ in parts] == [offset, parts[0][1], parts[1][1]]
    assert parts[2][1] == offset + size_bytes

    block = np.array([offset], np.uint64)
    expectation = Expectation(block, block, size_bytes, seed=7, poison=0xA5)
    with contextlib.closing(DramRegion.allocate(26 << 20)) as region:
        region.poison(0, region.size_bytes, 0xA5)
        region.fill(offset, size_bytes, 7)
        assert region.check(0, region.size_bytes, expectation) is None
        # Last first, and left wrong, so that each must be reported ahead of those in later parts.
        for place in reversed([place for start, end in parts for place in (start, end - 1)]):
            region.view()[place] ^= 1
            assert region.check(offset, size_bytes, expectation).offset == place


def test_a_python_backends_error_is_named_in_ping_pong(cli, plugins):
    outcome = cli("run --backend faulty --engine raise --traffic ping-pong --block-size 8K --cache hot", env=plugins)
    assert "the wire fell out" in outcome.error
