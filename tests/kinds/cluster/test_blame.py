"""Whole runs on simulated measurements."""

import random

import pytest

from benchmarks.cluster_simulation import SimulatedFleet, simulate, stocks_of
from xferbench.results.model import Mismatch


def slow(where, share=0.5):
    def spoil(point):
        if where(point):
            point.bandwidth_gb_s *= share

    return spoil


def run(spoil, host_inventories=None, seed=1, **options):
    return simulate(host_inventories or stocks_of(8, 2), SimulatedFleet(spoil, seed), **options)[0]


def named(result):
    return [(s.kind, s.host, s.nic if s.gpu is None else s.gpu, s.peer, s.direction) for s in result.suspects]


def touches(point, host, nic=None):
    return host in (point.sender, point.receiver) and nic in (None, point.initiator_nic)


@pytest.mark.parametrize("hosts", [3, 4, 9])
@pytest.mark.parametrize("op", ["write", "read"])
@pytest.mark.parametrize(
    ("where", "suspects"),
    [
        (lambda p: False, []),
        (lambda p: p.sender == "node1", [("host", "node1", None, None, "send")]),
        (lambda p: touches(p, "node1"), [("host", "node1", None, None, "both")]),
        (lambda p: (p.receiver, p.target_nic) == ("node2", "mlx5_1"), [("nic", "node2", "mlx5_1", None, "receive")]),
        (lambda p: (p.sender, p.receiver) == ("node2", "node0"), [("link", "node2", None, "node0", "send")]),
    ],
)
def test_the_smallest_cause_is_named(hosts, op, where, suspects):
    assert named(run(slow(where, 0.8), stocks_of(hosts, 2), op_type=op)) == suspects


def test_quick_finds_any_few_bad_nics_in_a_fleet_of_any_size():
    for seed in range(12):
        chance = random.Random(seed)
        host_inventories = stocks_of(chance.randrange(12, 40), 2)
        bad = sorted(chance.sample(list(host_inventories), chance.randint(1, 4)))
        spoil = slow(lambda p, bad=bad: any(touches(p, host, "mlx5_0") for host in bad), chance.uniform(0.1, 0.8))
        result, rounds = simulate(host_inventories, SimulatedFleet(spoil, seed), pairs="quick")
        assert named(result) == [("nic", host, "mlx5_0", None, "both") for host in bad]
        assert rounds <= 8 or len(bad) > 1


def test_the_evidence_has_the_share_the_partners_and_the_counters():
    def spoil(point):
        if (point.sender, point.initiator_nic) == ("node3", "mlx5_1"):
            point.bandwidth_gb_s = 0.48 * 47
            point.placement["initiator"].counters = {"mlx5_1 symbol errors": 9}

    (suspect,) = run(spoil).suspects
    assert suspect.evidence == "node3 mlx5_1 sends at 0.48 of the fleet; with all 7 partners; mlx5_1 symbol errors rose"


def test_a_pair_that_was_slow_once_is_measured_again_and_not_named():
    result = run(slow(lambda p: p.step == 5 and touches(p, "node1")))
    assert named(result) == [] and any(point.stage == "retest" for point in result.points)


def test_two_hosts_cannot_decide():
    (suspect,) = run(slow(lambda p: p.sender == "node1"), stocks_of(2, 1)).suspects
    assert (suspect.kind, suspect.host, suspect.peer, suspect.direction) == ("link", "node1", "node0", "send")
    assert "cannot decide" in suspect.evidence and not suspect.is_certain


def test_a_uniformly_slow_rail_shows_against_its_limit():
    (suspect,) = run(slow(lambda p: p.initiator_nic == "mlx5_1")).suspects
    assert (suspect.kind, suspect.host, suspect.nic) == ("link", None, "mlx5_1")
    assert "0.47 of the limit" in suspect.evidence


def test_other_hardware_is_held_to_its_own_kind():
    host_inventories, older = stocks_of(10, 1), {"node0", "node1", "node2", "node3"}
    for name in older:
        host_inventories[name].host.ports[0].built_gbit_s = 200

    def spoil(point):
        if older & {point.sender, point.receiver}:
            point.limit_gb_s /= 2
            point.bandwidth_gb_s /= 3 if point.sender == "node2" else 2

    assert named(run(spoil, host_inventories)) == [("nic", "node2", "mlx5_0", None, "send")]


def test_a_latency_outlier():
    def spoil(point):
        point.latency_us.p50 *= 5 if touches(point, "node5", "mlx5_0") else 1

    result = run(spoil)
    assert named(result) == [("nic", "node5", "mlx5_0", None, "both")]
    assert "times the fleet's latency" in result.suspects[0].evidence


def test_wrong_data_is_named_though_it_came_only_once():
    calls = []

    def spoil(point):
        if (point.sender, point.receiver) == ("node6", "node2") and not point.is_for_latency and not calls:
            calls.append(point)
            point.status, point.reason = "failed", "data check failed"
            point.mismatch = Mismatch(block=0, offset=1, expected=2, found=3, slot=0, stray=False)

    result = run(spoil, stocks_of(8, 1), block_size="64M")
    assert named(result) == [("link", "node6", "mlx5_0", "node2", "send")]
    assert "wrong data" in result.suspects[0].evidence


def test_a_nic_that_always_fails_is_named_without_costing_every_round_a_timeout():
    def spoil(point):
        if touches(point, "node4", "mlx5_1"):
            point.status, point.reason = "failed", "stalled"

    result = run(spoil, stocks_of(20, 2), block_size="64M")
    assert named(result) == [("nic", "node4", "mlx5_1", None, "both")]
    assert sum(point.status == "failed" for point in result.points) == 10


@pytest.mark.parametrize("ops", ["write", "write,read"])
def test_nor_does_a_host_behind_a_firewall_which_passes_as_an_initiator(ops):
    def spoil(point):
        if point.target_host == "node4":
            point.status, point.reason = "failed", "no target answered"

    result = run(spoil, stocks_of(20, 1), block_size="64M", op_type=ops)
    assert [suspect.host for suspect in result.suspects] == ["node4"]
    assert len({p.initiator_host for p in result.points if p.status == "failed" and p.stage == "survey"}) == 3


def test_missing_parts():
    host_inventories = stocks_of(5, 2, gpus=2)
    del host_inventories["node1"].host.ports[1], host_inventories["node3"].host.gpus[1]
    host_inventories["node2"].host.ports[0].state = "down"
    assert [suspect.evidence.split(";")[0] for suspect in run(lambda point: None, host_inventories).suspects] == [
        "node2 mlx5_0 is down",
        "node1 mlx5_1 is missing",
        "node3 has 1 GPU(s), where 4 host(s) with its CPU have 2",
    ]


def test_a_second_check_for_speed_does_not_erase_wrong_bytes_in_the_first():
    fleet = SimulatedFleet(lambda point: None, 1)
    healthy, is_first = fleet.check_hosts, iter([True])

    def check_hosts(names):
        checks = healthy(names)
        if next(is_first, False):
            slowed, *_, wrong = checks["node2"].points
            slowed.bandwidth_gb_s, wrong.fault = 0.8 * slowed.bandwidth_gb_s, "wrong bytes"
        return checks

    fleet.check_hosts = check_hosts
    result = simulate(stocks_of(4, 1, gpus=2), fleet)[0]
    assert ([suspect[:3] for suspect in named(result)], result.verdict.outcome) == ([("host", "node2", None)], "fail")


def with_gpus_at(share_of, spoil=lambda point: None, gpus=1):
    fleet = SimulatedFleet(spoil, 1)
    fleet.gpu_share = share_of
    return simulate(stocks_of(4, 1, gpus=gpus), fleet)[0]


@pytest.mark.parametrize(
    ("share_of", "suspects", "outcome"),
    [
        (lambda host, gpu: 1, [], "pass"),
        (lambda host, gpu: 0.8 if (host, gpu) == ("node2", 1) else 1, [("gpu", "node2", 1)], "fail"),
        (lambda host, gpu: 0.8 if host == "node2" else 1, [("host", "node2", None)], "fail"),
        (lambda host, gpu: 0.75, [], "inconclusive"),
    ],
)
def test_each_hosts_check_is_held_to_its_limits_and_to_the_fleet(share_of, suspects, outcome):
    result = with_gpus_at(share_of, gpus=4)
    assert ([suspect[:3] for suspect in named(result)], result.verdict.outcome) == (suspects, outcome)


@pytest.mark.parametrize(
    ("gpu_share_of", "nic_share", "gpu_hosts", "is_nic_named"),
    [
        (lambda host, gpu: 0.5, 0.8, 4, True),  # all are under the limit, so none is why one pair is slower
        (lambda host, gpu: 0.5 if host == "node1" else 1, 0.45, 1, False),
        (lambda host, gpu: 0.5 if host == "node1" else 1, 0.2, 1, True),
    ],
)
def test_a_slow_gpu_hides_no_nic_that_it_cannot_explain(gpu_share_of, nic_share, gpu_hosts, is_nic_named):
    result = with_gpus_at(gpu_share_of, slow(lambda p: p.sender == "node1" != p.receiver, nic_share))
    assert [suspect.kind for suspect in result.suspects] == ["nic"] * is_nic_named + ["gpu"] * gpu_hosts


def test_under_nccl_each_rail_is_finished_first_since_a_change_restarts_the_processes():
    host_inventories = stocks_of(6, 3, gpus=1)
    for host_inventory in host_inventories.values():
        host_inventory.addresses = {port.name: "" for port in host_inventory.host.ports}
    rails = [port.name for port in host_inventories["node0"].host.ports]
    result = run(lambda point: None, host_inventories, backend="torch", device_list=",".join(rails), block_size="64M")
    taken = [point.initiator_nic for point in result.points if point.stage == "survey"]
    assert taken == [rail for rail in rails for _ in range(6 * 5)]
