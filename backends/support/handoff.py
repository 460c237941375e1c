"""Hands memory from one process to another on the same host, over a Unix socket, which can carry descriptors."""

import errno
import os
import socket
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from xferbench.backends.contract import Offer, Setup
from xferbench.backends.support import keyed
from xferbench.errors import RunError, Unavailable
from xferbench.gpu import driver

_MAX_MESSAGE_BYTES = 1 << 14
_MAX_DESCRIPTORS = 4
_REFUSAL = "xferbench refusal"  # A reply with this key carries the target's error instead of a handle.


@dataclass
class Handle:
    """The fields and file descriptors with which another process can open a region."""

    fields: dict[str, Any] = field(default_factory=dict)  # JSON-safe
    descriptors: list[int] = field(default_factory=list)
    pid: int = 0  # The sender's PID, set on arrival from SO_PEERCRED. It is 0 from another PID namespace.
    uid: int = -1  # The sender's user ID, set on arrival from SO_PEERCRED.

    def close(self) -> None:
        """Closes the descriptors. Only the receiver calls this, since it owns the copies that arrived."""
        while self.descriptors:
            os.close(self.descriptors.pop())


class HandleServer:
    """Serves one exchange of handles in a thread. `give` gets the initiator's handle, and returns the target's."""

    def __init__(self, setup: Setup, give: Callable[[Handle], Handle]) -> None:
        # An abstract name leaves nothing in the file system, whichever way the process ends.
        self.offer: Offer = {"socket": f"xferbench-{os.urandom(16).hex()}"}
        listener = socket.create_server(f"\0{self.offer['socket']}", family=socket.AF_UNIX)
        self._listener = keyed.KeyedListener(listener, setup.key, 1)
        self._received: Handle | None = None
        threading.Thread(target=self._serve, args=(setup.timeout_s, give), daemon=True).start()

    def _serve(self, timeout_s: float, give: Callable[[Handle], Handle]) -> None:
        try:
            connection = self._listener.connection(0, timeout_s)
        except RunError:
            return  # the initiator reports why it never came
        try:
            connection.settimeout(timeout_s)
            self._received = _receive(connection)
            try:
                handle = give(self._received)
            except Unavailable as error:
                handle = Handle({_REFUSAL: str(error)})
            _send(connection, handle)
        except (OSError, RunError):
            connection.close()

    def received(self) -> Handle:
        if self._received is None:
            raise RunError("the initiator has not handed over its memory")
        return self._received

    def close(self) -> None:
        self._listener.close()
        if self._received is not None:
            self._received.close()


def take(offer: Offer, setup: Setup, backend: str, own: Callable[[int], Handle] = lambda pid: Handle()) -> Handle:
    """Fetches the target's handle from its HandleServer. `own` makes the handle to send, given the target's PID."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(setup.timeout_s)
        try:
            connection.connect(f"\0{offer['socket']}")
        except OSError:
            raise Unavailable(
                f"{backend} works within one host, and the target is in another network namespace",
                "start this container with --network container:TARGET, or both with --network host; or use tcp",
            ) from None
        try:
            keyed.introduce(connection, setup.key, 0)
            _send(connection, own(_peer_pid_and_uid(connection)[0]))
            handle = _receive(connection)
        except OSError as error:
            raise RunError(f"the target did not hand over its memory: {error}") from None
    if _REFUSAL in handle.fields:
        handle.close()
        raise Unavailable(f"on the target, {handle.fields[_REFUSAL]}")
    return handle


def _peer_pid_and_uid(connection: socket.socket) -> tuple[int, int]:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    pid, uid, _ = struct.unpack("iII", credentials)
    return pid, uid


def _send(connection: socket.socket, handle: Handle) -> None:
    socket.send_fds(connection, [msgspec.json.encode(handle.fields)], handle.descriptors)


def _receive(connection: socket.socket) -> Handle:
    message, descriptors, flags, _ = socket.recv_fds(connection, _MAX_MESSAGE_BYTES, _MAX_DESCRIPTORS)
    handle = Handle({}, descriptors, *_peer_pid_and_uid(connection))
    if flags & socket.MSG_CTRUNC:  # the kernel drops descriptors that this process has no room for
        handle.close()
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    try:
        handle.fields = msgspec.json.decode(message, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        handle.close()
        raise ConnectionResetError("the peer sent no memory handle") from None
    return handle


def find_peer_gpu(peer: Handle) -> driver.Device | None:
    """Returns the peer's GPU, or None if this process cannot see it. Its memory may still be accessible."""
    return driver.device_with_uuid(str(peer.fields.get("gpu")))


def cannot_open(peer: Handle, error: Exception) -> Unavailable:
    cause, remedy = f"the peer's VRAM cannot be opened: {error}", driver.vendor().sharing_remedy()
    if find_peer_gpu(peer) is None:
        cause += f"; this process does not see its GPU {peer.fields.get('gpu')}"
        remedy = f"check {driver.vendor_info().visible_devices}; {remedy}"
    return Unavailable(cause, remedy)
