"""Processes that we start. Each runs `main(pipe)` of a module of ours, and is briefed over the pipe.

So no secret shows on a command line, and a child learns from the pipe's end that its parent has gone.
"""

import contextlib
import ctypes
import importlib
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from xferbench import interrupts
from xferbench.system.sockets import receive_exactly

T = TypeVar("T")

_LENGTH = struct.Struct("<I")
_PARENTS_PATIENCE_S = 5.0
_POLL_S = 0.002
_DYING_S = 5.0  # a process inside a driver call dies late
_PR_SET_PDEATHSIG = 1


class Pipe:
    """Carries Python objects. Only a parent and its child hold the ends, so each trusts what comes."""

    def __init__(self, end: socket.socket) -> None:
        self._end = end

    def fileno(self) -> int:
        return self._end.fileno()

    def send(self, value: object) -> None:
        body = pickle.dumps(value)
        with contextlib.suppress(OSError):  # a dead process shows when the pipe is read
            self._end.sendall(_LENGTH.pack(len(body)) + body)

    def receive(self, kind: type[T]) -> T:
        """Raises OSError once the other end is closed."""
        value = read_value(lambda size_bytes: receive_exactly(self._end, size_bytes))
        assert isinstance(value, kind)
        return value

    def close(self) -> None:
        self._end.close()


def read_value(read: Callable[[int], bytes]) -> Any:
    """One that a Pipe has sent."""
    (size_bytes,) = _LENGTH.unpack(read(_LENGTH.size))
    return pickle.loads(read(size_bytes))


class Child:
    def __init__(
        self, module: str, *, fork: bool = False, own_session: bool = True, command: Sequence[str] = (), **spawning: Any
    ) -> None:
        """`fork` spares it the imports; see `can_fork`. Otherwise `spawning`, and any `command`, go to Popen.

        With its own session, Ctrl-C reaches the parent alone, which orders the clean-up. Its stdout goes to stderr:
        stdout carries data, and libraries chatter.
        """
        ours, theirs = socket.socketpair()
        ours.settimeout(_PARENTS_PATIENCE_S)
        self.pipe = Pipe(ours)
        self._status: int | None = None
        self._spawned: subprocess.Popen[bytes] | None = None
        with theirs:
            if fork:
                self.pid = os.fork()
                if self.pid == 0:
                    ours.close()
                    if own_session:
                        os.setsid()
                    interrupts.reset()
                    os.dup2(2, 1)
                    _run(module, theirs)
            else:
                spawning.setdefault("env", {"OPENBLAS_NUM_THREADS": "1", **os.environ})
                self._spawned = subprocess.Popen(
                    command
                    or [sys.executable, "-P", "-m", __name__, module],  # -P: a checkout would shadow the package
                    **{"stdin": theirs, "stdout": 2, "start_new_session": own_session, **spawning},
                )
                self.pid = self._spawned.pid

    def poll(self) -> int | None:
        """Its exit status, once it has ended."""
        if self._spawned is not None:
            return self._spawned.poll()
        if self._status is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:  # SIGCHLD is ignored, so the kernel has reaped it
                pid, status = self.pid, 0
            self._status = os.waitstatus_to_exitcode(status) if pid else None
        return self._status

    def describe_end(self, status: int) -> str:
        return describe_exit(status)

    def kill(self) -> None:
        """Its whole session, if it has one."""
        if self.poll() is None:
            for send in (os.killpg, os.kill):
                with contextlib.suppress(ProcessLookupError):
                    send(self.pid, signal.SIGKILL)

    def end(self, grace_s: float = 0) -> None:
        """Close the pipe, give it some time to exit by itself, and then kill it."""
        self.pipe.close()
        self._wait(grace_s)
        self.kill()
        self._wait(_DYING_S)

    def _wait(self, limit_s: float) -> None:
        deadline_s = time.monotonic() + limit_s
        while self.poll() is None and time.monotonic() < deadline_s:
            time.sleep(_POLL_S)


def can_fork() -> bool:
    """Threads do not survive a fork, and ZeroMQ and the GPU driver each start some."""
    with contextlib.suppress(OSError):
        return len(os.listdir("/proc/self/task")) == 1
    return False


def _run(module: str, end: socket.socket) -> NoReturn:
    status = 1
    try:
        status = importlib.import_module(module).main(Pipe(end)) or 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(status)  # never back into the parent's code, nor waiting for a backend's blocked thread


if __name__ == "__main__":
    _run(sys.argv[1], socket.socket(fileno=0))


def die_with_parent() -> None:
    """Have the kernel kill this process when the thread that started it ends, even inside a blocked call."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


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
