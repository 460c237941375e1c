"""The default sweep on a real GPU, alone and beside a process that loads its PCIe link, and our own GEMM."""

import sys

import pytest

import xferbench
from xferbench.gpu import driver, tensor_gemm
from xferbench.judge.assess import judge_result
from xferbench.judge.gpu_compute import check_own_gemm
from xferbench.results.host import describe_host
from xferbench.results.model import SweepPoint

pytestmark = pytest.mark.gpu

LOAD = """
import contextlib, sys
from xferbench.gpu import driver
gpu, size, cleanup = driver.device(0), 256 << 20, contextlib.ExitStack()
vram, dram = gpu.allocate(size, cleanup), gpu.allocate_pinned(size, cleanup)
print("loading", file=sys.stderr, flush=True)
while True:
    gpu.copy(dram, vram, size)
    gpu.copy(vram, dram, size)
"""


def default_run(cli):
    outcome = cli("run")
    outcome.verified_points()
    result = xferbench.load(outcome.output)
    return outcome, result, {finding.code: finding for finding in judge_result(result).findings}


def large_vram_points(result) -> list[SweepPoint]:
    return [p for p in result.points if "vram" in (p.initiator_seg, p.target_seg) and p.block_bytes == 64 << 20]


def test_each_vram_route_stands_against_its_limit_and_nothing_is_blamed(cli):
    outcome, result, found = default_run(cli)
    points = large_vram_points(result)
    assert len(points) == 6
    for point in points:
        assert 0 < point.bandwidth_gb_s < point.limit_gb_s
        assert point.limit_path in outcome.stdout
    assert found.keys() <= {"shared-gpu"}


def test_another_process_on_the_link_is_named(cli):
    cli.start(program=(sys.executable, "-c", LOAD)).wait_for_stderr("loading")
    _, _, found = default_run(cli)
    assert "over its PCIe link while xferbench rested" in found["other-process"].evidence
    assert not found.keys() & {"slow-link", "pcie-link", "far-below-ceiling"}


def test_our_own_gemm_is_right_and_does_not_fail_the_gpu():
    host, outcome = describe_host("initiator"), tensor_gemm.measure_gemm(driver.device(0))
    assert outcome.wrong_elements == 0
    assert "fail" not in {one.status for one in check_own_gemm(host, host.gpus[0], *outcome)}
