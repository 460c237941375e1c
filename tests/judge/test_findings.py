import os

import pytest
from msgspec import structs

import xferbench
from tests.fixtures.findings import AILING, VRAM, findings, line, on_server, placed, retyped
from tests.fixtures.harness import SMALL
from tests.fixtures.samples import SIZES, gpu_sweep, make_point, make_result
from xferbench.judge.assess import judge_result
from xferbench.kinds.kv.point import KvPoint
from xferbench.kinds.matrix.point import MatrixPoint
from xferbench.measure.samples import UNSTABLE_WARNING
from xferbench.present.verdict import word_verdict
from xferbench.results.model import Latency, Share
from xferbench.system.facts import Build
from xferbench.units import MIB

BY_OTHER_LOAD = {"unstable", "busy-machine", "throttled"}  # true whenever the test's own machine is busy
TWO_VRAMS = "--initiator-seg-type vram --target-seg-type vram --block-size 1M --op-type write --num-iter 2 --no-ceiling"


def found_in(outcome):
    assert outcome.status == 0, outcome.stderr
    return findings(xferbench.load(outcome.output))


def across_hosts(points):
    result = make_result(points)
    result.hosts[1].machine = "another"
    return result


def test_the_default_run_ends_with_a_verdict_and_no_false_finding(cli):
    outcome = cli("run")
    assert found_in(outcome).keys() <= BY_OTHER_LOAD | {"shared-gpu", "remote-numa"}
    verdict = outcome.stdout.partition("Verdict: ")[2].splitlines()
    assert verdict[0].startswith(("PASS", "INCONCLUSIVE")) and f"{len(outcome.points)} points verified" in verdict[0]
    titles = verdict[verdict.index("") + 1]
    assert titles.split()[:2] == ["case", "plateau"] and "limit" in titles and "ceiling" not in outcome.stdout
    assert "DRAM speed (no limit is known)" in outcome.stdout
    host = outcome.result["hosts"][0]
    assert ("share a GPU" in outcome.stdout) == (len(host["gpus"]) == 1)
    assert "NUMA" not in outcome.stdout or len(host["numa_nodes"]) > 1


def test_a_healthy_sweep_on_two_cards_raises_nothing_though_single_points_jitter():
    points = list(gpu_sweep())
    for number, point in enumerate(points):
        point.shared_gpu, point.target_device, point.seconds = False, int(point.target_seg == "vram"), 0.15
        point.placement, point.post_us = placed(), point.latency_us.mean
        if number % 5 == 4:  # the largest size among them
            point.bandwidth_gb_s /= 10
            point.warnings, point.placement = [UNSTABLE_WARNING], placed(0.2, cpus=[2], throttled=["GPU power cap"])
        if number % 15 == 13:
            point.ceiling_gb_s *= 1.3
    assert findings(on_server(points)) == {}


def test_the_verdict_gives_plateau_latency_and_half_size():
    rates = [1, 2, 4, 7, 9.8, 30, 10, 10.2, 9.9]  # one lucky point
    points = [make_point(block_bytes=size, bandwidth_gb_s=rate) for size, rate in zip(SIZES, rates, strict=False)]
    points += [make_point(op="read", block_bytes=size, bandwidth_gb_s=size / 2048) for size in SIZES[:3]]
    assert word_verdict(make_result(points)).headlines.rows == [
        ["write", "10.0 GB/s", "unknown", "80%", "0.410 us at 4 KiB", "32 KiB"],
        ["read", ">= 8.00 GB/s", "unknown", "64%", "0.410 us at 4 KiB", "8 KiB"],
    ]


def test_the_summary_owns_up_to_what_went_wrong():
    points = [make_point(ceiling_gb_s=None, verified=False), make_point(status="failed"), make_point(status="skipped")]
    verdict = word_verdict(make_result(points, status="failed"))
    assert not verdict.verdict.is_sound
    assert verdict.summary == (
        "INCONCLUSIVE  node7: no part failed; the run failed; "
        "1 point measured but not verified, 1 point failed, 1 point skipped"
    )


def test_scattered_small_blocks_are_blamed_on_their_descriptors(cli):
    shape = "--block-size 1 --batch-size 4096 --layout scattered --op-type write --format json"
    outcome = cli("run --backend shm", shape, *SMALL)
    assert "each of its 4096 blocks adds" in found_in(outcome)["descriptor-cost"].evidence
    assert "far-below-ceiling" not in found_in(outcome)
    assert "Finding: the cost per descriptor dominates" in outcome.stderr and "Finding" not in outcome.stdout


@pytest.mark.parametrize(
    ("shapes", "code"),
    [
        ([(4096, 1024, 0.2), (MIB, 1, 9)], "descriptor-cost"),
        ([(4096, 1024, 0.9), (MIB, 1, 1)], "far-below-ceiling"),  # large blocks are as slow
        ([(64, 1, 0.003), (64, 16, 0.045)], "far-below-ceiling"),  # one block takes as long as sixteen
        ([(4096, 1024, 0.2)], "far-below-ceiling"),  # nothing says what the socket could do
    ],
)
def test_descriptors_are_blamed_only_for_their_own_cost(shapes, code):
    points = [make_point(backend="tcp", block_bytes=size, batch=n, bandwidth_gb_s=rate) for size, n, rate in shapes]
    assert list(findings(make_result(points))) == [code]


def test_a_kv_cache_is_judged_against_its_one_piece():
    paged = make_point(**VRAM | {"backend": "nixl"}, batch=5040, bandwidth_gb_s=0.6, ceiling_gb_s=1500)
    shape = {"model": "m", "tokens": 1000, "kv_dtype": "bf16", "one_piece_gb_s": 640}
    points = [retyped(paged, KvPoint, page_size=page, ms_per_request=ms, **shape) for page, ms in ((8, 70), (16, 60))]
    verdict = word_verdict(make_result(points, kind="kv"))
    assert verdict.headlines.rows[0][::2] == ["16", "60.0 ms"]
    assert [finding.code for finding in verdict.verdict.findings] == ["descriptor-cost"]
    assert "--engine kernel" in verdict.verdict.findings[0].remedy


def test_larger_pages_of_the_same_bytes_do_not_excuse_small_ones():
    shapes = [(512, 8192, 3.6), (65536, 64, 9.2)]
    points = [make_point(block_bytes=size, batch=n, bandwidth_gb_s=rate, ceiling_gb_s=10) for size, n, rate in shapes]
    assert "block 512 B" in findings(make_result(points))["descriptor-cost"].evidence


def test_a_core_is_saturated_by_work_but_not_by_spinning(cli):
    outcome = cli(
        "run --backend slow --engine toiling,waiting --block-size 1M --op-type write --num-iter 3",
        *SMALL[:2],
        env=AILING,
    )
    result = xferbench.load(outcome.output)
    for point in result.points:
        point.placement["initiator"].cpu_cores = 1.0  # as both have on an idle machine
    found = findings(result)
    assert found["core-saturated"].evidence.startswith("toiling engine")
    assert found["far-below-ceiling"].evidence.startswith("waiting engine")
    assert "more case" not in found["core-saturated"].evidence + found["far-below-ceiling"].evidence


@pytest.mark.parametrize(
    ("fields", "codes"),
    [
        ({"backend": "tcp", "placement": placed(0.5, 0.99)}, ["core-saturated"]),
        ({"backend": "tcp", "placement": placed(0.3, 0.4)}, []),
        ({"backend": "tcp", "placement": placed(1, 1), "bandwidth_gb_s": 11.5}, []),
        ({"backend": "nixl", "placement": placed(1), "path": "NIXL UCX, rc_mlx5/mlx5_0:1, zero-copy"}, []),
        ({"backend": "nixl", "placement": placed(1), "path": "NIXL UCX, tcp/eth0, software emulation"}, []),
    ],
)
def test_across_hosts_a_core_must_explain_the_gap_to_the_line_rate(fields, codes):
    timing = {"bandwidth_gb_s": 4, "post_us": 100, "latency_us": Latency(samples=9, mean=100)}
    assert list(findings(across_hosts(line(**timing | fields)))) == codes


@pytest.mark.parametrize("ceiling_gb_s", [1250, None])
def test_nixls_emulated_read_is_flagged_with_its_remedy(ceiling_gb_s):
    nixl = VRAM | {"backend": "nixl", "target_device": 1, "placement": placed(1, 1), "ceiling_gb_s": ceiling_gb_s}
    points = line(op="write", path="NIXL UCX, cuda_ipc/cuda, zero-copy", bandwidth_gb_s=1113, **nixl)
    points += line(op="read", path="NIXL UCX, tcp/lo, software emulation", bandwidth_gb_s=0.4, **nixl)
    (finding,) = judge_result(on_server(points)).findings
    assert finding.code == "far-below-ceiling" and "UCX_CUDA_IPC_ENABLE_GET_ZCOPY=on" in finding.remedy
    assert finding.evidence.startswith("read, block") and "0.400 GB/s" in finding.evidence


def test_series_with_different_remedies_make_one_finding():
    staged = {"backend": "tcp", "bandwidth_gb_s": 1}
    points = line(**staged) + line(**staged, target_seg="vram")
    (finding,) = judge_result(make_result(points)).findings
    assert finding.evidence.startswith("(1) dram/dram") and "; (2) dram/vram" in finding.evidence
    assert finding.remedy.startswith("(1) --backend shm") and "; (2) --backend cuda-ipc" in finding.remedy
    for point in points:
        point.placement = placed()
    (finding,) = judge_result(make_result(points)).findings
    assert finding.code == "core-saturated" and finding.evidence.endswith("(1 more case like it)")


def test_a_good_small_block_does_not_hide_a_slow_large_one():
    points = [make_point(), make_point(block_bytes=64 * MIB, bandwidth_gb_s=1)]
    assert "64 MiB" in findings(make_result(points))["far-below-ceiling"].evidence


@pytest.mark.parametrize(("traffic", "codes"), [("stream", ["far-below-ceiling"]), ("ping-pong", [])])
def test_a_small_ping_pong_is_not_judged_by_its_bandwidth(traffic, codes):
    points = line([8], backend="tcp", traffic=traffic, bandwidth_gb_s=0.001, ceiling_gb_s=0.6)
    assert list(findings(on_server(points))) == codes


def test_a_rate_that_differs_between_repeats_is_unstable(cli):
    options = "--block-size 4K,8K,16K --op-type write --repeats 2 --num-iter 1 --warmup-iter 0 --no-ceiling"
    outcome = cli("run --backend slow --engine unsteady", options, *SMALL[:2], env=AILING)
    assert "over 2 repeats (3 of 3 points)" in found_in(outcome)["unstable"].evidence


@pytest.mark.parametrize(
    ("points", "evidence"),
    [
        (line(warnings=[UNSTABLE_WARNING], spread_percent=60, bandwidth_gb_s=2), "varies by 60%"),
        ([make_point(seconds=60, worst_window_gb_s=0.5)], "stalls to 0.500"),
        ([make_point(seconds=0.05, worst_window_gb_s=0.5, warnings=[UNSTABLE_WARNING])], None),
    ],
)
def test_instability_takes_many_short_passes_or_a_long_one_and_excuses_a_gap(points, evidence):
    found = findings(make_result(points))
    assert list(found) == ["unstable"] * bool(evidence)
    assert evidence is None or evidence in found["unstable"].evidence


def test_threads_that_share_a_core_find_the_machine_busy(cli):
    options = f"--num-threads 3 --initiator-cpus {min(os.sched_getaffinity(0))} --duration 30ms --no-ceiling"
    outcome = cli("run --backend shm --engine memcpy --block-size 4K,8K,16K --op-type write", options, *SMALL[:2])
    assert found_in(outcome).keys() & {"busy-machine", "throttled"}  # under a CPU quota, the latter


def test_a_shared_gpu(cli, fake_gpu):
    assert (
        "1 of 1 point"
        in found_in(cli("run", TWO_VRAMS, *SMALL[:2], env=fake_gpu | {"FAKE_GPUS": "1"}))["shared-gpu"].evidence
    )
    assert found_in(cli("run", TWO_VRAMS, *SMALL[:2], env=fake_gpu)).keys() <= BY_OTHER_LOAD


def test_gpus_without_peer_access(cli, fake_gpu):
    outcome = cli("run", TWO_VRAMS, *SMALL[:2], env=fake_gpu | {"FAKE_GPU_NO_PEERS": "1"})
    assert found_in(outcome)["no-peer-access"].evidence.startswith("GPU 0 cannot address GPU 1")
    assert "Finding: no peer access" in outcome.stdout


@pytest.mark.parametrize(
    ("fields", "evidence", "node"),
    [
        ({"placement": placed(nodes=(0, 1))}, "the target's DRAM is on node 1, but the initiator ran on node 0", 0),
        ({"placement": placed(cpus=[3])}, "the initiator's DRAM is on node 0, but the initiator ran on node 1", 1),
        ({"placement": placed(cpus=[3], nodes=(1, None)), "target_seg": "vram"}, "but GPU 0 is on node 0", 0),
    ],
)
def test_memory_on_a_remote_node(fields, evidence, node):
    (finding,) = judge_result(on_server(line(**fields))).findings
    assert finding.code == "remote-numa" and evidence in finding.evidence
    assert f"--initiator-cpus node{node} --target-cpus node{node}" in finding.remedy


def test_another_machines_nodes_are_its_own():
    result = on_server(line(placement=placed(nodes=(0, 1))))
    result.hosts[1].machine = "another"
    assert findings(result) == {}


@pytest.mark.parametrize(
    ("link", "rate_gb_s", "evidence"),
    [
        ({"pcie_width": 8}, 26, "GPU 0: PCIe link is x8 of x16"),
        ({"pcie_generation": 3}, 12.5, "GPU 0: runs at Gen3 x16"),
        ({}, 3.2, "GPU 0: runs at Gen1 x16"),
        ({}, 53, None),  # it was only resting
        ({}, 20, None),
        ({"pcie_width": 8}, 53, None),
        ({"pcie_generation": 5}, 20, None),
    ],
)
def test_a_pcie_link_is_blamed_only_if_the_rates_bear_it_out(link, rate_gb_s, evidence):
    found = findings(on_server(line(target_seg="vram", bandwidth_gb_s=rate_gb_s, ceiling_gb_s=rate_gb_s), **link))
    assert list(found) == ["pcie-link"] * bool(evidence)
    assert evidence is None or evidence in found["pcie-link"].evidence


def test_a_debug_build_on_one_side():
    result = make_result(line())
    result.hosts[1].build = Build(version="0.1.0", mode="debug")
    assert findings(result)["debug-build"].evidence == "the target ran a debug build"


@pytest.mark.parametrize(("reason", "remedy"), [("CPU quota", "--cpus"), ("GPU temperature", "nvidia-smi")])
def test_throttling(reason, remedy):
    (finding,) = judge_result(make_result(line(placement=placed(0.4, throttled=[reason]), seconds=0.05))).findings
    assert finding.evidence == f"{reason} on the initiator (4 of 4 points)" and remedy in finding.remedy


@pytest.mark.parametrize(("slowest_gb_s", "codes"), [(340, []), (25, ["slow-pair"])])
def test_a_matrix_names_its_slow_pair_and_accepts_its_diagonal(slowest_gb_s, codes):
    points = []
    for near, far in ((near, far) for near in range(3) for far in range(3)):
        rate = 1200 if near == far else slowest_gb_s if (near, far) == (2, 1) else 350
        case = {"initiator_device": near, "target_device": far, "shared_gpu": near == far, "block_bytes": 64 * MIB}
        points.append(retyped(make_point(**VRAM, **case, bandwidth_gb_s=rate, ceiling_gb_s=rate), MatrixPoint))
    verdict = word_verdict(structs.replace(on_server(points, cards=3), kind="matrix"))
    assert [finding.code for finding in verdict.verdict.findings] == codes
    assert verdict.headlines.rows[0][0].endswith("GB/s (2/1)") and verdict.headlines.rows[0][2].startswith("350 GB/s")


def test_a_slow_pair_among_those_that_run_at_once():
    shares = [
        Share(op="write", initiator_device=0, target_device=far, bytes=1, bandwidth_gb_s=25, active_gb_s=rate)
        for far, rate in ((1, 300), (2, 25), (3, 310))
    ]
    found = findings(on_server([make_point(**VRAM, block_bytes=64 * MIB, shares=shares)], cards=4))
    assert "GPU 0 to GPU 2: P2P 25.0 GB/s, and the median pair 300" in found["slow-pair"].evidence


@pytest.mark.parametrize(("read_gb_s", "codes"), [(4, []), (1, ["lopsided"])])
def test_lopsided_directions(read_gb_s, codes):
    shares = [
        Share(op=op, initiator_device=0, target_device=0, bytes=1, bandwidth_gb_s=rate)
        for op, rate in (("write", 10 - read_gb_s), ("read", read_gb_s))
    ]
    assert list(findings(make_result(line(traffic="bidirectional", shares=shares)))) == codes
