"""Bounds the memory that peers can fill with control messages that a hub has not read yet.

ZeroMQ's high-water mark cannot do this. It ignores a message whose last frame never comes, and libzmq 4.3.5 aborts the
process if a peer that sends heartbeats leaves while its queue is full. So this compares the bytes that the kernel has
received on each connection with those that the hub has read, and disconnects a peer that is too far ahead.
"""

import contextlib
import socket
import sys
import threading
from collections.abc import Callable, Collection, Iterator

import zmq

from xferbench.system.sockets import borrow_socket, received_bytes
from xferbench.units import MIB

MAX_UNREAD_BYTES = 16 * MIB
_CHECK_INTERVAL_S = 0.02
_CHECK_INTERVAL_PER_CONNECTION_S = 0.0005  # keeps the checks of a large cluster to a few percent of a core


class BacklogGuard:
    """Disconnects peers with too many unread bytes. It has a thread, as ZeroMQ receives while the hub is busy."""

    def __init__(
        self, router: "zmq.Socket[bytes]", port: int, member_descriptors: Callable[[], Collection[int]]
    ) -> None:
        """Each admitted member may have MAX_UNREAD_BYTES unread. All other clients share one such allowance."""
        self._router, self._port, self._member_descriptors = router, port, member_descriptors
        self._monitor = router.get_monitor_socket(zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        self._read_bytes: dict[int, int] = {}  # maps each open connection's descriptor to the bytes read from it
        self._recently_read: set[int] = set()
        self.disconnected: set[int] = set()  # the descriptors whose latest connection this guard ended
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="backlog", daemon=True)
        self._thread.start()

    def note_new_connection(self) -> None:
        """Starts counting for new connections now, as the hub may read from them before the next periodic check."""
        with self._lock:
            self._track_connections()

    def note_read(self, descriptor: int, size_bytes: int) -> None:
        with self._lock:
            if descriptor in self._read_bytes:
                self._read_bytes[descriptor] += size_bytes
                self._recently_read.add(descriptor)

    def note_empty_queue(self) -> None:
        """Counts all received bytes as read, as the kernel also counts framing and heartbeats, which nobody reads."""
        with self._lock:
            for descriptor in self._recently_read & self._read_bytes.keys():
                self._read_bytes[descriptor] = received_bytes(descriptor)
            self._recently_read.clear()

    def close(self) -> None:
        if not self._closing.is_set():
            self._router.disable_monitor()
            self._closing.set()
            self._thread.join()

    def _watch(self) -> None:
        while not self._closing.wait(_CHECK_INTERVAL_S + _CHECK_INTERVAL_PER_CONNECTION_S * len(self._read_bytes)):
            with self._lock:
                self._track_connections()
                for descriptor in self._offenders():
                    self._disconnect(descriptor)

    def _track_connections(self) -> None:
        while self._monitor.poll(0):
            event, descriptor = receive_event(self._monitor)
            if event == zmq.EVENT_ACCEPTED:
                self._read_bytes[descriptor] = 0
                self.disconnected.discard(descriptor)
            else:
                self._read_bytes.pop(descriptor, None)

    def _offenders(self) -> Iterator[int]:
        unread = {descriptor: received_bytes(descriptor) - read for descriptor, read in self._read_bytes.items()}
        members, others_bytes = self._member_descriptors(), 0
        for descriptor in sorted(unread, key=unread.__getitem__):
            if descriptor not in members:
                others_bytes += max(0, unread[descriptor])
            if (unread[descriptor] if descriptor in members else others_bytes) > MAX_UNREAD_BYTES:
                yield descriptor

    def _disconnect(self, descriptor: int) -> None:
        with contextlib.suppress(OSError), borrow_socket(descriptor) as connection:
            # ZeroMQ may just have closed the descriptor, and its number may now belong to a data connection.
            if connection.family != socket.AF_UNIX and connection.getsockname()[1] == self._port:
                self.disconnected.add(descriptor)
                connection.shutdown(socket.SHUT_RDWR)


def receive_event(monitor: "zmq.Socket[bytes]") -> tuple[int, int]:
    """Returns a socket monitor's next event and value. pyzmq's helper imports asyncio, a tenth of start-up time."""
    frame = monitor.recv_multipart()[0]
    return int.from_bytes(frame[:2], sys.byteorder), int.from_bytes(frame[2:], sys.byteorder)
