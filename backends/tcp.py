"""The tcp backend: one connection for each thread. A transfer is timed until the receiver acknowledges it."""

import contextlib
import ctypes
import fcntl
import ipaddress
import os
import signal
import socket
import struct
from ctypes import c_int, c_uint64, c_void_p
from dataclasses import dataclass

from xferbench import core, settings
from xferbench.backends.contract import Backend, Exposure, Job, Link, Offer, Setup
from xferbench.backends.support import keyed, staging
from xferbench.backends.support.data_address import named_address, require_route
from xferbench.core.transfer import NativeTransfer, Transfer
from xferbench.errors import RunError, Unavailable
from xferbench.memory.region import Region
from xferbench.resources import Resource
from xferbench.system.address import Address
from xferbench.traits import Traits
from xferbench.units import KIB, MIB

_COPY, _ZERO_COPY = "send", "splice"
_CELLS, _CELL_BYTES = 4, MIB
_PIPE_BYTES = MIB  # The largest pipe that an unprivileged user gets by default.
_ALL_PIPES_BYTES = 16 * MIB  # past 64 MiB, the kernel shrinks every new pipe of this user
_MIN_ZERO_COPY_BYTES = 16 * KIB  # Below this size, a copy is faster than splice.
_SIGNAL_EVERY_BYTES = 256 * KIB

_HOOKS: dict[tuple[str, str], tuple[str, str | int]] = {
    ("initiator", "write"): ("xb_tcp_write_post", "xb_tcp_write_poll"),
    ("initiator", "read"): ("xb_tcp_read_post", "xb_tcp_read_poll"),
    ("initiator", "ping-pong"): ("xb_tcp_ping_post", "xb_tcp_ping_poll"),
    ("target", "write"): ("xb_tcp_answer_write_post", "xb_tcp_answer_write_poll"),
    ("target", "read"): ("xb_tcp_answer_read_post", 0),
    ("target", "ping-pong"): ("xb_tcp_answer_ping_post", 0),
}


@dataclass(frozen=True, kw_only=True)
class TcpOptions(settings.Settings):
    help_title = "Network"

    data_port: int | None = settings.setting(
        None,
        settings.integer(1, 65535),
        "PORT",
        "tcp: the port on which this side's target takes data. Default: any.",
        changes="nothing",
    )
    source_port: int | None = settings.setting(
        None,
        settings.integer(1, 65000),
        "PORT",
        "tcp: the initiator's port, plus 1 for each thread. With --data-port it keeps to one ECMP path. Default: any.",
        changes="nothing",
    )


class _TcpLane(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in ("socket", "pipe_out", "pipe_in")),
        ("peer", ctypes.c_char_p),
        ("timeout_ms", c_uint64),
        ("staging", staging.Cells),
        *((name, c_uint64) for name in ("owed", "heard", "in_flight")),
    )


class _TcpContext(ctypes.Structure):
    _fields_ = (
        ("lane", ctypes.POINTER(_TcpLane)),
        *((name, core.BlockTable) for name in ("blocks", "reply")),
        *((name, c_uint64) for name in ("zero_copy", "signals_per_send")),
        ("slots", c_void_p),
        *((name, c_uint64) for name in ("depth", "posted", "done")),
    )


class _Lanes(Resource):
    """Holds one side's sockets, one for each thread, and prepares transfers on them. Both roles use it."""

    def __init__(self, region: Region, setup: Setup) -> None:
        super().__init__()
        self._region, self._setup = region, setup
        self._lanes: dict[int, _TcpLane] = {}
        self._staging = self.owning(staging.Staging(region, setup.lanes, _CELLS * _CELL_BYTES, _CELLS))

    def __contains__(self, number: int) -> bool:
        return number in self._lanes

    def add(self, number: int, connection: socket.socket, peer: str) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        cells = self._staging.cells(number, _CELL_BYTES)
        timeout_ms = round(1000 * self._setup.timeout_s)
        self._lanes[number] = _TcpLane(connection.fileno(), -1, -1, peer.encode(), timeout_ms, cells)

    def sender_segs(self, job: Job) -> set[str]:
        setup = self._setup
        if job.reply is not None:
            return {setup.seg, setup.peer_seg}
        return {setup.seg if (job.op == "write") == (setup.role == "initiator") else setup.peer_seg}

    def prepare(self, job: Job) -> Transfer:
        setup, lane, blocks = self._setup, self._lanes[job.lane], job.blocks
        zero_copy = job.engine == _ZERO_COPY and self.sender_segs(job) == {"dram"}
        if zero_copy and lane.pipe_in < 0:
            lane.pipe_out, lane.pipe_in = self._open_pipe()
        tcp = _TcpContext(ctypes.pointer(lane), blocks.local_table(self._region), zero_copy=zero_copy, depth=job.depth)
        if job.reply is not None:
            tcp.reply = job.reply.local_table(self._region)
        tcp.signals_per_send = min(job.depth // 8, _SIGNAL_EVERY_BYTES // (blocks.block_bytes * blocks.batch))
        tcp.slots = ctypes.cast((c_uint64 * job.depth)(), c_void_p)
        path = "splice, zero-copy send" if zero_copy else "send"
        if staged := "vram" in (setup.seg, setup.peer_seg):
            path += f", VRAM {staging.LABEL}"
        post, poll = _HOOKS[setup.role, job.op if job.reply is None else "ping-pong"]
        transfer = NativeTransfer(path, tcp, post, poll, self._enter_thread)
        transfer.traits = Traits(fills_link="ip", waits="asleep", over_sockets=True, staged=staged)
        if job.engine == _ZERO_COPY and not zero_copy:
            transfer.warnings.append("splice lends DRAM pages only; this point sends from VRAM, so it used send")
        return transfer

    def _open_pipe(self) -> tuple[int, int]:
        try:
            ends = os.pipe()
        except OSError as error:
            raise Unavailable(f"splice needs a pipe for each thread: {error.strerror}", "raise `ulimit -n`") from None
        with contextlib.ExitStack() as cleanup:
            for end in ends:
                cleanup.callback(os.close, end)
            if ctypes.CDLL(None, use_errno=True).vmsplice(ends[1], None, 0, 0) < 0:
                cause = os.strerror(ctypes.get_errno())
                raise Unavailable(f"vmsplice is denied here ({cause})", "use --engine send")
            self.cleanup.push(cleanup.pop_all())
        with contextlib.suppress(OSError):  # a smaller pipe only takes more calls
            fcntl.fcntl(ends[1], fcntl.F_SETPIPE_SZ, min(_PIPE_BYTES, _ALL_PIPES_BYTES // self._setup.lanes))
        return ends

    def _enter_thread(self) -> None:
        # splice has no MSG_NOSIGNAL, and a program that embeds us may have put SIGPIPE back to its default.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        self._staging.enter_thread()


class _TcpExposure(Exposure):
    def __init__(self, region: Region, setup: Setup) -> None:
        super().__init__({})
        self._setup = setup
        named = named_address(setup)
        address, port = named or setup.local_address, setup.options.part(TcpOptions).data_port or 0
        try:
            family, _, _, _, place = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
            listener = socket.create_server(place, family=family)
        except OSError as error:
            raise RunError(
                f"cannot listen for data on {Address(address, port)}: {_cause(error)}; "
                "see --data-address and --data-port"
            ) from None
        self.offer["port"] = listener.getsockname()[1]
        # Behind NAT our own address means nothing to the initiator, so it is offered only if the user named it.
        if named and not ipaddress.ip_address(address).is_unspecified:
            self.offer["address"] = address
        self._listener = self.owning(keyed.KeyedListener(listener, setup.key, setup.lanes))
        with self.closing_on_error():
            self._lanes = self.owning(_Lanes(region, setup))

    def answer(self, job: Job) -> Transfer:
        if job.lane not in self._lanes:
            connection = self._listener.connection(job.lane, self._setup.timeout_s)
            self._lanes.add(job.lane, connection, f"the initiator at {self._setup.peer_address}")
        return self._lanes.prepare(job)


class _TcpLink(Link):
    def __init__(self, region: Region, address: str, port: int, setup: Setup) -> None:
        super().__init__()
        if named := named_address(setup):
            require_route(setup, named, address)
        self._lanes = self.owning(_Lanes(region, setup))
        first_port = setup.options.part(TcpOptions).source_port
        try:
            for number in range(setup.lanes):
                family, _, _, _, place = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
                connection = self.cleanup.enter_context(socket.socket(family))
                if first_port:  # closing must free the ports at once, for the next connection of this flow
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                if named or first_port:
                    connection.bind((named or "", first_port + number if first_port else 0))
                connection.settimeout(setup.timeout_s)
                connection.connect(place)
                keyed.introduce(connection, setup.key, number)
                self._lanes.add(number, connection, f"the target at {Address(address, port)}")
        except OSError as error:
            self.close()
            raise RunError(
                f"cannot open a data connection to the target at {Address(address, port)}: {_cause(error)}; check "
                "--data-address, and behind a firewall start the target with a --data-port that is open"
            ) from None

    def engines(self, job: Job) -> list[str]:
        is_large = job.blocks.block_bytes * job.blocks.batch >= _MIN_ZERO_COPY_BYTES
        return [_COPY, _ZERO_COPY] if is_large and self._lanes.sender_segs(job) == {"dram"} else [_COPY]

    def prepare(self, job: Job) -> Transfer:
        return self._lanes.prepare(job)


def _cause(error: OSError) -> str:
    return os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)


class Tcp(Backend):
    options = TcpOptions
    engines = (_COPY, _ZERO_COPY)
    ping_pong = True
    follows_ip_route = True

    def expose(self, region: Region, setup: Setup) -> Exposure:
        return _TcpExposure(region, setup)

    def connect(self, region: Region, offer: Offer, setup: Setup) -> Link:
        return _TcpLink(region, str(offer.get("address", setup.peer_address)), int(offer["port"]), setup)
