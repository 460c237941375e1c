"""The base class of backends whose initiator accesses the target's memory directly, on the same host.

A subclass says how to `export` a region and how to `attach` to an exported one. Ping-pong follows from running the
same two steps in the other direction, with a doorbell in shared memory.
"""

import abc
import contextlib
import ctypes
from collections.abc import Sequence
from dataclasses import replace

from xferbench import core
from xferbench.backends.contract import Backend, Exposure, Job, Link, Offer, Route, Setup
from xferbench.backends.support import handoff
from xferbench.backends.support.handoff import Handle
from xferbench.core.transfer import NativeTransfer, Transfer
from xferbench.errors import RunError, Unavailable
from xferbench.gpu.vendor_info import vendor_info_of
from xferbench.memory.dram import HUGE_PAGE_BYTES, DramRegion
from xferbench.memory.region import Region

_DOORBELL_BYTES = 128  # two cache lines, as CPUs fetch them in pairs


class _Doorbell(ctypes.Structure):
    _fields_ = (
        ("send", core.Hooks),
        ("ring", ctypes.c_void_p),
        ("listen", ctypes.c_void_p),
        ("turn", ctypes.c_uint64),
    )


class OneSided(Backend):
    ping_pong = True
    dram_only = False

    def export(self, region: Region, peer_pid: int) -> Handle:
        """Returns what the peer needs to open `region`. By default that is the descriptor of shared DRAM."""
        assert isinstance(region, DramRegion)
        return Handle(descriptors=[region.descriptor])

    @abc.abstractmethod
    def attach(self, region: Region, peer: Handle, setup: Setup) -> Link:
        """Returns a link from `region` to the peer's region of the same size. It must not trust `peer.fields`."""

    def probe(self, route: Route) -> None:
        if self.dram_only and route.segs != ("dram", "dram"):
            remedy = f"use {vendor_info_of(route.initiator.host).ipc_backend} for VRAM"
            raise Unavailable(f"{self.name} moves DRAM only", remedy)
        if not route.one_machine:
            cause = f"{self.name} works within one host, and the target is on another"
            raise Unavailable(cause, "use tcp, nixl or torch")

    def expose(self, region: Region, setup: Setup) -> Exposure:
        return _OneSidedExposure(self, region, setup)

    def connect(self, region: Region, offer: Offer, setup: Setup) -> Link:
        if setup.traffic != "ping-pong":
            with contextlib.closing(handoff.take(offer, setup, self.name)) as peer:
                return self.attach(region, peer, setup)
        with contextlib.closing(handoff.take(offer, setup, self.name, lambda pid: self.export(region, pid))) as peer:
            link = self.attach(region, peer, setup)
            return _PingPongLink(link, DramRegion.attach(peer.descriptors[-1], HUGE_PAGE_BYTES))


class _OneSidedExposure(Exposure):
    def __init__(self, backend: OneSided, region: Region, setup: Setup) -> None:
        super().__init__({})
        self._backend, self._region, self._setup = backend, region, setup
        self._doorbells = self.owning(DramRegion.allocate(HUGE_PAGE_BYTES)) if setup.traffic == "ping-pong" else None
        self._link_back: Link | None = None
        self._handle_server = self.owning(handoff.HandleServer(setup, self._export))
        self.offer = self._handle_server.offer

    def _export(self, peer: Handle) -> Handle:
        handle = self._backend.export(self._region, peer.pid)
        if self._doorbells is not None:
            handle.descriptors.append(self._doorbells.descriptor)
        return handle

    def answer(self, job: Job) -> Transfer | None:
        if job.reply is None:
            return None
        if self._doorbells is None:
            raise RunError("this connection was not opened for ping-pong")
        if self._link_back is None:
            initiators_handle = self._handle_server.received()
            self._link_back = self.owning(self._backend.attach(self._region, initiators_handle, self._setup))
        send = self._link_back.prepare(replace(job, blocks=job.reply, reply=None))
        to_target, to_initiator = _doorbells_of(self._doorbells, job.lane)
        ctypes.memset(to_target, 0, 2 * _DOORBELL_BYTES)
        return _DoorbellTransfer(send, "xb_doorbell_answer", ring=to_initiator, listen=to_target)


class _PingPongLink(Link):
    def __init__(self, link: Link, doorbells: DramRegion) -> None:
        super().__init__()
        self._doorbells, self._link = self.owning(doorbells), self.owning(link)
        self.peer_memory = link.peer_memory

    def engines(self, job: Job) -> Sequence[str]:
        return self._link.engines(job)

    def prepare(self, job: Job) -> Transfer:
        to_target, to_initiator = _doorbells_of(self._doorbells, job.lane)
        send = self._link.prepare(replace(job, reply=None))
        return _DoorbellTransfer(send, "xb_doorbell_ask", ring=to_target, listen=to_initiator)


def _doorbells_of(doorbells: DramRegion, lane: int) -> tuple[int, int]:
    first = doorbells.address + lane * 2 * _DOORBELL_BYTES
    return first, first + _DOORBELL_BYTES


class _DoorbellTransfer(NativeTransfer):
    """Runs `send` as one side's half of a round trip."""

    def __init__(self, send: Transfer, post: str, ring: int, listen: int) -> None:
        bell = _Doorbell(send.hooks(), ring, listen)
        super().__init__(send.path, bell, post, enter_thread=send.enter_thread, leave_thread=send.leave_thread)
        self._send, self.traits, self.warnings = self.owning(send), send.traits, send.warnings

    def failure(self) -> BaseException:
        return self._send.failure()
