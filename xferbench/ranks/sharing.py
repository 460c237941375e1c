"""Memory that all ranks of one host can address, and the barrier that lives in it."""

import contextlib
import ctypes
import os
import socket

from xferbench import core
from xferbench.backends.support import keyed
from xferbench.control.group_client import GroupClient
from xferbench.errors import RunError
from xferbench.gpu import driver
from xferbench.memory.dram import DramRegion
from xferbench.memory.vram import VramRegion

_BARRIER_BYTES = 256
_SPIN_NS = 20_000_000
_SLEEP_NS = 50_000_000


def try_vram_handles(group_client: GroupClient, own: driver.Device) -> str | None:
    """Tries to open every peer's VRAM over IPC, which often works for unlisted GPUs. Returns the failure or None."""
    problem = None
    with contextlib.closing(VramRegion.allocate(1, own.index)) as region:
        for peer, handle in enumerate(group_client.gather(own.export(region.address), bytes)):
            try:
                if peer != group_client.rank:
                    with contextlib.ExitStack() as mapping:
                        own.open_exported(handle, mapping)
            except driver.GpuError as error:
                problem = f"rank {group_client.rank} cannot open the VRAM of rank {peer} ({error}); let it see that GPU"
        group_client.gather(None, None)  # freeing memory that a peer has open is undefined
    return problem


def share_dram(group_client: GroupClient, size_bytes: int) -> list[DramRegion]:
    """Allocates a DRAM region on each rank, and returns all of them, mapped into this process, by rank."""
    rank, size = group_client.rank, group_client.size
    own = DramRegion.allocate(size_bytes)
    name, key = os.urandom(16).hex(), os.urandom(32)
    listener = socket.create_server(f"\0xferbench-{name}", family=socket.AF_UNIX, backlog=size)
    with contextlib.closing(keyed.KeyedListener(listener, key, size)) as admitted:
        for peer, (peer_name, peer_key) in enumerate(group_client.gather((name, key), tuple[str, bytes])):
            if peer != rank:
                with socket.socket(socket.AF_UNIX) as connection:
                    connection.settimeout(group_client.timeout_s + 1)  # lets the server name a frozen rank first
                    connection.connect(f"\0xferbench-{peer_name}")
                    keyed.introduce(connection, peer_key, rank)
                    socket.send_fds(connection, [b"\0"], [own.descriptor])
        group_client.gather(None, None)  # now every descriptor is waiting in its socket
        return [
            own if peer == rank else _attach(admitted.connection(peer, group_client.timeout_s), own.size_bytes)
            for peer in range(size)
        ]


def _attach(connection: socket.socket, size_bytes: int) -> DramRegion:
    _, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
    if not descriptors:
        raise RunError("a rank's memory did not arrive; raise the limit on open files (ulimit -n)")
    try:
        return DramRegion.attach(descriptors[0], size_bytes)
    finally:
        os.close(descriptors[0])


class _BarrierState(ctypes.Structure):
    """One rank's state in the shared-memory barrier. It mirrors the struct in core/barrier.c."""

    _fields_ = (
        ("shared", ctypes.c_void_p),
        ("spin_ns", ctypes.c_uint64),
        ("sleep_ns", ctypes.c_uint64),
        ("ranks", ctypes.c_uint32),
        ("turn", ctypes.c_uint32),
        ("has_arrived", ctypes.c_uint32),
    )


class SharedBarrier:
    def __init__(self, group_client: GroupClient, may_spin: bool) -> None:
        """Set `may_spin` only if each rank has a core, since spinning would otherwise delay the awaited rank."""
        self._group_client = group_client
        self._region, *unused = share_dram(group_client, _BARRIER_BYTES)
        for region in unused:
            region.close()
        self._state = _BarrierState(self._region.address, _SPIN_NS if may_spin else 0, _SLEEP_NS, group_client.size)
        self._state_address = ctypes.addressof(self._state)
        self._wait = core.function("xb_barrier_wait", ctypes.c_uint64, [ctypes.c_void_p])

    def wait(self) -> int:
        """Waits for all ranks, and returns the clock time in nanoseconds at which the last one arrived."""
        self._group_client.steps += 1
        while not (released_ns := self._wait(self._state_address)):
            self._group_client.check()
        return int(released_ns)

    def close(self) -> None:
        self._region.close()
