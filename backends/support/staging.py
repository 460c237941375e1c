"""Pinned DRAM buffers that stage VRAM for calls that take only host memory. core/staging.h does the copies."""

import ctypes
import mmap
from ctypes import c_uint64, c_void_p

from xferbench.gpu import driver
from xferbench.gpu.transfer_builder import handle_array
from xferbench.memory.dram import DramRegion
from xferbench.memory.region import Region
from xferbench.memory.vram import VramRegion
from xferbench.resources import Resource
from xferbench.units import MIB, round_up

LABEL = "staged through pinned DRAM"
_MAX_BYTES = 64 * MIB  # The most pinned memory that all lanes of a connection use together.


class Cells(ctypes.Structure):
    """Mirrors the C struct xb_staging: one lane's staging buffer, divided into equal cells."""

    _fields_ = (
        *((name, c_void_p) for name in ("gpu", "stream", "events", "memory")),
        *((name, c_uint64) for name in ("cells", "cell_bytes")),
    )


class Staging(Resource):
    """Gives each lane a GPU stream and a share of a pinned buffer. For a DRAM region it allocates nothing."""

    def __init__(self, region: Region, lanes: int, lane_bytes: int, max_cells: int) -> None:
        super().__init__()
        self._gpu = gpu = region.gpu if isinstance(region, VramRegion) else None
        self._lane_bytes = round_up(min(lane_bytes, _MAX_BYTES // lanes), mmap.PAGESIZE)
        self._max_cells = max_cells
        self._queues: list[tuple[int, c_void_p]] = []
        if gpu is not None:
            with self.closing_on_error():
                # Ordinary pages, pinned afterwards: O_DIRECT accepts those for certain.
                self._memory = self.owning(DramRegion.allocate(lanes * self._lane_bytes))
                self.owning(driver.PinnedMemory(gpu, self._memory.address, self._memory.size_bytes))
                for _ in range(lanes):
                    events = [gpu.create_event(self.cleanup) for _ in range(max_cells)]
                    self._queues.append((gpu.create_stream(self.cleanup), handle_array(events)))

    def cells(self, lane: int, wanted_bytes: int) -> Cells:
        """Returns the lane's buffer as page-aligned cells of `wanted_bytes`, or smaller ones so that four fit."""
        if self._gpu is None:
            return Cells()
        cell_bytes = round_up(min(wanted_bytes, self._lane_bytes // 4), mmap.PAGESIZE)
        count = min(self._lane_bytes // cell_bytes, self._max_cells)
        memory = self._memory.address + lane * self._lane_bytes
        return Cells(ctypes.addressof(driver.timed_calls()), *self._queues[lane], memory, count, cell_bytes)

    def enter_thread(self) -> None:
        if self._gpu is not None:
            self._gpu.activate()
