"""The GPU engines beyond what every backend passes, on the stand-in driver and on a GPU."""

import json

import numpy as np
import pytest

from xferbench.core.pattern import Expectation
from xferbench.measure.beside import best_trial, steps_within
from xferbench.measure.point import choose_engine
from xferbench.memory.region import StagedRegion
from xferbench.memory.vram import VramRegion
from xferbench.results.model import BesideTrial

OVER_PCIE = "--initiator-seg-type vram --target-seg-type dram --no-ceiling"
IN_VRAM = "--initiator-seg-type vram --target-seg-type vram --no-ceiling"
BRIEF = "--num-iter 5 --warmup-iter 1"


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    return request.getfixturevalue("fake_gpu") if request.param == "fake" else {}


@pytest.mark.parametrize(("engine", "held"), [("gather", "briefly"), ("gather-held", "throughout")])
def test_gather_takes_a_transfer_in_more_chunks_than_it_has_buffers(cli, gpu, engine, held):
    shape = "--block-size 70001 --batch-size 500 --layout scattered --pipeline-depth 2 --cache hot"
    points = cli("run --engine", engine, OVER_PCIE, shape, "--num-iter 2 --warmup-iter 0", env=gpu).verified_points()
    assert [(point["op"], point["traits"]["holds_sms"]) for point in points] == [("write", held), ("read", held)]


def test_kernels_keep_to_max_sms_and_the_drivers_copy_says_that_it_does_not(cli, gpu):
    options = "run --engine auto,kernel,bulk,gather,resident,device,copy --max-sms 1,3 --pipeline-depth 2"
    shape = "--block-size 40000 --batch-size 9 --layout scattered --total-buffer-size 2M"
    points = cli(options, OVER_PCIE, shape, BRIEF, env=gpu | {"FAKE_GPU_MOST_BLOCKS": "3"}).verified_points()
    assert {point["max_sms"] for point in points} == {1, 3}
    for point in points:
        is_idle = any("--max-sms has no effect" in warning for warning in point["warnings"])
        assert (is_idle, point["traits"]["max_sms"]) == (
            (True, None) if point["engine"] == "copy" else (False, point["max_sms"])
        )
        assert point["latency_clock"] == ("gpu" if point["engine"] == "device" else "host")


def test_persistent_kernels_outlast_their_rings_tags_and_their_launches(cli, gpu):
    shape = (
        "--op-type write --block-size 64 --pipeline-depth 200 --total-buffer-size 8M --warmup-iter 70000 --num-iter 500"
    )
    assert len(cli("run --engine resident,device", IN_VRAM, shape, env=gpu).verified_points()) == 2


def test_beside_is_skipped_with_a_remedy_where_no_gpu_takes_part(cli):
    outcome = cli(
        "run --beside decode --initiator-seg-type dram --block-size 4K --op-type write --total-buffer-size 1M"
    )
    (point,) = outcome.points
    assert (point["status"], point["beside_workload"], point["beside"]) == ("skipped", "decode", None)
    assert "--initiator-seg-type vram" in point["remedy"]


@pytest.mark.parametrize(("gather_gb_s", "chosen"), [(97.1, "gather"), (96.9, "kernel-graph")])
def test_of_engines_within_three_percent_the_one_that_leaves_the_gpu_freer_wins(gather_gb_s, chosen):
    rates_gb_s = {"copy": 30.0, "kernel": 99.0, "kernel-graph": 100.0, "gather": gather_gb_s}
    holds_sms = {"copy": "never", "kernel": "throughout", "kernel-graph": "throughout", "gather": "briefly"}
    assert choose_engine(rates_gb_s, holds_sms) == chosen


@pytest.mark.parametrize(
    ("figures", "chosen"),
    [
        ([(49, 98), (53.5, 93)], 1),  # clearly faster, and the GEMM loses under a tenth
        ([(53, 98), (54, 93)], 0),
        ([(50, 95), (51.5, 94)], 1),  # the rate gains more than the GEMM loses
        ([(28, 96), (48, 89), (52, 55)], 1),
    ],
)
def test_beside_a_gemm_the_fastest_trial_that_spares_it_wins(figures, chosen):
    trials = [BesideTrial(engine="kernel", gb_s=gb_s, kept_percent=kept) for gb_s, kept in figures]
    assert best_trial(trials) is trials[chosen]


def test_a_gemm_is_counted_only_while_transfers_are_timed():
    ends_ns = [0, 10, 20, 60, 100, 110]  # four times as slow from 20 to 100
    assert steps_within(ends_ns, [(0, 20)]) == 2
    assert steps_within(ends_ns, [(20, 40), (60, 100)]) == 1.5


@pytest.mark.gpu
def test_a_kernel_over_the_whole_gpu_costs_the_gemm_more_than_gather(cli):
    shape = "--op-type write --block-size 32K --batch-size 8192 --cache hot --measure-time 0.2s"
    outcome = cli("run --engine kernel,gather --beside decode", OVER_PCIE, shape)
    kernel, gather = (point["beside"] for point in outcome.verified_points())
    assert 0 < kernel["kept_percent"] < gather["kept_percent"]
    assert "GEMM keeps" in outcome.stdout


@pytest.mark.gpu
@pytest.mark.parametrize(("block_bytes", "count"), [(1, 150_000), (13, 70_000), (4096, 40), (70_001, 9)])
def test_the_gpus_check_finds_each_wrong_byte_that_the_hosts_does(block_bytes, count):
    random, step = np.random.default_rng(1), block_bytes + 3
    region = VramRegion.allocate(5 + count * step + 64, 0)
    starts = 5 + step * np.arange(count, dtype=np.uint64)
    span = (2, 3 + count * step + 20)
    region.fill(*span, seed=7)
    assert StagedRegion.check(region, *span, Expectation(*[np.array([2], np.uint64)] * 2, span[1], 7, 0)) is None

    image = np.empty(region.size_bytes, np.uint8)
    region.gpu.copy(image.ctypes.data, region.address, image.nbytes)
    sources, within = random.permutation(starts), np.arange(block_bytes, dtype=np.uint64)
    right = np.full_like(image, 0xA5)
    right[starts[:, None] + within] = image[sources[:, None] + within]
    expectation = Expectation(starts, sources, block_bytes, 7, 0xA5)
    edges = [2, 4, 5, 4 + block_bytes, 5 + block_bytes, int(starts[-1]), sum(span) - 1]
    for offset in [None, *edges, *random.integers(2, sum(span), 40)]:
        held = right.copy()
        held[[1, sum(span)] if offset is None else offset] ^= 0x10  # bytes outside the span do not count
        region.gpu.copy(region.address, held.ctypes.data, held.nbytes)
        found = [check(region, *span, expectation) for check in (VramRegion.check, StagedRegion.check)]
        assert [wrong and wrong.offset for wrong in found] == [offset, offset]
    region.close()


def test_persistent_kernels_refuse_a_transfer_with_blocks_of_two_sizes(cli, fake_gpu):
    latent = {"model_type": "deepseek_v32", "kv_lora_rank": 256, "qk_rope_head_dim": 32, "index_head_dim": 128}
    model = cli.folder / "config.json"
    model.write_text(json.dumps(latent | {"num_hidden_layers": 2, "num_attention_heads": 8, "dtype": "bfloat16"}))
    options = "--tokens 64 --op-type write --total-buffer-size 2M --engine kernel,resident,device"
    kernel, *persistent = cli("kv --model", model, options, IN_VRAM, BRIEF, env=fake_gpu).points
    assert kernel["verified"]
    assert ["blocks of one size" in point["reason"] for point in persistent] == [True, True]
