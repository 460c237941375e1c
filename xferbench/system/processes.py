"""Starting helper processes that never outlive their parent."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

from xferbench import interrupts

_PR_SET_PDEATHSIG = 1
_POLL_S = 0.002


def spawn(
    module: str, arguments: Sequence[str] = (), environment: Mapping[str, str] | None = None, **options: Any
) -> "subprocess.Popen[bytes]":
    """Run a module of ours in a new session, so that Ctrl-C reaches the parent alone and it orders the clean-up.

    The child's stdout goes to stderr: stdout carries data, and libraries chatter.
    """
    options.setdefault("stdin", subprocess.DEVNULL)
    options.setdefault("stdout", 2)
    options.setdefault("start_new_session", True)
    # -P: in a checkout, the source tree would shadow the installed package.
    command = [sys.executable, "-P", "-m", module, *arguments]
    variables = {"OPENBLAS_NUM_THREADS": "1", **os.environ, **(environment or {})}
    return subprocess.Popen(command, env=variables, **options)


class Forked:
    """As `spawn`, but the child is a copy of this process, which spares it the imports. See `can_fork`."""

    def __init__(self, main: Callable[[], object], own_session: bool = True) -> None:
        self.returncode: int | None = None
        self.pid = os.fork()
        if self.pid == 0:
            _run_child(main, own_session)

    def poll(self) -> int | None:
        if self.returncode is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:  # SIGCHLD is ignored, so the kernel has reaped it
                pid, status = self.pid, 0
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def wait(self, timeout: float) -> int:
        deadline_s = time.monotonic() + timeout
        while (status := self.poll()) is None:
            if time.monotonic() >= deadline_s:
                raise subprocess.TimeoutExpired("a forked process", timeout)
            time.sleep(_POLL_S)
        return status

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)


Child: TypeAlias = "subprocess.Popen[bytes] | Forked"


def can_fork() -> bool:
    """Threads do not survive a fork, and ZeroMQ and the GPU driver each start some."""
    with contextlib.suppress(OSError):
        return len(os.listdir("/proc/self/task")) == 1
    return False


def _run_child(main: Callable[[], object], own_session: bool) -> NoReturn:
    try:
        if own_session:
            os.setsid()
        interrupts.reset()
        os.dup2(2, 1)
        main()
        os._exit(0)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)  # never back into the parent's code


def die_with_parent() -> None:
    """Have the kernel kill this process when the thread that started it ends, even inside a blocked call."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def end(process: Child, grace_s: float = 0) -> None:
    """Give a child some time to exit by itself, then kill it, and its whole session if it has one."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(grace_s)
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process inside a driver call dies late
            process.wait(5)


def is_stopped(pid: int) -> bool:
    """Whether a signal or a debugger has frozen the process."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat") as file:
        return file.read().rpartition(")")[2].split()[0] in "Tt"
    return False


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = " (by a user, or by the kernel for lack of memory)" if status == -signal.SIGKILL else ""
    return f"was killed by signal {-status}, {signal.strsignal(-status)}{hint}"
