"""Implements the methods that compute a rank's columns of C and send them to every rank."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from xferbench.kinds.gemm_scatter.tiling import Tiling
from xferbench.ranks.collectives import open_receive_buffers
from xferbench.ranks.group import Group
from xferbench.ranks.heap import Buffer, Heap
from xferbench.ranks.timing import Step


@dataclass(frozen=True)
class Operands:
    a: Tensor  # M x K, the same on every rank
    b: Tensor  # this rank's columns of B, each stored as a row
    scratch: Tensor  # M x N / ranks, for products that are not sent

    def multiply(self) -> None:
        torch.mm(self.a, self.b.T, out=self.scratch)


@dataclass(frozen=True)
class Method:
    path: str
    c: Tensor
    run: Step
    compute: Step  # does the arithmetic of `run`, but sends nothing and leaves `c` untouched
    close: Callable[[], None]
    staging: Tensor | None = None

    def poison(self) -> None:
        for tensor in (self.c, self.staging):
            if tensor is not None:
                tensor.fill_(torch.nan)


def open_method(name: str, group: Group, operands: Operands, tiling: dict[str, int]) -> Method:
    if name == "torch":
        return _all_gather(group, operands)
    m, width = operands.scratch.shape
    heap = Heap(group, {"c": Buffer((m, width * group.size), operands.a.dtype)})
    # These are views of this rank's columns in every rank's C, starting with its own.
    parts = [heap.everywhere("c")[peer].narrow(1, group.rank * width, width) for peer in group.peers()]
    compute: Step
    if name == "torch-copy":
        run = _then_copying(lambda: torch.mm(operands.a, operands.b.T, out=parts[0]), parts)
        path, compute = "matmul, copies", operands.multiply
    elif group.on_gpu:
        path, run, compute = _on_gpu(name, group, operands, parts[0], Tiling(**tiling), heap.distances)
    else:
        path, run, compute = _on_cpu(name, operands, parts, tiling["blk_m"], tiling["blk_n"])
    return Method(f"{path}, {heap.path}", heap.own("c"), run, compute, heap.close)


def _all_gather(group: Group, operands: Operands) -> Method:
    part = torch.empty_like(operands.scratch)
    m, width = part.shape
    buffers = open_receive_buffers(group, {"parts": Buffer((group.size, m, width), part.dtype)})
    parts, c = buffers.own("parts"), part.new_empty(m, group.size * width)

    def run() -> None:
        buffers.all_gather("parts", torch.mm(operands.a, operands.b.T, out=part))
        c.view(m, group.size, width).copy_(parts.transpose(0, 1))

    return Method(f"matmul, all-gather by {buffers.path}", c, run, operands.multiply, buffers.close, parts)


def _then_copying(multiply: Step, parts: list[Tensor]) -> Step:
    def run() -> None:
        multiply()
        for part in parts[1:]:
            part.copy_(parts[0])

    return run


def _on_gpu(
    name: str, group: Group, operands: Operands, part: Tensor, tiling: Tiling, distances: Tensor
) -> tuple[str, Step, Step]:
    from xferbench.kinds.gemm_scatter import kernels

    def multiplying(into: Tensor, ranks: int) -> Step:
        return kernels.multiplying(operands.a, operands.b, into, tiling, distances, group.rank, ranks)

    compute = multiplying(operands.scratch, 1)
    if name == "fused":
        return "one Triton kernel", multiplying(part, group.size), compute
    multiply, scatter = multiplying(part, 1), kernels.scattering(part, distances, group.rank, group.size)
    return "two Triton kernels", lambda: (multiply(), scatter()), compute


def _on_cpu(name: str, operands: Operands, parts: list[Tensor], height: int, width: int) -> tuple[str, Step, Step]:
    def multiplying(into: list[Tensor]) -> Step:
        return lambda: _multiply_tiles(operands, into, height, width)

    compute = multiplying([operands.scratch])
    if name == "fused":
        return "tiles stored as they finish", multiplying(parts), compute
    return "tiles, then copies", _then_copying(multiplying(parts[:1]), parts), compute


def _multiply_tiles(operands: Operands, parts: list[Tensor], height: int, width: int) -> None:
    for top in range(0, len(operands.a), height):
        for left in range(0, len(operands.b), width):
            tile = operands.a[top : top + height] @ operands.b[left : left + width].T
            store_tile(tile, parts, top, left)


def store_tile(tile: Tensor, parts: list[Tensor], top: int, left: int) -> None:
    for part in parts:
        part[top : top + tile.shape[0], left : left + tile.shape[1]] = tile
