"""Which threads leave the timing core while the clock runs, as the kernel reports it."""

import contextlib
import glob
import os
import threading
from pathlib import Path

import pytest

import xferbench
from xferbench.core.loop import Burst, Loop
from xferbench.core.transfer import NativeTransfer, Transfer
from xferbench.measure import background_threads
from xferbench.measure.background_threads import BackgroundThreads

ALLOWED = os.sched_getaffinity(0)
CPU = max(ALLOWED)
pytestmark = pytest.mark.skipif(len(ALLOWED) < 2, reason="needs two CPUs")


def bursts(*cpus, native=True):
    transfer = NativeTransfer("", None, "xb_null_post") if native else Transfer("")
    return [Burst(transfer, 1, 0, 1, cpu=cpu) for cpu in cpus]


@pytest.fixture
def others(monkeypatch):
    """Yields a `BackgroundThreads` and the IDs of three sleeping threads: its watcher, a user's and a library's."""
    done = threading.Event()
    threads = {name: threading.Thread(target=done.wait) for name in ("watcher", "user", "library")}
    for thread in threads.values():
        thread.start()
    known = [thread for thread in threading.enumerate() if thread is not threads["library"]]
    monkeypatch.setattr(background_threads.threading, "enumerate", lambda: known)
    keeper = BackgroundThreads(threads["watcher"].native_id)
    yield keeper, {name: thread.native_id for name, thread in threads.items()}
    keeper.release()
    done.set()


def moved(thread_ids):
    return {name for name, thread_id in thread_ids.items() if CPU not in os.sched_getaffinity(thread_id)}


@pytest.mark.parametrize(("native", "expected"), [(True, {"watcher", "library"}), (False, {"watcher"})])
def test_a_users_threads_and_those_that_move_the_bytes_stay(others, native, expected):
    keeper, thread_ids = others
    keeper.keep_off(bursts(CPU, native=native))
    assert moved(thread_ids) == expected
    keeper.keep_off(bursts(min(ALLOWED)))
    assert min(ALLOWED) not in os.sched_getaffinity(thread_ids["watcher"])
    keeper.release()
    assert all(os.sched_getaffinity(thread_id) == ALLOWED for thread_id in thread_ids.values())


def test_a_thread_never_leaves_its_own_cpus_nor_is_crowded_onto_too_few(others):
    keeper, thread_ids = others
    os.sched_setaffinity(thread_ids["library"], {CPU})
    keeper.keep_off(bursts(CPU))
    assert os.sched_getaffinity(thread_ids["library"]) == {CPU}
    keeper.keep_off(bursts(*[CPU] * len(ALLOWED)))
    assert os.sched_getaffinity(thread_ids["watcher"]) == ALLOWED


def test_nothing_moves_once_the_run_is_over(others):
    keeper, thread_ids = others
    keeper.release(for_good=True)
    keeper.keep_off(bursts(CPU))
    assert not moved(thread_ids)


def test_a_run_keeps_its_control_threads_and_its_targets_off_the_timing_core(monkeypatch):
    seen, run = [], Loop.run

    def run_and_look(*arguments):
        seen.clear()
        for task in map(Path, glob.glob("/proc/[0-9]*/task/*")):
            with contextlib.suppress(OSError):  # another program's thread has ended
                name, allowed = (task / "comm").read_text(), os.sched_getaffinity(int(task.name))
                seen.append((int(task.parts[2]), int(task.name), name, allowed))
        return run(*arguments)

    monkeypatch.setattr(Loop, "run", run_and_look)
    small = {"block_size": 4096, "op_type": "write", "cache": "hot", "num_iter": 5, "warmup_iter": 1}
    result = xferbench.run(xferbench.Sweep(backend="null", initiator_cpus=str(CPU), no_ceiling=True, **small))
    control = [
        allowed
        for pid, thread_id, name, allowed in seen
        if pid == result.hosts[1].pid or thread_id == os.getpid() or (pid == os.getpid() and name.startswith("ZMQ"))
    ]
    assert len(control) >= 6 and not any(CPU in allowed for allowed in control)
    assert os.sched_getaffinity(0) == ALLOWED
