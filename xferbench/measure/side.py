"""Manages one side's memory regions: fills the sources, and poisons and verifies the destinations."""

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from xferbench import backends
from xferbench.backends.contract import Job, Setup
from xferbench.backends.options import BackendOptions
from xferbench.backends.support.data_address import check_choice
from xferbench.core.loop import Burst
from xferbench.core.pattern import Expectation, WrongByte
from xferbench.core.transfer import Blocks, Offsets, Transfer
from xferbench.errors import RunError
from xferbench.gpu import management
from xferbench.measure.affinity import Affinity, locality_of
from xferbench.measure.background_threads import BackgroundThreads
from xferbench.measure.chain import chained
from xferbench.measure.messages import Capacity, Checked, Endpoint
from xferbench.measure.renewing import OneOffTransfers
from xferbench.memory.region import Region
from xferbench.results.grouping import grouped
from xferbench.results.model import Mismatch, Placement
from xferbench.sweep import layout
from xferbench.sweep.area import Area, Lane, Window
from xferbench.sweep.arrivals import Draws, jobs_by_request
from xferbench.sweep.case import burst_bytes
from xferbench.system import limits
from xferbench.system.counters import CounterWatch
from xferbench.system.facts import THROTTLED_BY_CPU_QUOTA, GpuState, Host
from xferbench.system.network import LOOPBACK
from xferbench.system.traffic import Traffic

_LOOPBACK_ADDRESS = "127.0.0.1"

Prepare = Callable[[Job], Transfer | None]


def measure_capacity(limit_bytes: int | None = None) -> Capacity:
    return Capacity(limits.free_dram_bytes(), management.free_vram_bytes(), limit_bytes)


@dataclass(frozen=True)
class _LaneArea:
    lane_index: int
    connection: int
    area: Area
    blocks: Blocks

    @property
    def seed(self) -> int:
        """Returns the pattern's seed. Each connection has its own, so that data from the wrong device is caught."""
        return (self.area.seed * 0x2545F4914F6CDD1D + (self.connection << 50)) % (1 << 64)


@dataclass
class Side:
    """The memory and state of the initiator or of the target. After `close` it can be used for another backend."""

    role: str
    host: Host
    options: BackendOptions = field(default_factory=BackendOptions)
    local_address: str = _LOOPBACK_ADDRESS
    peer_address: str = _LOOPBACK_ADDRESS
    timeout_s: float = 30.0
    cpus: list[int] = field(default_factory=list)  # the CPUs to which the user pinned this side, if any
    background_threads: BackgroundThreads = field(default_factory=BackgroundThreads)

    def __post_init__(self) -> None:
        self._affinity = Affinity(self.host, self.role)
        self._traffic = Traffic()
        self.regions: dict[int, Region] = {}
        self.lanes: list[Lane] = []
        self._lane_cpus: list[int] = []
        self._blocks: list[list[Blocks]] = []
        self._destinations: list[_LaneArea] = []
        # Maps (connection, offset, seed) to the end of the filled bytes.
        self._filled: dict[tuple[int, int, int], int] = {}
        self._poisoned: tuple[list[Window], int] | None = None
        self._usage_start = (0.0, 0.0, 0)
        self._counters = CounterWatch()
        self._gpus_at_rest: dict[int, GpuState] = {}  # the latest sample of each GPU while we gave it no work

    def setup(self, endpoint: Endpoint, key: bytes = b"") -> Setup:
        return Setup(
            self.role,
            endpoint.seg,
            endpoint.device,
            endpoint.peer_seg,
            endpoint.lanes,
            endpoint.traffic,
            self.local_address,
            self.peer_address,
            key,
            self.timeout_s,
            self.options,
            endpoint.vram_allocator,
        )

    def bind_to_numa_node(self, connection: int, endpoint: Endpoint, peer_gpu: str | None) -> None:
        """Binds an unpinned side to the NUMA node of its GPU or NIC. Call it before allocating memory."""
        if not self.cpus and len(self.host.numa_nodes) > 1:
            locality = locality_of(self.host, self.setup(endpoint), backends.get(endpoint.backend), peer_gpu)
            self._affinity.move(connection, locality, endpoint.lanes)

    def watch_gpu(self, connection: int) -> None:
        """Starts watching the connection's GPU. Call it while both sides are idle."""
        region = self.regions[connection]
        if region.seg == "vram" and region.device not in self._gpus_at_rest:
            self._gpus_at_rest[region.device] = management.sample_at_rest(region.device)

    def sample_gpus(self) -> list[GpuState]:
        """Looks again for other programs on the watched GPUs. Call it while both sides are idle."""
        self._gpus_at_rest = {index: management.sample_at_rest(index) for index in self._gpus_at_rest}
        return list(self._gpus_at_rest.values())

    def arrange(self, lanes: list[Lane]) -> None:
        """Validates and adopts the lanes, and fills the areas that this side sends from."""
        self.lanes, self._blocks, self._destinations, self._poisoned = [], [], [], None
        for lane in lanes:
            region = self.regions.get(lane.connection)
            if region is None or any(area.end > region.size_bytes for area in lane.areas):
                raise RunError("a lane lies outside the allocated regions")
            if lane.reply is not None and (lane.op != "write" or lane.reply.slots != lane.area.slots):
                raise RunError("a lane's reply does not match it")
            if any(lane.reply or area.slots != lane.area.slots for area in lane.rest):
                raise RunError("a lane's further areas do not match it")
        for connection, own_lanes in grouped(lanes, lambda lane: lane.connection).items():
            spans = {lane.number: range(lane.area.offset, lane.areas[-1].end) for lane in own_lanes}
            self.regions[connection].assign_lanes(spans)
        sources: list[_LaneArea] = []
        for index, lane in enumerate(lanes):
            self._blocks.append([layout.blocks_of(area, self.role) for area in lane.areas])
            for area, blocks in zip(lane.areas, self._blocks[-1], strict=True):
                is_source = (lane.op == "write" and area is not lane.reply) == (self.role == "initiator")
                (sources if is_source else self._destinations).append(_LaneArea(index, lane.connection, area, blocks))
        self._fill(sources)
        gpu_counters = [functools.partial(management.error_counters, index) for index in self._gpus_at_rest]
        self._counters = CounterWatch([*gpu_counters, self._traffic.error_counters])
        self.lanes, self._lane_cpus = lanes, self.cpus or self._affinity.cpus_of(lanes)

    def _fill(self, sources: list[_LaneArea]) -> None:
        # Most points of a sweep send from the same area as the one before, which still holds its pattern.
        filled = {}
        for lane_area in sources:
            area = lane_area.area
            key = (lane_area.connection, area.offset, lane_area.seed)
            if (start := self._filled.get(key, area.offset)) < area.end:
                self.regions[lane_area.connection].fill(start, area.end - start, lane_area.seed)
            filled[key] = area.end
        self._filled = filled

    def jobs(self, engine: str | None, depth: int, max_sms: int | None = None) -> list[list[Job]]:
        """Returns, for each lane, a job for its first area and one for each further area (`Lane.rest`)."""
        jobs = []
        for lane, blocks in zip(self.lanes, self._blocks, strict=True):
            parts, reply = (blocks[:1], blocks[1]) if lane.reply else (blocks, None)
            jobs.append([Job(lane.op, part, depth, lane.number, engine, reply, max_sms=max_sms) for part in parts])
        return jobs

    def bursts(
        self, transfers: Sequence[Transfer], windows: list[Window], depth: int, rounds: int, time_each: bool = False
    ) -> list[Burst]:
        """Returns a burst for each lane, which the timed loop runs on a thread of its own."""
        cpus = itertools.cycle(self._lane_cpus) if self._lane_cpus else itertools.repeat(None)
        return [
            Burst(transfer, lane.area.slots, window.first_slot, window.count, depth, next(cpus), time_each, rounds)
            for transfer, lane, window in zip(transfers, self.lanes, windows, strict=True)
        ]

    def request_bursts(
        self, prepare: Sequence[Prepare], jobs: list[list[Job]], draws: list[list[Draws]], due_ns: Offsets, depth: int
    ) -> list[Burst]:
        """Returns, for each lane, a burst of requests whose transfers are each prepared when they are due."""
        transfers = [
            OneOffTransfers("", functools.partial(_prepare_request, make, jobs_by_request(parts, lane_draws)))
            for make, parts, lane_draws in zip(prepare, jobs, draws, strict=True)
        ]
        bursts = self.bursts(transfers, [Window(0, len(due_ns))] * len(transfers), depth, 1, time_each=True)
        # A lane with several areas runs one request at a time, or their parts would interleave on one socket.
        return [
            replace(burst, slots=burst.count, due_ns=due_ns, depth=1 if lane.rest else depth)
            for burst, lane in zip(bursts, self.lanes, strict=True)
        ]

    def check_windows(self, windows: list[Window]) -> None:
        if not self.lanes or len(windows) != len(self.lanes):
            raise RunError("the windows do not match the lanes")
        if any(window.first_slot >= lane.area.slots for window, lane in zip(windows, self.lanes, strict=True)):
            raise RunError("a window starts outside its lane")

    def poison(self, windows: list[Window], byte: int) -> None:
        """Fills all that the windows' transfers may write with `byte`, and starts counting CPU time and traffic."""
        self.check_windows(windows)
        for lane_area in self._destinations:
            for offset, size_bytes in layout.extents(lane_area.area, windows[lane_area.lane_index]):
                self.regions[lane_area.connection].poison(offset, size_bytes, byte)
        self._poisoned = (windows, byte)
        self._traffic.start()
        self._usage_start = (time.process_time(), time.monotonic(), limits.throttled_periods())

    def check(self, written: list[Window], wants_placement: bool = True) -> Checked:
        """Verifies that the written blocks hold the source's pattern, and that all other poison is intact."""
        self.check_windows(written)
        if self._poisoned is None:
            raise RunError("nothing was poisoned, so there is nothing to check")
        carriers = self._traffic.stop(burst_bytes(self.lanes, [window.count for window in written]))
        placement = self._placement(carriers) if wants_placement else Placement()
        warnings = check_choice(self.options, self.role, carriers, self.host.ports)
        poisoned, byte = self._poisoned
        for lane_area in self._destinations:
            index = lane_area.lane_index
            if (mismatch := self._check_area(lane_area, poisoned[index], written[index], byte)) is not None:
                return Checked(mismatch, placement)
        return Checked(None, placement, warnings, seems_local=not carriers or LOOPBACK in carriers)

    def _check_area(self, lane_area: _LaneArea, poisoned: Window, written: Window, byte: int) -> Mismatch | None:
        area, blocks = lane_area.area, lane_area.blocks
        slots = np.concatenate([np.arange(span.start, span.stop) for span in written.slot_ranges(area.slots)])
        destinations, sources = blocks.local[slots].ravel(), blocks.remote[slots].ravel()
        order = destinations.argsort() if area.layout == "scattered" else slice(None)
        expectation = Expectation(destinations[order], sources[order], area.block_bytes, lane_area.seed, byte)
        for offset, size_bytes in layout.extents(area, poisoned):
            if (wrong := self.regions[lane_area.connection].check(offset, size_bytes, expectation)) is not None:
                return _locate(wrong, destinations, slots.tolist(), area)
        return None

    def _placement(self, carriers: list[str]) -> Placement:
        cpu_s, wall_s, throttled_periods = self._usage_start
        cpu_cores = (time.process_time() - cpu_s) / (time.monotonic() - wall_s)
        throttled = [THROTTLED_BY_CPU_QUOTA] if limits.throttled_periods() > throttled_periods else []
        for device in {region.device for region in self.regions.values() if region.seg == "vram"}:
            throttled += management.throttle_reasons(device)
        node = self.regions[self.lanes[0].connection].numa_node()
        return Placement(
            cpu_cores=round(cpu_cores, 2),
            memory_node=node,
            interface=",".join(carriers) or None,
            bound_to=self._affinity.describe(),
            throttled=sorted(set(throttled)),
            counters=self._counters.risen(),
            gpus=list(map(management.describe_state, self._gpus_at_rest.values())),
        )

    def close(self) -> None:
        self.background_threads.release()
        self._affinity.release()
        self._gpus_at_rest.clear()
        self.arrange([])
        while self.regions:
            self.regions.popitem()[1].close()


def _prepare_request(prepare: Prepare, jobs_of: Callable[[int], list[Job]], request: int) -> Transfer | None:
    jobs = jobs_of(request)
    return chained(filter(None, map(prepare, jobs))) if jobs else None


def _locate(wrong: WrongByte, destinations: Offsets, slots: list[int], area: Area) -> Mismatch:
    """Returns the wrong byte's position relative to the block that holds it, or else to the nearest block."""
    past_start = wrong.offset - destinations.astype(np.int64)
    nearest = int(np.maximum(-past_start, past_start - area.block_bytes + 1).argmin())
    offset = int(past_start[nearest])
    return Mismatch(
        block=nearest % area.batch,
        offset=offset,
        expected=wrong.expected,
        found=wrong.found,
        slot=slots[nearest // area.batch],
        stray=not 0 <= offset < area.block_bytes,
    )
