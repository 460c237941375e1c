"""The pipe between a target and its worker process. Kept light, so that a worker can be started before all else."""

import socket
import struct

from xferbench.system import processes
from xferbench.system.sockets import receive_exactly

_LENGTH = struct.Struct("<I")
_FRAME_TIMEOUT_S = 5.0


def send_frame(pipe: socket.socket, body: bytes) -> None:
    pipe.sendall(_LENGTH.pack(len(body)) + body)


def receive_frame(pipe: socket.socket) -> bytes:
    """Raises OSError once the other end is closed."""
    (size_bytes,) = _LENGTH.unpack(receive_exactly(pipe, _LENGTH.size))
    return receive_exactly(pipe, size_bytes)


class Worker:
    """A process that serves one initiator. Whatever a backend leaks or blocks on ends with it."""

    def __init__(self, own_session: bool = True, fork: bool = False) -> None:
        self.pipe, theirs = socket.socketpair()
        self.pipe.settimeout(_FRAME_TIMEOUT_S)
        with theirs:
            self.process: processes.Child = (
                processes.Forked(lambda: self._become_worker(theirs), own_session)
                if fork
                else processes.spawn("xferbench.measure.worker", stdin=theirs, start_new_session=own_session)
            )

    def _become_worker(self, pipe: socket.socket) -> None:
        from xferbench.measure import worker

        self.pipe.close()
        worker.work(pipe)

    def end(self, grace_s: float = 0) -> None:
        self.pipe.close()
        processes.end(self.process, grace_s)
