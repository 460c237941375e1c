"""A rank's connection to the hub."""

import collections
import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec
import zmq

from xferbench.control.dealer import connect, receive_event
from xferbench.control.launchers import Seat
from xferbench.control.messages import HEADER, MAX_MESSAGE_BYTES, PING_INTERVAL_S, Message, Ping, encode
from xferbench.control.secret import TOKEN_VARIABLE
from xferbench.errors import PeerLost, RunError
from xferbench.ranks import messages
from xferbench.system.address import resolve

T = TypeVar("T")

_WAIT_SLICE_MS = 20
_LINGER_MS = 200


class Link:
    """One thread asks. Another, of the link's own, keeps the hub informed and notices the end of the job."""

    def __init__(self, seat: Seat, token: str | None, timeout_s: float, job: list[str]) -> None:
        self.seat = seat
        self.timeout_s = timeout_s
        self.steps = 0
        self.stop: messages.Stop | None = None  # how the job ended, once it has
        self._activity = ("starting", 0.0)
        self._lock = threading.Lock()
        self._inbox: collections.deque[messages.FromHub] = collections.deque()
        self._is_connected = False
        self._pinged_s = time.monotonic()
        self._heard_s = self._pinged_s + messages.JOIN_ALLOWANCE_S
        self._open_socket(token)
        self.send(messages.Join(seat.rank, seat.size, job))
        self._closing = threading.Event()
        self._tender = threading.Thread(target=self._tend, name="link", daemon=True)
        self._tender.start()

    def _open_socket(self, token: str | None) -> None:
        _, address = min(resolve(self.seat.address), key=lambda found: found[0])  # as the hub chooses
        self._context = zmq.Context()
        self._socket = dealer = self._context.socket(zmq.DEALER)
        dealer.linger = _LINGER_MS
        dealer.maxmsgsize = MAX_MESSAGE_BYTES * self.seat.size
        dealer.heartbeat_ivl = round(PING_INTERVAL_S * 1000)
        dealer.heartbeat_timeout = round((self.timeout_s + messages.JOIN_ALLOWANCE_S) * 1000)
        self._monitor = connect(dealer, address, token)

    @contextlib.contextmanager
    def doing(self, activity: str, allowance_s: float = 0.0) -> Iterator[None]:
        """Names the work in the block for error messages, and lets it take `allowance_s` beyond the timeout."""
        outer, self._activity = self._activity, (activity, allowance_s)
        yield
        self._activity = outer  # not after an error, whose report should name the activity

    @property
    def activity(self) -> str:
        return self._activity[0]

    def check(self) -> None:
        if self.stop is not None:
            raise PeerLost(self.stop.error or "the job has ended")

    def send(self, message: Message) -> None:
        with self._lock:
            self._send_status()
            self._send(message)

    def receive(self, kind: type[T]) -> T:
        """The hub ends a wait that lasts too long, and its own silence ends it too."""
        while True:
            with self._lock:
                self._pump(0 if self._inbox else _WAIT_SLICE_MS)
                if self._inbox:
                    if not isinstance(reply := self._inbox.popleft(), kind):
                        raise RunError(f"rank 0 sent {type(reply).__name__} out of turn")
                    return reply
            self.check()

    def gather(self, value: Any, kind: Any) -> list[Any]:
        """Every rank's value, in rank order, checked against the type `kind`."""
        self.steps += 1
        self.send(messages.Gather(encode(value)))
        return [msgspec.msgpack.decode(body, type=kind) for body in self.receive(messages.Gathered).bodies]

    def await_stop(self) -> messages.Stop:
        while self.stop is None:
            with self._lock:
                self._pump(_WAIT_SLICE_MS)
        return self.stop

    def close(self) -> None:
        self._closing.set()
        self._tender.join()
        with self._lock:
            self._end("the job has ended")
            self._socket.disable_monitor()
            self._context.destroy()

    def _tend(self) -> None:
        while not self._closing.wait(PING_INTERVAL_S / 2):
            if self._lock.acquire(blocking=False):  # else the asking thread is pumping
                try:
                    self._pump(0)
                finally:
                    self._lock.release()

    def _send(self, message: Message) -> None:
        if self.stop is None:
            with contextlib.suppress(zmq.Again):  # the connection is gone, which `_pump` reports
                self._socket.send_multipart([HEADER, encode(message)], zmq.NOBLOCK)

    def _send_status(self) -> None:
        if self._is_connected:
            self._pinged_s = time.monotonic()
            self._send(messages.Status(self.steps, *self._activity))

    def _end(self, error: str) -> None:
        self.stop = self.stop or messages.Stop(RunError.exit_status, error)

    def _pump(self, wait_ms: int) -> None:
        if self.stop is not None:
            return
        hub = f"rank 0 at {self.seat.address}"
        # Read before the messages, so that the hub's last words count for more than its leaving.
        event = receive_event(self._monitor) if self._monitor.poll(0) else None
        self._read(wait_ms)
        now_s = time.monotonic()
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._is_connected = True
        elif event is not None and self._is_connected:
            self._end(f"{hub} died or closed its connection")
        elif event is not None:
            self._end(f"{hub} refused the connection; give every rank the same {TOKEN_VARIABLE}")
        if now_s - self._heard_s > self.timeout_s:
            self._end(
                f"{hub} was silent for {self.timeout_s:g} s, so frozen or cut off"
                if self._is_connected
                else f"{hub} did not answer; check the address and any firewall, or give --rendezvous"
            )
        if now_s - self._pinged_s >= PING_INTERVAL_S:
            self._send_status()

    def _read(self, wait_ms: int) -> None:
        while self.stop is None and self._socket.poll(wait_ms):
            wait_ms, self._heard_s = 0, time.monotonic()
            try:
                message = messages.from_hub(self._socket.recv_multipart())
            except RunError as error:
                return self._end(str(error))
            if isinstance(message, messages.Stop):
                self.stop = message
            elif not isinstance(message, Ping):
                self._inbox.append(message)
