"""Measures the reference copy of dispatch or combine: the same token rows, moved as plain contiguous copies."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from xferbench.ranks import timing
from xferbench.ranks.collectives import Traffic, open_receive_buffers
from xferbench.ranks.group import Group
from xferbench.ranks.heap import Buffer, Heap
from xferbench.ranks.options import RankOptions

_FILLER = 0x5A


class CopyTime(NamedTuple):
    seconds: float
    path: str
    alone_seconds: float | None = None


def measure_reference(group: Group, traffic: Traffic, row_bytes: int, pull: bool, options: RankOptions) -> CopyTime:
    """Times the fastest plain copy of dispatch's `traffic`. With `pull` the rows go the other way, as in combine."""
    most_rows = max(*map(sum, traffic), *map(sum, zip(*traffic, strict=True)))
    rows = Buffer((most_rows, row_bytes), torch.uint8)
    source = torch.full(rows.shape, _FILLER, dtype=torch.uint8, device=group.device)
    if group.heap_unavailable_reason:
        return _time_collective(group, list(zip(*traffic, strict=True)) if pull else traffic, source, options)
    heap = Heap(group, {"rows": rows})
    heap.own("rows").copy_(source)
    steps = _copies(group, traffic, source, heap.everywhere("rows"), pull)
    short = dataclasses.replace(options, measure_time=max(0.001, options.measure_time / len(steps)))
    seconds, path = min(
        (timing.median_s(timing.time_steps(group, [step], short)), path) for path, step in steps.items()
    )
    alone_seconds = min(timing.time_alone(group, step) for step in steps.values()) if group.on_gpu else None
    heap.close()
    return CopyTime(seconds, path, alone_seconds)


def _copies(group: Group, traffic: Traffic, local: Tensor, remote: list[Tensor], pull: bool) -> dict[str, timing.Step]:
    """Returns the ways to copy, by name. Links favour a copy for each peer, and shared memory a single copy."""
    rank, sent = group.rank, list(traffic[group.rank])
    parts = local[: sum(sent)].split(sent)
    plans = {
        "one copy": [(local[: sum(sent)], remote[(rank + 1) % group.size][: sum(sent)])],
        "a copy for each rank": [
            (parts[peer], remote[peer].narrow(0, sum(row[peer] for row in traffic[:rank]), sent[peer]))
            for peer in group.peers()
        ],
    }
    steps: dict[str, timing.Step] = {}
    for name, pairs in plans.items():
        moves = [(here, there) if pull else (there, here) for here, there in pairs if len(here)]
        steps[name] = step = _copying(moves)
        if group.on_gpu:
            steps[f"{name}, in a graph"] = timing.as_graph(step) if moves else step
    return steps


def _copying(moves: list[tuple[Tensor, Tensor]]) -> timing.Step:
    return lambda: [destination.copy_(source) for destination, source in moves]


def _time_collective(group: Group, traffic: Traffic, source: Tensor, options: RankOptions) -> CopyTime:
    buffers = open_receive_buffers(group, {"rows": Buffer(source.shape, source.dtype)})
    rows = {"rows": source[: sum(traffic[group.rank])]}
    samples = timing.time_steps(group, [lambda: buffers.all_to_all(rows, traffic)], options)
    buffers.close()
    return CopyTime(timing.median_s(samples), f"a bare all-to-all by {buffers.path}")
