"""Quick checks of the network that move no payload: does a flow get through, by which routers, and on which cable."""

import contextlib
import fcntl
import json
import select
import socket
import struct
import termios
import time
from collections.abc import Iterator

from xferbench.kinds.cluster import messages as m
from xferbench.system import network, ports
from xferbench.system.limits import read_text
from xferbench.units import KIB

_FIRST_SOURCE_PORT, _PORTS_PER_FLOW = 20011, 257  # below the ports that the kernel hands out, with one for each thread
_ROCE_PORT, _ROCE_SOURCE_PORTS = 4791, 0xC000
_WAIT_S = 3.5  # TCP has sent a lost packet twice more by then
_HOP_WAIT_S, _POLL_S, _MAX_HOPS = 0.2, 0.002, 8
_LARGE_BYTES = 32 * KIB  # this fills a frame of any MTU
_IP_RECVERR, _IPV6_RECVERR, _EXTENDED_ERROR_BYTES = 11, 25, 16
_BROADCAST = "255.255.255.255"


def _family_of(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def probe_flow(request: m.ProbeFlow, timeout_s: float) -> m.FlowReport:
    """Connects with the flow's own ports and sends large frames, so that a blocked flow costs no --timeout."""
    source_ip = (request.interface and network.address_of(request.interface)) or ""
    target, wait_s = (request.target.ip, request.target.port), min(_WAIT_S, timeout_s)
    first_port = _FIRST_SOURCE_PORT + _PORTS_PER_FLOW * request.flow
    for port in range(first_port, first_port + _PORTS_PER_FLOW):
        with contextlib.suppress(OSError), _bound(request.target.ip, (source_ip, port)):
            break
    report = m.FlowReport((port, request.target.port))
    with _bound(request.target.ip, (source_ip, port)) as probe:
        probe.settimeout(wait_s)
        try:
            probe.connect(target)
            if not _is_acknowledged(probe, probe.send(bytes(_LARGE_BYTES)), wait_s):
                report.blocked = "large frames"
        except OSError as error:
            report.blocked, report.error = "all packets", error.strerror or f"no answer within {wait_s:g} s"
    if request.with_hops:
        report.hops = tuple(_hops((source_ip, port), target, socket.SOCK_STREAM, _MAX_HOPS))
    if label := request.flow_label:
        # These are the UDP ports that RoCE derives from the label. No probe goes past the last router to the NIC.
        source = source_ip, (label & 0x3FFF ^ label >> 14) | _ROCE_SOURCE_PORTS
        report.hops = tuple(_hops(source, (target[0], _ROCE_PORT), socket.SOCK_DGRAM, len(report.hops)))
    return report


@contextlib.contextmanager
def _bound(peer_ip: str, source: tuple[str, int], kind: int = socket.SOCK_STREAM) -> Iterator[socket.socket]:
    with socket.socket(_family_of(peer_ip), kind) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # closing frees the ports
        probe.bind(source)
        yield probe


def _is_acknowledged(probe: socket.socket, sent_bytes: int, wait_s: float) -> bool:
    deadline_s = time.monotonic() + wait_s
    while struct.unpack("i", fcntl.ioctl(probe, termios.TIOCOUTQ, bytes(4)))[0] >= sent_bytes:
        if time.monotonic() > deadline_s:
            return False
        time.sleep(_POLL_S)
    return True


def _hops(source: tuple[str, int], target: tuple[str, int], kind: int, most: int) -> Iterator[str | None]:
    """Yields the address of each router on the way, from the ICMP errors for packets that expire there."""
    family = _family_of(target[0])
    level, limit, errors, place = (
        (socket.IPPROTO_IP, socket.IP_TTL, _IP_RECVERR, slice(4, 8))
        if family == socket.AF_INET
        else (socket.IPPROTO_IPV6, socket.IPV6_UNICAST_HOPS, _IPV6_RECVERR, slice(8, 24))
    )
    for hop in range(1, most + 1):
        router = None
        with contextlib.suppress(OSError), _bound(target[0], source, kind) as probe:
            probe.setsockopt(level, limit, hop)
            probe.setsockopt(level, errors, 1)
            probe.setblocking(False)
            probe.connect_ex(target)
            if kind == socket.SOCK_DGRAM:
                probe.send(b"")
            waiting = select.poll()
            waiting.register(probe, select.POLLOUT if kind == socket.SOCK_STREAM else 0)
            if [events for _, events in waiting.poll(1000 * _HOP_WAIT_S)] == [select.POLLOUT]:
                return  # it has connected
            for _, _, error in probe.recvmsg(0, KIB, socket.MSG_ERRQUEUE)[1]:
                router = socket.inet_ntop(family, error[_EXTENDED_ERROR_BYTES:][place])
        yield router


def link_drops(nic: str) -> dict[str, int]:
    """Returns the NIC's counter of lost links, by the counter's name."""
    rdma_port = nic if ":" in nic else f"{nic}:1"
    paths = ports.folder_of(nic) / "carrier_down_count", ports.folder_of(rdma_port) / "counters/link_downed"
    return {path.name: int(text) for path in paths if (text := read_text(path)).isdigit()}


class CableCheck:
    """Broadcasts each NIC's rail on its own cable, and notes on which NICs the other hosts' broadcasts arrive."""

    def __init__(self, request: m.ListenOnRails) -> None:
        self._request = request
        self._listeners: dict[str, socket.socket] = {}
        for rail, interface in request.interfaces.items():
            with contextlib.suppress(OSError):  # before Linux 5.7, binding to a device needs root
                self._listeners[rail] = _broadcaster(interface, _BROADCAST, request.port)

    def announce(self) -> None:
        request = self._request
        # A receiver may filter by the reverse path, so each NIC sends once from the address of every rail.
        sources = [ip for interface in request.interfaces.values() if (ip := network.address_of(interface, 4))]
        for ip in sources:
            for rail, interface in request.interfaces.items():
                with contextlib.suppress(OSError), _broadcaster(interface, ip, 0) as sender:
                    sender.sendto(json.dumps([request.nonce, request.host, rail]).encode(), (_BROADCAST, request.port))

    def finish(self) -> dict[str, list[tuple[str, str]]]:
        heard: dict[str, set[tuple[str, str]]] = {rail: set() for rail in self._listeners}
        for rail, listener in self._listeners.items():
            with listener, contextlib.suppress(BlockingIOError):
                for _ in range(KIB):
                    with contextlib.suppress(ValueError, TypeError, RecursionError):
                        nonce, host, sent_on = json.loads(listener.recv(KIB))
                        if nonce == self._request.nonce and host != self._request.host:
                            heard[rail].add((str(host), str(sent_on)))
        return {rail: sorted(senders) for rail, senders in heard.items()}


def _broadcaster(interface: str, ip: str, port: int) -> socket.socket:
    with contextlib.ExitStack() as cleanup:
        sock = cleanup.enter_context(socket.socket(socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode())
        sock.bind((ip, port))
        cleanup.pop_all()
    return sock
