"""The one suite that every backend passes: on the CPU, on a GPU, and against the stand-in GPU driver."""

import importlib.util
import itertools

import pytest

from xferbench import backends

VRAM_ONLY = {"cuda-ipc"}
DRAM_ONLY = {"shm", "cma", "null"}
OWN_GPU_RUNTIME = {"torch", "torch-copy", "nixl"}  # the stand-in driver cannot serve these
SAME_PAIRS_ONLY = {"torch"}
BRIEF = "--total-buffer-size 1M --num-iter 12 --warmup-iter 2 --no-ceiling"


def places():
    for name in backends.BUILT_IN:
        if name not in VRAM_ONLY:
            yield pytest.param(name, "cpu", id=f"{name}-cpu")
        if name not in DRAM_ONLY | SAME_PAIRS_ONLY:  # NCCL on one GPU has a test of its own
            yield pytest.param(name, "gpu", id=f"{name}-gpu", marks=pytest.mark.gpu)
        if name not in DRAM_ONLY | OWN_GPU_RUNTIME:
            yield pytest.param(name, "fake-gpu", id=f"{name}-fake-gpu")


@pytest.fixture
def sweep(cli, name, place, request):
    """Runs a sweep on the backend, checks what holds for every point, and gives the points of each memory pair."""
    if name == "nixl" and not any(map(importlib.util.find_spec, ("nixl", "nixl_cu12", "nixl_cu13"))):
        pytest.skip("the nixl extra is not installed")
    backend = backends.get(name)
    segs = ["dram"] if place == "cpu" else ["dram", "vram"]
    far_segs = [backend.own_target_seg] if backend.own_target_seg else segs
    pairs = [pair for pair in itertools.product(segs, far_segs) if place == "cpu" or "vram" in pair]

    def run(options):
        outcome = cli(
            f"run --backend {name} --initiator-seg-type {','.join(segs)} --target-seg-type {','.join(segs)}",
            f"--engine {','.join(backend.engines) or 'auto'} --filepath",
            cli.folder,
            options,
            env=request.getfixturevalue("fake_gpu") if place == "fake-gpu" else None,
        )
        assert outcome.status == 0, outcome.stderr
        assert not cli.survivors()
        by_pair = [[p for p in outcome.points if (p["initiator_seg"], p["target_seg"]) == pair] for pair in pairs]
        for point in itertools.chain(*by_pair):
            assert (point["status"], point["verified"]) == ("ok", backend.moves_data), point["reason"]
            assert point["path"]
            assert point["bytes"] == point["transfers"] * point["block_bytes"] * point["batch"]
            assert point["bandwidth_gb_s"] == pytest.approx(point["bytes"] / point["seconds"] / 1e9)
            assert 0 < point["latency_us"]["mean"] <= point["latency_us"]["max"]
        return by_pair

    return run


def engine_count(name):
    return len(backends.get(name).engines) or 1


@pytest.mark.parametrize(("name", "place"), list(places()))
class TestEveryBackend:
    def test_both_operations_every_layout_and_odd_sizes(self, sweep, name):
        shapes = "--block-size 1,4096,70001 --batch-size 1,7 --layout contiguous,strided,scattered"
        for points in sweep(f"{shapes} {BRIEF}"):
            assert len(points) == 2 * 3 * 2 * 3 * engine_count(name)
            assert {point["transfers"] for point in points} == {12}

    def test_threads_depth_and_traffic(self, sweep, name):
        traffic = ["stream", "bidirectional"] + ["ping-pong"] * backends.get(name).ping_pong
        shapes = f"--num-threads 2 --pipeline-depth 3 --traffic {','.join(traffic)} --cache cold,hot"
        for points in sweep(f"{shapes} --block-size 65540 --batch-size 3 --layout scattered {BRIEF}"):
            assert {point["traffic"] for point in points} == set(traffic)
            for point in points:
                assert bool(point["round_trip_us"]) == (point["traffic"] == "ping-pong")
                assert len(point["shares"]) == (2 if point["traffic"] == "bidirectional" else 0)

    def test_preparing_and_registering_anew(self, sweep, name):
        for points in sweep(f"--reregister-mem --block-size 8K --batch-size 2 {BRIEF}"):
            assert len(points) == 2 * engine_count(name)
            assert all(point["phases_us"]["prepare"]["samples"] >= 12 for point in points)
