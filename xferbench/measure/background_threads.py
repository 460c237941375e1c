"""Keeps threads that wake now and then off the cores on which the clock runs.

Such a thread takes the core's time and its caches, and on some Xeons it leaves the core at a lower clock rate.
"""

import contextlib
import os
import threading
from collections.abc import Sequence

from xferbench.core.loop import Burst, current_cpu
from xferbench.core.transfer import NativeTransfer
from xferbench.system import cpus
from xferbench.system.limits import read_text

# Other Python threads are left alone: they may be the user's, or start a process, which would inherit their CPUs.
_OWN_THREAD_NAMES = ("group client", "group server", "gemm")
_ZEROMQ_THREAD_PREFIX = "ZMQbg"


class BackgroundThreads:
    """Narrows the CPUs of other threads, and widens them again. It adds none, so their NUMA placement holds."""

    def __init__(self, watcher_id: int | None = None) -> None:
        """`watcher_id` is the native ID of the thread that watches the run for stalls."""
        self.local_target: tuple[int, int] | None = None  # the IDs of its process and of its worker
        self._watcher_id = watcher_id
        self._taken: dict[int, set[int]] = {}  # the CPUs that each moved thread is to get back
        self._arrangement: object = None
        self._lock = threading.Lock()
        self._is_closed = False

    def keep_off(self, bursts: Sequence[Burst], target_answers: bool = False) -> None:
        """Moves the threads off the cores of the pinned bursts, or else off that of the calling thread.

        A backend that is posted from Python, such as gloo, moves its bytes in its library's threads, so those stay.
        """
        timing_cpus = {burst.cpu for burst in bursts if burst.cpu is not None} or {current_cpu()}
        is_native = all(isinstance(burst.transfer, NativeTransfer) for burst in bursts)
        with self._lock:
            thread_ids = self._thread_ids()
            arrangement = (timing_cpus, len(bursts), is_native, target_answers, thread_ids)
            if self._is_closed or arrangement == self._arrangement:
                return
            self._arrangement = arrangement
            chosen, cores = self._choose(thread_ids, is_native, target_answers), cpus.with_siblings(timing_cpus)
            for thread_id in thread_ids:
                self._move(thread_id, (cores, timing_cpus) if thread_id in chosen else (), len(bursts))

    def release(self, for_good: bool = False) -> None:
        """Gives every thread its CPUs back. With `for_good`, an abandoned measuring thread cannot take them again."""
        with self._lock:
            self._arrangement, self._is_closed = None, self._is_closed or for_good
            for thread_id in self._thread_ids():
                self._move(thread_id, (), 0)

    def _thread_ids(self) -> dict[int, int]:
        """Returns the process of each thread, in this process and in a local target."""
        found: dict[int, int] = {}
        for pid in (os.getpid(), *(self.local_target or ())):
            with contextlib.suppress(OSError):
                found |= dict.fromkeys(map(int, os.listdir(f"/proc/{pid}/task")), pid)
        return found

    def _choose(self, thread_ids: dict[int, int], is_native: bool, target_answers: bool) -> set[int]:
        python_names = {thread.native_id: thread.name for thread in threading.enumerate()}

        def is_background(thread_id: int, pid: int) -> bool:
            if thread_id in python_names:
                return thread_id == self._watcher_id or python_names[thread_id] in _OWN_THREAD_NAMES
            if pid == os.getpid():
                return is_native or read_text(f"/proc/{pid}/task/{thread_id}/comm").startswith(_ZEROMQ_THREAD_PREFIX)
            assert self.local_target is not None
            # A worker that answers has timed threads of its own, and moves its other threads itself.
            return pid == self.local_target[0] or (is_native and not target_answers and thread_id != pid)

        return {thread_id for thread_id, pid in thread_ids.items() if is_background(thread_id, pid)}

    def _move(self, thread_id: int, avoided: Sequence[set[int]], lanes: int) -> None:
        """Keeps the thread off the first of the `avoided` sets that leaves a CPU for each lane, if any does."""
        if avoided or self._taken.get(thread_id):
            with contextlib.suppress(OSError):  # the thread has ended, or the kernel places it
                allowed = os.sched_getaffinity(thread_id) | self._taken.pop(thread_id, set())
                kept = next((allowed - cpus for cpus in avoided if len(allowed - cpus) >= lanes), allowed)
                os.sched_setaffinity(thread_id, kept)
                self._taken[thread_id] = allowed - kept
