import json
import os
import shlex
import signal
import sys

import pytest
import torch

import xferbench
from tests.fixtures.harness import COMMAND
from tests.fixtures.rank_harness import PROGRAMS, QUICK, run_expert_layer, torchrun_variables
from xferbench import interrupts
from xferbench.errors import Unavailable, UsageError
from xferbench.kinds.alltoall.batch import Batch, GroupLimit
from xferbench.kinds.alltoall.exchange import Shape
from xferbench.kinds.gemm_scatter.options import GemmScatter
from xferbench.kinds.gemm_scatter.reference import Reference
from xferbench.kinds.gemm_scatter.tiling import gpu_tiling
from xferbench.present.plot.draw import render_plot
from xferbench.ranks.inputs import RandomRows
from xferbench.ranks.options import RankOptions
from xferbench.ranks.timing import time_steps

CPU = torch.device("cpu")
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
FAULTS = {"PYTHONPATH": os.pathsep.join(filter(None, [str(PROGRAMS / "faults"), os.environ.get("PYTHONPATH")]))}


@pytest.mark.system
def test_alltoall_verifies_on_shapes_that_do_not_divide(cli):
    outcome = cli(
        "alltoall --device cpu --ranks 4 --tokens 9 --hidden 131 --experts 10 --top-k 3 --dtype bf16,fp8",
        "--routing skewed,all-to-one --balance uneven --repeats 2",
        QUICK,
    )
    points = outcome.verified_points()
    assert len(points) == 8
    assert [host["role"] for host in outcome.result["hosts"]] == ["rank 0", "rank 1", "rank 2", "rank 3"]
    case = {"dtype": "fp8", "routing": "all-to-one", "balance": "uneven", "method": "eager"}
    (point,) = [point for point in points if case.items() <= point.items()]
    assert (point["rank_tokens"], point["received_rows"]) == ([9, 6, 3, 0], [18, 0, 0, 0])
    dispatch, combine = point["dispatch"], point["combine"]
    assert (dispatch["bytes"], combine["bytes"]) == (18 * 131, 18 * 262)
    metadata_bytes = 4 * (3 + 3 + 2 + 2)  # ids, weights, scales, origin
    assert (dispatch["off_rank_bytes"], combine["off_rank_bytes"]) == (9 * (131 + metadata_bytes), 9 * 262)
    assert dispatch["bandwidth_gb_s"] == pytest.approx(18 * 131 / 4 / dispatch["time_us"] / 1e3)
    # A phase that beats its reference copy has none, but a plain copy outruns the many small steps of most.
    with_reference = [
        point[name] for point in points for name in ("dispatch", "combine") if point[name]["ceiling_path"]
    ]
    assert with_reference
    assert all(phase["ceiling_gb_s"] >= 0.999 * phase["bandwidth_gb_s"] for phase in with_reference)
    assert point["total_us"] == pytest.approx(dispatch["time_us"] + combine["time_us"])
    assert (dispatch["latency_us"]["samples"], len(point["repeats_us"])) == (4, 2)
    assert point["speedup"] == pytest.approx(points[points.index(point) - 1]["total_us"] / point["total_us"])
    assert render_plot([xferbench.load(outcome.output)], "svg").count(b"Dispatch") >= 2
    assert not cli.survivors()


@pytest.mark.system
def test_gemm_scatter_takes_iris_flags_verifies_and_fails_on_a_missing_tile(cli):
    outcome = cli(
        "gemm-scatter --device cpu --num_ranks 3 -m 50 -n 111 -k 33",
        "--datatype fp16,BF16,fp32 --BLK_M 16 --BLK_N 32 -v -b",
        QUICK,
        env=FAULTS,
    )
    points = outcome.points
    assert outcome.status == 1
    assert "wrong result on rank 0: C[16, 69] was never written" in outcome.error
    assert [point["verified"] for point in points] == [True] * 3 + [False] + [True] * 8
    assert [point["method"] for point in points] == ["torch", "torch-copy", "bulk", "fused"] * 3
    fused = points[-1]
    assert fused["tiling"] == {"blk_m": 16, "blk_n": 32}
    assert fused["tflops"] == pytest.approx(2 * 50 * 111 * 33 / fused["total_ms"] / 1e9)
    assert fused["off_rank_bytes"] == 2 * 50 * 111 * 4
    assert 0 < fused["error_over_tolerance"] < 1


@pytest.mark.system
def test_faults_in_dispatch_and_combine_fail_the_run(cli):
    outcome = cli(
        "alltoall --device cpu --ranks 2 --method eager --tokens 21,22,23,24,25,26 --hidden 8 --experts 4 --top-k 1",
        QUICK,
        env=FAULTS,
    )
    misrouted, wrong_weight, lost_row, stale, idle_when_timed, sound = outcome.points
    assert (outcome.status, outcome.result["status"]) == (1, "failed")
    assert "on rank 0: dispatch brought" in misrouted["reason"]
    assert misrouted["reason"] in outcome.error
    assert "token 3 of rank 1 has wrong weights" in wrong_weight["reason"]
    assert "on rank 1: after combine, element 0 of token 3 is 0" in lost_row["reason"]
    assert "rank 1" in stale["reason"]
    assert "dispatch brought -1 tokens from rank 1" in idle_when_timed["reason"]
    assert not any(point["verified"] or point["total_us"] for point in outcome.points[:-1])
    assert sound["verified"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_reference_accepts_rounding_but_not_a_lost_step(dtype):
    a, b = (RandomRows([seed], 16, 16384, dtype, CPU) for seed in (1, 2))
    reference, left, right = Reference(a[:], b, 16), a[:].double(), b[:].double().T
    assert reference.check((left @ right).to(dtype))[1] is None
    assert "it should be" in reference.check((left[:, 16:] @ right[16:]).to(dtype))[1]


def test_routings_have_the_load_that_they_promise():
    shape = Shape(8, 2000, 1, 256, 8, "bf16")
    uniform, skewed = (Batch(shape, CPU, [1], routing, [2000] * 8) for routing in ("uniform", "skewed"))
    assert sum(uniform.traffic[0]) / 2000 == pytest.approx(5.29, abs=0.06)  # 8 (1 - C(224, 8) / C(256, 8))
    assert skewed.traffic[0][0] > 4 * skewed.traffic[0][7] > 0
    assert all(len(set(ids)) == 8 for ids in skewed.ids[0].tolist())


def test_group_limited_routing_keeps_each_token_in_its_groups():
    batch = Batch(Shape(8, 2000, 1, 256, 8, "bf16"), CPU, [1], GroupLimit(8, 4), [2000] + [0] * 7)
    assert max(len(set(groups)) for groups in (batch.ids[0] // 32).tolist()) == 4
    assert all(len(set(ids)) == 8 for ids in batch.ids[0].tolist())
    assert batch.traffic[0] == pytest.approx([2000 * 4 / 8] * 8, rel=0.1)


@pytest.mark.system
def test_a_users_layer_agrees_with_one_process(cli):
    for lines in run_expert_layer(cli, "torch eager", [variables | NO_GPU for variables in torchrun_variables(2)]):
        assert lines == ["torch agrees on cpu with heap", "eager agrees on cpu with heap"]


@pytest.mark.parametrize(("suspended_in", "calls"), [(None, 5), (2, 5), (4, 8)])
def test_steps_are_timed_again_if_a_rank_was_suspended_among_them(monkeypatch, suspended_in, calls):
    monkeypatch.setattr(interrupts, "_resumptions_s", [])  # so that later runs in this process get no warning
    monkeypatch.setattr(interrupts, "_received_s", {})
    made = []

    def step():  # The first call and the warm-up come before the three timed ones.
        made.append(None)
        if len(made) == suspended_in:
            signal.raise_signal(signal.SIGCONT)

    with interrupts.held(), xferbench.join_ranks("cpu") as group:
        (samples,) = time_steps(group, [step], RankOptions(num_iter=3, warmup_iter=1))
    assert (len(made), len(samples)) == (calls, 3)


def test_expert_parallel_refuses_misuse():
    shape = {"max_tokens": 2, "hidden": 4, "experts": 2, "top_k": 1}
    tokens, ids, weights = torch.ones(3, 4).bfloat16(), torch.zeros(3, 1, dtype=torch.int32), torch.ones(3, 1)
    with xferbench.join_ranks("cpu") as group:
        with pytest.raises(Unavailable, match="graphs need GPUs"):
            xferbench.ExpertParallel(group, **shape, method="graph")
        exchange = xferbench.ExpertParallel(group, **shape)
        with pytest.raises(UsageError, match="needs a dispatch"):
            exchange.combine()
        with pytest.raises(UsageError, match="has 3 tokens, but room was made for 2"):
            exchange.dispatch(tokens, ids, weights)
        with pytest.raises(UsageError, match=r"tokens must be torch.bfloat16 of shape \[2, 4\], not torch.float32"):
            exchange.dispatch(tokens[:2].float(), ids[:2], weights[:2])
        received = exchange.dispatch(tokens[:2], ids[:2], weights[:2])
        assert exchange.combine(received.tokens * 3).tolist() == [[3] * 4] * 2
        exchange.close()
        with pytest.raises(UsageError, match="closed"):
            exchange.combine()
    assert received.tokens.sum() == 8  # still mapped


@pytest.mark.system
def test_what_needs_a_gpu_is_skipped_or_refused_with_a_pointer_to_recorded_results(cli):
    refused = cli.start("gemm-scatter --ranks 1 --device cuda", env=NO_GPU)
    command = "alltoall --ranks 1 --tokens 3 --method torch,eager,graph,step --collectives gloo --routing group-limited"
    skipped = cli(command, QUICK, env=NO_GPU)
    assert (skipped.status, [point["status"] for point in skipped.points]) == (0, ["ok", "ok", "skipped", "skipped"])
    assert "xferbench report results/ --latest --kind alltoall" in skipped.stdout
    assert refused.finish().status == 1
    assert "xferbench report results/ --latest --kind gemm-scatter" in refused.finish().error


@pytest.mark.system
def test_a_shape_that_does_not_fit_is_refused_before_anything_is_allocated(cli):
    outcome = cli("gemm-scatter --ranks 1 --device cpu -m 1000000 -n 1000000")
    assert outcome.status == 2
    assert "TiB of DRAM" in outcome.error
    assert not outcome.output.exists()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("gemm-scatter --ranks 3 -n 100", "-n 100 does not divide among 3 ranks; use 99 or 102"),
        ("gemm-scatter --m 1 --n 1 --k 1 --ranks 2", "use 2"),  # as a result's `command` spells them
        ("alltoall --ranks 4 --experts 16 --routing all-to-one", "give it 4"),
        ("alltoall --experts 4", "--top-k 8 needs as many distinct experts"),
        ("alltoall --routing group-limited --experts 100", "does not divide into --expert-groups 8"),
        ("alltoall --routing group-limited --experts 16 --top-groups 3", "leaves a token 6"),
        ("alltoall --ranks 65", "at most 64"),
    ],
)
def test_shapes_that_cannot_work_are_refused_at_once(cli, command, cause):
    outcome = cli(command)
    assert outcome.status == 2
    assert cause in outcome.error


def test_tiles_follow_the_gpus_shared_memory():
    assert gpu_tiling(GemmScatter(), 2, 132, 227 << 10).blk_n == 256
    assert gpu_tiling(GemmScatter(), 2, 58, 99 << 10).blk_n == 128
    with pytest.raises(UsageError, match="need 256 KiB of shared memory, and the GPU has 227 KiB"):
        gpu_tiling(GemmScatter(blk_m=256, num_stages=4), 2, 132, 227 << 10)
    with pytest.raises(UsageError, match="--blk-m: must be a power of two"):
        GemmScatter(blk_m=48)


@pytest.mark.netns
def test_both_workloads_under_torchrun_on_two_hosts(cli, two_hosts):
    command = f"{shlex.join(COMMAND)} {{}} --device cpu {QUICK}"
    script = cli.folder / "both.sh"
    script.write_text(
        f"{command.format('alltoall --tokens 5 --hidden 130 --dtype fp8 --balance even,uneven -o alltoall.json')} &&\n"
        f"{command.format('gemm-scatter -m 20 -n 30 -k 10 -o gemm.json')}\n"
    )
    nodes = [
        cli.start(
            f"--nnodes 2 --node-rank {rank} --master-addr {two_hosts[0].ip} --master-port 29400 --no-python sh",
            script,
            prefix=host.prefix,
            program=(sys.executable, "-m", "torch.distributed.run"),
            env={"XFERBENCH_TOKEN": "a shared secret"},
        )
        for rank, host in enumerate(two_hosts)
    ]
    first, second = (node.finish() for node in nodes)
    assert (first.status, second.status, second.stdout) == (0, 0, ""), first.stderr + second.stderr
    for name in ("alltoall.json", "gemm.json"):
        text = (cli.folder / name).read_text()
        assert "a shared secret" not in text
        assert len(json.loads(text)["hosts"]) == 2
        for point in json.loads(text)["points"]:
            if point["method"] == "torch":
                assert point["verified"]
                assert point["path"].endswith("by gloo")
            else:
                assert "cannot share a heap" in point["reason"]
