"""Measures and verifies one shape of GEMM with all-scatter with each method."""

import dataclasses
from collections import defaultdict

import numpy as np
import torch

from xferbench.kinds.gemm_scatter.methods import Operands, open_method
from xferbench.kinds.gemm_scatter.options import GemmScatter
from xferbench.kinds.gemm_scatter.point import GemmScatterPoint
from xferbench.kinds.gemm_scatter.reference import CHUNK_ELEMENTS, Reference, wider_type
from xferbench.kinds.gemm_scatter.tiling import gpu_tiling
from xferbench.measure.statistics import latency_of, unless_beaten
from xferbench.ranks import timing
from xferbench.ranks.case_loop import RankCase, kernel_unavailable_reason
from xferbench.ranks.group import Group
from xferbench.ranks.inputs import RandomRows
from xferbench.ranks.timing import Samples, median_s
from xferbench.units import round_up

_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
_DEFAULTS = {"cuda": (8192, 4608, 36864, "fp16"), "cpu": (1024, 1536, 512, "fp32")}
_TILED = ("bulk", "fused")
_CPU_TILE = 256
_CHUNKS_AT_ONCE = 5
_SLOWEST_FLOPS = {"cuda": 1e11, "cpu": 1e9}  # computing the reference product any slower counts as a stall


def plan(group: Group, options: GemmScatter) -> list["GemmScatterCase"]:
    m, n, k, default_type = _DEFAULTS[group.device.type]
    m, n, k = options.m or m, options.n or round_up(n, group.size), options.k or k
    unavailable_reasons = {"torch": None, "torch-copy": group.heap_unavailable_reason} | dict.fromkeys(
        _TILED, kernel_unavailable_reason(group)
    )
    cases = []
    for datatype in options.datatype or [default_type]:
        points = [
            GemmScatterPoint(
                method=method, reason=unavailable_reasons[method], device=group.device.type, ranks=group.size,
                m=m, n=n, k=k, datatype=datatype,
            )
            for method in options.method
        ]  # fmt: skip
        for point in points:
            if point.method in _TILED and point.reason is None:
                point.tiling = _tiling(group, options, _TYPES[datatype])
        cases.append(GemmScatterCase(group, points, options))
    return cases


def _tiling(group: Group, options: GemmScatter, dtype: torch.dtype) -> dict[str, int]:
    if not group.on_gpu:
        return {"blk_m": options.blk_m or _CPU_TILE, "blk_n": options.blk_n or _CPU_TILE}
    from xferbench.kinds.gemm_scatter.kernels import gpu_resources

    return dataclasses.asdict(gpu_tiling(options, dtype.itemsize, *gpu_resources(group.device)))


class GemmScatterCase(RankCase[GemmScatterPoint]):
    smaller = "lower -m, -n, -k or --ranks"

    def __init__(self, group: Group, points: list[GemmScatterPoint], options: GemmScatter) -> None:
        super().__init__(group, points)
        self._options = options
        self._m, self._n, self._k = m, n, k = points[0].m, points[0].n, points[0].k
        self._dtype, self._width, self._flops = _TYPES[points[0].datatype], n // group.size, 2 * m * n * k
        self.name = f"{m} x {n} x {k} in {points[0].datatype}"
        copies_of_c = 2 if "torch" in options.method else 1
        narrow_elements = m * k + self._width * (k + 2 * m) + copies_of_c * m * n
        wide_elements = m * n + _CHUNKS_AT_ONCE * min(CHUNK_ELEMENTS, max(m * n, m * k, n * k))
        self.need_bytes = narrow_elements * self._dtype.itemsize + wide_elements * wider_type(self._dtype).itemsize
        self._references: list[Samples] = []
        self._alone_s: list[list[float]] = []  # for each repeat, each rank's time for the reference GEMM
        self._totals: dict[str, list[Samples]] = defaultdict(list)
        self._computes: dict[str, list[Samples]] = defaultdict(list)
        self._worst_errors: dict[str, float] = defaultdict(float)

    def prepare(self) -> None:
        group, width = self.group, self._width
        a, b = (
            RandomRows([self._options.seed, number], rows, self._k, self._dtype, group.device)
            for number, rows in enumerate((self._m, self._n))
        )
        scratch = torch.empty(self._m, width, dtype=self._dtype, device=group.device)
        self._operands = Operands(a[:], b[group.rank * width : (group.rank + 1) * width], scratch)
        with group.group_client.doing(
            f"computing the reference of {self.name}", self._flops / _SLOWEST_FLOPS[group.device.type]
        ):
            self._reference = Reference(self._operands.a, b, self._n)
            group.barrier()

    def beats_its_reference(self, point: GemmScatterPoint) -> bool:
        return point.ceiling_tflops is None

    def measure_reference(self, anew: bool = False) -> None:
        if anew:
            self._references.clear()
        self._references += timing.time_steps(self.group, [self._operands.multiply], self._options)
        if self.group.on_gpu and self._dtype != torch.float32:
            self._alone_s.append(timing.time_each_alone(self.group, self._operands.multiply))

    def measure(self, point: GemmScatterPoint) -> None:
        with self.setting_up():
            method = open_method(point.method, self.group, self._operands, point.tiling)
        point.path = method.path
        computes, totals = timing.time_steps(self.group, [method.compute, method.run], self._options, method.poison)
        self._computes[point.method].append(computes)
        self._totals[point.method].append(totals)
        with self.setting_up():
            worst, problem = self._reference.check(method.c)
            method.close()
        self.judge(problem)
        self._worst_errors[point.method] = max(
            self._worst_errors[point.method], *self.group.group_client.gather(worst, float)
        )

    def conclude(self, point: GemmScatterPoint) -> float:
        repeats, teraflops = self._totals[point.method], self._flops / 1e12
        point.total_ms, point.gemm_ms = median_s(repeats) * 1e3, median_s(self._computes[point.method]) * 1e3
        point.tflops = teraflops / median_s(repeats)
        # Without their sends, the torch methods do the same matmul as the reference, so their timings count as well.
        bare = [self._references, *(samples for method, samples in self._computes.items() if method not in _TILED)]
        point.ceiling_tflops = unless_beaten(teraflops / min(map(median_s, bare)), point.tflops)
        point.rank_tflops = [teraflops / self.group.size / min(own_s) for own_s in zip(*self._alone_s, strict=True)]
        point.repeats_ms = [median_s(samples) * 1e3 for samples in repeats]
        point.repeats_tflops = [teraflops / median_s(samples) for samples in repeats]
        point.latency_us = latency_of(np.concatenate(repeats))
        point.communication_ms = max(0.0, point.total_ms - point.gemm_ms)
        point.communication_percent = 100 * point.communication_ms / point.total_ms
        point.off_rank_bytes = (self.group.size - 1) * self._m * self._n * self._dtype.itemsize
        point.error_over_tolerance = self._worst_errors[point.method]
        return point.total_ms
