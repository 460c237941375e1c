"""The target's end of the control channel."""

import contextlib
import socket
from typing import NamedTuple

import zmq
from zmq.utils import z85

from xferbench.control import messages
from xferbench.control.secret import derive_keys
from xferbench.system.address import Address, plain_ip

_LINGER_MS = 200
_BYTES_RECEIVED = slice(128, 136)  # in struct tcp_info


class Incoming(NamedTuple):
    sender: bytes
    frames: list[bytes]
    descriptor: int


class Server:
    def __init__(self, listener: socket.socket, token: str | None) -> None:
        """Takes over `listener`."""
        self.address = Address(*listener.getsockname()[:2])
        self._context = zmq.Context()
        self._context.linger = _LINGER_MS
        self._poller = zmq.Poller()
        self._router = router = self._context.socket(zmq.ROUTER)
        router.maxmsgsize = messages.MAX_MESSAGE_BYTES
        router.rcvhwm = 0  # no limit: libzmq aborts the process if a peer leaves while its queue is full
        router.router_mandatory = True  # so that a send tells when an initiator has gone
        router.ipv6 = listener.family == socket.AF_INET6
        self._zap = self._context.socket(zmq.REP)
        if token is not None:
            own, initiator = derive_keys(token)
            self._initiator_key = z85.decode(initiator.public)
            # Without a ZAP handler, CURVE admits any client that knows the server's public key.
            self._zap.bind("inproc://zeromq.zap.01")
            router.zap_domain = b"xferbench"
            router.curve_secretkey, router.curve_server = own.secret, True
        listener.setblocking(False)
        router.use_fd = listener.detach()
        router.bind(f"tcp://{self.address}")
        self._poller.register(router, zmq.POLLIN)
        self._poller.register(self._zap, zmq.POLLIN)

    def wait(self, descriptors: list[int], timeout_s: float) -> tuple[Incoming | None, list[int]]:
        """The next message, if any, and which of `descriptors` can be read."""
        for descriptor in descriptors:
            self._poller.register(descriptor, zmq.POLLIN)
        ready = dict(self._poller.poll(round(timeout_s * 1000)))
        for descriptor in descriptors:
            self._poller.unregister(descriptor)
        if self._zap in ready:
            self._authenticate()
        return self._receive() if self._router in ready else None, [each for each in descriptors if each in ready]

    def _authenticate(self) -> None:
        version, request_id, _domain, _address, _identity, mechanism, *credentials = self._zap.recv_multipart()
        is_known = mechanism == b"CURVE" and credentials == [self._initiator_key]
        self._zap.send_multipart([version, request_id, b"200" if is_known else b"400", b"", b"", b""])

    def _receive(self) -> Incoming:
        sender, *frames = self._router.recv_multipart(copy=False)
        descriptor = -1
        with contextlib.suppress(zmq.ZMQError, IndexError):
            descriptor = int(frames[0].get(zmq.SRCFD))
        return Incoming(sender.bytes, [frame.bytes for frame in frames], descriptor)

    @staticmethod
    def addresses(incoming: Incoming) -> tuple[str, str]:
        """The local and the remote IP address of the sender's connection. Raises OSError once that is closed."""
        with socket.socket(fileno=socket.dup(incoming.descriptor)) as connection:
            if connection.family not in (socket.AF_INET, socket.AF_INET6):
                raise ConnectionResetError
            return plain_ip(connection.getsockname()[0]), plain_ip(connection.getpeername()[0])

    @staticmethod
    def received_bytes(descriptor: int) -> bytes:
        """The kernel's count for a connection, which also grows with the heartbeats that ZeroMQ keeps to itself."""
        with contextlib.suppress(OSError), socket.socket(fileno=socket.dup(descriptor)) as connection:
            return connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.stop)[_BYTES_RECEIVED]
        return b""

    def send(self, receiver: bytes, body: bytes) -> bool:
        """False if the receiver's connection is closed."""
        try:
            self._router.send_multipart([receiver, messages.HEADER, body], zmq.NOBLOCK)
        except zmq.ZMQError as error:
            return bool(error.errno == zmq.EAGAIN)
        return True

    def close(self) -> None:
        self._context.destroy()
