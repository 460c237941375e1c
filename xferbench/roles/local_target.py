"""The target that `xferbench run` starts for itself."""

import json
import os
import socket
import subprocess
import sys

from xferbench.backends.options import NetworkOptions
from xferbench.system import processes


class LocalTarget:
    """Listens on a free loopback port, under a secret of its own, and ends when this process does."""

    def __init__(self, settings: NetworkOptions) -> None:
        options = settings.part(NetworkOptions).changed()
        self.token = os.urandom(32).hex()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.address = "{}:{}".format(*listener.getsockname())
            # Through the environment, which other users cannot read, unlike the arguments.
            variables = {"XFERBENCH_LOCAL_TARGET": json.dumps([self.token, options])}
            descriptor = listener.fileno()
            self._process = processes.spawn(
                __name__, [str(descriptor)], variables, stdin=subprocess.PIPE, pass_fds=[descriptor]
            )

    def close(self, grace_s: float = 0) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        processes.end(self._process, grace_s)


def _serve() -> None:
    from xferbench.roles.worker_pipe import Worker

    token, options = json.loads(os.environ.pop("XFERBENCH_LOCAL_TARGET"))
    # It starts up while this process loads the rest. In our session, it is killed with us even before it has started.
    worker = Worker(own_session=False)

    from xferbench.roles.target import Target, TargetSettings

    settings = TargetSettings(token, once=True, options=NetworkOptions(**options))
    Target(socket.socket(fileno=int(sys.argv[1])), settings, worker=worker).serve(lifeline=sys.stdin.fileno())


if __name__ == "__main__":
    _serve()
    os._exit(0)
