"""Finds which ports carried a pass's bytes, and reads their error counters.

TCP figures come from the kernel's statistics for this process's connections, so they hold for any library.
RDMA bypasses the kernel, so its figures come from the ports' own counters.
"""

import contextlib
import os
import socket
import struct
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from xferbench.system import network, ports
from xferbench.system.limits import read_text
from xferbench.system.sockets import borrow_socket, tcp_info

RETRANSMISSIONS = "TCP retransmissions"

_TCP_INFO = struct.Struct("=100xI16xQQI")  # tcpi_total_retrans, bytes_acked, bytes_received, segs_out
_TCP_LOSSES = struct.Struct("=100xI52xI56xI")  # tcpi_total_retrans, data_segs_out, dsack_dups
_ETHERNET_ERRORS = ("statistics/rx_errors", "statistics/tx_errors", "statistics/rx_missed_errors", "carrier_down_count")
_RDMA_ERRORS = (
    *(f"counters/{name}" for name in (
        "symbol_error", "port_rcv_errors", "port_rcv_remote_physical_errors", "port_xmit_discards", "link_downed",
        "link_error_recovery", "local_link_integrity_errors", "excessive_buffer_overrun_errors",
    )),
    *(f"hw_counters/{name}" for name in (
        "packet_seq_err", "out_of_sequence", "local_ack_timeout_err", "implied_nak_seq_err", "out_of_buffer",
        "rcvd_seq_err", "out_of_seq_request", "completer_retry_err", "retry_exceeded_err",  # from soft-RoCE
    )),
)  # fmt: skip
# Maps a driver's counter files to bytes per count: InfiniBand counts words, EFA bytes, and soft-RoCE packets.
_RDMA_TRAFFIC = {
    ("counters/port_xmit_data", "counters/port_rcv_data"): 4,
    ("hw_counters/tx_bytes", "hw_counters/rx_bytes"): 1,
    ("hw_counters/sent_pkts", "hw_counters/rcvd_pkts"): 4096,
}
_MIN_PAYLOAD_SHARE = 0.5  # ports that together moved less than this share of the payload did not carry it
_MIN_CARRIER_SHARE = 1 / 64  # a port counts as a carrier if it moved at least this share of the bytes
# Some retransmissions are normal, because TCP finds a link's rate by losing packets, above all during slow start.
_ORDINARY_RETRANSMITTED_SHARE, _ORDINARY_RETRANSMISSIONS = 0.02, 30


@dataclass(frozen=True)
class _Connection:
    interface: str | None
    bytes: int = 0
    segments: int = 0
    retransmissions: int = 0


class Traffic:
    """Watches the data's connections. Create it before the backend connects, since it ignores older sockets."""

    def __init__(self) -> None:
        self._older_files = set(_open_files())
        self._interfaces: dict[str, str | None] = {}  # keyed by the socket's name in /proc/self/fd
        self._connections: dict[str, _Connection] = {}
        self._rdma_bytes: dict[str, int] = {}
        self._rdma_carriers: list[str] = []
        self._retransmissions = 0  # summed over only those passes that retransmitted more than is normal

    def error_counters(self) -> dict[str, int]:
        files = _open_files()
        interfaces = {tcp.interface for tcp in self._read_connections(files).values() if tcp.interface}
        # Each RDMA counter is a command to the firmware, so the ports that stayed idle are read no more.
        rdma_ports = self._rdma_carriers or _rdma_ports_if_in_use(files)
        counters = {RETRANSMISSIONS: self._retransmissions}
        for port in {*interfaces, *rdma_ports} - {network.LOOPBACK}:
            counters |= port_error_counters(port, port in rdma_ports)
        return counters

    def start(self) -> None:
        files = _open_files()
        self._connections = self._read_connections(files)
        self._rdma_bytes = _rdma_bytes(_rdma_ports_if_in_use(files))

    def stop(self, payload_bytes: int) -> list[str]:
        """Returns the names of the ports that carried the payload since `start`."""
        moved: Counter[str] = Counter()
        segments = retransmissions = 0
        for name, now in self._read_connections(_open_files()).items():
            before = self._connections.get(name, _Connection(None))
            if now.interface:
                moved[now.interface] += now.bytes - before.bytes
                segments += now.segments - before.segments
                retransmissions += now.retransmissions - before.retransmissions
        if not (carriers := _carriers(moved, payload_bytes)):
            rdma = Counter(_rdma_bytes(self._rdma_bytes)) - Counter(self._rdma_bytes)
            carriers = self._rdma_carriers = _carriers(rdma, payload_bytes)
        is_lossy = retransmissions > _ORDINARY_RETRANSMISSIONS + _ORDINARY_RETRANSMITTED_SHARE * segments
        if is_lossy and set(carriers) - {network.LOOPBACK}:
            self._retransmissions += retransmissions
        return carriers

    def tcp_bytes(self) -> int:
        """Returns the bytes that the open TCP connections have sent (and had acknowledged) or received so far."""
        return sum(tcp.bytes for tcp in self._read_connections(_open_files()).values())

    def tcp_segments(self) -> tuple[int, int]:
        """Returns how many data segments the open connections have sent, and how many of those were really lost."""
        own = (number for name, number in _open_files().items() if name not in self._older_files)
        infos = [info for descriptor in own if (info := tcp_info(descriptor, _TCP_LOSSES))]
        return sum(sent for _, sent, _ in infos), sum(max(resent - needless, 0) for resent, _, needless in infos)

    def _read_connections(self, files: dict[str, int]) -> dict[str, _Connection]:
        connections = {}
        for name, descriptor in files.items():
            is_new_socket = name.startswith("socket:") and name not in self._older_files
            if is_new_socket and (info := tcp_info(descriptor, _TCP_INFO)):
                if self._interfaces.get(name) is None:
                    self._interfaces[name] = _interface_of(descriptor)
                retransmissions, acked_bytes, received_bytes, segments = info
                connections[name] = _Connection(
                    self._interfaces[name], acked_bytes + received_bytes, segments, retransmissions
                )
        return connections


def port_error_counters(port: str, is_rdma: bool) -> dict[str, int]:
    counts = _read_counts(port, _RDMA_ERRORS if is_rdma else _ETHERNET_ERRORS)
    return {f"{port} {file.rpartition('/')[2]}": count for file, count in counts.items()}


def _carriers(moved_bytes: Counter[str], payload_bytes: int) -> list[str]:
    if not payload_bytes or moved_bytes.total() < _MIN_PAYLOAD_SHARE * payload_bytes:
        return []
    return sorted(name for name, count in moved_bytes.items() if count >= _MIN_CARRIER_SHARE * moved_bytes.total())


def _open_files() -> dict[str, int]:
    files = {}
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            files[os.readlink(f"/proc/self/fd/{number}")] = int(number)
    return files


def _interface_of(descriptor: int) -> str | None:
    with contextlib.suppress(OSError), borrow_socket(descriptor) as copy:
        peer = copy.getpeername()[0]
        interface = network.route_interface(peer, copy.getsockname()[0])
        if interface == network.LOOPBACK:
            return interface
        return copy.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16).rstrip(b"\0").decode() or interface
    return None


def rdma_gb_s(port: str, seconds: float) -> float:
    """Watches an RDMA port for a while, and returns what all programs sent and received on it."""
    before_bytes = _rdma_bytes([port])[port]
    time.sleep(seconds)
    return (_rdma_bytes([port])[port] - before_bytes) / seconds / 1e9


def _rdma_bytes(names: Iterable[str]) -> dict[str, int]:
    moved_bytes = {}
    for name in names:
        totals = (unit_bytes * sum(_read_counts(name, files).values()) for files, unit_bytes in _RDMA_TRAFFIC.items())
        moved_bytes[name] = next(filter(None, totals), 0)
    return moved_bytes


def _rdma_ports_if_in_use(files: Iterable[str]) -> list[str]:
    return network.rdma_ports() if any(name.startswith("/dev/infiniband/") for name in files) else []


def _read_counts(port: str, files: Iterable[str]) -> dict[str, int]:
    return {file: int(text) for file in files if (text := read_text(ports.folder_of(port) / file)).isdigit()}
