"""Reads from stream sockets, and looks at those that libraries hold."""

import ctypes
import os
import socket
import struct

_BYTES_RECEIVED = struct.Struct("=128xQ")  # tcpi_bytes_received
_libc = ctypes.CDLL(None)


def receive_exactly(connection: socket.socket, size_bytes: int) -> bytes:
    received = b""
    while len(received) < size_bytes:
        if not (part := connection.recv(size_bytes - len(received))):
            raise ConnectionResetError("the peer closed the connection")
        received += part
    return received


def borrow_socket(descriptor: int) -> socket.socket:
    """Returns a duplicate of a library's connection. Raises OSError if the descriptor is no longer a socket."""
    duplicate = os.dup(descriptor)
    try:
        # With SOCK_NONBLOCK, Python leaves the blocking mode of the library's socket unchanged.
        return socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=duplicate)
    except OSError:
        os.close(duplicate)
        raise


def tcp_info(descriptor: int, fields: struct.Struct) -> tuple[int, ...]:
    """Returns the `fields` of Linux's struct tcp_info, or nothing if the descriptor is no TCP socket."""
    info, size = ctypes.create_string_buffer(fields.size), ctypes.c_uint(fields.size)
    failed = _libc.getsockopt(descriptor, socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(size))
    return () if failed else fields.unpack(info.raw)


def received_bytes(descriptor: int) -> int:
    """Returns how many bytes the kernel has received on a TCP connection, or 0 once it is closed."""
    return sum(tcp_info(descriptor, _BYTES_RECEIVED))
