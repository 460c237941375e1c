"""Measures the reference copy: a direct, contiguous copy of a point's bytes between the same kinds of memory."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

from msgspec import structs

from xferbench.backends.contract import End, Route
from xferbench.core import cpu_copy
from xferbench.core.transfer import Memory, Transfer
from xferbench.errors import RunError
from xferbench.gpu import driver, engines
from xferbench.measure.calibration import brief_rate_gb_s
from xferbench.measure.pair import Pair
from xferbench.memory.dram import DramRegion
from xferbench.memory.region import Region
from xferbench.memory.vram import VramRegion
from xferbench.resources import Resource
from xferbench.results.model import SweepPoint
from xferbench.sweep import layout
from xferbench.sweep.area import Area, Lane
from xferbench.system import limits

_MAX_GRAPH_SLOTS = 64
_RETIMING_FACTOR = 5  # a second timing uses bursts this much longer, so that starting threads matters less


@dataclass(frozen=True)
class ReferenceCopy:
    gb_s: float
    path: str
    engine: str


@dataclass(frozen=True)
class _Memories:
    local: Memory
    remote: Memory
    gpu: driver.Device | None


class ReferenceCopies(Resource):
    """Measures one pair's reference copies. Target memory that is not mapped here is replaced by local memory."""

    def __init__(self, pair: Pair) -> None:
        super().__init__()
        self._pair = pair
        self._rates_gb_s: dict[tuple[Any, ...], dict[str, float]] = {}

    def measure(self, burst_s: float, seen_gb_s: dict[str, float], point: SweepPoint) -> ReferenceCopy | None:
        """Returns the fastest plain copy over the pair's current lanes, or None where there is no reference copy.

        It overwrites the destinations, so verify them first. `seen_gb_s` holds the rates that plain copy engines have
        just reached on these lanes. They are timed again only if the point's own rate beats them all.
        """
        pair, case = self._pair, self._pair.case
        if not pair.backend.moves_data or pair.backend.own_target_seg or point.crosses_network:
            return None
        if not (memories := self._memories):
            return None
        lanes = [structs.replace(lane, area=_in_one_piece(lane), reply=None, rest=()) for lane in pair.side.lanes]
        key = (case.depth, *((lane.op, lane.area.block_bytes, lane.area.slots) for lane in lanes))
        rates_gb_s = self._rates_gb_s.setdefault(key, {})
        if lanes == pair.side.lanes:
            rates_gb_s |= {engine: max(rate, rates_gb_s.get(engine, 0)) for engine, rate in seen_gb_s.items()}
        pair.enter("measuring the reference copy")

        def time_engine(engine: str, seconds: float) -> None:
            pair.use(lanes, [_direct_copy(engine, lane, memories[lane.connection], case.depth) for lane in lanes])
            rates_gb_s[engine] = max(brief_rate_gb_s(pair, seconds), rates_gb_s.get(engine, 0))
            pair.release()

        for engine in _engines(memories, lanes):
            if engine not in rates_gb_s:
                time_engine(engine, burst_s)
        for engine in _engines(memories, lanes):
            if max(rates_gb_s.values()) < point.repeats_gb_s[-1]:
                time_engine(engine, _RETIMING_FACTOR * burst_s)
        best = max(rates_gb_s, key=rates_gb_s.__getitem__)
        return ReferenceCopy(rates_gb_s[best], f"{'CPU' if memories[0].gpu is None else 'GPU'} copy: {best}", best)

    @functools.cached_property
    def _memories(self) -> list[_Memories]:
        with contextlib.suppress(RunError):  # there is no room for substitute memory, or a GPU is not visible
            return [self._memories_of(index, route) for index, route in enumerate(self._pair.routes)]
        return []

    def _memories_of(self, connection: int, route: Route) -> _Memories:
        region, mapped = self._pair.side.regions[connection], self._pair.links[connection].peer_memory
        near_gpu = _device(route.initiator)
        if mapped is not None:
            return _Memories(region, mapped, near_gpu or _device(route.target))
        far_gpu = _device(route.target)
        gpu = near_gpu or far_gpu
        self._pair.enter("allocating for the ceiling", 2 * region.size_bytes / limits.SLOWEST_MEMORY_BYTES_S)
        if near_gpu and far_gpu:
            near_gpu.enable_peer_access(far_gpu)
        # Pinning the backend's own region would change what its later points measure.
        local = self._allocate_substitute(region.size_bytes, None, gpu) if gpu and not near_gpu else region
        return _Memories(local, self._allocate_substitute(region.size_bytes, far_gpu, gpu), gpu)

    def _allocate_substitute(
        self, size_bytes: int, owner_gpu: driver.Device | None, copying_gpu: driver.Device | None
    ) -> Region:
        """Allocates VRAM on `owner_gpu`, or without one DRAM, which is pinned for `copying_gpu` if that is given."""
        if 2 * size_bytes > (owner_gpu.free_bytes() if owner_gpu else limits.free_dram_bytes()):
            raise RunError("no room for substitute memory")
        region = VramRegion.allocate(size_bytes, owner_gpu.index) if owner_gpu else DramRegion.allocate(size_bytes)
        self.owning(region).fill(0, size_bytes, seed=0)
        if copying_gpu and not owner_gpu:
            self.owning(driver.PinnedMemory(copying_gpu, region.address, region.size_bytes))
        return region


def _in_one_piece(lane: Lane) -> Area:
    size_bytes = lane.bytes_per_turn // lane.transfers_per_turn
    return Area(size_bytes, 1, "contiguous", lane.area.slots, lane.area.offset, lane.area.seed)


def _device(end: End) -> driver.Device | None:
    device = end.gpu and driver.device_with_uuid(end.gpu.uuid)
    if end.gpu and not device:
        raise RunError("the GPU is not visible here")
    return device or None


def _engines(memories: list[_Memories], lanes: list[Lane]) -> list[str]:
    if memories[0].gpu is None:
        return cpu_copy.candidates(lanes[0].area.block_bytes)
    return ["copy", "graph"] if lanes[0].area.slots <= _MAX_GRAPH_SLOTS else ["copy"]


def _direct_copy(engine: str, lane: Lane, memories: _Memories, depth: int) -> Transfer:
    blocks = layout.blocks_of(lane.area, "initiator")
    if memories.gpu is None:
        return cpu_copy.prepare(engine, lane.op, blocks, memories.local, memories.remote)
    return engines.prepare(engine, lane.op, blocks, memories.local, memories.remote, memories.gpu, depth)
