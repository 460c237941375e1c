"""The target that a run starts for itself."""

import contextlib
import json
import os
import socket
import sys

from xferbench import tracebacks
from xferbench.backends.options import NetworkOptions
from xferbench.errors import PeerLost, describe
from xferbench.measure.worker_pipe import Worker
from xferbench.system import processes

_VARIABLE = "XFERBENCH_LOCAL_TARGET"
_MAX_CAUSE_BYTES = 2000


class LocalTarget:
    """Listens on a free loopback port, under a secret of its own, and ends when this process does."""

    def __init__(self, settings: NetworkOptions, may_fork: bool = False) -> None:
        """`may_fork` is for our own commands: a user's program may hold anything, which a copy would hold too."""
        options = settings.part(NetworkOptions)
        self.token = os.urandom(32).hex()
        self._lifeline, theirs = socket.socketpair()
        with theirs, socket.create_server(("127.0.0.1", 0)) as listener:
            self.address = "{}:{}".format(*listener.getsockname())

            def become_target() -> None:
                self._lifeline.close()
                _serve(listener, theirs.fileno(), self.token, options, fork=True)

            self._process: processes.Child
            if may_fork and processes.can_fork():
                self._process = processes.Forked(become_target)
            else:
                # Through the environment, which other users cannot read, unlike the arguments.
                variables = {_VARIABLE: json.dumps([self.token, options.changed()])}
                descriptor = listener.fileno()
                self._process = processes.spawn(
                    __name__, [str(descriptor)], variables, stdin=theirs, pass_fds=[descriptor]
                )

    def check_started(self) -> None:
        """Raises if it has ended, which an initiator that waits for it to answer would not learn otherwise."""
        if (status := self._process.poll()) is not None:
            cause = f"it {processes.describe_exit(status)}"
            with contextlib.suppress(OSError):
                cause = self._lifeline.recv(_MAX_CAUSE_BYTES, socket.MSG_DONTWAIT).decode(errors="replace") or cause
            raise PeerLost(f"the local target could not start: {cause}")

    def close(self, grace_s: float = 0) -> None:
        self._lifeline.close()
        processes.end(self._process, grace_s)


def _serve(listener: socket.socket, lifeline: int, token: str, options: NetworkOptions, fork: bool) -> None:
    os.environ.pop(tracebacks.VARIABLE, None)  # the initiator shows them, on the same terminal
    try:
        # It starts up while this process loads the rest. In our session, it is killed with us even before that.
        worker = Worker(own_session=False, fork=fork)

        from xferbench.measure.target import Target, TargetSettings

        target = Target(listener, TargetSettings(token, once=True, options=options), worker=worker)
    except Exception as error:
        os.write(lifeline, describe(error).encode(errors="replace")[:_MAX_CAUSE_BYTES])
    else:
        target.serve(lifeline)


if __name__ == "__main__":
    _token, _options = json.loads(os.environ.pop(_VARIABLE))
    _serve(socket.socket(fileno=int(sys.argv[1])), sys.stdin.fileno(), _token, NetworkOptions(**_options), fork=False)
    os._exit(0)
