"""Runs that are ended from outside, or that outgrow a message or a limit. The members are real."""

import json
import os
import signal
import time

import pytest
from msgspec import structs

from benchmarks.cluster_fabric import Fabric
from benchmarks.cluster_simulation import SimulatedFleet, stocks_of
from tests.fixtures.cluster_members import start
from tests.fixtures.fleets import make_fleet, nodes
from tests.fixtures.harness import wait_until
from xferbench.control.hub import Client
from xferbench.control.launchers import own_host_name
from xferbench.control.messages import MAX_MESSAGE_BYTES, encode
from xferbench.kinds.cluster import outage
from xferbench.kinds.cluster.exports import format_prometheus
from xferbench.kinds.cluster.options import ClusterOptions
from xferbench.kinds.cluster.scheduler import ClusterScheduler
from xferbench.results import store
from xferbench.results.kinds import Invocation
from xferbench.results.recorder import Recorder

SOAK = "--tolerance 99 --block-size 64K --total-buffer-size 1M --duration 600 -o result.json"
FAILING_SSH = "--ssh false --rendezvous 127.0.0.1:0"
# Really measuring thousands of points takes minutes. These stand-ins are about as large as real ones.
INSTANT_POINTS = """
from xferbench.measure.point import Measurement

def repeat(self, pair, references, point, *callbacks):
    point.verified, point.bandwidth_gb_s, point.repeats_gb_s = True, 1.0, [1.0] * 100

Measurement.repeat = repeat
"""


def saved(running, field):
    return running.output.exists() and json.loads(running.output.read_text())[field]


@pytest.mark.system
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, "interrupted"), (signal.SIGKILL, "running")])
def test_a_signal_during_the_first_soak_leaves_its_verified_part_and_the_absent_host(cli, number, status):
    coordinator, *_ = start(cli, 3, basis=SOAK, last="--batch-size 2")
    first_s = wait_until(lambda: saved(coordinator, "points"), "a part of the soak", 60)[0]["seconds"]
    wait_until(lambda: saved(coordinator, "points")[0]["seconds"] > first_s, "a longer part")
    coordinator.process.send_signal(number)
    coordinator.finish()
    result = store.load(coordinator.output)
    (point,), (suspect,) = result.points, result.suspects
    assert (result.status, point.verified, point.stage) == (status, True, "survey")
    assert point.seconds > first_s and {point.sender, point.receiver} == {host.hostname for host in result.hosts}
    assert suspect.kind == "unreachable" and "never joined" in suspect.evidence


@pytest.mark.system
def test_a_host_that_is_long_overdue_is_saved_while_the_others_still_wait_for_it(cli):
    (coordinator,) = start(cli, 1, "--timeout 600", env={"WORLD_SIZE": "2"})
    (suspect,) = wait_until(lambda: saved(coordinator, "suspects"), "the absent host", 60)
    assert suspect["host"] == "rank 1" and "never joined" in suspect["evidence"]
    coordinator.process.terminate()
    assert [each["host"] for each in coordinator.finish().result["suspects"]] == ["rank 1"]


@pytest.mark.system
def test_a_suspended_coordinator_blames_itself(cli):
    coordinator, *others = start(cli, 3, "--timeout 5", basis=SOAK)
    wait_until(lambda: saved(coordinator, "points"), "the first points", 60)
    os.kill(coordinator.process.pid, signal.SIGSTOP)
    for other in others:
        assert "was silent" in other.finish().error
    os.kill(coordinator.process.pid, signal.SIGCONT)
    outcome = coordinator.finish()
    assert (outcome.status, outcome.result["status"], outcome.result["suspects"]) == (1, "failed", [])
    assert f"the coordinator on {own_host_name()} was suspended" in outcome.result["error"] and outcome.points
    assert cli("report result.json --format exclude").stdout.strip() == ""
    assert "cluster_complete 0" in cli("report result.json --format prometheus").stdout


@pytest.mark.netns
@pytest.mark.parametrize(
    ("hosts", "cut", "cause"),
    [(3, "tc qdisc add dev ctl root pfifo limit 0", "all 2 other hosts"), (2, "ip link set ctl down", "ctl was down")],
)
def test_a_coordinator_that_is_cut_off_blames_itself(tmp_path, hosts, cut, cause):
    output = tmp_path / "result.json"
    with Fabric(hosts, 1, 40) as fabric:
        fabric.start([*SOAK.split(), "--timeout", "5"], tmp_path)
        wait_until(lambda: output.exists() and store.load(output).points, "the first points", 60)
        fabric.run_on(0, *cut.split())
        assert fabric.processes[0].wait(60) == 1
    result = store.load(output)
    assert (result.status, result.suspects) == ("failed", [])
    assert result.error.startswith("the coordinator on node0") and cause in result.error


@pytest.mark.parametrize(
    ("silences_s", "is_outage"),
    [([25, 28], True), ([13, 16, 14], True), ([31, 31, 3], False), ([31], False), ([4, 4], False), ([], False)],
)
def test_only_the_silence_of_all_other_hosts_is_the_coordinators_outage(silences_s, is_outage):
    hub_ip = "192.0.2.1"
    members = {Client(b"", 0, f"192.0.2.{2 + n}", hub_ip): each for n, each in enumerate(silences_s)}
    watch = outage.OutageWatch(timeout_s=30)
    watch.update(members | {Client(b"", 0, hub_ip, hub_ip): 0})
    watch.update(dict.fromkeys(members, 0))  # a link that comes back brings the news that the hosts have left
    assert bool(watch.recent_outage()) == is_outage


def test_a_pause_explains_losses_only_for_a_while(monkeypatch):
    watch, found = outage.OutageWatch(timeout_s=30), []
    for now_s in (0, 15, 50, 65, 80, 95, 111):
        monkeypatch.setattr(time, "clock_gettime", lambda _, now_s=now_s: now_s)
        watch.update({})
        found.append(bool(watch.recent_outage()))
    assert found == [False, False, True, True, True, True, False]


@pytest.mark.parametrize("error", [None, "the coordinator was cut off"])
def test_the_result_records_whether_an_error_ended_the_run(error):
    recorder = Recorder.start("cluster", [], Invocation(), {})
    scheduler = ClusterScheduler(ClusterOptions(backend="nixl"), SimulatedFleet(lambda point: None, 0), recorder)
    scheduler.run(stocks_of(3, 1))
    scheduler.conclude(error)
    assert recorder.result.ended_early == (error is not None)


def test_a_run_that_an_outage_ended_is_incomplete_even_with_a_failed_pair():
    result = structs.replace(make_fleet(nodes(3)), status="failed", ended_early=True)
    result.points[0].status, result.points[0].reason = "failed", "connection refused"
    assert "cluster_complete 0" in format_prometheus(result, print)
    assert "cluster_complete 1" in format_prometheus(structs.replace(result, ended_early=False), print)


@pytest.mark.system
def test_a_pairs_points_may_fill_more_than_a_message(cli):
    sizes, batches = (",".join(map(str, numbers)) for numbers in (range(64, 64 * 51, 64), range(1, 20)))
    (cli.folder / "sitecustomize.py").write_text(INSTANT_POINTS)
    coordinator, _ = start(cli, 2, "--block-size", sizes, "--batch-size", batches, env={"PYTHONPATH": str(cli.folder)})
    points = [point for point in coordinator.finish().points if point["stage"] == "survey"]
    cases = {(p["initiator_host"], p["block_bytes"], p["batch"]) for p in points if p["verified"]}
    assert len(cases) == len(points) == 2 * 50 * 19
    assert len(encode(points)) > 2 * MAX_MESSAGE_BYTES


def test_what_a_host_says_on_joining_does_not_grow_with_the_sweep():
    short, long = (ClusterOptions(block_size=tuple(range(1, count))).shared_digests() for count in (2, 2000))
    assert short != long and len(encode(short)) == len(encode(long))


def test_too_many_hosts_for_the_limit_on_open_files_are_refused_at_once(cli):
    outcome = cli("cluster --hosts node[1-600] -o result.json", FAILING_SSH, prefix=["prlimit", "--nofile=1024"])
    assert outcome.status == 2 and not outcome.output.exists()
    assert "1024 open files is too low for 600 hosts" in outcome.error and "ulimit -n" in outcome.error


@pytest.mark.parametrize("earlier", [None, '{"an": "earlier result"}'])
def test_a_cluster_that_nobody_joins_is_printed_and_replaces_no_file(cli, earlier):
    if earlier:
        (cli.folder / "result.json").write_text(earlier)
    outcome = cli("cluster --hosts node[1-2] -o result.json", FAILING_SSH)
    assert (
        outcome.status == 1 and "node1  is unreachable" in outcome.stdout and "node2  is unreachable" in outcome.stdout
    )
    if earlier:
        assert outcome.output.read_text() == earlier
    else:
        assert [suspect["host"] for suspect in outcome.result["suspects"]] == ["node1", "node2"]
