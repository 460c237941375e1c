"""Starting helper processes that never outlive their parent."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

_PR_SET_PDEATHSIG = 1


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


def die_with_parent() -> None:
    """Have the kernel kill this process when the thread that started it ends, even inside a blocked call."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def end(process: "subprocess.Popen[bytes]", grace_s: float = 0) -> None:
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
