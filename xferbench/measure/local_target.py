"""Starts a target process on this machine, for a run that was given no remote one."""

import contextlib
import os
import socket

from xferbench import tracebacks
from xferbench.control import children
from xferbench.control.children import Child, Pipe, can_fork
from xferbench.control.secret import fresh_token
from xferbench.errors import PeerLost, describe
from xferbench.sweep.options import PairOptions, TargetOptions
from xferbench.system.address import Address


class LocalTarget:
    """A target process that listens on a free loopback port with a random token, and ends with this process."""

    def __init__(self, settings: PairOptions, may_fork: bool = False) -> None:
        """Starts the process. Only our own commands set `may_fork`, as a fork would copy a user's program's state."""
        self.token = fresh_token()
        fork = may_fork and can_fork()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.address = Address(*listener.getsockname())
            self._child = Child(__name__, fork=fork, pass_fds=[listener.fileno()])
            self._child.pipe.send((listener.fileno(), self.token, TargetOptions.for_one_run(settings), fork))

    def check_started(self) -> None:
        """Raises PeerLost if the process has exited, so that the initiator does not wait for its answer."""
        if (status := self._child.poll()) is not None:
            cause = f"it {children.describe_exit(status)}"
            with contextlib.suppress(OSError):
                cause = self._child.pipe.receive(str)
            raise PeerLost(f"the local target could not start: {cause}")

    def close(self, grace_s: float = 0) -> None:
        self._child.end(grace_s)


def main(parent: Pipe) -> None:
    os.environ.pop(tracebacks.VARIABLE, None)  # the initiator prints tracebacks on the same terminal
    try:
        listener, token, options, is_forked = parent.receive(tuple)
        # Start the worker before the slow import, so that both overlap. Sharing our session gets it killed with us.
        worker = Child("xferbench.measure.worker", fork=is_forked, own_session=False)

        from xferbench.measure.target import Target

        target = Target(socket.socket(fileno=listener), token, options, worker=worker)
    except Exception as error:
        parent.send(describe(error))
    else:
        target.serve(lifeline=parent.fileno())
