import csv
from types import SimpleNamespace

import pytest
from msgspec import structs

import xferbench
from benchmarks.all_reduce_simulation import FAULTS, run_trial
from benchmarks.cluster_simulation import SimulatedFleet, simulate, stocks_of
from tests.fixtures.judged import healthy_result
from tests.fixtures.rank_harness import torchrun_variables
from xferbench.errors import RunError
from xferbench.judge.assess import judge_result
from xferbench.judge.collectives import check_fleet_speed
from xferbench.kinds.cluster.exports import format_prometheus
from xferbench.kinds.cluster.group_search import GroupSearch
from xferbench.kinds.cluster.messages import GroupReply, JoinGroup
from xferbench.present.spreadsheet import format_csv
from xferbench.results.model import CollectivePoint, GroupRun

HOSTS = [f"node{number}" for number in range(9)]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("most_hosts", "has_topology"), [(128, True), (1024, False)])
def test_the_culprit_among_1024_hosts_is_confirmed_within_12_rounds(fault, most_hosts, has_topology):
    is_exact, confirmed, _ = run_trial(1024, fault, 1, most_hosts, has_topology)
    assert (is_exact, confirmed <= 12) == (True, True)


def test_a_host_is_not_named_unless_the_fleet_is_faster_without_it():
    def measure(groups, _purpose):
        return [5.0 if len(group) > 4 or "node3" in group else 10.0 for group in groups]

    search = GroupSearch(HOSTS, measure, tolerance=0.1)
    search.run()
    assert (search.culprits, search.without_gb_s) == ([], 5)


def test_a_host_that_freezes_leaves_its_partners_unblamed():
    lost = set()

    def measure(groups, _purpose):
        lost.add("node3")
        return [0.0 if "node3" in group else 10.0 for group in groups]

    search = GroupSearch(HOSTS, measure, tolerance=0.1, lost=lost)
    search.run()
    assert (search.culprits, search.fleet_gb_s) == ([], 10)


def run_all_reduce(stocks, rate, output=None, **options):
    """`rate` is given each host's request in a group, and returns the group's GB/s, or None for wrong data."""
    fleet = SimulatedFleet(lambda point: None, 1)

    def ask(requests, _within_s=None):
        replies = {host: GroupReply((host, 1)) for host in requests}
        joins = {host: request for host, request in requests.items() if isinstance(request, JoinGroup)}
        for first in {request.ip for request in joins.values()}:
            gb_s = rate({host: request for host, request in joins.items() if request.ip == first})
            shape = {"op": "all-reduce", "datatype": "float", "size_bytes": joins[first].size_bytes, "count": 1}
            replies[first].point = point = CollectivePoint(method="gloo", device="cpu", ranks=2, bus_gb_s=gb_s, **shape)
            point.time_us = gb_s and 1 / gb_s
            if gb_s is None:
                point.status, point.reason = "failed", "wrong result on rank 1"
        return replies

    fleet.ask = ask
    return simulate(stocks, fleet, output, pattern="allreduce", **options)[0]


def on_own_nics(stocks):
    def rate(requests):
        has_nics = all(request.nics == (*stocks[host].addresses,) for host, request in requests.items())
        return 10 if has_nics else 0

    return rate


def with_ethernet(names):
    stocks = stocks_of(len(names), 1)
    for number, (stock, name) in enumerate(zip(stocks.values(), names, strict=True)):
        stock.host.ports[0].name, stock.host.ports[0].kind = name, "ethernet"
        stock.addresses = {name: f"10.0.0.{number + 1}"}
    return stocks


def test_a_host_with_another_name_for_its_nic_joins_on_that_nic():
    stocks = with_ethernet(["eth0", "eth0", "ens5", "eth0", "eth0", "eth0"])
    result = run_all_reduce(stocks, on_own_nics(stocks), backend="tcp", device_list="eth0")
    assert (result.suspects, {run.bus_gb_s for run in result.groups}) == ([], {10})


def test_a_host_joins_without_the_rails_that_only_another_model_has():
    stocks = with_ethernet(["eth0"] * 6)
    for number in (0, 1, 2, 3):
        stock = stocks[f"node{number}"]
        stock.host.cpu_model = "another"
        stock.host.ports.append(structs.replace(stock.host.ports[0], name="eth1"))
        stock.addresses["eth1"] = f"10.1.0.{number + 1}"
    result = run_all_reduce(stocks, on_own_nics(stocks), backend="tcp")
    assert (result.suspects, {run.bus_gb_s for run in result.groups}) == ([], {10})


def test_a_host_that_was_built_without_gpus_sits_out_an_all_reduce_on_gpus():
    stocks = stocks_of(6, 1, gpus=1)
    stocks["node2"].host.gpus, stocks["node2"].host.cpu_model = [], "another"
    result = run_all_reduce(stocks, lambda requests: 0 if "node2" in requests else 10)
    assert (result.suspects, len(result.groups[0].hosts)) == ([], 5)


def test_wrong_data_that_does_not_recur_fails_the_run():
    rates = iter([10, None])
    with pytest.raises(RunError, match=r"node.* wrong result on rank 1"):
        run_all_reduce(stocks_of(6, 1), lambda _: next(rates, 10))


def test_a_host_that_always_gives_wrong_data_is_named():
    result = run_all_reduce(stocks_of(6, 1), lambda requests: None if "node2" in requests else 10)
    assert [suspect.host for suspect in result.suspects] == ["node2"]


def slowed_by(*hosts):
    return lambda requests: 5 if requests.keys() & hosts else 10


@pytest.mark.parametrize("slow", [["node1"], ["node1", "node7"], ["node1", "node4", "node7"]])
def test_hosts_that_slow_only_the_all_reduce_are_mended_only_once_they_are(tmp_path, slow):
    run_all_reduce(stocks_of(16, 1), slowed_by(*slow), first := tmp_path / "first.json")
    again = run_all_reduce(stocks_of(16, 1), slowed_by(*slow), retest=first)
    assert sorted(suspect.host for suspect in again.suspects) == slow
    assert judge_result(run_all_reduce(stocks_of(16, 1), slowed_by(), retest=first)).outcome == "pass"


def test_a_retest_with_too_few_hosts_to_search_clears_no_slow_host(tmp_path):
    run_all_reduce(stocks_of(8, 1), slowed_by("node1"), first := tmp_path / "first.json")
    with pytest.raises(RunError, match="reached 10"):
        run_all_reduce(stocks_of(3, 1), slowed_by("node1"), retest=first)


def test_a_retest_keeps_the_size_of_an_all_reduce_on_gpus(tmp_path):
    earlier = run_all_reduce(stocks_of(8, 1, gpus=1), slowed_by("node1"), first := tmp_path / "first.json")
    again = run_all_reduce(stocks_of(8, 1, gpus=1), slowed_by(), retest=first)
    assert {run.size_bytes for run in (*earlier.groups, *again.groups)} == {1 << 30}


def run_on_four_hosts(cli, options):
    command = f"cluster --pattern allreduce --backend tcp --block-size 1M --num-iter 3 --tolerance 99 {options}"
    first, *others = [
        cli.start(f"{command} -o result.json", env=variables | {"LOCAL_RANK": "0"})
        for variables in torchrun_variables(4)
    ]
    outcome = first.finish()
    assert [other.finish().status for other in others] == [0] * 3
    groups = outcome.result["groups"]
    assert [(run["round"], len(run["hosts"]), run["reason"]) for run in groups] == [(1, 4, None), *[(2, 2, None)] * 2]
    assert "all-reduce busbw, 4 hosts" in outcome.stdout
    assert not cli.survivors()
    return groups[0]


@pytest.mark.system
def test_a_healthy_fleet_runs_whole_and_then_in_pairs(cli):
    assert run_on_four_hosts(cli, "--initiator-seg-type dram --target-seg-type dram")["transports"] == ["TCP"]


@pytest.mark.gpu
def test_a_fleets_ranks_join_one_nccl_group_after_another(cli):
    assert run_on_four_hosts(cli, "")["algorithm"]


def group(hosts, number, purpose, gb_s, **fields):
    shape = {"op": "all-reduce", "datatype": "float", "size_bytes": 1 << 30, "count": 1 << 28, "ranks": 4 * len(hosts)}
    figures = {"bus_gb_s": gb_s, "time_us": 2e6 / gb_s, "repeats_gb_s": [gb_s * (1 + n / 500) for n in range(-2, 3)]}
    where = {"hosts": hosts, "round": number, "purpose": purpose, "method": "nccl", "device": "cuda"}
    return GroupRun(verified=True, **shape, **figures, **where, **fields)


def fleet_with(gb_s):
    result = healthy_result("cluster")
    result.groups = [group(["node1", "node2"], 1, "fleet", gb_s), group(["node1", "node2"], 2, "search", 11)]
    return result


def test_a_fleets_all_reduce_is_compared_and_held_to_floors(tmp_path):
    assert xferbench.compare(fleet_with(190), fleet_with(189)).passed
    slower = xferbench.compare(fleet_with(190), fleet_with(150))
    assert slower.failures == ["1 point slower"] and "all-reduce" in str(slower)
    (floors := tmp_path / "floors.toml").write_text('[[floor]]\nop = "all-reduce"\nmin_gb_s = 180\n')
    assert [xferbench.compare(None, fleet_with(gb_s), floors=floors).passed for gb_s in (190, 150)] == [True, False]


def test_a_fleets_all_reduce_is_exported_and_two_fleets_make_a_report():
    result = fleet_with(190)
    rows = csv.DictReader(format_csv([result]).splitlines())
    assert [float(row["bus_gb_s"]) for row in rows if row["purpose"] == "fleet"] == [190]
    gauge = 'all_reduce_bus_bytes_per_second{hosts="2",purpose="fleet",size_bytes="1073741824"} 1.9e+11'
    assert gauge in format_prometheus(result, pytest.fail)
    assert "Difference" in xferbench.report([result, fleet_with(150)], data_format="markdown")


@pytest.mark.parametrize(
    ("fleet_gb_s", "limit_gb_s", "is_slow"), [(46, 50, False), (40, 50, True), (40, None, False), (20, None, True)]
)
def test_a_slow_fleet_with_no_culprit_does_not_pass(fleet_gb_s, limit_gb_s, is_slow):
    groups = [
        group(HOSTS, 1, "fleet", fleet_gb_s, limit_gb_s=limit_gb_s, limit_kind="rdma"),
        group(HOSTS[:2], 2, "search", 90),
        group(HOSTS[:4], 3, "search", 47),
    ]
    evidence = check_fleet_speed(SimpleNamespace(suspects=[], groups=groups))
    assert [one.blocks_pass for one in evidence] == [True] * is_slow
