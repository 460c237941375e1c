"""A long run of any kind saves what it has verified as it goes."""

import signal
import sys

import pytest

import xferbench
from tests.fixtures.etcd import running_etcd
from tests.fixtures.harness import wait_until
from tests.fixtures.rank_harness import free_port
from xferbench.errors import PeerLost
from xferbench.measure import passes
from xferbench.measure.case_loop import CaseLoop
from xferbench.measure.pair import Pair
from xferbench.results.observer import Observer

SHORT_PARTS = (
    sys.executable,
    "-P",
    "-c",
    "from xferbench.__main__ import main; from xferbench.measure import passes; passes.PART_S = 0.05; main()",
)
POINT = "run --backend shm --block-size 64K --op-type write --target-seg-type dram --total-buffer-size 4M"
STREAM = (
    "kv --backend shm --op-type write --bytes-per-token 1K --tokens 64 --total-buffer-size 2M --measure-time 4ms"
    " --initiator-seg-type dram --target-seg-type dram --rate 100 --duration 600"
)
RANKS = "alltoall --ranks 2 --device cpu --method eager,torch --tokens 4 --hidden 8 --repeats 1000"
ROW = "--backend shm --max_block_size 4096 --total_buffer_size 1048576 --num_iter 2000000000"
QUICK = {"backend": "shm", "op_type": "write", "target_seg_type": "dram", "total_buffer_size": "4M"}


def saved_points(running):
    return xferbench.load(running.output).points if running.output.exists() else []


def end(cli, running, number, has_enough=bool):
    """Returns the points of a run that got the signal once it had saved enough."""
    wait_until(lambda: has_enough(saved_points(running)), "a saved point", limit_s=60)
    running.process.send_signal(number)
    assert "Traceback" not in running.finish().stderr
    result = xferbench.load(running.output)
    assert result.status == ("running" if number == signal.SIGKILL else "interrupted")
    assert result.points
    for point in result.points:
        assert (point.status, point.verified) == ("ok", True)
        assert sum("cut short" in warning for warning in point.warnings) == 1
    assert cli("report", running.output, "-o report.html").status == 0
    return result.points


@pytest.mark.system
@pytest.mark.parametrize(
    ("length", "number"),
    [
        ("--duration 600", signal.SIGKILL),
        ("--measure-time 600", signal.SIGKILL),
        ("--num-iter 1000000000", signal.SIGTERM),
    ],
)
def test_a_long_point_outlives_a_signal(cli, length, number):
    (point,) = end(cli, cli.start(POINT, length, program=SHORT_PARTS), number)
    assert point.bytes == point.transfers * 65536 > 0


@pytest.mark.system
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stream_outlives_a_signal(cli, number):
    running = cli.start(STREAM, program=SHORT_PARTS)
    (point,) = end(cli, running, number, lambda points: points and points[0].stream and points[0].stream.requests > 20)
    assert point.stream.latency_ms.samples == point.stream.requests > 20


@pytest.mark.system
def test_ranks_outlive_a_kill(cli):
    points = end(cli, cli.start(RANKS), signal.SIGKILL, lambda points: len(points) == 2)
    assert [(point.method, point.total_us > 0) for point in points] == [("eager", True), ("torch", True)]


@pytest.mark.system
def test_a_row_of_several_nixlbench_pairs_outlives_a_signal(cli):
    port = free_port()
    flags = f"nixlbench {ROW} --etcd_endpoints http://127.0.0.1:{port} --scheme onetomany --num_target_dev 2"
    with running_etcd(cli.folder, port):
        processes = [cli.start(flags, "-o rank0.json", program=SHORT_PARTS) for _ in range(3)]
        wait_until(processes[0].output.exists, "the run to start", limit_s=60)
        logs = [(cli.folder / f"command{number}.out").read_text() for number in range(3)]
        (first,) = (each for each, log in zip(processes, logs, strict=True) if "Rank 0" in log)
        (point,) = end(cli, first, signal.SIGTERM)
    assert len(point.shares) == 2 and point.shares[0].bytes == point.shares[1].bytes


def test_points_in_parts_have_their_counts_and_are_shown_once(monkeypatch):
    kept, keep, finished, observer = [], CaseLoop._save_partial, [], Observer()
    observer.finished = finished.append
    monkeypatch.setattr(CaseLoop, "_save_partial", lambda loop, point: (kept.append(point), keep(loop, point)))
    monkeypatch.setattr(passes, "PART_S", 1e-9)
    sweep = xferbench.Sweep(block_size="4K,8K", num_iter=5, warmup_iter=1, repeats=2, no_ceiling=True, **QUICK)
    result = xferbench.run(sweep, observer=observer)
    assert finished == result.points
    assert [(each.transfers, each.latency_us.samples, each.verified) for each in finished] == [(10, 10, True)] * 2
    assert not any("cut short" in warning for each in finished for warning in each.warnings)
    assert sorted({point.transfers for point in kept}) == list(range(1, 11))


def test_a_verified_point_outlives_a_target_that_is_lost_in_the_look_for_other_programs(monkeypatch):
    def lose_the_target(pair, is_urgent):
        pair.enter("looking for other programs")
        raise PeerLost("the target died")

    monkeypatch.setattr(Pair, "sample_gpus", lose_the_target)
    result = xferbench.run(xferbench.Sweep(block_size="4K,8K", num_iter=5, **QUICK))
    assert [(each.status, each.verified, each.transfers) for each in result.points] == [("ok", True, 5)]
    assert result.status == "failed" and "the target died (looking for other programs" in result.error
