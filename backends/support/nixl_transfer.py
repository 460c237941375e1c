"""The transfer that nixl.c drives, whether its far end is a peer's memory, a file or objects."""

import contextlib
import ctypes
import mmap
import time
from ctypes import c_char_p, c_int, c_uint64, c_void_p
from dataclasses import dataclass

import numpy as np

from xferbench import core
from xferbench.backends.contract import Job
from xferbench.backends.support import nixl_library
from xferbench.backends.support.nixl_agent import MEMORY_TYPES, Agent
from xferbench.core.transfer import Blocks, NativeTransfer, pointer_to
from xferbench.errors import RunError
from xferbench.memory.dram import DramRegion
from xferbench.memory.region import Region

FIRST_BYTE = Blocks(1, np.zeros((1, 1), np.uint64), np.zeros((1, 1), np.uint64))
_MAX_KEPT_REQUESTS = 1 << 16
_MAKING_SAMPLES = 1 << 16
_CALLS = (
    "post_xfer_req", "get_xfer_status", "create_xfer_dlist", "xfer_dlist_add_desc", "destroy_xfer_dlist",
    "create_xfer_req", "prep_xfer_dlist", "make_xfer_req", "release_xfer_dlist_handle", "release_xfer_req",
    "destroy_xfer_req", "register_mem", "deregister_mem",
)  # fmt: skip


class _NixlEnd(ctypes.Structure):
    _fields_ = (("blocks", core.BlockTable), ("device", c_uint64), ("memory_type", c_int))


class _NixlContext(ctypes.Structure):
    _fields_ = (
        ("api", c_void_p * len(_CALLS)),
        ("agent", c_void_p),
        ("peer", c_char_p),
        *((name, _NixlEnd) for name in ("near", "far")),
        *((name, c_void_p) for name in ("rows", "registration", "fence", "kept", "in_flight", "making_ns")),
        *((name, c_uint64) for name in ("copies", "ring_mask", "making_capacity", "made", "posted", "done")),
        *((name, c_int) for name in ("is_write", "is_fencing")),
    )


_make_requests = core.function("xb_nixl_make_requests", c_int, [ctypes.POINTER(_NixlContext)])
_release_requests = core.function("xb_nixl_release_requests", None, [ctypes.POINTER(_NixlContext)])


@dataclass
class RemoteMemory:
    """The peer memory, file or objects that a job's remote offsets are relative to."""

    agent_name: bytes
    kind: str  # one of MEMORY_TYPES
    address: int = 0
    device: int = 0
    size_bytes: int = (1 << 64) - 1  # Unbounded here, since NIXL checks each block against its registration.


class NixlTransfer(NativeTransfer):
    """Reposts requests that were made beforehand, unless the job renews them or they are too many to keep."""

    def __init__(
        self, path: str, agent: Agent, far: RemoteMemory, job: Job, merges: bool = False, near: Region | None = None
    ) -> None:
        self._agent, self._far, near = agent, far, near or agent.region
        blocks, ring = job.blocks, 1 << job.depth.bit_length()
        are_too_many = blocks.slots > _MAX_KEPT_REQUESTS
        copies = 0 if job.renew or are_too_many else -(-job.depth // blocks.slots)
        self._making_ns = np.ones(_MAKING_SAMPLES if not copies else copies * blocks.slots, np.uint64)
        self._kept = np.zeros(copies * blocks.slots, np.uint64)
        context = _NixlContext(
            api=tuple(ctypes.cast(nixl_library.function(name), c_void_p) for name in _CALLS),
            agent=agent.handle,
            peer=far.agent_name,
            near=_NixlEnd(
                blocks.local_table(near), near.device if near.seg == "vram" else 0, MEMORY_TYPES.index(near.seg)
            ),
            far=_NixlEnd(blocks.remote_table(far), far.device, MEMORY_TYPES.index(far.kind)),
            rows=pointer_to(np.arange(blocks.batch, dtype=np.int32)) if merges else None,
            registration=agent.registration if job.renew == "register" else None,
            kept=pointer_to(self._kept) if copies else None,
            in_flight=pointer_to(np.zeros(ring, np.uint64)),
            making_ns=pointer_to(self._making_ns),
            copies=copies,
            ring_mask=ring - 1,
            making_capacity=self._making_ns.size,
            is_write=job.op == "write",
        )
        if merges:
            path += ", neighbouring blocks merged"
        if are_too_many:
            path += ", requests made on the clock"
        super().__init__(path, context, "xb_nixl_post", "xb_nixl_poll", agent.enter_thread)
        agent.transfer_cleanups.add(self.cleanup)
        self.cleanup.callback(agent.transfer_cleanups.discard, self.cleanup)
        self.registration = self.cleanup.enter_context(contextlib.ExitStack())  # Closes after the requests.
        self.cleanup.callback(_release_requests, context)
        if _make_requests(context) == core.FAILED:
            error = nixl_library.failure("preparing a NIXL transfer", str(core.last_error()))
            self.close()
            raise error

    def request_making_ns(self) -> list[int]:
        samples: list[int] = self._making_ns[: self.context.made].tolist()
        return samples

    def failure(self) -> BaseException:
        if cause := core.text_of("xb_last_error"):
            return nixl_library.failure("a NIXL transfer", cause)
        return super().failure()

    def follow_with_read(self) -> None:
        """Makes a one-byte read into a scratch page follow each transfer, which completes only when that does."""
        scratch = self.registration.enter_context(contextlib.closing(DramRegion.allocate(mmap.PAGESIZE)))
        self._agent.register("dram", [(scratch.address, scratch.size_bytes, 0, "")], self.registration)
        fence = self.owning(NixlTransfer("", self._agent, self._far, Job("read", FIRST_BYTE), near=scratch))
        self.context.fence = int(fence._kept[0])

    def finish(self, limit_s: float) -> bool:
        """Waits, untimed, for the transfers in flight, and returns whether all succeeded within `limit_s`."""
        deadline_s = time.monotonic() + limit_s
        with contextlib.suppress(RunError):
            while self.context.done < self.context.posted and time.monotonic() < deadline_s:
                self.poll()
        return bool(self.context.done == self.context.posted)
