"""Measures a workload's cases on one rank, in step with the other ranks. Only rank 0 reports the points."""

import abc
import copy
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

import torch

from xferbench.control.messages import Message, encode
from xferbench.errors import RunError
from xferbench.gpu import driver, management
from xferbench.ranks import messages, timing
from xferbench.ranks.group import Group
from xferbench.ranks.options import GroupOptions, RankOptions
from xferbench.results.model import RanksPoint
from xferbench.system.facts import GpuState
from xferbench.system.limits import SLOWEST_MEMORY_BYTES_S

P = TypeVar("P", bound=RanksPoint)

_POINTS_PER_MESSAGE = 256
_BARRIER_TIMING = RankOptions(measure_time=0.02)
_SAVE_INTERVAL_S = 1.0


class WrongResult(RunError):
    """A method's output failed verification. All ranks raise it together, so they can go on to the next point."""


class RankCase(abc.ABC, Generic[P]):
    """One problem shape of a workload, with a point for each method. The constructor allocates no buffers."""

    name: str
    need_bytes: int  # the memory that the case needs on each rank's device
    smaller: str  # advice for the user on which options to lower if the case does not fit
    has_barriers = True  # each timed step ends in a barrier, whose own time is then measured too

    def __init__(self, group: Group, points: list[P]) -> None:
        self.group = group
        self.points = points
        for point in points:
            point.gpus, point.shared_gpu = group.gpus, group.shared_gpu
            if point.reason is not None:
                point.status = "skipped"

    def prepare(self) -> None:
        """Makes the inputs and the expected output."""

    def measure_reference(self, anew: bool = False) -> None:
        """Times one repeat of the reference that methods are held against. `anew` discards the earlier repeats."""

    def beats_its_reference(self, point: P) -> bool:
        """Returns whether a concluded point is faster than its reference. All ranks have the same times and agree."""
        return False

    @abc.abstractmethod
    def measure(self, point: P) -> None:
        """Times and verifies one repeat of the point's method, on newly allocated memory."""

    @abc.abstractmethod
    def conclude(self, point: P) -> float:
        """Fills in the point's figures from all repeats, and returns the time that methods are compared by."""

    def setting_up(self) -> AbstractContextManager[None]:
        """Returns a context that extends the timeout by the time needed to allocate, fill or check the buffers."""
        group_client = self.group.group_client
        return group_client.doing(group_client.activity, self.need_bytes / SLOWEST_MEMORY_BYTES_S)

    def judge(self, problem: str | None) -> None:
        if verdict := self.group.first_problem(problem and f"wrong result on rank {self.group.rank}: {problem}"):
            raise WrongResult(verdict)


def kernel_unavailable_reason(group: Group) -> str | None:
    """Returns why methods that write directly into peers' heaps cannot run, or None. All ranks must call it."""
    if group.heap_unavailable_reason or not group.on_gpu:
        return group.heap_unavailable_reason
    reason = None
    try:
        import triton.tools.tensor_descriptor  # noqa: F401
    except ImportError as error:
        reason = f"the kernels need Triton 3.4 or later ({error}); install torch 2.8 or later, which brings it"
    return group.first_problem(reason)


def run_cases(group: Group, cases: list[RankCase[Any]], options: GroupOptions) -> None:
    """Measures and reports every case. It empties `cases` as it goes, to free each one's memory before the next."""
    largest = max(cases, key=lambda case: case.need_bytes)
    group.check_fits(largest.need_bytes, largest.smaller)
    del largest
    planned = [point for case in cases for point in case.points]
    count = max(1, _POINTS_PER_MESSAGE // group.size)  # each point lists the GPU of every rank
    for start in range(0, len(planned), count):
        _report(group, messages.Planning(encode(planned[start : start + count])))
    _report(group, messages.Planned(group.warnings))
    first_index = 0

    def save(points: Sequence[RanksPoint]) -> None:
        _report(group, messages.Measured(encode(points), first_index, is_final=False))

    while cases:
        points = _measure(cases.pop(0), options, save)
        _report(group, messages.Measured(encode(points), first_index))
        first_index += len(points)
        if group.on_gpu:
            torch.cuda.empty_cache()


def _report(group: Group, message: Message) -> None:
    if group.rank == 0:
        group.group_client.send(message)


def _measure(case: RankCase[P], options: GroupOptions, save: Callable[[Sequence[P]], None]) -> Sequence[P]:
    """Measures a case and returns its points. Rank 0 also passes those verified so far to `save` once a second."""
    group, group_client = case.group, case.group.group_client
    if _ok_points(case):
        with group_client.doing(f"preparing {case.name}"), case.setting_up():
            case.prepare()
            group.barrier()
    barriers: list[timing.Samples] = []
    saved_s = time.monotonic()
    for repeat in range(options.repeats):
        if _ok_points(case) and case.has_barriers:
            with group_client.doing(f"measuring the reference copy of {case.name}"):
                barriers += timing.time_steps(group, [lambda: None], _BARRIER_TIMING)
                case.measure_reference()
                _sample_gpus(case)
        for done, point in enumerate(case.points, 1):
            if point.status == "ok":
                with group_client.doing(f"measuring {point.method}, {case.name}"):
                    try:
                        case.measure(point)
                    except WrongResult as error:
                        point.status, point.reason = "failed", str(error)
            _report(group, messages.Advanced())
            if group.rank == 0 and time.monotonic() - saved_s >= _SAVE_INTERVAL_S:
                so_far = copy.deepcopy(case.points if repeat else case.points[:done])
                _conclude(case, so_far, barriers, "the run was cut short before all of this shape was measured")
                save(so_far)
                saved_s = time.monotonic()
    for point in _ok_points(case):
        case.conclude(point)
    if any(case.beats_its_reference(point) for point in _ok_points(case)):
        with group_client.doing(f"measuring the reference copy of {case.name}"):
            case.measure_reference(anew=True)
    _sample_gpus(case)
    _conclude(case, case.points, barriers)
    return case.points


def _sample_gpus(case: RankCase[P]) -> None:
    """Has every rank look for other programs on its GPU while all rest, and adds what they see to the points."""
    group = case.group
    if not (group.on_gpu and _ok_points(case)):
        return
    group.barrier()
    # One rank for each GPU does it, as ranks that share a GPU would wait for each other.
    samplers = [group.gpus.index(uuid) for uuid in group.gpus]
    device = driver.device_with_uuid(group.gpus[group.rank]) if group.rank in samplers else None
    own = management.sample_at_rest(device.index) if device else GpuState(index=group.device.index)
    gathered = group.group_client.gather(own, GpuState)
    states = [gathered[rank] for rank in samplers]
    for point in case.points:
        point.gpu_states = list(map(management.merge_states, states, point.gpu_states or states))


def _conclude(case: RankCase[P], points: list[P], barriers: list[timing.Samples], *warnings: str) -> None:
    timed = [(point, case.conclude(point)) for point in points if point.status == "ok"]
    baseline = min((taken for point, taken in timed if point.method.startswith("torch")), default=None)
    for point, taken in timed:
        point.verified, point.speedup = True, baseline and baseline / taken
        point.barrier_us = timing.median_s(barriers) * 1e6 if barriers else None
        if case.group.cores_per_rank < 1:
            point.warnings.append("there are more ranks than cores, so the times include waiting for a core")
        point.warnings += warnings


def _ok_points(case: RankCase[P]) -> list[P]:
    return [point for point in case.points if point.status == "ok"]
