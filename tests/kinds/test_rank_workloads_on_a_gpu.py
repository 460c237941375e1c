import importlib.util
import subprocess
import sys

import pytest

from tests.fixtures.rank_harness import PROGRAMS, QUICK, run_expert_layer, torchrun_variables
from xferbench.gpu import driver


def verified_on_2_and_8_ranks(cli, command, odd_shape, real_shape):
    """Both at once, as most of their time goes into starting."""
    runs = [
        cli.start(command, f"--device cuda --ranks {ranks}", shape, QUICK)
        for ranks, shape in ((2, odd_shape), (8, real_shape))
    ]
    return [point for running in runs for point in running.finish().verified_points()]


@pytest.mark.gpu
def test_alltoall_verifies_with_every_method(cli):
    odd_shape = "--tokens 1,1100 --hidden 1031 --experts 7 --top-k 3 --dtype bf16,fp8 --collectives gloo"
    points = verified_on_2_and_8_ranks(cli, "alltoall", odd_shape, "--tokens 128")
    assert [point["method"] for point in points] == ["torch", "eager", "graph"] * 5
    assert all(point["shared_gpu"] == (point["ranks"] > driver.device_count()) for point in points)
    assert all(point["dispatch"]["alone_gb_s"] > 0 for point in points[2::3])


@pytest.mark.gpu
def test_gemm_scatter_verifies_with_every_method(cli):
    odd_shape = "-m 333 -n 262 -k 100 --datatype bf16,fp32 --blk-m 64 --blk-n 64"
    points = verified_on_2_and_8_ranks(cli, "gemm-scatter", odd_shape, "-m 16384 -n 16384 -k 16384")
    assert [point["method"] for point in points] == ["torch", "torch-copy", "bulk", "fused"] * 3


@pytest.mark.gpu
def test_a_users_layer_agrees_with_one_process_on_gpus(cli):
    # Distinct host ids make NCCL accept ranks that share a GPU.
    variables = [each | {"NCCL_HOSTID": each["RANK"]} for each in torchrun_variables(2)]
    for lines in run_expert_layer(cli, "torch eager graph", variables):
        assert lines[-3:] == [f"{method} agrees on cuda with nccl" for method in ("torch", "eager", "graph")]


@pytest.mark.skipif(not importlib.util.find_spec("triton") or not driver.absence(), reason="needs Triton and no GPU")
@pytest.mark.parametrize("mode", ["interpret", "compile"])
def test_the_kernels_without_a_gpu(mode):
    outcome = subprocess.run([sys.executable, "-P", PROGRAMS / "kernels_without_gpu.py", mode], capture_output=True)
    if b"only 0-dimensional arrays" in outcome.stderr:
        pytest.skip("this Triton's interpreter needs numpy below 2.4")
    assert outcome.returncode == 0, outcome.stderr.decode()
