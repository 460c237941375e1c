"""The file backend: moves DRAM or VRAM to and from files, buffered, direct or synced. It needs no target."""

import ctypes
import errno
import os
from collections import Counter
from ctypes import c_int, c_uint32, c_uint64, c_void_p

from xferbench import core
from xferbench.backends.contract import Backend, Exposure, Job, Link, Offer, Route, Setup
from xferbench.backends.support import file_region, staging
from xferbench.backends.support.file_region import FileOptions, FileRegion, OpenFile
from xferbench.core.transfer import NativeTransfer, Transfer
from xferbench.errors import Unavailable
from xferbench.memory.region import Region
from xferbench.traits import Traits
from xferbench.units import MIB

_ENGINES = {"sync": "sync", "aio": "Linux AIO", "io-uring": "io_uring"}  # in the order of file.c's enum
_MAX_REQUESTS = 1024
_KEPT_QUEUES = 8  # Queues kept for each lane and engine, since one transfer's parts may need several sizes.
_MAX_REQUEST_BYTES = 64 * MIB  # the watchdog sees progress only between requests
_STAGING_BYTES, _MAX_CELLS, _MAX_CELL_BYTES = 32 * MIB, 256, MIB


class _FileContext(ctypes.Structure):
    _fields_ = (
        ("queue", c_void_p),
        *((name, core.BlockTable) for name in ("memory", "file")),
        ("staging", staging.Cells),
        *((name, c_uint64) for name in ("shift", "piece_bytes")),
        ("name", ctypes.c_char_p),
        *((name, c_int) for name in ("descriptor", "is_write")),
    )


_open_queue = core.function("xb_file_open_queue", c_int, [ctypes.POINTER(c_void_p), c_int, c_uint32])
_close_queue = core.function("xb_file_close_queue", None, [c_void_p])


class _FileLink(Link):
    def __init__(self, region: Region, files: FileRegion, lanes: int) -> None:
        super().__init__()
        self._region, self._files = region, files
        self._is_direct = files.options.storage_enable_direct
        self._staging = self.owning(staging.Staging(region, lanes, _STAGING_BYTES, _MAX_CELLS))
        self._queues: dict[tuple[int, str, int], c_void_p] = {}  # by lane, engine and capacity
        self._users: Counter[tuple[int, str, int]] = Counter()  # How many open transfers use each queue.
        self.cleanup.callback(self._close_queues)

    def engines(self, job: Job) -> list[str]:
        if job.depth == job.blocks.batch == 1:
            return ["sync"]
        return list(_ENGINES) if self._is_direct else ["sync", "io-uring"]

    def prepare(self, job: Job) -> Transfer:
        engine, blocks = job.engine or "sync", job.blocks
        file, shift = self._files.place_of(job.lane)
        file_region.require_alignment(blocks, file, shift)
        cells = self._staging.cells(job.lane, min(blocks.block_bytes, _MAX_CELL_BYTES))
        piece_bytes = cells.cell_bytes or _MAX_REQUEST_BYTES
        requests = job.depth * blocks.batch * -(-blocks.block_bytes // piece_bytes)
        key = (job.lane, engine, min(requests, cells.cells or _MAX_REQUESTS))
        context = _FileContext(
            self._queue(*key),
            blocks.local_table(self._region),
            blocks.remote_table(self._files),
            cells,
            shift,
            piece_bytes,
            os.fsencode(file.name),
            file.timed,
            job.op == "write",
        )
        modes = self._files.modes(job.op)
        if self._region.seg == "vram":
            modes += (staging.LABEL,)
        path = ", ".join([f"p{job.op}" if engine == "sync" else _ENGINES[engine], *modes])
        transfer = NativeTransfer(path, context, "xb_file_post", "xb_file_poll", self._staging.enter_thread)
        transfer.traits = Traits(staged=self._region.seg == "vram", modes=modes)
        transfer.warnings = self._warnings(engine, job.depth, file)
        self._users[key] += 1
        transfer.cleanup.callback(self._users.subtract, [key])
        return transfer

    def _queue(self, lane: int, engine: str, capacity: int) -> c_void_p:
        """Returns an I/O queue, which is reused from one transfer to the next, as an application would."""
        if (known := self._queues.get((lane, engine, capacity))) is not None:
            return known
        for key in [key for key in list(self._queues) if key[:2] == (lane, engine)][: 1 - _KEPT_QUEUES]:
            if not self._users[key]:
                _close_queue(self._queues.pop(key))
        queue = c_void_p()
        if error := _open_queue(ctypes.byref(queue), list(_ENGINES).index(engine), capacity):
            raise Unavailable(f"{_ENGINES[engine]} cannot be used here ({os.strerror(error)})", _remedy(engine, error))
        self._queues[lane, engine, capacity] = queue
        return queue

    def _close_queues(self) -> None:
        while self._queues:
            _close_queue(self._queues.popitem()[1])

    def _warnings(self, engine: str, depth: int, file: OpenFile) -> list[str]:
        warnings = self._files.warnings(file)
        if engine == "aio" and not self._is_direct:
            warnings.append("without --storage-enable-direct, Linux AIO does one request at a time")
        if engine == "sync" and depth > 1:
            warnings.append("the sync engine does one request at a time, whatever the depth")
        return warnings


def _remedy(engine: str, error: int) -> str:
    if engine == "aio":
        return "raise fs.aio-max-nr, or use another --engine" if error == errno.EAGAIN else "use another --engine"
    if error == errno.ENOMEM:
        return "raise `ulimit -l`, or use --engine aio"
    return "use --engine aio, or allow it: see Docker's --security-opt seccomp and the sysctl kernel.io_uring_disabled"


class File(Backend):
    options = FileOptions
    engines = tuple(_ENGINES)
    own_target_seg = "file"

    def probe(self, route: Route) -> None:
        file_region.check_places(route.options.part(FileOptions))

    def allocate(self, setup: Setup, size_bytes: int) -> Region:
        if setup.role == "target":
            return FileRegion(size_bytes, setup.lanes, setup.options.part(FileOptions))
        return super().allocate(setup, size_bytes)

    def expose(self, region: Region, setup: Setup) -> Exposure:
        return Exposure({"files": region})

    def connect(self, region: Region, offer: Offer, setup: Setup) -> Link:
        return _FileLink(region, offer["files"], setup.lanes)
