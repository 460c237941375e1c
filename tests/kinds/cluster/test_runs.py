"""Real members on this machine, over loopback."""

import os
import signal
from collections import Counter

import pytest

from benchmarks.cluster_simulation import stocks_of
from tests.fixtures.cluster_members import start
from tests.fixtures.harness import wait_until
from xferbench.sweep.options import Sweep
from xferbench.sweep.study import SweepStudy

# Nothing is slow at this tolerance, however loaded the machine is.


@pytest.mark.system
@pytest.mark.timeout(300)
def test_three_hosts_measure_their_gpus_and_each_other(cli, fake_gpu):
    coordinator, *others = start(cli, 3, env=fake_gpu)
    result = coordinator.finish(240).result
    assert [sum(point["verified"] for point in points) for points in result["checks"].values()] == [15] * 3
    pairs = {(p["initiator_host"], p["target_host"], p["backend"], p["target_seg"]) for p in result["points"]}
    assert (len(pairs), {pair[2:] for pair in pairs}) == (6, {("tcp", "vram")})
    assert [other.finish().status for other in others] == [0, 0]
    assert not cli.survivors()


@pytest.mark.gpu
@pytest.mark.free_gpu
@pytest.mark.timeout(300)
def test_three_members_share_a_real_gpu(cli):
    """The members take turns to check it."""
    first_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    options = "--backend tcp --tolerance 99 --total-buffer-size 256M -o result.json"
    coordinator, *others = start(cli, 3, basis=options, env=first_gpu)
    outcome = coordinator.finish(280)
    assert [suspect["evidence"] for suspect in outcome.result["suspects"]] == []
    # A host that shares its memory with other machines may leave the card's link in doubt, but nothing else.
    assert outcome.status == 0 or (outcome.status == 3 and "where healthy is" in outcome.stdout), outcome.stdout
    assert "another pro" not in outcome.stdout
    assert all(point["verified"] for point in outcome.points)
    ways = Counter(
        (p["backend"], p["initiator_seg"], p["target_seg"]) for p in outcome.points if p["stage"] == "survey"
    )
    assert ways == {("tcp", "vram", "vram"): 6 * 2}
    assert [points[1]["verified"] for points in outcome.result["checks"].values()] == [True] * 3
    assert [other.finish().status for other in others] == [0, 0]
    assert not cli.survivors()


@pytest.mark.long
def test_members_that_hear_of_ctrl_c_before_the_coordinator_are_no_suspects(cli):
    coordinator, *others = start(cli, 3, "--repeats 20")
    wait_until(coordinator.output.exists, "the first points", 60)
    for other in others:
        other.process.send_signal(signal.SIGINT)
    outcome = coordinator.finish()
    assert (outcome.status, outcome.result["suspects"]) == (130, [])


@pytest.mark.long
def test_a_host_with_other_options_is_refused_and_named(cli):
    coordinator, _, odd = start(cli, 3, last="--batch-size 2")
    assert "need the same --batch-size" in odd.finish().error
    (suspect,) = coordinator.finish().result["suspects"]
    assert suspect["kind"] == "unreachable" and "need the same --batch-size" in suspect["evidence"]


@pytest.mark.long
@pytest.mark.parametrize(("number", "cause"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "frozen")])
def test_the_others_finish_without_a_member_that_is_lost_mid_run(cli, number, cause):
    coordinator, _, _, victim = start(cli, 4, "--timeout 5 --num-iter 200")
    wait_until(coordinator.output.exists, "the first points", 60)
    os.kill(victim.process.pid, number)
    outcome = coordinator.finish()
    (suspect,) = outcome.result["suspects"]
    assert (outcome.status, suspect["kind"], suspect["host"][-2:]) == (1, "unreachable", "#3")
    assert cause in suspect["evidence"]
    assert sum(suspect["host"] not in (p["initiator_host"], p["target_host"]) for p in outcome.points) == 6


@pytest.mark.long
@pytest.mark.timeout(300)
def test_64_members_finish(cli):
    outcome = start(cli, 64, "--timeout 90")[0].finish(280)
    assert len({point["initiator_host"] for point in outcome.verified_points()}) == 64


@pytest.mark.parametrize(("machine", "device"), [("node0", 3), ("another", 2)])
def test_between_machines_a_gpu_meets_its_namesake(machine, device):
    near, far = (host_inventory.host for host_inventory in stocks_of(2, 0, gpus=4).values())
    far.machine = machine
    sweep = Sweep(backend="tcp", initiator_seg_type="vram", target_seg_type="vram", initiator_device=2)
    assert {case.flows[0].target_device for case in SweepStudy(sweep).cases((near, far))} == {device}
