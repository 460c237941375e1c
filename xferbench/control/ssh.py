"""Starts a child process on another host through the user's own ssh.

On that host `supervise` is the child's supervisor. It reads the child's arguments from standard input, and kills
the child when that input ends, as it does whenever the parent or the connection is lost.
"""

import os
import re
import select
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence

from xferbench.control.children import Child, can_fork, describe_exit, read_value
from xferbench.control.hosts import Login
from xferbench.errors import UsageError
from xferbench.version import __version__, describe_mismatch

_OTHER_VERSION = "other version: "
# It runs under any release, since another one may neither have `supervise` nor be able to read the arguments.
_PROGRAM = (
    f'import sys, xferbench as x; x.__version__ == "{__version__}" or sys.exit("{_OTHER_VERSION}" + x.__version__); '
    f"from {__name__} import supervise; sys.exit(supervise())"
)
_SSH_FAILED = 255
_NO_SUCH_COMMAND = 127
_STDERR_TAIL_BYTES = 2000
_GRACE_S = 1.0
# A login does not inherit these, and they decide which libraries are used and how the transports behave.
# CUDA_VISIBLE_DEVICES is left out, since a value meant for the coordinator would hide GPUs on every host.
_FORWARDED_VARIABLES = re.compile(
    r"(UCX|NIXL|[NR]CCL|TORCH_NCCL|GLOO|FI|HSA)_.*|XFERBENCH_\w+_LIBRARY"
    r"|ROCM_PATH|OMP_NUM_THREADS|GLIBC_TUNABLES|WITH_NVIDIA_PEERMEM"
    r"|MC_(?!HOST_|ACCESS_|SECRET_|ENC).*"  # Mooncake's; MinIO keeps keys under MC_ too
)
_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=15",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=3",
    "ClearAllForwardings=yes",
    "RemoteCommand=none",
    "ControlMaster=no",  # a shared connection is used if there is one, but none is left behind
)


class RemoteChild(Child):
    """A child started through ssh. Its pipe carries one message to it and none back, and ssh can never prompt."""

    def __init__(self, module: str, login: Login, ssh: Sequence[str], python: str) -> None:
        options = [word for option in _OPTIONS for word in ("-o", option)]
        options += ["-p", str(login.port)] if login.port else []
        options += ["-i", login.key_file] if login.key_file else []
        host = f"{login.user}@{login.address}" if login.user else login.address
        remote_command = shlex.join(["exec", python, "-P", "-c", _PROGRAM])
        self._name = login.name
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        super().__init__(
            module,
            command=[*ssh, "-T", "-x", *options, "--", host, remote_command],
            env=os.environ | {"SSH_ASKPASS_REQUIRE": "never"},
            stdout=subprocess.DEVNULL,
            stderr=self._errors,
        )
        variables = {name: value for name, value in os.environ.items() if _FORWARDED_VARIABLES.fullmatch(name)}
        self.pipe.send((module, variables))

    def describe_end(self, status: int) -> str:
        descriptor = self._errors.fileno()
        tail = os.pread(descriptor, _STDERR_TAIL_BYTES, max(0, os.fstat(descriptor).st_size - _STDERR_TAIL_BYTES))
        lines = [line.strip() for line in tail.decode(errors="replace").splitlines() if line.strip()]
        cause = lines[-1][-300:] if lines else describe_exit(status)
        if status == _SSH_FAILED:
            return f"ssh failed: {cause.removeprefix('ssh: ')}"
        if cause.startswith(_OTHER_VERSION):
            return describe_mismatch(self._name, cause.removeprefix(_OTHER_VERSION))
        if "Unknown option: -P" in lines:
            return "cannot start xferbench: that Python is older than 3.11; give --remote-python"
        if status == _NO_SUCH_COMMAND or "'xferbench'" in cause:
            return f"cannot start xferbench: {cause}; install it at the same path, or give --remote-python"
        return cause

    def end(self, grace_s: float = 0) -> None:
        super().end(grace_s)
        self._errors.close()


def check_command(ssh: Sequence[str], logins: Sequence[Login]) -> None:
    """Refuses a command that would override a host's port or user, as ssh keeps the first that it is given."""
    # What comes before ssh belongs to a wrapper, such as sshpass with its own -p.
    start = max((index for index, word in enumerate(ssh) if os.path.basename(word) == "ssh"), default=len(ssh))
    for name, flag in (("port", "-p"), ("user", "-l")):
        is_set = any(word.startswith(flag) or re.match(rf"(-o\s*)?{name}[= ]", word, re.I) for word in ssh[start:])
        if is_set and (affected := next((login for login in logins if getattr(login, name)), None)):
            raise UsageError(f"--ssh sets a {name}, which would override that of {affected.name}; give it in one place")


def login_origin() -> str:
    """Returns the IP address that the current ssh login came from, or an empty string outside ssh."""
    return os.environ.get("SSH_CONNECTION", "").partition(" ")[0]


def supervise() -> int:
    module, variables = read_value(sys.stdin.buffer.read)
    os.environ.update({"OPENBLAS_NUM_THREADS": "1", **variables})
    arguments = read_value(sys.stdin.buffer.read)
    child = Child(module, fork=can_fork() and "GLIBC_TUNABLES" not in variables)  # glibc reads it only at exec
    try:
        child.pipe.send(arguments)
        while (status := child.poll()) is None:
            if select.select([sys.stdin], [], [], 0.1)[0]:
                return 0
    finally:
        child.end(_GRACE_S)
    if status < 0:
        print(describe_exit(status), file=sys.stderr)
    return int(status != 0)


if __name__ == "__main__":  # only a coordinator of 0.1.0 starts this module so
    sys.exit(describe_mismatch("this host", __version__, coordinator_version="0.1.0"))
