"""The target: it admits one initiator at a time, passes its requests to a worker, and watches both.

It runs no backend itself, so nothing that a backend does can keep it from answering or from serving the next run.
"""

import contextlib
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from xferbench import interrupts
from xferbench.backends.options import NetworkOptions
from xferbench.control.messages import PING_INTERVAL_S, BadMessage, Bye, Failure, Ping, body_of, decode, encode
from xferbench.control.server import Incoming, Server
from xferbench.measure import messages as m
from xferbench.measure.briefing import Briefing
from xferbench.measure.worker_pipe import Worker, receive_frame, send_frame
from xferbench.system import processes

_WORKER_GRACE_S = 0.5
_PING = encode(Ping())


@dataclass(frozen=True)
class TargetSettings:
    token: str | None = None
    once: bool = False
    timeout_s: float | None = None  # caps the initiator's
    max_memory_bytes: int | None = None
    allowed_backends: tuple[str, ...] = ()  # empty allows all
    options: NetworkOptions = field(default_factory=NetworkOptions)


@dataclass
class _Guest:
    identity: bytes
    descriptor: int
    address: str
    timeout_s: float
    heard_s: float
    worker_ran_s: float
    pinged_s: float = 0.0
    received_bytes: bytes = b""
    is_waiting: bool = True  # for the worker's reply


class Target:
    def __init__(
        self,
        listener: socket.socket,
        settings: TargetSettings,
        log: Callable[[str], None] = lambda message: None,
        worker: Worker | None = None,
    ) -> None:
        self._worker = worker or Worker()
        self._server = Server(listener, settings.token)
        self._settings = settings
        self._log = log
        self._guest: _Guest | None = None
        self._is_over = False
        self.failure: str | None = None  # why the last run ended badly

    def serve(self, lifeline: int | None = None, first_within_s: float | None = None) -> None:
        """Serve until a held interrupt is pending, the one run is over, or the descriptor `lifeline` is readable."""
        deadline_s = time.monotonic() + (first_within_s or float("inf"))
        try:
            while not self._is_over and not interrupts.pending():
                worker_pipe = self._worker.pipe.fileno()
                watched = ([] if lifeline is None else [lifeline]) + ([worker_pipe] if self._guest else [])
                incoming, readable = self._server.wait(watched, PING_INTERVAL_S)
                if worker_pipe in readable:
                    self._relay_reply()
                if incoming is not None:
                    self._receive(incoming)
                elif lifeline in readable:
                    break
                if self._guest is not None:
                    deadline_s = float("inf")
                    self._watch(self._guest)
                elif time.monotonic() > deadline_s:
                    self.failure = f"no initiator came within {first_within_s:g} s"
                    break
        finally:
            self._is_over = True
            if self._guest is not None:
                self._dismiss("the target was interrupted")
            self._worker.end()
            self._server.close()

    def _receive(self, incoming: Incoming) -> None:
        guest = self._guest if self._guest and self._guest.identity == incoming.sender else None
        try:
            body = body_of(incoming.frames)
            request = decode(body, m.Request | Ping)
        except BadMessage as error:
            self._reject(incoming, guest, str(error))
            return
        if guest is not None:
            guest.heard_s = time.monotonic()
        if isinstance(request, Ping):
            return
        if isinstance(request, Bye):
            if guest is not None:
                self._end_run(request.failure and f"the initiator reports: {request.failure}")
        elif isinstance(request, m.Hello) and guest is None:
            self._admit(incoming, request)
        elif isinstance(request, m.Hello) or guest is None or guest.is_waiting:
            self._reject(incoming, guest, f"the control message {type(request).__name__} came out of order")
        else:
            guest.is_waiting = True
            self._tell_worker(body)

    def _reject(self, incoming: Incoming, guest: _Guest | None, cause: str) -> None:
        if guest is not None:
            self._dismiss(cause)
        else:
            self._server.send(incoming.sender, encode(Failure(cause, "ended")))

    def _admit(self, incoming: Incoming, hello: m.Hello) -> None:
        if self._guest is not None and not self._server.send(self._guest.identity, _PING):
            self._end_run("lost the initiator: it closed the connection or died")
        if self._guest is not None or self._is_over:
            self._reject(incoming, None, "the target is busy with another initiator; try again when that run is over")
            return
        try:
            local_address, peer_address = self._server.addresses(incoming)
        except OSError:
            return
        if self._worker.process.poll() is not None:
            self._worker.end()
            self._worker = Worker()
        settings, now_s = self._settings, time.monotonic()
        timeout_s = min(hello.timeout_s, settings.timeout_s or hello.timeout_s)
        self._guest = _Guest(incoming.sender, incoming.descriptor, peer_address, timeout_s, now_s, now_s)
        self._log(f"serving {peer_address}")
        options = settings.options.changed()
        briefing = Briefing(
            local_address,
            peer_address,
            timeout_s,
            hello.cpus,
            settings.max_memory_bytes,
            settings.allowed_backends,
            options,
        )
        self._tell_worker(encode(briefing))

    def _tell_worker(self, body: bytes) -> None:
        with contextlib.suppress(OSError):  # a dead worker shows when its pipe is read
            send_frame(self._worker.pipe, body)

    def _relay_reply(self) -> None:
        assert self._guest is not None
        try:
            body = receive_frame(self._worker.pipe)
        except OSError:
            self._worker.end(_WORKER_GRACE_S)
            self._dismiss(f"the target's worker {processes.describe_exit(self._worker.process.returncode or 0)}")
            return
        self._guest.is_waiting = body == encode(m.Started())
        self._server.send(self._guest.identity, body)

    def _watch(self, guest: _Guest) -> None:
        now_s = time.monotonic()
        if now_s - guest.pinged_s < PING_INTERVAL_S:
            return
        guest.pinged_s = now_s
        if (received_bytes := self._server.received_bytes(guest.descriptor)) != guest.received_bytes:
            guest.received_bytes, guest.heard_s = received_bytes, now_s
        if not processes.is_stopped(self._worker.process.pid):
            guest.worker_ran_s = now_s
        if not self._server.send(guest.identity, _PING):
            self._end_run("lost the initiator: it closed the connection or died")
        elif now_s - guest.heard_s > guest.timeout_s:
            self._dismiss(f"lost the initiator: silent for {guest.timeout_s:g} s, so frozen or cut off")
        elif now_s - guest.worker_ran_s > guest.timeout_s:
            self._dismiss(f"the target's worker was frozen for {guest.timeout_s:g} s")

    def _dismiss(self, cause: str) -> None:
        assert self._guest is not None
        self._server.send(self._guest.identity, encode(Failure(f"the target ended the run: {cause}", "ended")))
        self._end_run(cause)

    def _end_run(self, failure: str | None) -> None:
        assert self._guest is not None
        failure = failure and interrupts.explain(failure)
        self._log(f"the run for {self._guest.address} " + (f"failed: {failure}" if failure else "is done"))
        self._worker.end(0 if self._guest.is_waiting else _WORKER_GRACE_S)
        self._guest, self.failure = None, failure
        self._is_over = self._is_over or self._settings.once
        if not self._is_over:
            self._worker = Worker()
