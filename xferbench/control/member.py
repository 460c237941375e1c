"""The connecting end of the control channel. Every wait ends if the hub dies or falls silent."""

import collections
import contextlib
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import zmq

from xferbench.control import messages as m
from xferbench.control.backlog import receive_event
from xferbench.control.liveness import DIED, PING_INTERVAL_S, Liveness
from xferbench.control.secret import TOKEN_VARIABLE, derive_keys
from xferbench.errors import PeerLost, RunError
from xferbench.system.address import Address, plain_ip, resolve
from xferbench.system.sockets import receive_exactly

M = TypeVar("M")

_RETRY_S = 0.05
_CONNECT_S = 3.0
_WAIT_SLICE_MS = 50
_LINGER_MS = 200
_NEVER_MS = 1 << 29
_GREETING_BYTES = 32  # the length of a ZMTP 3 greeting up to the end of its security mechanism


class Member(Generic[M]):
    """A connection to a hub. One thread may send and receive while another calls `keep_alive`."""

    hub_name, hub_role = "the target", "target"  # how errors name the hub: as a subject, and after "no" or "an"
    max_message_bytes = m.MAX_MESSAGE_BYTES
    ping_interval_s = PING_INTERVAL_S

    def __init__(
        self,
        address: Address,
        token: str | None,
        timeout_s: float,
        receives: Any,
        check_stop: Callable[[], None] = lambda: None,
        allowance_s: float = 0.0,
        unreachable_advice: str = "check the address and any firewall, or give --rendezvous",
    ) -> None:
        """Waits for the hub to appear, for `allowance_s` beyond the timeout.

        `receives` is the union of the messages that the hub may send. `check_stop` raises to end any wait.
        """
        self.address, self.timeout_s = address, timeout_s
        self._receives, self._check_stop = receives | m.Ping, check_stop
        self._hub = f"{self.hub_name} at {address}"
        reached, self.local_address, needs_secret = self._find_hub(timeout_s + allowance_s, unreachable_advice)
        self.peer_address = reached.host
        if needs_secret and token is None:
            raise RunError(f"{self._hub} needs a secret; set {TOKEN_VARIABLE} or give --token-file")
        if token is not None and not needs_secret:
            raise RunError(
                f"{self._hub} has no secret, so it cannot prove that it knows ours; "
                f"give it the same secret, or unset {TOKEN_VARIABLE} here"
            )
        self._reached, self._token = reached, token
        self._is_in_handshake = True
        self._lock = threading.Lock()
        self._inbox: collections.deque[M] = collections.deque()
        self._lost: RunError | None = None
        self._liveness, self._pinged_s = Liveness(timeout_s, allowance_s), time.monotonic()
        self._context = zmq.Context()
        self._socket, self._monitor = self._connect()
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(self._monitor, zmq.POLLIN)

    def send(self, message: m.Message) -> None:
        with self._lock:
            self._check_stop()
            self._send(message)

    def receive(self, check: Callable[[], None] = lambda: None) -> M:
        """Waits for the hub's next message and returns it. `check` is called meanwhile, and may raise to give up."""
        while True:
            with self._lock:
                self._check_stop()
                self._pump(0 if self._inbox else _WAIT_SLICE_MS)
                if self._inbox:
                    return self._inbox.popleft()
                if self._lost is not None:
                    raise self._lost
            check()

    def keep_alive(self) -> None:
        """Pings the hub when due, without blocking. Raises if the hub is lost or has reported a failure."""
        if not self._lock.acquire(blocking=False):  # the other thread is in `send` or `receive`
            return
        try:
            self._pump(0)
            for message in self._inbox:
                if isinstance(message, m.Failure) and message.kind in ("failed", "ended"):
                    raise message.error()
            if self._lost is not None and not self._inbox:
                raise self._lost
        finally:
            self._lock.release()

    def close(self, failure: str | None = None) -> None:
        with self._lock:
            if self._socket.closed:
                return
            self._send(m.Bye(failure and failure[: m.MAX_CAUSE_CHARACTERS]))
            self._socket.disable_monitor()
            self._monitor.close(linger=0)
            self._socket.close(linger=0 if self._lost else None)
            self._context.term()
            self._lost = self._lost or PeerLost(f"this process has left {self._hub}")

    def _find_hub(self, within_s: float, advice: str) -> tuple[Address, str, bool]:
        """Waits for the hub, and returns its address, our own IP address and whether it needs a secret.

        This uses a plain socket, since ZeroMQ would hide both a wrong port and the need for a secret.
        """
        deadline_s = time.monotonic() + within_s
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
                        reached = place._replace(host=plain_ip(plain.getpeername()[0]))
                        return reached, plain.getsockname()[0], needs_secret
                    except OSError as error:
                        cause = error.strerror or str(error)
            if time.monotonic() > deadline_s:
                failure = f"no {self.hub_role} answered at {self.address} within {within_s:g} s ({cause})"
                raise PeerLost(f"{failure}; {advice}")
            self._check_stop()
            time.sleep(_RETRY_S)

    def _read_mechanism(self, plain: socket.socket) -> bytes:
        plain.sendall(b"\xff" + bytes(8) + b"\x7f\x03")
        if (greeting := receive_exactly(plain, 1)) != b"\xff":
            raise RunError(f"what listens at {self.address} is not an xferbench {self.hub_role}")
        greeting += receive_exactly(plain, _GREETING_BYTES - 1)
        return greeting[12:].rstrip(b"\0")

    def _connect(self) -> "tuple[zmq.Socket[bytes], zmq.Socket[bytes]]":
        """Returns a new connection to the hub, and a monitor that reports its handshake and its closing."""
        dealer = self._context.socket(zmq.DEALER)
        dealer.linger = _LINGER_MS
        dealer.maxmsgsize = self.max_message_bytes
        dealer.rcvhwm = 0  # libzmq can abort the process if a connection closes while its queue is full
        dealer.ipv6 = ":" in self._reached.host
        dealer.handshake_ivl = 0  # our timeout applies, and not ZeroMQ's 30 s
        # The hub would take a reconnection for a new client. With -1, ZeroMQ would drop the hub's unread messages.
        dealer.reconnect_ivl = _NEVER_MS
        # ZeroMQ's own thread sends these, so they go on while an import holds the GIL and stops our pings.
        dealer.heartbeat_ivl = round(self.ping_interval_s * 2000)
        dealer.heartbeat_timeout = round(self.timeout_s * 1000) + 10_000
        if self._token is not None:
            hub, own = derive_keys(self._token)
            dealer.curve_serverkey, dealer.curve_publickey, dealer.curve_secretkey = hub.public, *own
        monitor = dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED)
        dealer.connect(f"tcp://{self._reached}")
        return dealer, monitor

    def _is_secret_refused(self) -> bool:
        """Returns whether the hub closed the connection during the handshake because of our secret.

        CURVE gives no reason. But a hub with another secret does the same again, and still greets clients afterwards.
        """
        if self._token is None or not self._greets():
            return False
        dealer, monitor = self._connect()
        with contextlib.closing(monitor), dealer:
            is_closed = (
                monitor.poll(round(self._probe_s * 1000)) and receive_event(monitor)[0] == zmq.EVENT_DISCONNECTED
            )
            dealer.disable_monitor()
        return bool(is_closed) and self._greets()

    def _greets(self) -> bool:
        with contextlib.suppress(OSError, RunError), socket.create_connection(self._reached, self._probe_s) as plain:
            return self._read_mechanism(plain) == b"CURVE"
        return False

    @property
    def _probe_s(self) -> float:
        return min(self.timeout_s / 3, _CONNECT_S)  # three probes fit in the timeout

    def _send(self, message: m.Message) -> None:
        if not self._socket.closed:
            with contextlib.suppress(zmq.Again):  # the connection is gone, which `_pump` reports
                self._socket.send_multipart([m.HEADER, m.encode(message)], zmq.NOBLOCK)

    def _ping(self) -> m.Message:
        return m.Ping()

    def _deliver(self, message: M) -> None:
        self._inbox.append(message)

    def _pump(self, wait_ms: int) -> None:
        if self._lost is None:
            try:
                self._read(wait_ms)
            except RunError as error:
                self._lost = error
        if time.monotonic() - self._pinged_s >= self.ping_interval_s:
            self._pinged_s = time.monotonic()
            self._send(self._ping())

    def _read(self, wait_ms: int) -> None:
        """Reads waiting messages, and only then raises if the hub is lost, as its last message may say why."""
        ready = dict(self._poller.poll(wait_ms))
        while self._socket.poll(0):
            message = m.decode(m.body_of(self._socket.recv_multipart(), self._hub, "this side"), self._receives)
            self._liveness.hear()
            if not isinstance(message, m.Ping):
                self._deliver(message)
        if self._monitor in ready:
            if receive_event(self._monitor)[0] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._is_in_handshake = False
            elif not self._is_in_handshake:
                raise PeerLost(f"{self._hub} {DIED}")
            elif self._is_secret_refused():
                raise RunError(f"{self._hub} refused our secret; give both the same {TOKEN_VARIABLE} or --token-file")
            else:
                raise PeerLost(f"{self._hub} {DIED} during the handshake")
        if silence := self._liveness.silence():
            stage = "stalled during the handshake: it " if self._is_in_handshake else ""
            raise PeerLost(f"{self._hub} {stage}{silence}")
