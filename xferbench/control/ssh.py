"""A child on another host, started through the user's own ssh.

There, this module stands between sshd and the child. Its standard input brings the briefing, and ends when the parent
or the connection does, however that happens. Then it kills the child.
"""

import os
import select
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence

from xferbench.control.children import Child, can_fork, describe_exit, read_value

_MODULE = "xferbench.control.ssh"
_SSH_FAILED = 255
_NO_SUCH_COMMAND = 127
_LAST_WORDS_BYTES = 2000
_GRACE_S = 1.0
# A login does not inherit these, and they decide how the transports behave.
_FORWARDED_PREFIXES = ("UCX_", "NIXL_", "NCCL_", "FI_", "MC_")
_OPTIONS = (
    "BatchMode=yes",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=3",
    "ClearAllForwardings=yes",
    "RemoteCommand=none",
    "ControlMaster=no",  # a shared connection is used if there is one, but none is left behind
)


class RemoteChild(Child):
    """Its pipe carries one briefing, and nothing back. Having no terminal, not even a jump host's ssh can prompt."""

    def __init__(self, module: str, host: str, ssh: Sequence[str], python: str, connect_timeout_s: int) -> None:
        options = [word for option in (*_OPTIONS, f"ConnectTimeout={connect_timeout_s}") for word in ("-o", option)]
        remote_command = shlex.join(["exec", python, "-P", "-m", _MODULE])
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        super().__init__(
            module,
            command=[*ssh, "-T", "-x", *options, "--", host, remote_command],
            env=os.environ | {"SSH_ASKPASS_REQUIRE": "never"},
            stdout=subprocess.DEVNULL,
            stderr=self._errors,
        )
        self.pipe.send(
            (module, {name: os.environ[name] for name in os.environ if name.startswith(_FORWARDED_PREFIXES)})
        )

    def describe_end(self, status: int) -> str:
        descriptor = self._errors.fileno()
        tail = os.pread(descriptor, _LAST_WORDS_BYTES, max(0, os.fstat(descriptor).st_size - _LAST_WORDS_BYTES))
        lines = [line.strip() for line in tail.decode(errors="replace").splitlines() if line.strip()]
        cause = lines[-1][-300:] if lines else describe_exit(status)
        if status == _SSH_FAILED:
            return f"ssh failed: {cause.removeprefix('ssh: ')}"
        if status == _NO_SUCH_COMMAND or "'xferbench'" in cause:
            return f"cannot start xferbench: {cause}; install it at the same path, or give --remote-python"
        return cause

    def end(self, grace_s: float = 0) -> None:
        super().end(grace_s)
        self._errors.close()


def login_origin() -> str:
    """The address from which this host was logged in to."""
    return os.environ.get("SSH_CONNECTION", "").partition(" ")[0]


def _keep() -> int:
    module, variables = read_value(sys.stdin.buffer.read)
    os.environ.update({"OPENBLAS_NUM_THREADS": "1", **variables})
    briefing = read_value(sys.stdin.buffer.read)
    child = Child(module, fork=can_fork())
    try:
        child.pipe.send(briefing)
        while (status := child.poll()) is None:
            if select.select([sys.stdin], [], [], 0.1)[0]:
                return 0
    finally:
        child.end(_GRACE_S)
    if status < 0:
        print(describe_exit(status), file=sys.stderr)
    return int(status != 0)


if __name__ == "__main__":
    sys.exit(_keep())
