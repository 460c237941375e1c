"""The listening end of the control channel. It reports messages and lost members, and its owner acts on them."""

import contextlib
import socket
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import zmq
from zmq.utils import z85

from xferbench.control import messages
from xferbench.control.backlog import MAX_UNREAD_BYTES, BacklogGuard
from xferbench.control.liveness import DIED, PING_INTERVAL_S, Liveness
from xferbench.control.messages import HEADER, BadMessage, Message, Ping, ProtocolMismatch, encode
from xferbench.control.secret import derive_keys
from xferbench.system.address import Address, plain_ip
from xferbench.system.sockets import borrow_socket, received_bytes
from xferbench.units import format_size

M = TypeVar("M")

_LINGER_MS = 200
_MESSAGES_PER_TURN = 4096  # bounds one call of `events`, so that a flood cannot hold up the pings
_PING = encode(Ping())
_FLOODED = f"was disconnected for sending over {format_size(MAX_UNREAD_BYTES)} of control messages at once"


@dataclass(eq=False)
class Client:
    """One connection to the hub. Once admitted as a member, it stays the same object and has its IP addresses."""

    identity: bytes
    descriptor: int
    ip: str = ""
    hub_ip: str = ""
    received_bytes: int = 0
    header: bytes = HEADER  # a client of another protocol version is refused in its own, so that it can read why


@dataclass(frozen=True)
class Loss:
    """Reports that a member has died, fallen silent or been disconnected, and is no longer a member."""

    cause: str  # completes a sentence that starts with the member's name


class Hub(Generic[M]):
    ping_interval_s = PING_INTERVAL_S

    def __init__(self, listener: socket.socket, token: str | None, receives: Any) -> None:
        """Takes over `listener`. `receives` is the union of the message types that clients may send."""
        self.address = Address(*listener.getsockname()[:2])
        self._receives = receives | Ping
        self._members: dict[bytes, tuple[Client, Liveness]] = {}
        self._mismatched: list[Client] = []
        self._pinged_s = 0.0
        self._context = zmq.Context()
        self._context.linger = _LINGER_MS
        self._router = router = self._context.socket(zmq.ROUTER)
        router.maxmsgsize = messages.MAX_MESSAGE_BYTES
        router.rcvhwm = 0  # BacklogGuard sets the limit, and says why ZeroMQ cannot
        router.router_mandatory = True  # so that a send tells when a member has gone
        router.ipv6 = listener.family == socket.AF_INET6
        self._zap = self._context.socket(zmq.REP)
        # Every handshake waits for `_authenticate`. Otherwise CURVE would admit any client that knows the server's
        # public key, and a peer could queue more and more messages by connecting again and again.
        self._zap.bind("inproc://zeromq.zap.01")
        router.zap_domain = b"xferbench"
        self._credentials = [b"NULL"]
        if token is not None:
            own, member = derive_keys(token)
            self._credentials = [b"CURVE", z85.decode(member.public)]
            router.curve_secretkey, router.curve_server = own.secret, True
        self._backlog = BacklogGuard(
            router, self.address.port, lambda: {client.descriptor for client, _ in list(self._members.values())}
        )
        listener.setblocking(False)
        router.use_fd = listener.detach()
        router.bind(f"tcp://{self.address}")

    def wait(self, descriptors: Iterable[int] = ()) -> list[int]:
        """Waits briefly for a message or for one of `descriptors`, and returns the descriptors that are readable."""
        poller = zmq.Poller()
        for source in (self._router, self._zap, *descriptors):
            poller.register(source, zmq.POLLIN)
        ready = dict(poller.poll(round(PING_INTERVAL_S * 500)))
        return [source for source in ready if isinstance(source, int)]

    def events(self) -> Iterator[tuple[Client, M | BadMessage | Loss]]:
        """Yields waiting messages and lost members without blocking. Call it often, as it also sends the pings."""
        while self._mismatched:  # a ping shows them our version; it comes a call late, after any refusal by the owner
            self.send(self._mismatched.pop(), _PING)
        lost = self.ping_members() if time.monotonic() - self._pinged_s >= self.ping_interval_s else []
        for _ in range(_MESSAGES_PER_TURN):  # messages come before losses, as a last message may explain one
            if not self._router.poll(0):
                self._backlog.note_empty_queue()
                if self._zap.poll(0):
                    self._backlog.note_new_connection()
                    self._authenticate()
                break
            client, message = self._receive()
            if not isinstance(message, Ping):
                yield client, message
            if isinstance(message, ProtocolMismatch):
                self._mismatched.append(Client(client.identity, client.descriptor))
        for client, loss in lost:
            if self._members.pop(client.identity, None):
                yield client, loss

    def admit(self, client: Client, timeout_s: float) -> bool:
        """Makes the client a member, whose liveness is tracked. Returns False if its connection has closed."""
        with contextlib.suppress(OSError), borrow_socket(client.descriptor) as connection:
            if connection.family in (socket.AF_INET, socket.AF_INET6):
                client.hub_ip, client.ip = plain_ip(connection.getsockname()[0]), plain_ip(connection.getpeername()[0])
                self._members[client.identity] = client, Liveness(timeout_s)
                return True
        return False

    def silences_s(self) -> dict[Client, float]:
        """Returns the seconds since each member was last heard from."""
        return {client: liveness.silent_s() for client, liveness in self._members.values()}

    def drop(self, client: Client) -> None:
        self._members.pop(client.identity, None)

    def send(self, client: Client, message: Message | bytes) -> bool:
        """Sends a message, which may be encoded already. Returns False if the connection is closed."""
        body = message if isinstance(message, bytes) else encode(message)
        try:
            self._router.send_multipart([client.identity, client.header, body], zmq.NOBLOCK)
        except zmq.ZMQError as error:
            return bool(error.errno == zmq.EAGAIN)
        return True

    def ping_members(self) -> list[tuple[Client, Loss]]:
        """Pings every member now, and returns those that `events` is about to report as lost."""
        self._pinged_s = time.monotonic()
        lost = []
        for client, liveness in self._members.values():
            # The kernel's count also grows with ZeroMQ's heartbeats, which go on while an import holds a member's GIL.
            if (count_bytes := received_bytes(client.descriptor)) != client.received_bytes:
                client.received_bytes = count_bytes
                liveness.hear()
            if not self.send(client, _PING):
                lost.append((client, Loss(_FLOODED if client.descriptor in self._backlog.disconnected else DIED)))
            elif silence := liveness.silence():
                lost.append((client, Loss(silence)))
        return lost

    def close(self) -> None:
        self._backlog.close()
        self._context.destroy()

    def _authenticate(self) -> None:
        version, request_id, _domain, _address, _identity, *credentials = self._zap.recv_multipart()
        is_known = credentials == self._credentials
        self._zap.send_multipart([version, request_id, b"200" if is_known else b"400", b"", b"", b""])

    def _receive(self) -> tuple[Client, M | Ping | BadMessage]:
        sender, first = self._router.recv(copy=False), self._router.recv(copy=False)
        frames, size_bytes = [first.bytes], len(first)
        while self._router.rcvmore:
            size_bytes += len(frame := self._router.recv())
            frames[2:] = [frame]  # a third frame already makes the message a bad one, so no more are kept
        descriptor = -1
        with contextlib.suppress(zmq.ZMQError):
            descriptor = int(first.get(zmq.SRCFD))
        self._backlog.note_read(descriptor, size_bytes)
        if sender.bytes in self._members:
            client, liveness = self._members[sender.bytes]
            liveness.hear()
        else:
            client = Client(sender.bytes, descriptor)
        try:
            body = messages.body_of(frames, "the connecting side", "the listening side")
            return client, messages.decode(body, self._receives)
        except BadMessage as error:
            if isinstance(error, ProtocolMismatch):
                client.header = frames[0]
            return client, error
