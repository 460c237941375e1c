"""VRAM that is allocated, named or seen in other ways than the plain one."""

import sys

import pytest

from tests.fixtures.harness import SMALL

VRAM = "--initiator-seg-type vram --target-seg-type vram --block-size 70001"
ON_BOTH = ["fake", pytest.param("real", marks=pytest.mark.gpu)]
TWO_RANKS_TRY_HANDLES = """
import multiprocessing, os, types
from xferbench.gpu import driver
from xferbench.ranks.sharing import try_vram_handles

ends = multiprocessing.Pipe()
child = os.fork()
rank = 0 if child else 1
ends[1 - rank].close()

def gather(value, kind):
    ends[rank].send(value)
    other = ends[rank].recv()
    return [other, value] if rank else [value, other]

problems = gather(try_vram_handles(types.SimpleNamespace(rank=rank, gather=gather), driver.device(0)), str)
if child:
    os.waitpid(child, 0)
    print(*problems, sep="\\n")
"""


@pytest.mark.parametrize("place", ON_BOTH)
def test_vmm_memory_is_shared_by_descriptor_in_both_directions(cli, fake_gpu, place):
    # The stand-in gives VMM memory no IPC handle, and here it opens none either.
    env = fake_gpu | {"FAKE_GPU_NO_IPC": "open"} if place == "fake" else None
    segs = "--initiator-seg-type dram,vram --target-seg-type dram,vram"
    shape = "--traffic stream,ping-pong --block-size 70001 --engine auto --no-ceiling"
    outcome = cli("run --vram-allocator vmm", segs, shape, *SMALL, env=env)
    for point in outcome.verified_points():
        assert point["path"].endswith(", VMM") == ("vram" in (point["initiator_seg"], point["target_seg"]))
    assert outcome.result["options"]["vram_allocator"] == ["vmm"]


@pytest.mark.parametrize("allocator", ["plain", pytest.param("vmm", marks=pytest.mark.long)])
def test_sides_that_each_see_only_their_own_gpu_still_share_memory(cli, fake_gpu, allocator):
    target = cli.target("--once", env=fake_gpu | {"FAKE_GPUS": "1", "FAKE_GPU_FIRST": "1"})
    command = f"initiator --target {target.address} --vram-allocator {allocator}"
    for point in cli(command, VRAM, *SMALL, env=fake_gpu | {"FAKE_GPUS": "1"}).verified_points():
        assert point["backend"] == "cuda-ipc" and "to a hidden one" in point["path"] and point["ceiling_gb_s"]


@pytest.mark.long
def test_a_hidden_gpu_whose_handle_does_not_open_is_named(cli, fake_gpu):
    target = cli.target("--once", env=fake_gpu | {"FAKE_GPUS": "1", "FAKE_GPU_FIRST": "1"})
    env = fake_gpu | {"FAKE_GPUS": "1", "FAKE_GPU_NO_IPC": "open"}
    error = cli(f"initiator --target {target.address} --backend cuda-ipc", VRAM, *SMALL, env=env).error
    assert "does not see its GPU GPU-0202" in error and "CUDA_VISIBLE_DEVICES" in error


@pytest.mark.parametrize("place", ON_BOTH)
def test_ranks_that_can_open_each_others_vram_report_no_problem(cli, fake_gpu, place):
    outcome = cli(program=(sys.executable, "-c", TWO_RANKS_TRY_HANDLES), env=fake_gpu if place == "fake" else None)
    assert outcome.stdout.splitlines() == ["None", "None"]


def test_ranks_that_cannot_open_each_others_vram_name_the_peer(cli, fake_gpu):
    outcome = cli(program=(sys.executable, "-c", TWO_RANKS_TRY_HANDLES), env=fake_gpu | {"FAKE_GPU_NO_IPC": "open"})
    first, second = outcome.stdout.splitlines()
    assert "rank 0 cannot open the VRAM of rank 1" in first and "rank 1 cannot open the VRAM of rank 0" in second


def test_a_mig_slice_has_its_own_kind_of_uuid_and_is_found_by_torchs(cli, fake_gpu):
    program = (
        "from xferbench.gpu import driver; uuid = driver.device(1).uuid;"
        "print(uuid[:12], driver.device_with_uuid('GPU' + uuid[3:]).index)"
    )
    env = fake_gpu | {"FAKE_GPU_NAME": "NVIDIA H100 80GB HBM3 MIG 1g.10gb"}
    assert cli(program=(sys.executable, "-c", program), env=env).stdout.split() == ["MIG-02020202", "1"]


@pytest.mark.gpu
def test_torchs_asynchronous_allocator_is_named_as_the_cause(cli):
    env = dict.fromkeys(("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"), "backend:cudaMallocAsync")
    error = cli("run --backend torch-copy", VRAM, *SMALL, env=env).error
    assert "cudaMallocAsync allocator cannot share" in error and "PYTORCH_ALLOC_CONF" in error
