"""Which part a result's evidence is held against, and how the verdict says so."""

import json

import pytest

import xferbench
from tests.fixtures.findings import findings, retyped
from tests.fixtures.judged import GPUS, copy, failed, healthy_result, one_server, rdma, statuses, two_servers
from tests.fixtures.samples import make_point, make_result
from xferbench.judge.assess import judge_hosts, judge_result
from xferbench.judge.verdict import Evidence, Finding, Part, decide
from xferbench.kinds.check.steps import counters_point
from xferbench.kinds.kv.point import KvPoint
from xferbench.present.hardware import SHARED_GPU
from xferbench.present.table import format_table
from xferbench.present.verdict import word_verdict
from xferbench.results import store
from xferbench.results.model import Mismatch, Placement
from xferbench.system.facts import GpuState
from xferbench.traits import Traits


def with_two_faults(hosts):
    for host in hosts:
        if host.hostname == "node1":
            host.gpus[2].pcie_width, host.ports[3].state = 8, "down"
    return hosts


def test_a_sweep_of_one_gpu_passes_it_alone_and_says_so():
    hosts = one_server()
    result = make_result([copy(hosts, "dram vram", 55), copy(hosts, "dram dram", 9)], hosts=hosts)
    assert result.verdict.outcome == "pass"
    assert [name for (_, name), status in statuses(result).items() if status != "untested"] == ["GPU 0"]
    text = "\n".join(word_verdict(result).lines())
    assert text.startswith("Verdict: PASS  node1") and "1 of 4 GPUs measured" in text
    assert "not tested: node1: DRAM speed (no limit is known)" in text


@pytest.mark.parametrize("fields", [{"block_bytes": 4096}, {"verified": False}, {"status": "failed"}])
def test_a_gpu_that_was_measured_and_not_shown_healthy_leaves_the_outcome_open(fields):
    hosts = one_server()
    points = [copy(hosts, "dram vram", 55), copy(hosts, "dram vram", 55, (0, 1), **fields)]
    assert judge_result(make_result(points, hosts=hosts)).outcome == "inconclusive"


def test_faults_of_parts_that_a_sweep_never_used_lead_its_verdict_in_every_format(monkeypatch):
    monkeypatch.setattr("xferbench.present.report.layout.draw_plots", lambda _: {})
    hosts = with_two_faults(one_server())
    result = make_result([copy(hosts, "dram vram", 55)], hosts=hosts)
    lines = word_verdict(result).lines()
    assert lines[0].startswith("Verdict: FAIL  node1: 2 of 9 parts failed")
    assert lines[1].startswith("  GPU 2 (0000:23:00.0)") and "x8" in lines[1] and "remedy" in lines[2]
    assert lines[3].startswith("  mlx5_3 (0000:34:00.0)") and "down" in lines[3]
    (run,) = json.loads(xferbench.report(result, data_format="json"))
    assert run["outcome"] == "fail" and [p["name"] for p in run["parts"] if p["status"] == "fail"] == [
        "GPU 2",
        "mlx5_3",
    ]
    page = xferbench.report(result, data_format="html")
    assert 'class="verdict bad"' in page and "mlx5_3 (0000:34:00.0)" in page
    assert "\n- GPU 2 (0000" in xferbench.report(result, data_format="markdown")


@pytest.mark.parametrize("kind", ["sweep", "matrix", "cluster", "gemm-scatter"])
def test_every_command_names_the_parts_that_doctor_names(kind):
    result = healthy_result(kind)
    result.points = [point for point in result.points if getattr(point, "limit_kind", "") != "pcie"]
    described = judge_hosts(with_two_faults(result.hosts)).parts
    assert failed(result) == [part.name for part in described if part.status == "fail"] == ["GPU 2", "mlx5_3"]


@pytest.mark.parametrize(("gb_s", "outcome"), [(10, "fail"), (25, "pass")])
def test_rdma_is_held_to_the_gpus_link_where_that_is_narrower_than_the_port(gb_s, outcome):
    hosts = two_servers()
    for gpu in (gpu for host in hosts for gpu in host.gpus):
        gpu.pcie_generation = gpu.pcie_max_generation = 4
    point = rdma(hosts, "vram vram", gb_s)
    assert (point.limit_path, judge_result(make_result([point], hosts=hosts)).outcome) == ("PCIe 4.0 x16", outcome)


def test_slow_vram_over_a_nic_that_is_healthy_with_dram_points_to_gpudirect():
    hosts = two_servers()
    result = make_result([rdma(hosts, "dram dram", 48), rdma(hosts, "vram vram", 20)], hosts=hosts)
    assert failed(result) == ["GPU 0 to mlx5_0"] and statuses(result)["node1", "mlx5_0"] == "pass"
    assert "ACS" in findings(result)["gpudirect"].remedy and "other traffic" not in findings(result)["gpudirect"].remedy


def test_a_nic_on_the_other_socket_is_a_choice_and_no_failure():
    hosts = two_servers()
    result = make_result([rdma(hosts, "vram vram", 20, "mlx5_3:1")], hosts=hosts)
    assert judge_result(result).outcome == "inconclusive" and "another socket" in findings(result)["gpudirect"].remedy


@pytest.mark.parametrize(
    ("dram_gb_s", "vram_gb_s", "parts"),
    [(47, 46, []), (55, 52, []), (20, 20, ["mlx5_0"]), (47, 20, ["GPU 0 to mlx5_0"])],
)
def test_a_nic_that_loops_back_is_held_to_its_port(dram_gb_s, vram_gb_s, parts):
    hosts = one_server()
    result = make_result([rdma(hosts, "dram dram", dram_gb_s), rdma(hosts, "vram vram", vram_gb_s)], hosts=hosts)
    assert (failed(result), judge_result(result).outcome) == (parts, "fail" if parts else "pass")


def test_one_slow_pair_blames_its_link_and_neither_end():
    hosts = two_servers()
    assert failed(make_result([rdma(hosts, "dram dram", 20)], hosts=hosts)) == ["mlx5_0 on node1 to mlx5_0 on node2"]
    result = healthy_result("matrix")
    next(p for p in result.points if p.limit_kind == "nvlink").bandwidth_gb_s = 100
    assert failed(result) == ["GPU 0 to GPU 1"]


def test_gpus_that_are_all_slow_with_dram_blame_their_host():
    hosts = one_server()
    assert failed(make_result([copy(hosts, "dram vram", 20, (0, n)) for n in GPUS], hosts=hosts)) == ["node1"]


def test_a_link_that_is_narrow_by_design_is_not_failed_for_its_rate():
    hosts = one_server()
    for gpu in (gpu for host in hosts for gpu in host.gpus):
        gpu.pcie_width, gpu.passthrough = 8, True
    result = make_result([copy(hosts, "dram vram", 27)], hosts=hosts)
    assert not failed(result) and statuses(result)["node1", "GPU 0"] == "warn"


def test_a_load_that_starts_in_mid_run_is_named_and_no_part_is_blamed():
    hosts = one_server()
    loaded = {"target": Placement(gpus=[GpuState(index=0, resting_pcie_gb_s=30)])}
    points = [copy(hosts, "dram vram", 55), copy(hosts, "dram vram", 22, op="read", placement=loaded)]
    verdict = judge_result(make_result(points, hosts=hosts))
    assert verdict.outcome == "inconclusive" and {part.status for part in verdict.parts} == {"untested"}
    assert [finding.code for finding in verdict.findings] == ["other-process"]


@pytest.mark.parametrize(
    ("counters", "seconds", "status"),
    [
        ({"GPU 0 PCIe replays": 1, "GPU 0 NVLink CRC errors": 1, "mlx5_0:1 symbol_error": 1}, 0.1, None),
        ({"GPU 0 PCIe replays": 200}, 600, None),
        ({"GPU 0 PCIe replays": 200}, 60, ("GPU 0", "fail")),
        ({"GPU 0 NVLink CRC errors": 500}, 2, ("GPU 0", "fail")),
        ({"mlx5_0:1 link_downed": 1}, 3600, ("mlx5_0", "fail")),
        ({"mlx5_0:1 port_xmit_discards": 5000}, 1, ("mlx5_0", "warn")),
    ],
)
def test_counters_are_judged_as_rates(counters, seconds, status):
    hosts, sides = one_server(), {role: Placement(counters=counters) for role in ("initiator", "target")}
    result = make_result([copy(hosts, "dram vram", 55, placement=sides, seconds=seconds)], hosts=hosts)
    flagged = [(name, now) for (_, name), now in statuses(result).items() if now in ("warn", "fail")]
    assert flagged == [status] * bool(status)


def test_a_counter_is_held_against_the_gpu_that_its_own_process_gives_that_number():
    hosts, sides = one_server(), {"initiator": Placement(), "target": Placement(counters={"GPU 0 PCIe replays": 200})}
    hosts[1].gpus = [hosts[1].gpus[2]]  # as under CUDA_VISIBLE_DEVICES=2
    hosts[1].gpus[0].index = 0
    assert failed(make_result([copy(hosts, "vram vram", 370, placement=sides)], hosts=hosts)) == ["GPU 2"]


def test_a_fleet_does_not_pass_if_only_the_counters_of_a_check_are_left():
    result, counters = healthy_result("cluster"), counters_point(5)
    assert result.verdict.outcome == "pass"
    counters.placement = {"initiator": Placement(counters={"GPU 0 PCIe replays": 1})}
    result.checks = {"node1": [counters]}  # the host was slow, and its second check broke
    assert result.verdict.outcome == "inconclusive"


def test_wrong_bytes_fail_their_path():
    wrong = Mismatch(block=0, offset=0, expected=1, found=0, slot=0, stray=False)
    assert failed(make_result([make_point(status="failed", mismatch=wrong)], status="failed")) == ["shm dram/dram"]


def test_one_short_launch_is_not_split_into_a_cost_for_each_block():
    hosts, traits = one_server(), Traits(direct=True, fills_link="gpu", one_launch=True)
    point = copy(hosts, "vram vram", 210, block_bytes=512, batch=4096, traits=traits, ceiling_gb_s=1200)
    assert "descriptor-cost" not in findings(make_result([point], hosts=hosts))


def test_a_stream_over_unequal_nics_is_not_told_to_drop_flags_that_it_never_had():
    hosts = two_servers()
    hosts[0].ports[1].gbit_s = hosts[0].ports[1].built_gbit_s = 25
    point = rdma(hosts, "dram dram", 5, "mlx5_0:1,mlx5_1:1", renew="prepare")
    result = make_result([retyped(point, KvPoint, model="m", tokens=9, page_size=9, kv_dtype="bf16")], hosts=hosts)
    assert findings(result)["far-below-ceiling"].remedy.endswith("--device-list mlx5_0:1")
    hosts[0].ports[1].gbit_s = 400
    assert "drop" not in findings(result)["far-below-ceiling"].remedy


def test_a_matrix_with_links_does_not_say_that_it_measures_one_cards_memory():
    result = healthy_result("matrix")
    assert SHARED_GPU not in format_table(result)
    result.points = [point for point in result.points if point.shared_gpu]
    assert SHARED_GPU in format_table(result)


@pytest.mark.parametrize(("wait_us", "outcome"), [(20, "fail"), (None, "inconclusive")])
def test_the_power_cap_excuses_slow_memory_only_if_no_one_looked_for_other_programs(wait_us, outcome):
    side = Placement(throttled=["GPU power cap"], gpus=[GpuState(index=0, resting_wait_us=wait_us)])
    hosts = one_server()
    result = make_result([copy(hosts, "vram vram", 600, placement={"target": side})], hosts=hosts)
    assert judge_result(result).outcome == outcome


def test_a_part_that_has_failed_since_the_base_run_fails_the_gate_and_its_junit(tmp_path):
    runs = {}
    for name in ("healthy", "faulty", "still faulty"):
        hosts = one_server() if name == "healthy" else with_two_faults(one_server())
        runs[name] = make_result([copy(hosts, "dram vram", 55, repeats_gb_s=[54.9, 55, 55.1])], hosts=hosts, label=name)
    comparison = xferbench.compare(runs["healthy"], runs["faulty"], output=tmp_path / "gate.xml")
    assert comparison.outcome == "fail" and "mlx5_3 failed" in (tmp_path / "gate.xml").read_text()
    assert not xferbench.compare(runs["faulty"], runs["still faulty"]).failures


def test_two_machines_with_one_hostname_are_judged_apart():
    hosts = two_servers()
    hosts[1].hostname, hosts[1].ports[3].state = "node1", "down"
    result = store.decode(store.encode(make_result([rdma(hosts, "dram dram", 48)], hosts=hosts)).decode(), "result")
    assert (statuses(result)["node1", "mlx5_3"], statuses(result)["node1#2", "mlx5_3"]) == ("untested", "fail")
    assert store.decode(store.encode(result).decode(), "result").hosts == result.hosts


@pytest.mark.parametrize(("driver", "is_advised"), [("mlx5_core", True), ("efa", False)])
def test_slow_tcp_between_hosts_with_rdma_is_pointed_to_verbs_where_that_runs(driver, is_advised):
    hosts = two_servers()
    for port in hosts[1].ports:
        port.driver = driver
    rates = {"bandwidth_gb_s": 1, "limit_gb_s": 50, "limit_kind": "ethernet", "crosses_network": True, "placement": {}}
    point = make_point(backend="tcp", block_bytes=1 << 24, traits=Traits(over_sockets=True, fills_link="ip"), **rates)
    remedy = findings(make_result([point], hosts=hosts))["far-below-ceiling"].remedy
    assert ("--backend verbs" in remedy) == is_advised and "nixl" not in remedy


def test_a_finding_about_hardware_rules_out_a_pass():
    part = Part("node1", "nic", "mlx5_0")
    for about_hardware, outcome in ((False, "pass"), (True, "inconclusive")):
        finding = Finding("slow-direction", "", "", "", about_hardware)
        assert decide([part], [Evidence(part, "pass", "")], [finding]).outcome == outcome
