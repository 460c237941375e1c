"""Describes one point to measure, and lays out the lanes and areas that it needs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec import structs

from xferbench.errors import UsageError
from xferbench.results.model import Stream, SweepPoint
from xferbench.sweep.area import LINE_BYTES, MAX_DESCRIPTORS, Area, Lane
from xferbench.sweep.arrivals import Arrivals
from xferbench.sweep.bounds import MAX_CONNECTIONS, MAX_LANES
from xferbench.units import format_size, round_up


@dataclass(frozen=True)
class Flow:
    """An initiator device and a target device, with a memory region each. All of a case's flows move data at once."""

    initiator_device: int
    target_device: int
    block_bytes: int | None = None  # overrides the case's block size for this flow


@dataclass(frozen=True)
class Pool:
    """Says how much memory a flow's transfers rotate through."""

    size_bytes: int = 0
    is_limit: bool = False  # the size is a maximum that includes gaps (--total-buffer-size), not a payload to reach
    hot_slots: int = 1
    most_blocks: int = MAX_DESCRIPTORS


@dataclass(frozen=True)
class Schedule:
    """Says how long to measure. Calibration decides what is None. A flow's lanes divide the counts among them."""

    measure_s: float | None = None
    duration_s: float | None = None  # the length of a soak (--duration)
    timed_count: int | None = None
    warm_up_count: int | None = None


@dataclass(frozen=True, kw_only=True)
class Case:
    """Holds all that is needed to measure one point. A kind's subclass may override the methods from `lanes` on."""

    backend: str
    engine: str | None = None
    op: str
    initiator_seg: str
    target_seg: str
    flows: tuple[Flow, ...]
    scheme: str | None = None
    block_bytes: int
    batch: int = 1
    layout: str = "contiguous"
    cache: str = "cold"
    threads: int = 1
    depth: int = 1
    traffic: str = "stream"
    renew: str | None = None
    vram_allocator: str = "plain"
    max_sms: int | None = None
    pace_gb_s: float | None = None  # the most that all lanes' copy kernels send, if the trials beside a GEMM chose so
    beside_workload: str | None = None
    pool: Pool = Pool()
    seed: int = 0
    schedule: Schedule = Schedule()
    wants_reference: bool = True
    link_gbit_s: float | None = None  # the port rate that the user gave with --link-gbit-s
    cache_bytes: int = 0  # the size of the largest cache that could hold the transfers' data
    device_counts: tuple[int, int] = (1, 1)  # the initiator and target devices asked for, which may exceed the GPUs
    times_requests: bool = False  # time prepare, post and wait for each request at full depth, as nixlbench does
    is_default_size: bool = False  # the user did not choose the block size, so it may be skipped on a slow link

    @property
    def segs(self) -> tuple[str, str]:
        return self.initiator_seg, self.target_seg

    @property
    def connection_key(self) -> tuple[Any, ...]:
        """Returns a key that is equal for cases that can share memory regions and backend connections."""
        devices = tuple((flow.initiator_device, flow.target_device) for flow in self.flows)
        return self.backend, self.initiator_seg, self.target_seg, devices, self.threads, self.traffic

    @property
    def lanes_per_flow(self) -> int:
        return self.threads * (2 if self.traffic == "bidirectional" else 1)

    def describe(self, backend: str) -> str:
        return (
            f"{backend} {self.op if self.traffic == 'stream' else self.traffic}, {self.initiator_seg} and "
            f"{self.target_seg}, block {format_size(self.block_bytes)}, batch {self.batch}"
        )

    def point_fields(self) -> dict[str, Any]:
        """Returns the fields of a SweepPoint that describe this case, as keyword arguments."""
        first = self.flows[0]
        shared = {name: value for name, value in vars(self).items() if name in SweepPoint.__struct_fields__}
        return shared | {"initiator_device": first.initiator_device, "target_device": first.target_device}

    def lanes(self) -> list[Lane]:
        return lay_out(self)

    def shapes(self, connection: int) -> list[Area]:
        """Returns the blocks of one transfer on this connection, as a one-slot area for each block size."""
        layout: Any = self.layout
        return [Area(self.flows[connection].block_bytes or self.block_bytes, self.batch, layout)]

    @property
    def pool_shares(self) -> int:
        """Returns the number of flows that divide one pool among them."""
        return 1

    def blank_point(self) -> SweepPoint:
        return SweepPoint(**self.point_fields())

    def reference(self) -> "Case | None":
        """Returns a case with the same `connection_key` to measure just before this one for comparison, or None."""

    def agree_on_seconds(self, seconds: float) -> float:
        """Returns the duration by which a long pass is split. Synchronised pairs override it to agree on one."""
        return seconds

    def before_timing(self) -> None:
        """Is called right before each part of the bandwidth pass, so that synchronised runs can wait at a barrier."""

    @property
    def runs_in_step(self) -> bool:
        """Whether other pairs wait for this one at a barrier, so that it cannot be measured again by itself."""
        return type(self).before_timing is not Case.before_timing

    def time_preparing(self, point: SweepPoint, seconds_by_connection: Callable[[], dict[int, float]]) -> None:
        """Lets a kind record in `point` how long one transfer takes to prepare. The callback measures that."""

    def after_timing(self) -> None:
        """Is called right after each part of the bandwidth pass, before the data is verified."""

    def arrivals(self) -> Arrivals | None:
        """Returns a stream of requests to measure after the usual passes and in the same areas, or None."""

    def add_stream(self, point: SweepPoint, stream: Stream) -> None:
        """Lets a kind record in `point` what was measured for its `arrivals`."""

    def complete(self, point: SweepPoint) -> None:
        """Lets a kind add its own figures to a measured point."""

    def add_reference(self, point: SweepPoint, reference: SweepPoint) -> None:
        """Lets a kind copy figures into `point` from the point of its `reference` case, which may have been skipped."""


def lay_out(case: Case) -> list[Lane]:
    """Returns the case's lanes. They depend on the case alone, so a point has the same layout in any sweep."""
    if len(case.flows) > MAX_CONNECTIONS or len(case.flows) * case.lanes_per_flow > MAX_LANES:
        raise UsageError(f"a point may have at most {MAX_CONNECTIONS} device pairs and {MAX_LANES} threads in all")
    lanes = []
    for connection in range(len(case.flows)):
        streams = _streams(case, case.shapes(connection))
        areas = [stream[0] for stream in streams]
        if case.traffic == "ping-pong":
            lanes += [Lane(connection, n, "write", areas[2 * n], areas[2 * n + 1]) for n in range(case.threads)]
        else:
            ops: list[Any] = [case.op] if case.traffic == "stream" else ["write", "read"]
            for number, stream in enumerate(streams):
                lanes.append(Lane(connection, number, ops[number % len(ops)], stream[0], rest=stream[1:]))
    return lanes


def _streams(case: Case, shapes: list[Area]) -> list[tuple[Area, ...]]:
    """Places the areas of one flow end to end, and returns them grouped by thread and direction."""
    pool = case.pool
    count = case.threads * (1 if case.traffic == "stream" else 2)
    share_bytes = pool.size_bytes // count // case.pool_shares
    batch, slot_bytes = sum(shape.batch for shape in shapes), sum(shape.slot_bytes for shape in shapes)
    payload_bytes = sum(shape.block_bytes * shape.batch for shape in shapes)
    if pool.is_limit:
        span_bytes = sum(
            shape.pages * shape.step_bytes if case.layout == "contiguous" else shape.pool_bytes for shape in shapes
        )
        if span_bytes > share_bytes:
            raise UsageError(
                f"{batch} x {format_size(payload_bytes // batch)} blocks, {case.layout}, on {count} stream(s) take "
                f"{format_size(span_bytes * count)}: larger than --total-buffer-size {format_size(pool.size_bytes)}"
            )
        slots = share_bytes // slot_bytes * 8 // (9 if case.layout == "scattered" else 8)
    else:
        slots = -(-share_bytes // round_up(payload_bytes, LINE_BYTES))
    wanted = pool.hot_slots if case.cache == "hot" else slots
    slots = max(1, min(wanted, pool.most_blocks // count // batch))
    areas: list[Area] = []
    for index, shape in enumerate(shapes * count):
        offset, seed = areas[-1].end if areas else 0, (case.seed + index) % (1 << 63)
        areas.append(structs.replace(shape, slots=slots, offset=offset, seed=seed))
    return [tuple(areas[first : first + len(shapes)]) for first in range(0, len(areas), len(shapes))]


def burst_bytes(lanes: list[Lane], counts: list[int]) -> int:
    return sum(count * lane.bytes_per_turn for count, lane in zip(counts, lanes, strict=True))
