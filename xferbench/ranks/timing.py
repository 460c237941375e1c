"""Times steps that all ranks take together."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from xferbench import interrupts
from xferbench.ranks.group import Group
from xferbench.ranks.options import RankOptions

T = TypeVar("T")
Step = Callable[[], object]
Samples = NDArray[np.int64]
"""Each sample is the duration of one step in nanoseconds."""

_COMPILE_ALLOWANCE_S = 120.0
_PILOT_ITERATIONS = 3
_MIN_ITERATIONS, _MAX_ITERATIONS = 5, 2000
_ALONE_ITERATIONS = 20


def first_run(group: Group, step: Step) -> None:
    """Runs the step once, untimed. On a GPU it may exceed the timeout, to compile kernels or load libraries."""
    with group.group_client.doing(group.group_client.activity, _COMPILE_ALLOWANCE_S if group.on_gpu else 0):
        group.barrier()
        step()
        group.barrier()


def time_steps(
    group: Group, steps: Sequence[Step], options: RankOptions, after_warmup: Step = lambda: None
) -> list[Samples]:
    """Returns each step's times from barrier to barrier. The steps alternate, so that drift affects them alike."""
    for step in steps:
        first_run(group, step)
    iterations = options.num_iter
    if iterations is None:
        iteration_s = np.median(_run(group, steps, _PILOT_ITERATIONS).sum(axis=0)) / 1e9
        iterations = int(np.clip(options.measure_time * len(steps) / iteration_s, _MIN_ITERATIONS, _MAX_ITERATIONS))
    _run(group, steps, iterations // 4 if options.warmup_iter is None else options.warmup_iter)
    after_warmup()
    return list(again_if_suspended(group, lambda: _run(group, steps, iterations)))


def again_if_suspended(group: Group, timed: Callable[[], T]) -> T:
    """Returns what `timed` does, from a second call if any rank was suspended during the first, as by Ctrl-Z."""
    started_s = time.monotonic()
    times = timed()
    return timed() if any(group.group_client.gather(interrupts.resumed_since(started_s), bool)) else times


def _run(group: Group, steps: Sequence[Step], iterations: int) -> Samples:
    """Runs the steps in turn and returns their times, with a row for each step. All ranks get the same times."""
    # The loop avoids `group.barrier`, as finding the device costs torch more than the barrier itself.
    finish: Step = torch.cuda.current_stream().synchronize if group.on_gpu else lambda: None
    cpu_barrier = group.cpu_barrier
    group.barrier()
    marks_ns = [cpu_barrier()]
    for step in list(steps) * iterations:
        step()
        finish()
        marks_ns.append(cpu_barrier())
    samples = np.diff(marks_ns).astype(np.int64).reshape(iterations, len(steps)).T
    if group.one_host:
        return samples
    return np.array([np.max(group.group_client.gather(row.tolist(), list[int]), axis=0) for row in samples], np.int64)


def time_alone(group: Group, step: Step) -> float:
    return sum(time_each_alone(group, step))


def time_each_alone(group: Group, step: Step) -> list[float]:
    """Returns each rank's seconds for the step by the GPU's clock. The ranks run it one at a time."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for rank in range(group.size):
        group.barrier()
        if rank == group.rank:
            step()
            start.record()
            for _ in range(_ALONE_ITERATIONS):
                step()
            end.record()
    group.barrier()
    return group.group_client.gather(start.elapsed_time(end) / 1e3 / _ALONE_ITERATIONS, float)


def as_graph(step: Step) -> Step:
    """Captures `step` in a CUDA graph and returns its replay. `step` must have run before, so nothing compiles."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()
    return graph.replay


def median_s(samples: Samples | Sequence[Samples]) -> float:
    """Returns the median in seconds of nanosecond samples, from one repeat or from several pooled."""
    return float(np.median(np.concatenate(samples, axis=None))) / 1e9
