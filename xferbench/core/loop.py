"""Runs bursts of transfers through the C loop, one thread for each lane."""

import ctypes
import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from xferbench import core
from xferbench.core.transfer import Offsets, Transfer
from xferbench.threads import run_concurrently


class _ThreadBarrier(ctypes.Structure):
    _fields_ = (*((name, ctypes.c_int) for name in ("stop", "missing", "threads")), ("opened_ns", ctypes.c_uint64))


class _NativeBurst(ctypes.Structure):
    _fields_ = (
        ("transfer", core.Hooks),
        ("own_loop", ctypes.c_void_p),
        ("barrier", ctypes.POINTER(_ThreadBarrier)),
        ("clock_ns", ctypes.c_void_p),
        *((name, ctypes.c_uint64) for name in ("slots", "first_slot", "count", "depth", "rounds")),
        ("round_ends_ns", ctypes.c_void_p),
        ("total_ns", ctypes.c_void_p),
        ("post_ns", ctypes.c_void_p),
        ("due_ns", ctypes.c_void_p),
        *((name, ctypes.c_uint64) for name in ("started_ns", "ended_ns", "done", "progress", "sleeps", "preemptions")),
        ("padding", ctypes.c_char * 128),  # keeps two lanes' progress counters off one cache line
    )


_run_burst = core.function("xb_run_burst", ctypes.c_int, [ctypes.POINTER(_NativeBurst)])
current_cpu: Callable[[], int] = ctypes.CDLL(None).sched_getcpu
REAL_CLOCK = core.address_of("xb_now_ns")


@dataclass
class Burst:
    """Describes `count` transfers that one lane's thread makes through consecutive slots."""

    transfer: Transfer
    slots: int
    first_slot: int
    count: int
    depth: int = 1
    cpu: int | None = None
    time_each: bool = False
    rounds: int = 1  # how often the `count` transfers repeat; the lanes pass a barrier between rounds
    due_ns: Offsets | None = None  # with `time_each`, each transfer's scheduled start, from which it is timed


@dataclass
class Timing:
    started_ns: int
    ended_ns: int
    done: int
    cpu: int
    total_ns: Offsets
    post_ns: Offsets
    round_ends_ns: Sequence[int] = ()
    sleeps: int = 0  # the thread's voluntary context switches, in all rounds
    preemptions: int = 0  # its involuntary ones


class Loop:
    """Runs bursts in the C loop. Another thread may call `progress` and `stop` while `run` is under way."""

    def __init__(self, clock: int = REAL_CLOCK) -> None:
        self._clock = clock
        self._barrier = _ThreadBarrier()
        self._running: list[_NativeBurst] = []
        self._bursts_run = 0

    def progress(self) -> tuple[int, int]:
        """Returns a value that keeps changing for as long as transfers advance."""
        return self._bursts_run, sum(state.progress for state in self._running)

    def stop(self) -> None:
        """Ends the current run, and makes all later ones fail."""
        self._barrier.stop = 1

    def run(self, bursts: Sequence[Burst], when_ready: Callable[[], None] = lambda: None) -> list[Timing]:
        """Starts all bursts together and waits for them. The first failure stops the others."""
        self._barrier.missing = self._barrier.threads = len(bursts)
        self._barrier.opened_ns = 0
        self._running = [_NativeBurst() for _ in bursts]
        self._bursts_run += 1
        return run_concurrently(
            lambda index: self._run_one(bursts[index], self._running[index]), len(bursts), when_ready, self.stop
        )

    def _run_one(self, burst: Burst, state: _NativeBurst) -> Timing:
        # Ones rather than zeros: the pages must be faulted in before the clock starts.
        total_ns, post_ns = np.ones((2, burst.count if burst.time_each else 0), np.uint64)
        state.transfer, state.own_loop = burst.transfer.hooks(), burst.transfer.own_loop
        state.barrier = ctypes.pointer(self._barrier)
        state.clock_ns = self._clock
        state.slots, state.first_slot = burst.slots, burst.first_slot
        state.count, state.depth = burst.count, burst.depth
        round_ends_ns = (ctypes.c_uint64 * burst.rounds)()
        state.rounds, state.round_ends_ns = burst.rounds, ctypes.addressof(round_ends_ns)
        if burst.time_each:
            state.total_ns, state.post_ns = total_ns.ctypes.data, post_ns.ctypes.data
            state.due_ns = None if burst.due_ns is None else burst.due_ns.ctypes.data
        allowed_cpus = os.sched_getaffinity(0) if burst.cpu is not None else None
        try:
            if burst.cpu is not None:
                os.sched_setaffinity(0, [burst.cpu])
            burst.transfer.enter_thread()
            failure = None if _run_burst(state) == core.DONE else burst.transfer.failure()
            cpu = current_cpu()
            burst.transfer.leave_thread()
        finally:
            if allowed_cpus is not None:
                os.sched_setaffinity(0, allowed_cpus)
        if failure is not None:
            raise failure
        ends_ns, switches = list(round_ends_ns), (state.sleeps, state.preemptions)
        return Timing(state.started_ns, state.ended_ns, state.done, cpu, total_ns, post_ns, ends_ns, *switches)


def by_round(timings: Sequence[Timing]) -> list[list[Timing]]:
    """Splits the lanes' timings by round. A round starts when the last one ends, so that no time is left out.

    The context switches of all rounds go to the last one.
    """
    rounds, starts_ns = [], [timing.started_ns for timing in timings]
    for ends_ns in zip(*(timing.round_ends_ns for timing in timings), strict=True):
        spans = zip(timings, starts_ns, ends_ns, strict=True)
        rounds.append([replace(timing, started_ns=start_ns, ended_ns=end_ns) for timing, start_ns, end_ns in spans])
        starts_ns = [max(ends_ns)] * len(timings)
    for timing in itertools.chain(*rounds[:-1]):
        timing.sleeps = timing.preemptions = 0
    return rounds


def wall_seconds(timings: Sequence[Timing]) -> float:
    """Returns the time from the earliest start to the latest end, and at least one nanosecond."""
    return max(max(lane.ended_ns for lane in timings) - min(lane.started_ns for lane in timings), 1) / 1e9
