"""Starts child processes. Each runs `main(pipe)` of an xferbench module and gets its arguments over that pipe.

That keeps secrets off command lines, and the pipe's closing tells a child that its parent has gone.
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
_PIPE_TIMEOUT_S = 5.0
_POLL_S = 0.002
_KILL_WAIT_S = 5.0  # how long to wait after SIGKILL, as a process inside a driver call dies late
_PR_SET_PDEATHSIG = 1


class Pipe:
    """Carries pickled objects between a parent and its child. Unpickling is safe, as only they hold the sockets."""

    def __init__(self, end: socket.socket) -> None:
        self._end = end

    def fileno(self) -> int:
        return self._end.fileno()

    def send(self, value: object) -> None:
        body = pickle.dumps(value)
        with contextlib.suppress(OSError):  # the next read reports a dead process
            self._end.sendall(_LENGTH.pack(len(body)) + body)

    def receive(self, kind: type[T]) -> T:
        """Returns the next object, which must be of type `kind`. Raises OSError once the other end is closed."""
        value = read_value(lambda size_bytes: receive_exactly(self._end, size_bytes))
        assert isinstance(value, kind)
        return value

    def close(self) -> None:
        self._end.close()


def read_value(read: Callable[[int], bytes]) -> Any:
    """Returns one object that `Pipe.send` wrote. `read(n)` must return the stream's next n bytes."""
    (size_bytes,) = _LENGTH.unpack(read(_LENGTH.size))
    return pickle.loads(read(size_bytes))


class Child:
    def __init__(
        self,
        module: str,
        *,
        fork: bool = False,
        own_session: bool = True,
        command: Sequence[str] = (),
        **popen_options: Any,
    ) -> None:
        """Starts the child: by fork, which saves the imports (see `can_fork`), or else by Popen.

        `command` replaces the default command line. With `own_session`, Ctrl-C reaches the parent alone, which orders
        the clean-up. The child's stdout goes to stderr, because our stdout carries data and libraries print to theirs.
        """
        ours, theirs = socket.socketpair()
        ours.settimeout(_PIPE_TIMEOUT_S)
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
                popen_options.setdefault("env", {"OPENBLAS_NUM_THREADS": "1", **os.environ})
                self._spawned = subprocess.Popen(
                    command
                    or [sys.executable, "-P", "-m", __name__, module],  # -P: a checkout would shadow the package
                    **{"stdin": theirs, "stdout": 2, "start_new_session": own_session, **popen_options},
                )
                self.pid = self._spawned.pid

    def poll(self) -> int | None:
        """Returns the child's exit status, or None while it runs."""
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
        """Sends SIGKILL to the child, and to its process group if it leads one."""
        if self.poll() is None:
            for send in (os.killpg, os.kill):
                with contextlib.suppress(ProcessLookupError):
                    send(self.pid, signal.SIGKILL)

    def end(self, grace_s: float = 0) -> None:
        """Closes the pipe, waits up to `grace_s` for the child to exit, and then kills it."""
        self.pipe.close()
        self._wait(grace_s)
        self.kill()
        self._wait(_KILL_WAIT_S)

    def _wait(self, limit_s: float) -> None:
        deadline_s = time.monotonic() + limit_s
        while self.poll() is None and time.monotonic() < deadline_s:
            time.sleep(_POLL_S)


def can_fork() -> bool:
    """Returns whether this process has one thread. Those of ZeroMQ or a GPU driver would not survive a fork."""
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
        os._exit(status)  # skips the parent's code after a fork, and any backend's blocked thread


def die_with_parent() -> None:
    """Makes the kernel kill this process when the thread that started it ends, even inside a blocked call."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def is_stopped(pid: int) -> bool:
    """Returns whether a signal or a debugger has stopped the process."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat") as file:
        return file.read().rpartition(")")[2].split()[0] in "Tt"
    return False


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = " (by a user, or by the kernel for lack of memory)" if status == -signal.SIGKILL else ""
    return f"was killed by signal {-status}, {signal.strsignal(-status)}{hint}"


if __name__ == "__main__":
    _run(sys.argv[1], socket.socket(fileno=0))
