"""Whole runs on simulated leaves and spines, with faults in the fabric and faults that come and go."""

import random

import pytest

from benchmarks.cluster_simulation import LeafSpine, SimulatedFleet, simulate, stocks_of
from xferbench.judge.assess import judge_result
from xferbench.judge.fleet import excluded_hosts
from xferbench.results.model import Mismatch
from xferbench.traits import Traits

each_way = pytest.mark.parametrize("is_given", [True, False], ids=["topology", "inferred"])


def run(fabric=None, is_given=False, spoil=lambda point: None, hosts=12, seed=1, stocks=None, **options):
    stocks = stocks or stocks_of(hosts, 1)
    switches = fabric.switches([*stocks]) if is_given else None
    return simulate(stocks, SimulatedFleet(spoil, seed, fabric), None, switches, block_size="64M", **options)[0]


def named(result):
    return [(suspect.kind, suspect.host or suspect.hosts) for suspect in result.suspects]


def excluded(result):
    return sorted(excluded_hosts(result, judge_result(result)))


def slow(where, share=0.5):
    def spoil(point):
        if point.sender != point.receiver and where(point):
            point.bandwidth_gb_s *= share

    return spoil


def touches(point, *hosts):
    return point.sender in hosts or point.receiver in hosts


@each_way
@pytest.mark.parametrize("pairs", ["all", "quick"])
@pytest.mark.parametrize("fabric", [LeafSpine(4, 1, 1), LeafSpine(3, 1, 0.75), LeafSpine(6, 2, 0.75)])
def test_oversubscribed_uplinks_are_a_fact_and_no_fault(fabric, pairs, is_given):
    result = run(fabric, is_given, pairs=pairs)
    verdict = judge_result(result)
    assert (result.suspects, verdict.outcome) == ([], "pass")
    assert [finding.code for finding in verdict.findings] == ["oversubscribed"]
    assert (3.5 if is_given else 1.9) < result.fabric.oversubscription < 5.5


@each_way
@pytest.mark.parametrize("pairs", ["all", "quick"])
@pytest.mark.parametrize("uplink_nics", [0.75, 1, 3])
@pytest.mark.parametrize("rate", [0.25, 0])
def test_a_slow_or_cut_off_leaf_is_one_switch(rate, uplink_nics, pairs, is_given):
    fabric = LeafSpine(3, 1, uplink_nics, {(1, 0): rate / max(uplink_nics, 1)})
    result = run(fabric, is_given, pairs=pairs)
    assert named(result) == [("switch", ["node3", "node4", "node5"])]
    assert (result.suspects[0].name, excluded(result)) == ("leaf1" if is_given else None, [])
    assert judge_result(result).outcome == "fail"


@each_way
def test_of_two_leaves_both_are_named(is_given):
    (suspect,) = run(LeafSpine(4, 1, 1, {(1, 0): 0.25}), is_given, hosts=8).suspects
    assert (suspect.kind, len(suspect.hosts), suspect.is_certain) == ("switch", 8, False)


@each_way
@pytest.mark.parametrize("uplink_nics", [1, 3])
@pytest.mark.parametrize("slow_leaves", [[2], [0, 1, 2, 3]])
def test_one_slow_path_of_two_is_named_with_its_hop(slow_leaves, uplink_nics, is_given):
    result = run(LeafSpine(3, 2, uplink_nics, {(leaf, 1): 0.25 / uplink_nics for leaf in slow_leaves}), is_given)
    assert [(suspect.kind, suspect.name) for suspect in result.suspects] == [("path", "spine1")]
    assert excluded(result) == []


@each_way
def test_a_lossy_path_is_named_though_it_keeps_its_rate(is_given):
    fabric, chance = LeafSpine(3, 2), random.Random(0)

    def spoil(point):
        near, far = fabric.leaf(point.sender), fabric.leaf(point.receiver)
        point.segments = 300
        if near != far and random.Random(f"{point.test}").random() < 0.5:
            point.lost_segments = sum(chance.random() < 0.01 for _ in range(300))

    assert [suspect.kind for suspect in run(fabric, is_given, spoil).suspects] == ["path"]


@each_way
def test_a_slow_nic_is_found_behind_oversubscribed_uplinks(is_given):
    result = run(LeafSpine(4, 1, 1), is_given, slow(lambda p: touches(p, "node5"), 0.8))
    assert (named(result), excluded(result)) == ([("nic", "node5")], ["node5"])


@each_way
@pytest.mark.parametrize("fault", ["mtu", "slow"])
def test_a_host_that_shares_uplinks_with_a_faulty_one_is_not_blamed(fault, is_given):
    stocks = stocks_of(9, 1)
    for name, stock in stocks.items():
        stock.host.ports[0].mtu_bytes = 1024 if (name, fault) == ("node1", "mtu") else 4096

    def spoil(point):
        if fault == "slow" and point.sender != point.receiver and touches(point, "node1"):
            point.bandwidth_gb_s = min(point.bandwidth_gb_s, 37)

    assert excluded(run(LeafSpine(3, 2, 1), is_given, spoil, stocks=stocks)) == ["node1"]


def test_a_slow_link_is_found_among_pairs_that_share_uplinks():
    result = run(LeafSpine(4, 1, 1), spoil=slow(lambda p: {p.sender, p.receiver} == {"node1", "node6"}, 0.8))
    assert [(s.kind, s.host, s.peer) for s in result.suspects] == [("link", "node1", "node6")]


@each_way
def test_a_missing_route_between_two_leaves_is_one_path_after_few_timeouts(is_given):
    fabric = LeafSpine(3, 2)

    def spoil(point):
        if {fabric.leaf(point.sender), fabric.leaf(point.receiver)} == {1, 2}:
            point.status, point.reason = "failed", "no answer"

    result = run(fabric, is_given, spoil, hosts=9)
    assert ([suspect.kind for suspect in result.suspects], excluded(result)) == (["path"], [])
    assert sum(point.status == "failed" and point.stage != "survey" for point in result.points) <= 12


def test_a_nic_that_degrades_in_mid_run_is_not_taken_for_a_path():
    result = run(LeafSpine(4, 2, 1), spoil=slow(lambda p: touches(p, "node6") and p.step > 15))
    assert named(result) == [("nic", "node6")]


@each_way
def test_a_spine_that_corrupts_is_a_path_and_excludes_nobody(is_given):
    fabric, chance = LeafSpine(4, 2, 1), random.Random(7)

    def spoil(point):
        crosses = fabric.leaf(point.sender) != fabric.leaf(point.receiver)
        if crosses and random.Random(f"{point.test}").random() < 0.5 and chance.random() < 0.3:
            point.status, point.reason = "failed", "data check failed"
            point.mismatch = Mismatch(block=0, offset=1, expected=2, found=3, slot=0, stray=False)

    result = run(fabric, is_given, spoil)
    assert ([suspect.kind for suspect in result.suspects], excluded(result)) == (["path"], [])


@pytest.mark.parametrize("period", [9, 15, 30])
def test_a_nic_that_is_slow_a_third_of_the_time(period):
    result = run(spoil=slow(lambda p: touches(p, "node2") and p.step % period < period // 3), hosts=8)
    assert [(s.kind, s.host, s.cause) for s in result.suspects] == [("nic", "node2", "intermittent")]


@pytest.mark.parametrize("first_step", [13, 25, 37])
def test_a_short_disturbance_of_the_whole_fleet_blames_no_host_that_was_measured_meanwhile(first_step):
    result = run(LeafSpine(4), True, slow(lambda p: first_step <= p.step < first_step + 4))
    assert excluded(result) == []


@each_way
def test_a_nic_that_always_receives_slowly_and_at_times_sends_slowly_is_the_only_suspect(is_given):
    def is_slow(point):
        return point.receiver == "node7" or (point.sender == "node7" and random.Random(f"{point.test}").random() < 0.7)

    assert named(run(LeafSpine(3), is_given, slow(is_slow))) == [("nic", "node7")]


@pytest.mark.parametrize("period", [12, 15, 18])
def test_an_intermittent_nic_is_named_from_retests_if_the_whole_survey_shared_uplinks(period):
    result = run(LeafSpine(2, 1, 1), spoil=slow(lambda p: touches(p, "node1") and p.step % period < 4), hosts=8)
    assert named(result) == [("nic", "node1")]


def test_a_host_that_is_now_and_then_a_little_slow_is_no_suspect():
    assert named(run(spoil=slow(lambda p: p.receiver == "node2" and p.step % 3 == 0, 0.86), hosts=8)) == []


def test_runs_that_shared_an_uplink_are_no_evidence_against_an_intermittent_nic():
    result = run(LeafSpine(3, 1, 1), spoil=slow(lambda p: p.receiver == "node6" and p.step % 4, 0.8), hosts=9)
    assert [(s.host, s.cause, s.direction) for s in result.suspects] == [("node6", "intermittent", "receive")]


def test_a_port_that_flaps_between_its_tests():
    class Flapping(SimulatedFleet):
        def link_drops(self, nics):
            return {"node3": {"mlx5_0": {"link_downed": 40 + self.steps // 10}}}

    result = simulate(stocks_of(6, 1), Flapping(lambda point: None, 1))[0]
    assert (named(result), excluded(result)) == ([("nic", "node3")], ["node3"])


@pytest.mark.parametrize("seed", range(6))
def test_noise_that_hits_any_pair_names_nobody(seed):
    chance = random.Random(seed)
    assert named(run(spoil=slow(lambda p: chance.random() < 0.05, 0.7), hosts=8, seed=seed)) == []


@pytest.mark.parametrize("count", [4, 5, 6])
def test_the_slow_hosts_are_the_suspects_however_many(count):
    batch = [f"node{n}" for n in range(count)]
    assert excluded(run(spoil=slow(lambda p: touches(p, *batch)), hosts=8)) == batch


def test_a_leaf_whose_hosts_are_all_slow_may_be_the_switch():
    result = run(LeafSpine(3), True, slow(lambda p: touches(p, "node0", "node1", "node2")))
    assert (named(result), excluded(result)) == ([("switch", ["node0", "node1", "node2"])], [])
    assert "cannot decide" in result.suspects[0].evidence


def test_a_slow_batch_that_fills_one_leaf_and_reaches_into_others_is_the_hosts():
    batch = ["node0", "node1", "node2", "node4", "node7"]
    assert excluded(run(LeafSpine(3), True, slow(lambda p: touches(p, *batch)))) == batch


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("fault", ["loss", "corruption"])
def test_lost_or_wrong_packets_name_the_nic_and_not_its_partners(fault, seed):
    chance = random.Random(seed)

    def spoil(point):
        point.segments = 300
        if touches(point, "node4") and fault == "loss":
            point.lost_segments = sum(chance.random() < 0.005 for _ in range(300))
        elif touches(point, "node4") and chance.random() < 0.26:
            point.status, point.reason = "failed", "data check failed"
            point.mismatch = Mismatch(block=0, offset=1, expected=2, found=3, slot=0, stray=False)

    result = run(spoil=spoil, hosts=8)
    assert (named(result), excluded(result)) == ([("nic", "node4")], ["node4"])


@pytest.mark.parametrize("first_slow_step", [3, 6, 7, 12])
@pytest.mark.parametrize("hosts", [4, 8])
def test_a_fleet_that_slows_in_mid_run_blames_no_part(hosts, first_slow_step):
    result = run(spoil=slow(lambda p: p.step >= first_slow_step, 0.75), hosts=hosts)
    assert result.suspects == []
    if first_slow_step < 2 * hosts - 2:
        assert result.fabric.slowed_to == pytest.approx(0.75, abs=0.04)


def test_a_slow_nic_is_still_found_in_a_fleet_that_slows():
    def spoil(point):
        slow(lambda p: p.step >= 8, 0.75)(point)
        slow(lambda p: touches(p, "node1"))(point)

    assert named(run(spoil=spoil, hosts=8)) == [("nic", "node1")]


@pytest.mark.parametrize("lost", ["node0", "node2", "node3"])
def test_a_slow_nic_is_named_though_the_host_of_the_best_control_is_lost(lost):
    def spoil(point):
        point.traits = Traits(over_sockets=True)
        slow(lambda p: p.sender == "node1")(point)
        if point.step == 10:
            fleet.lost[lost] = "died"

    fleet = SimulatedFleet(spoil, 1)
    stocks = stocks_of(6, 1)
    for stock in stocks.values():
        stock.host.environment = {"UCX_TLS": "tcp"}
    result = simulate(stocks, fleet, block_size="64M")[0]
    assert named(result) == [("unreachable", lost), ("nic", "node1")]


@pytest.mark.parametrize("sign", ["quota", "loopback", "one loopback", "failed loopback", None])
def test_a_host_that_is_short_of_cpu_is_not_a_bad_nic(sign):
    slow_loopbacks = iter([True] * {"loopback": 99, "one loopback": 1}.get(sign, 0))

    def spoil(point):
        point.traits = Traits(over_sockets=True)
        if sign == "failed loopback" and point.sender == point.receiver == "node1":
            point.status, point.reason, point.bandwidth_gb_s = "failed", "no answer", None
        if touches(point, "node1") and (point.sender != point.receiver or next(slow_loopbacks, False)):
            point.bandwidth_gb_s /= 2
            for role, host, _ in point.ends:
                point.placement[role].throttled = ["CPU quota"] * (host == "node1" and sign == "quota")

    stocks = stocks_of(6, 1)
    for stock in stocks.values():
        stock.host.environment = {"UCX_TLS": "tcp"}
    result = run(spoil=spoil, stocks=stocks)
    expected = (["cpu"], [], "inconclusive") if sign in ("quota", "loopback") else (["measured"], ["node1"], "fail")
    assert ([s.cause for s in result.suspects], excluded(result), judge_result(result).outcome) == expected
