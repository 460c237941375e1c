"""The initiator's end of the control channel."""

import collections
import contextlib
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import zmq

from xferbench.control import messages
from xferbench.control.dealer import connect, receive_event
from xferbench.control.messages import Failure, Message, Ping
from xferbench.control.secret import TOKEN_VARIABLE
from xferbench.errors import PeerLost, RunError
from xferbench.system.address import Address, plain_ip, resolve

M = TypeVar("M")

_RETRY_S = 0.05
_CONNECT_S = 3.0
_WAIT_SLICE_MS = 50
_LINGER_MS = 200
_NEVER_MS = 1 << 29
_GREETING_BYTES = 32  # a ZMTP 3 greeting, up to the end of its security mechanism


class Member(Generic[M]):
    """Two threads may share it: the one that asks, and one that calls `tend` meanwhile."""

    # A subclass may talk to another kind of Server.
    peer = "the target"

    def __init__(
        self,
        address: Address,
        token: str | None,
        timeout_s: float,
        receives: Any,
        check_stop: Callable[[], None] = lambda: None,
    ) -> None:
        """Waits up to `timeout_s` for the target to appear. `check_stop` raises to end any wait."""
        self.address = address
        self._receives = receives | Ping
        self._timeout_s = timeout_s
        self._check_stop = check_stop
        reached, self.local_address, needs_secret = self._find_target()
        self.peer_address = reached.host
        if needs_secret and token is None:
            raise RunError(f"{self.peer} at {address} needs a secret; set {TOKEN_VARIABLE} or give --token-file")
        if token is not None and not needs_secret:
            raise RunError(
                f"{self.peer} at {address} has no secret, so it cannot prove that it knows ours; "
                f"give it the same secret, or unset {TOKEN_VARIABLE} here"
            )
        self._has_secret = token is not None
        self._lock = threading.Lock()
        self._inbox: collections.deque[M] = collections.deque()
        self._lost: RunError | None = None
        self._is_secured = False
        self._heard_s = self._pinged_s = time.monotonic()
        self._open_socket(reached, token)

    def _find_target(self) -> tuple[Address, str, bool]:
        """Connects as a plain socket first: ZeroMQ would hide both a wrong port and the target's need for a secret."""
        deadline_s = time.monotonic() + self._timeout_s
        while True:
            try:
                places, cause = resolve(self.address), ""
            except RunError as error:  # a container's name appears only once it runs
                places, cause = [], str(error)
            for family, place in places:
                with socket.socket(family) as plain:
                    try:
                        plain.settimeout(min(_CONNECT_S, max(deadline_s - time.monotonic(), _RETRY_S)))
                        plain.connect(place)
                        plain.settimeout(max(deadline_s - time.monotonic(), _RETRY_S))
                        needs_secret = self._read_mechanism(plain) == b"CURVE"
                        return (
                            place._replace(host=plain_ip(plain.getpeername()[0])),
                            plain.getsockname()[0],
                            needs_secret,
                        )
                    except OSError as error:
                        cause = error.strerror or str(error)
            if time.monotonic() > deadline_s:
                raise PeerLost(
                    f"no target answered at {self.address} within {self._timeout_s:g} s ({cause}); "
                    "start `xferbench target` there, and check the address and any firewall"
                )
            self._check_stop()
            time.sleep(_RETRY_S)

    def _read_mechanism(self, plain: socket.socket) -> bytes:
        plain.sendall(b"\xff" + bytes(8) + b"\x7f\x03")
        greeting = b""
        while len(greeting) < _GREETING_BYTES:
            if not (part := plain.recv(_GREETING_BYTES - len(greeting))):
                raise ConnectionResetError("the connection was closed")
            if (greeting := greeting + part)[0] != 0xFF:
                raise RunError(f"what listens at {self.address} is not an xferbench target")
        return greeting[12:].rstrip(b"\0")

    def _open_socket(self, reached: Address, token: str | None) -> None:
        self._context = zmq.Context()
        self._socket = dealer = self._context.socket(zmq.DEALER)
        dealer.linger = _LINGER_MS
        dealer.maxmsgsize = messages.MAX_MESSAGE_BYTES
        # A new connection would be a new session. With -1, ZeroMQ would drop the target's unread last words.
        dealer.reconnect_ivl = _NEVER_MS
        # ZeroMQ's own thread sends these, so they go on while an import holds the GIL and stops our pings.
        dealer.heartbeat_ivl = round(messages.PING_INTERVAL_S * 2000)
        dealer.heartbeat_timeout = round(self._timeout_s * 1000) + 10_000
        self._monitor = connect(dealer, reached, token)
        self._poller = zmq.Poller()
        self._poller.register(dealer, zmq.POLLIN)
        self._poller.register(self._monitor, zmq.POLLIN)

    def send(self, message: Message) -> None:
        with self._lock:
            self._check_stop()
            self._send(message)

    def _send(self, message: Message) -> None:
        with contextlib.suppress(zmq.Again):  # the connection is gone, which `_pump` reports
            self._socket.send_multipart([messages.HEADER, messages.encode(message)], zmq.NOBLOCK)

    def receive(self) -> M:
        while True:
            with self._lock:
                self._check_stop()
                self._pump(0 if self._inbox else _WAIT_SLICE_MS)
                if self._inbox:
                    return self._inbox.popleft()
                if self._lost is not None:
                    raise self._lost

    def tend(self) -> None:
        """Keep the target assured, and raise if it is lost or has reported a failure."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            self._pump(0)
            for reply in self._inbox:
                if isinstance(reply, Failure) and reply.kind in ("failed", "ended"):
                    raise reply.error()
            if self._lost is not None and not self._inbox:
                raise self._lost
        finally:
            self._lock.release()

    def _pump(self, wait_ms: int) -> None:
        ready = dict(self._poller.poll(wait_ms))
        now_s = time.monotonic()
        while self._socket.poll(0):
            reply = messages.decode(messages.body_of(self._socket.recv_multipart()), self._receives)
            self._heard_s = now_s
            if not isinstance(reply, Ping):
                self._inbox.append(reply)
        if self._monitor in ready:
            if receive_event(self._monitor) == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._is_secured = True
            elif self._has_secret and not self._is_secured:
                self._lost = RunError(f"{self.peer} at {self.address} refused our secret; give both sides the same one")
            else:
                self._lost = PeerLost(f"lost {self.peer} at {self.address}: it closed the connection or died")
        if self._lost is None and now_s - self._heard_s > self._timeout_s:
            self._lost = PeerLost(
                f"lost {self.peer} at {self.address}: silent for {self._timeout_s:g} s, so frozen or cut off"
            )
        if now_s - self._pinged_s >= messages.PING_INTERVAL_S:
            self._pinged_s = now_s
            self._send(Ping())

    def close(self, failure: str | None) -> None:
        """`check_stop` must raise from now on."""
        with self._lock:
            if self._socket.closed:
                return
            self._send(messages.Bye(failure and failure[:2000]))
            self._socket.disable_monitor()
            self._monitor.close(linger=0)
            self._socket.close(linger=0 if self._lost else None)
            self._context.term()
