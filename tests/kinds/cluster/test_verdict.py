"""The parts and the outcome of a fleet, and the exit status and exports that follow from them."""

from collections import Counter
from pathlib import Path

import pytest

from benchmarks.cluster_simulation import SimulatedFleet, simulate, stocks_of
from xferbench.cli.output import Output
from xferbench.judge.assess import judge_result
from xferbench.judge.fleet_setup import swapped_cables
from xferbench.kinds.cluster.exports import format_exclude, format_prometheus
from xferbench.results import store
from xferbench.results.model import Mismatch
from xferbench.system.facts import GpuLink, Port
from xferbench.traits import Traits


def run(spoil=lambda point: None, stocks=None, **options):
    return simulate(stocks or stocks_of(4, 2), SimulatedFleet(spoil, 1), block_size="64M", **options)[0]


def failed(result):
    return {(part.host, part.name): part.reason for part in judge_result(result).parts if part.status == "fail"}


def changed(**fields):
    def spoil(point):
        for name, value in fields.items():
            setattr(point, name, value)

    return spoil


unreachable = changed(status="skipped", reason="no answer came", verified=None, bandwidth_gb_s=None)


def of_two_models(hosts, others):
    stocks = stocks_of(hosts, 2)
    for name in others:
        stocks[name].host.cpu_model = "another"
    return stocks


def over_tcp(gb_s, cpu_cores):
    def spoil(point):
        changed(traits=Traits(fills_link="ip", over_sockets=True), bandwidth_gb_s=gb_s, limit_kind="given")(point)
        point.placement["initiator"].cpu_cores, point.placement["target"].cpu_cores = cpu_cores, 0.1

    return spoil


def ethernet(hosts, names=("eth0", "eth1")):
    stocks = stocks_of(hosts, 0)
    for number, stock in enumerate(stocks.values()):
        stock.addresses = {name: f"10.{rail}.0.{number + 1}" for rail, name in enumerate(names)}
        stock.host.ports = [Port(name=name, kind="ethernet", state="up", mtu_bytes=9000) for name in names]
    return stocks


@pytest.mark.parametrize(
    ("spoil", "outcome", "status", "exclude"),
    [
        (lambda p: None, "pass", 0, ""),
        (lambda p: p.sender == "node2" and changed(bandwidth_gb_s=20)(p), "fail", 1, "node2"),
        (changed(traits=Traits(), bandwidth_gb_s=5), "inconclusive", 3, ""),
    ],
)
def test_the_exit_status_and_the_exports_follow_the_outcome(tmp_path, spoil, outcome, status, exclude):
    result = run(spoil)
    assert (judge_result(result).outcome, Output(tmp_path / "r.json").conclude(result)) == (outcome, status)
    assert format_exclude(result, lambda _: None) == f"{exclude}\n"
    assert f'xferbench_cluster_outcome{{outcome="{outcome}"}} 1.0' in format_prometheus(result, lambda _: None)


@pytest.mark.parametrize(
    ("spoil", "options", "cause"),
    [
        (changed(traits=Traits(fills_link="rdma", over_rdma=True, emulated_by="UCX")), {}, "UCX emulates RDMA"),
        (changed(status="failed", reason="no queue pair"), {}, "no pair works"),
        (unreachable, {}, "no pair works"),
        (changed(traits=Traits(fills_link="rdma", over_sockets=True)), {}, "all data took TCP"),
        (over_tcp(0.5, 0.2), {"backend": "tcp", "stocks": ethernet(4)}, "0.01 of the limit"),
    ],
)
def test_a_fleet_that_is_bad_throughout_fails_with_the_cause_and_excludes_nobody(spoil, options, cause):
    result = run(spoil, **options)
    faults = failed(result)
    assert [host for host, _ in faults] == ["", ""] and all(cause in reason for reason in faults.values())
    assert result.suspects and format_exclude(result, lambda _: None) == "\n"


def test_a_rail_whose_ports_cannot_reach_each_other_fails():
    assert [*failed(run(lambda p: p.rail == "mlx5_1" and unreachable(p)))] == [("", "the whole fleet on mlx5_1")]


def test_two_models_that_cannot_reach_each_other_fail_and_exclude_nobody():
    others = {"node2", "node3"}
    result = run(lambda p: len(others & {p.sender, p.receiver}) == 1 and unreachable(p), of_two_models(4, others))
    assert judge_result(result).outcome == "fail" and format_exclude(result, lambda _: None) == "\n"


def test_a_host_of_its_own_model_that_cannot_run_the_backend_is_not_blamed():
    result = run(lambda p: "node2" in (p.sender, p.receiver) and unreachable(p), of_two_models(4, ["node2"]))
    assert judge_result(result).outcome == "inconclusive" and result.suspects == []


def test_a_host_of_its_own_model_is_not_excluded_when_the_whole_fleet_is_slow():
    result = run(changed(bandwidth_gb_s=20), of_two_models(4, ["node2"]))
    assert [host for host, _ in failed(result)] == ["", ""]


@pytest.mark.parametrize(("hosts", "others"), [(3, ["node2"]), (4, ["node2", "node3"]), (5, ["node2", "node3"])])
def test_a_slow_host_with_few_of_its_model_gets_no_healthy_one_excluded(hosts, others):
    slow = "node1" if hosts < 5 else "node2"
    result = run(
        lambda p: slow in (p.sender, p.receiver) and changed(bandwidth_gb_s=20)(p), of_two_models(hosts, others)
    )
    assert judge_result(result).outcome == "fail"
    assert format_exclude(result, lambda _: None).strip() in ("", slow)


def test_a_pair_that_is_often_slow_alone_and_then_recovers_is_no_pass():
    runs = Counter()

    def spoil(point):
        if {point.sender, point.receiver} == {"node1", "node2"}:
            runs[point.sender] += 1
            if runs[point.sender] in (1, 2, 4):
                point.bandwidth_gb_s = 20

    switches = {f"node{number}": [f"leaf{number // 3}"] for number in range(6)}
    result = run(spoil, stocks_of(6, 1), switches=switches)
    assert judge_result(result).outcome == "inconclusive" and result.fabric.unresolved_hosts == ["node1", "node2"]


def test_tcp_far_below_the_limit_is_inconclusive_if_the_cpu_was_the_bound():
    verdict = judge_result(run(over_tcp(0.5, 1), ethernet(4), backend="tcp"))
    assert verdict.outcome == "inconclusive" and "CPU was the bound" in verdict.not_tested[0].seen


def test_a_gpus_pcie_limit_is_not_taken_for_the_networks():
    verdict = judge_result(run(changed(limit_kind="pcie", traits=Traits())))
    assert verdict.outcome == "pass" and "only against each other" in verdict.not_tested[0].seen


@pytest.mark.parametrize("counter", ["link_downed", "symbol_error", "carrier_down_count"])
def test_a_port_whose_errors_rise_fails_at_a_normal_rate(counter):
    def spoil(point):
        if (point.target_host, point.target_nic) == ("node1", "mlx5_1"):
            point.placement["target"].counters = {f"mlx5_1:1 {counter}": 3}

    result = run(spoil)
    assert [*failed(result)] == [("node1", "mlx5_1")] == [(s.host, s.nic) for s in result.suspects]
    assert format_exclude(result, lambda _: None) == "node1\n"


def test_a_gpu_with_an_nvlink_down_fails_at_a_normal_rate():
    stocks = stocks_of(3, 2, gpus=2)
    for name, stock in stocks.items():
        for gpu in stock.host.gpus:
            gpu.nvlinks = [
                GpuLink(up=(name, gpu.index, n) != ("node2", 1, 0), gb_s=25, peer="switch") for n in range(18)
            ]
    result = run(stocks=stocks)
    assert [*failed(result)] == [("node2", "GPU 1")]
    assert [(s.kind, s.host, s.gpu) for s in result.suspects] == [("gpu", "node2", 1)]


@pytest.mark.parametrize(("hosts", "down"), [(2, ["node1"]), (3, ["node0", "node2"])])
def test_a_rail_that_is_down_on_most_hosts_is_not_dropped(hosts, down):
    stocks = stocks_of(hosts, 4)
    for name in down:
        stocks[name].host.ports[2].state = "down"
    assert [*failed(run(stocks=stocks))] == [(name, "mlx5_2") for name in down]


@pytest.mark.parametrize(("hosts", "rails"), [(2, 2), (3, 1), (3, 2)])
@pytest.mark.parametrize("down", ["node0", "node1"])
def test_a_nic_that_is_down_in_a_small_fleet_does_not_change_the_backend(hosts, rails, down):
    stocks = stocks_of(hosts, rails)
    stocks[down].host.ports[0].state = "down"
    result = run(stocks=stocks, backend="auto")
    assert ([*failed(result)], {point.backend for point in result.points}) == ([(down, "mlx5_0")], {"verbs"})


@pytest.mark.parametrize("hosts", [2, 3, 8])
def test_wrong_data_in_the_first_probe_is_no_pass_and_no_reason_for_another_backend(hosts):
    mismatches = [Mismatch(block=0, offset=1, expected=2, found=3, slot=0, stray=False)]

    def spoil(point):
        if mismatches:
            changed(status="failed", reason="data check failed", bandwidth_gb_s=None, mismatch=mismatches.pop())(point)

    result = run(spoil, stocks_of(hosts, 1), backend="auto")
    assert (judge_result(result).outcome, {point.backend for point in result.points}) == ("fail", {"verbs"})
    assert "wrong data" in result.suspects[0].evidence and format_exclude(result, lambda _: None) == "\n"


@pytest.mark.parametrize(("carrier", "passing"), [("mlx5_0:1", {"mlx5_0"}), (None, set())])
def test_a_rail_passes_only_on_bytes_that_its_nic_carried(carrier, passing):
    def spoil(point):
        for side in point.placement.values():
            side.interface = carrier

    verdict = judge_result(run(spoil))
    assert {part.name for part in verdict.parts if part.kind == "nic" and part.status == "pass"} == passing
    assert verdict.outcome == "inconclusive"


def test_a_released_result_gets_the_new_verdict():
    result = store.load(Path(__file__).parents[2] / "released/results/format-1-cluster.json")
    verdict, (suspect,) = judge_result(result), result.suspects
    assert [*failed(result)] == [(suspect.host, suspect.nic)]
    assert verdict.outcome == "fail" and any(part.status == "pass" for part in verdict.parts)


def test_an_mtu_that_differs_is_named():
    stocks = ethernet(4)
    stocks["node2"].host.ports[1].mtu_bytes = 1500
    (suspect,) = run(stocks=stocks, backend="tcp").suspects
    assert (suspect.host, suspect.nic, suspect.cause) == ("node2", "eth1", "mtu")


@pytest.mark.parametrize("device_list", ["all", "eth0,eth1"])
def test_a_nic_with_another_name_is_measured_on_its_rail(device_list):
    stocks = ethernet(4)
    stocks["node2"] = ethernet(4, ("eth0", "ens5"))["node2"]
    verdict = judge_result(run(stocks=stocks, backend="tcp", device_list=device_list))
    assert verdict.outcome == "pass"
    assert {part.name for part in verdict.parts if (part.host, part.status) == ("node2", "pass")} == {"eth0", "ens5"}


def test_rails_whose_names_a_spare_card_has_shifted_meet_in_their_order():
    stocks = stocks_of(4, 2)
    for number, port in enumerate(stocks["node1"].host.ports):
        port.name = f"mlx5_{number + 1}:1"
    result = run(stocks=stocks)
    assert result.suspects == []
    assert {(p.rail, p.target_nic) for p in result.points if p.target_host == "node1"} == {
        ("mlx5_0", "mlx5_1"),
        ("mlx5_1", "mlx5_2"),
    }


@pytest.mark.parametrize(
    ("hosts", "swapped", "is_one_network", "named"),
    [("abcde", "b", False, "bb"), ("abcde", "bd", False, "bbdd"), ("abcde", "b", True, ""), ("ab", "b", False, "")],
)
def test_swapped_cables_are_certain_only_beside_a_majority_on_separate_networks(hosts, swapped, is_one_network, named):
    def network(host, rail):
        return is_one_network or (rail == "x") != (host in swapped)

    nics = [(host, rail) for host in hosts for rail in "xy"]
    heard = {
        host: {rail: [n for n in nics if n[0] != host and network(*n) == network(host, rail)] for rail in "xy"}
        for host in hosts
    }
    assert "".join(suspect.host for suspect in swapped_cables(heard) if suspect.is_certain) == named


def test_an_operation_that_every_pair_skipped_rules_out_a_pass():
    verdict = judge_result(run(lambda p: p.op == "read" and unreachable(p), op_type="write,read"))
    assert verdict.outcome == "inconclusive"
    assert "its reads, as every pair skipped them (no answer came)" in [one.seen for one in verdict.not_tested]


@pytest.mark.parametrize(("hostname", "suspects"), [("node1", ["node1", "node2"]), ("node2", [])])
def test_two_hosts_with_one_address_are_named_unless_they_are_one_host(hostname, suspects):
    stocks = ethernet(4)
    stocks["node1"].addresses["eth1"] = stocks["node2"].addresses["eth1"]
    stocks["node1"].host.hostname, stocks["node2"].host.hostname = hostname, "node2"
    result = run(stocks=stocks, backend="tcp")
    assert [(s.host, s.nic, s.cause) for s in result.suspects] == [(name, "eth1", "address") for name in suspects]
