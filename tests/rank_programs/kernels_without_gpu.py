"""Checks the Triton kernels where there is no GPU: `interpret` runs them, `compile` builds them for two vendors."""

import os
import sys
from types import SimpleNamespace

os.environ["TRITON_INTERPRET"] = str(int(sys.argv[1] == "interpret"))

import torch
import triton
from triton.backends.compiler import GPUTarget

from xferbench.workloads.alltoall import checks
from xferbench.workloads.alltoall.batch import Batch
from xferbench.workloads.alltoall.exchange import Received, Shape
from xferbench.workloads.alltoall.kernels import Kernels
from xferbench.workloads.gemm_scatter import kernels
from xferbench.workloads.gemm_scatter.options import GemmScatter
from xferbench.workloads.gemm_scatter.tiling import gpu_tiling
from xferbench.workloads.ranks.heap import DISTANCE_UNIT_BYTES, Buffer

CPU = torch.device("cpu")


def make_heaps(ranks, layout):
    """Poisoned heaps of all ranks, in this one process."""
    room_bytes = (max(buffer.size_bytes for buffer in layout.values()) // 1024 + 1) * 1024
    memory = torch.full((ranks, len(layout), room_bytes), 0xFF, dtype=torch.uint8)
    heaps = []
    for rank in range(ranks):
        tensors = {
            name: room[: buffer.size_bytes].view(buffer.dtype).view(buffer.shape)
            for room, (name, buffer) in zip(memory[rank], layout.items(), strict=True)
        }
        distances = (torch.arange(ranks) - rank) * (memory.stride(0) // DISTANCE_UNIT_BYTES)
        heaps.append(SimpleNamespace(own=tensors.get, distances=distances))
    return heaps


def exchange(shape, counts, check):
    batch = Batch(shape, CPU, [1], "uniform", counts, skipped=0.2)
    extra = {"outputs": shape.outputs(), "counts": Buffer((shape.ranks,), torch.int32)}
    heaps = make_heaps(shape.ranks, shape.arrivals() | extra)
    # The interpreter rounds to bf16 by cutting off, so the sums stay in fp32.
    combined = torch.empty(shape.ranks, shape.tokens, shape.hidden, dtype=torch.float32 if check else torch.bfloat16)
    launches = []
    for rank, heap in enumerate(heaps):
        inputs = {name: torch.empty(each.shape, dtype=each.dtype) for name, each in shape.inputs().items()}
        for buffer, given in zip(inputs.values(), batch.of(rank), strict=True):
            buffer[: len(given)] = given
        launches.append(Kernels(shape, rank, inputs, heap, combined[rank]))
        launches[rank].count.fill_(counts[rank])
        launches[rank].dispatch()
    for rank, heap in enumerate(heaps if check else []):
        starts = torch.arange(shape.ranks, dtype=torch.int32) * shape.tokens
        received = Received.of(shape, heap.own("tokens"), heap.own("metadata"), starts, heap.own("counts"))
        assert (problem := checks.check_dispatch(batch, rank, received)) is None, problem
        group = SimpleNamespace(rank=rank)
        checks.run_experts(
            SimpleNamespace(shape=shape, group=group, outputs=heap.own("outputs"), received=lambda got=received: got)
        )
    for rank, launch in enumerate(launches):
        launch.combine()
        assert not check or (problem := checks.check_combine(batch, rank, combined[rank])) is None, problem


def multiply(ranks, m, width, k, dtype, tiling, check):
    a, b = torch.randn(m, k).to(dtype), torch.randn(ranks * width, k).to(dtype)
    for stores in (ranks, 1):
        heaps = make_heaps(ranks, {"c": Buffer((m, ranks * width), dtype)})
        for rank, heap in enumerate(heaps):
            part, columns = heap.own("c").narrow(1, rank * width, width), b.narrow(0, rank * width, width).clone()
            kernels.multiplying(a, columns, part, tiling, heap.distances, rank, stores)()
            if stores == 1:
                kernels.scattering(part, heap.distances, rank, ranks)()
        for heap in heaps if check else []:
            torch.testing.assert_close(heap.own("c").float(), a.float() @ b.float().T, atol=0.02, rtol=0.002)


def interpret():
    exchange(Shape(3, 5, 2100, 10, 3, "bf16"), [5, 0, 3], check=True)
    exchange(Shape(2, 4, 131, 8, 2, "fp8"), [2, 4], check=True)
    tiling = gpu_tiling(GemmScatter(blk_m=16, blk_n=32, blk_k=16, gsize_m=2), 2, 4, 1 << 16)
    kernels.has_tile_engine = lambda: True
    for k in (40, 21):  # with tensor descriptors, and too odd for them
        multiply(3, 41, 37, k, torch.float16, tiling, check=True)


def compile_for(target, shared_bytes):
    """Gives the kernels, none of which was launched."""
    driver = SimpleNamespace(
        get_current_device=lambda: target.arch, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    built = []
    triton.JITFunction.__getitem__ = lambda kernel, grid: (
        lambda *arguments, **options: built.append(kernel.warmup(*arguments, grid=grid, **options))
    )
    exchange(Shape(8, 16, 7168, 256, 8, "fp8"), [16] * 8, check=False)
    multiply(2, 512, 512, 512, torch.float16, gpu_tiling(GemmScatter(), 2, 4, shared_bytes), check=False)
    assert len({kernel.name for kernel in built}) == 5
    assert all(kernel.metadata.shared <= shared_bytes for kernel in built)
    return built


if __name__ == "__main__":
    if sys.argv[1] == "interpret":
        interpret()
    else:
        compile_for(GPUTarget("cuda", 90, 32), 227 << 10)
        compile_for(GPUTarget("hip", "gfx942", 64), 64 << 10)
