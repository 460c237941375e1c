"""Holds the setup steps that the GPU engines share."""

import contextlib
import ctypes
from ctypes import c_double, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Literal

import numpy as np

from xferbench import core
from xferbench.core.transfer import NativeTransfer, Offsets, pointer_to
from xferbench.gpu import compiler, driver
from xferbench.traits import SmUse

FarEnd = Literal["source", "destination"]
"""Names the end of a transfer that is outside the memory of the GPU that drives it."""


def handle_array(handles: list[int]) -> c_void_p:
    """Returns a pointer to a C array of the driver's handles, which keeps the array alive."""
    return pointer_to(np.array(handles, np.uint64))


class GpuCopy(ctypes.Structure):
    """Mirrors `xb_gpu_copy` in core/gpu_copy.h."""

    _fields_ = (
        *((name, c_void_p) for name in ("gpu", "context", "stream")),
        ("source", core.BlockTable),
        ("destination", core.BlockTable),
        ("events", c_void_p),
        *((name, c_uint64) for name in ("depth", "posted", "done")),
        *((name, c_void_p) for name in ("batch_to", "batch_from", "batch_sizes", "graphs", "nodes")),
        *((name, c_void_p) for name in ("kernel", "source_table", "destination_table")),
        *((name, c_uint64) for name in ("max_sms", "layers", "rows", "max_pages")),
        *((name, c_void_p) for name in ("host_pages", "device_pages")),
        ("pace_gb_s", c_double),
    )

    @classmethod
    def on(cls, device: driver.Device, depth: int, cleanup: contextlib.ExitStack) -> "GpuCopy":
        """Returns a copy with a stream of its own, and the events for `depth` transfers in flight."""
        stream = device.create_stream(cleanup)
        events = [device.create_event(cleanup) for _ in range(depth if depth > 1 else 0)]
        calls = ctypes.addressof(driver.timed_calls())
        return cls(calls, device.context, stream, events=handle_array(events), depth=depth)


@dataclass
class GpuTransferBuilder:
    copy: GpuCopy
    device: driver.Device
    cleanup: contextlib.ExitStack
    source_offsets: Offsets
    destination_offsets: Offsets
    far_end: FarEnd | None
    max_sms: int | None
    holds_sms: SmUse = "never"  # the engine sets this and `merged_blocks` during setup
    merged_blocks: int = 0

    def transfer(
        self, path: str, post: str, poll: str = "xb_gpu_poll", state: ctypes.Structure | None = None
    ) -> NativeTransfer:
        return NativeTransfer(path, self.copy if state is None else state, post, poll, self.device.activate)

    def zeroed_pinned(self, size_bytes: int) -> int:
        address = self.device.allocate_pinned(size_bytes, self.cleanup)
        ctypes.memset(address, 0, size_bytes)
        return address

    def make_batch_rows(self, count: int) -> None:
        rows = np.full((3, count), self.copy.source.block_bytes, np.uint64)
        self.copy.batch_to, self.copy.batch_from, self.copy.batch_sizes = map(pointer_to, rows)

    def sort_by(self, offsets: Offsets) -> None:
        """Reorders each slot's blocks so that `offsets` ascend. A transfer's blocks may move in any order."""
        if (offsets[:, 1:] > offsets[:, :-1]).all():
            return
        order = offsets.argsort(axis=1)
        self.source_offsets, self.destination_offsets = (
            np.take_along_axis(table, order, axis=1) for table in (self.source_offsets, self.destination_offsets)
        )
        self.copy.source.offsets = pointer_to(self.source_offsets)
        self.copy.destination.offsets = pointer_to(self.destination_offsets)

    def upload_tables(self) -> None:
        copy, table_bytes = self.copy, self.source_offsets.nbytes
        copy.source_table = self.device.allocate(2 * table_bytes, self.cleanup)
        copy.destination_table = copy.source_table + table_bytes
        self.device.copy(copy.source_table, copy.source.offsets, table_bytes)
        self.device.copy(copy.destination_table, copy.destination.offsets, table_bytes)

    def provide_tables(self, is_sorted: bool) -> None:
        """Makes room for the page tables that each post sends, or else uploads a descriptor for every block."""
        copy = self.copy
        if copy.layers:
            ring_bytes = 2 * copy.depth * copy.max_pages * self.source_offsets.itemsize
            copy.host_pages = self.zeroed_pinned(ring_bytes)
            copy.device_pages = self.device.allocate(ring_bytes, self.cleanup)
        elif copy.source.batch > 1:
            if is_sorted:
                self.sort_by(self.destination_offsets)  # ascending stores gain 3% in VRAM
            self.upload_tables()

    @property
    def sms(self) -> int:
        return min(self.max_sms or self.device.sm_count, self.device.sm_count)

    def use_kernel(self, file: str, name: str) -> None:
        self.copy.kernel = compiler.load(self.device, file, name)
        self.holds_sms = "throughout"

    def use_table_copy(self, is_sorted: bool = False) -> None:
        self.copy.max_sms = self.sms if self.sms < self.device.sm_count else 0
        self.use_kernel("table_copy.cu", "table_copy_on_few" if self.copy.max_sms else "table_copy")
        self.provide_tables(is_sorted)
