"""The worker process: one session's requests, one at a time, from the pipe to its target."""

import contextlib
import os
import socket

import msgspec

from xferbench import tracebacks
from xferbench.backends.options import BackendOptions
from xferbench.control.messages import Failure, decode, encode
from xferbench.measure import messages
from xferbench.measure.briefing import Briefing
from xferbench.measure.responder import Responder
from xferbench.measure.side import Side, measure_capacity
from xferbench.measure.worker_pipe import receive_frame, send_frame
from xferbench.results.host import describe_host
from xferbench.system import cpus, processes


def _serve(pipe: socket.socket) -> None:
    def reply(message: messages.Reply) -> None:
        send_frame(pipe, encode(message))

    host = describe_host("target")  # slow with GPUs, so done while nobody waits
    briefing = msgspec.msgpack.decode(receive_frame(pipe), type=Briefing)
    try:
        pinned = cpus.pin(briefing.cpus, "target")
    except Exception as error:
        reply(Failure.of(error))
        return
    options = BackendOptions(**briefing.options)
    side = Side("target", host, options, briefing.local_address, briefing.peer_address, briefing.timeout_s, pinned)
    responder = Responder(side, reply, briefing.max_memory_bytes, briefing.allowed_backends)
    host.pid, host.worker_pid, host.cpus = os.getppid(), os.getpid(), pinned or host.cpus
    reply(messages.Welcome(host, measure_capacity(briefing.max_memory_bytes)))
    try:
        while True:
            request = decode(receive_frame(pipe), messages.Work)
            assert isinstance(request, messages.Work)
            try:
                answer = responder.handle(request)
            except Exception as error:
                answer = Failure.of(error)
                tracebacks.show(answer.traceback)
            reply(answer)
    finally:
        with contextlib.suppress(Exception):
            responder.close()


def work(pipe: socket.socket) -> None:
    processes.die_with_parent()
    with contextlib.suppress(ConnectionError):  # the target closed the pipe
        _serve(pipe)


if __name__ == "__main__":
    work(socket.socket(fileno=0))
    os._exit(0)
