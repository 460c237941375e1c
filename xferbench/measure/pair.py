"""Drives both sides from the initiator: allocates their regions, connects them, and runs and checks transfers."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from msgspec import structs

from xferbench.backends.contract import Backend, Link, Route
from xferbench.control.messages import Message
from xferbench.core.loop import Burst, Timing
from xferbench.core.transfer import Transfer
from xferbench.errors import RunError, Unavailable
from xferbench.gpu import driver
from xferbench.measure import messages as m
from xferbench.measure.chain import chained
from xferbench.measure.peer import InProcessPeer, Peer, R, ask, expect
from xferbench.measure.plan import CaseGroup
from xferbench.measure.renewing import RenewingTransfer
from xferbench.measure.side import Side
from xferbench.measure.watchdog import Stopped, Watchdog
from xferbench.results.host import loaded_libraries
from xferbench.results.model import Mismatch, Placement
from xferbench.sweep.area import Lane, Window
from xferbench.sweep.arrivals import Counts, draws_of
from xferbench.sweep.case import Case
from xferbench.sweep.routes import Hosts
from xferbench.system.facts import GpuState
from xferbench.system.limits import SLOWEST_MEMORY_BYTES_S

T = TypeVar("T")

LOAD_ALLOWANCE_S = 120.0  # extra time to load a backend, as importing torch from a network file system is slow
_GPU_ALLOWANCE_S = 30.0  # extra time for a phase that may create a context, kernel or communicator
_GPU_SAMPLE_INTERVAL_S = 1.0
_PREPARE_S_PER_DESCRIPTOR = 20e-6
_PREPARE_SAMPLES, _PREPARE_SAMPLING_S = 5, 0.05


class Pair:
    """The initiator's and the target's sides of one backend.

    Call `open`, then for each case `arrange` and `prepare`, and for each of its passes `poison`, `run` and `check`.
    """

    def __init__(self, side: Side, target: Peer | None, hosts: Hosts, watchdog: Watchdog, backend: Backend) -> None:
        peer = InProcessPeer(replace(side, role="target")) if backend.own_target_seg else target
        assert peer is not None
        self.side, self.hosts, self.backend = side, hosts, backend
        self._peer, self._watchdog = peer, watchdog
        self.routes: list[Route] = []
        self.links: list[Link] = []
        self.libraries: list[dict[str, str]] = []  # library versions: first the initiator's, then the target's
        self.last_checks: list[m.Checked] = []  # each side's outcome of the latest `check`
        self._gpu_allowance_s = self._memory_allowance_s = 0.0
        # The fraction of the pool at which the last burst ended. The next point starts there, on uncached memory.
        self._pool_position = 0.0
        self._gpus_sampled_s = time.monotonic()
        self.case: Case  # the case last given to `arrange`
        # The rest describes the transfers that are currently prepared.
        self.lanes: list[Lane] = []
        self.transfers: list[Transfer] = []
        self._engine: str | None = None
        self.prepare_ns: list[int] = []
        self.target_cpus: set[int] = set()
        self._target_answers = False
        self._target_may_answer = True  # it has not yet said that it takes no part in this case
        self._next_slots: list[int] = []

    def enter(self, phase: str, allowance_s: float | None = None) -> None:
        """Tells the watchdog that a phase starts. By default it gets extra time only if the case uses a GPU."""
        self._watchdog.enter(phase, self._gpu_allowance_s if allowance_s is None else allowance_s)

    def open(self, group: CaseGroup) -> None:
        """Allocates and connects regions for all of the group's cases. Call `close` even if it fails."""
        case, self.routes = group.first, group.routes
        self._gpu_allowance_s = _GPU_ALLOWANCE_S if "vram" in case.segs else 0.0
        for connection, route in enumerate(self.routes):
            near = m.Endpoint(
                self.backend.name,
                case.initiator_seg,  # type: ignore[arg-type]
                route.initiator.device,
                case.target_seg,  # type: ignore[arg-type]
                case.lanes_per_flow,
                case.traffic,  # type: ignore[arg-type]
                case.vram_allocator,  # type: ignore[arg-type]
            )
            far = structs.replace(near, seg=near.peer_seg, device=route.target.device, peer_seg=near.seg)
            near_gpu, far_gpu = (end.gpu.uuid if end.gpu else None for end in (route.initiator, route.target))
            self.side.bind_to_numa_node(connection, near, far_gpu)
            self._open_connection(near, m.Allocate(connection, far, group.region_bytes[connection], near_gpu))

    def _open_connection(self, near: m.Endpoint, request: m.Allocate) -> None:
        connection, far, size_bytes = request.connection, request.endpoint, request.size_bytes
        backend, setup = self.backend, self.side.setup(near)
        self.enter("loading the backend", LOAD_ALLOWANCE_S)
        versions, loaded = self._on_both_sides(lambda: backend.load(setup), m.Load(far), m.Loaded)
        self.libraries = [loaded_libraries() | versions, loaded.libraries]

        def allocate() -> None:
            self.side.regions[connection] = backend.allocate(setup, size_bytes)

        allowance_s = size_bytes / SLOWEST_MEMORY_BYTES_S + self._gpu_allowance_s
        self.enter("allocating", allowance_s)
        self._on_both_sides(allocate, request, m.Done)
        self.enter("connecting", allowance_s)
        self.side.watch_gpu(connection)
        exposed = ask(self._peer, m.Expose(connection), m.Exposed)
        keyed_setup = self.side.setup(near, exposed.key)
        self.links.append(backend.connect(self.side.regions[connection], exposed.offer, keyed_setup))
        self.links[-1].join(lambda asked: ask(self._peer, m.Accept(connection, asked), m.Accepted).answer)

    def _on_both_sides(self, work: Callable[[], T], request: Message, kind: type[R]) -> tuple[T, R]:
        """Runs `work` here while the target handles `request`, and returns the outcome of both."""
        self._peer.send(request)
        try:
            outcome = work()
        except Unavailable:
            with contextlib.suppress(Unavailable):
                expect(self._peer, kind)
            raise
        return outcome, expect(self._peer, kind)

    def arrange(self, case: Case) -> None:
        """Lays out the case's lanes on both sides, and fills their sources."""
        self.case, lanes, self._target_may_answer = case, case.lanes(), True
        pool_bytes = sum(area.pool_bytes for lane in lanes for area in lane.areas)
        self._memory_allowance_s = pool_bytes / SLOWEST_MEMORY_BYTES_S
        self.enter("filling the source", self._memory_allowance_s)
        self._on_both_sides(lambda: self.side.arrange(lanes), m.Arrange(lanes), m.Done)

    def prepare(self, engine: str | None) -> None:
        """Builds the backend's transfer for each lane, and has the target build its half if it takes part."""
        lanes, renew = self.side.lanes, self.case.renew
        descriptors = sum(area.descriptors for lane in lanes for area in (lane.area, *lane.rest))
        self.enter("preparing", descriptors * _PREPARE_S_PER_DESCRIPTOR + self._gpu_allowance_s)
        self.use(lanes, [])
        if self._target_may_answer:
            prepared = ask(self._peer, m.Prepare(engine, self.case.depth, self.case.max_sms), m.Prepared)
            self._target_answers = self._target_may_answer = prepared.answers
        self._engine, self.prepare_ns, self.target_cpus = engine, [], set()
        pace_gb_s = self.case.pace_gb_s and self.case.pace_gb_s / len(lanes)
        for lane, jobs in zip(lanes, self.side.jobs(engine, self.case.depth, self.case.max_sms), strict=True):
            link = self.links[lane.connection]
            parts = [replace(job, renew=renew if self.backend.renews else None, pace_gb_s=pace_gb_s) for job in jobs]
            if renew and not self.backend.renews:
                self.transfers.append(chained(RenewingTransfer(link, part, renew, self.prepare_ns) for part in parts))
                continue
            if self.case.times_requests:  # keep the one-time cost of a first preparation out of the timing
                link.prepare(parts[0]).close()
            started_ns = time.perf_counter_ns()
            self.transfers.append(chained(map(link.prepare, parts)))
            self.prepare_ns.append(time.perf_counter_ns() - started_ns)

    def time_preparing(self) -> dict[int, float]:
        """Returns, for each connection, the median seconds to prepare a transfer of a single slot."""
        samples_s: dict[int, list[float]] = {}
        for lane, jobs in zip(self.side.lanes, self.side.jobs(self._engine, 1), strict=True):
            parts = [replace(job, blocks=job.blocks.only(0)) for job in jobs]
            own_s = samples_s.setdefault(lane.connection, [])
            while len(own_s) < _PREPARE_SAMPLES and sum(own_s) < _PREPARE_SAMPLING_S:
                blocks = sum(part.blocks.batch for part in parts)
                self.enter("preparing", blocks * _PREPARE_S_PER_DESCRIPTOR + self._gpu_allowance_s)
                started_s = time.perf_counter()
                with contextlib.closing(chained(map(self.links[lane.connection].prepare, parts))):
                    own_s.append(time.perf_counter() - started_s)
        return {connection: statistics.median(own_s) for connection, own_s in samples_s.items()}

    def preparations_ns(self) -> list[int]:
        """Returns how long preparing took: for each request if the backend timed those, else for each lane."""
        is_by_request = self.case.renew or self.case.times_requests
        own_ns = [ns for transfer in self.transfers if is_by_request for ns in transfer.request_making_ns()]
        return own_ns or self.prepare_ns

    def use(self, lanes: list[Lane], transfers: list[Transfer]) -> None:
        """Replaces the prepared transfers with ones in which the target takes no part, such as a reference copy."""
        self.release()
        self.lanes, self.transfers, self._target_answers = lanes, transfers, False
        self._next_slots = [math.ceil(self._pool_position * lane.area.slots) % lane.area.slots for lane in lanes]

    def release(self) -> None:
        while self.transfers:
            self.transfers.pop(0).close()
        for link in self.links:
            link.drop_cached()

    def windows(self, counts: Sequence[int]) -> list[Window]:
        """Returns the slots that each lane's next `counts` transfers will use."""
        return [Window(slot, count) for slot, count in zip(self._next_slots, counts, strict=True)]

    def run(
        self, counts: Sequence[int], time_each: bool = False, rounds: int = 1, queued: bool = False
    ) -> list[Timing]:
        """Times `counts` turns on all lanes at once. With `time_each`, one is in flight at a time, unless `queued`."""
        windows, depth = self.windows(counts), 1 if time_each and not queued else self.case.depth
        bursts = self.side.bursts(self.transfers, windows, depth, rounds, time_each)
        timings = self._run_bursts(bursts, m.Answer(windows, depth, rounds))
        self._next_slots = [(burst.first_slot + burst.count * rounds) % burst.slots for burst in bursts]
        self._pool_position = self._next_slots[0] / bursts[0].slots
        return timings

    def serve(self, due_ns: Counts, batches: Counts, first_blocks: Counts) -> list[Timing]:
        """Runs and times a stream of requests. `batches[request, area]` is a number of blocks, drawn from the area in
        order, starting at `first_blocks[area]`. Call `prepare` first.
        """
        draws = draws_of(self.lanes, batches, first_blocks)
        prepare = [self.links[lane.connection].prepare for lane in self.lanes]
        jobs = self.side.jobs(self._engine, 1, self.case.max_sms)
        bursts = self.side.request_bursts(prepare, jobs, draws, due_ns.astype(np.uint64), self.case.depth)
        return self._run_bursts(bursts, m.Serve((due_ns // 1_000_000).tolist(), draws))

    def _run_bursts(self, bursts: list[Burst], targets_part: m.Answer | m.Serve) -> list[Timing]:
        if self._target_answers:
            ask(self._peer, targets_part, m.Started)
        self.side.background_threads.keep_off(bursts, self._target_answers)
        timings = self._watchdog.loop.run(bursts)
        if self._target_answers:
            answered = expect(self._peer, m.Answered)
            if answered.counts != (counted := [timing.done for timing in timings]):
                raise RunError(f"the target counted {answered.counts} transfers, not {counted}")
            self.target_cpus.update(answered.cpus)
        return timings

    def poison(self, windows: list[Window], byte: int) -> None:
        # Each side starts counting CPU time once it has poisoned, so the side with more to poison goes first.
        self.enter("poisoning the destination", self._memory_allowance_s)
        target_is_slower = self.case.traffic == "stream" and self.side.lanes[0].op == "write"
        if not target_is_slower:
            self.side.poison(windows, byte)
        ask(self._peer, m.Poison(windows, byte), m.Done)
        if target_is_slower:
            self.side.poison(windows, byte)
        if self.case.target_seg == "vram":  # the target may just have used our GPU, so switch it back before timing
            driver.wake_used_devices()

    def check(self, written: list[Window], wants_placement: bool) -> tuple[Mismatch | None, dict[str, Placement]]:
        """Verifies both sides' destinations. Returns the first wrong byte, if any, and each role's placement."""
        self.enter("verifying", self._memory_allowance_s)
        request = m.Check(written, wants_placement)
        near, far = self._on_both_sides(lambda: self.side.check(written, wants_placement), request, m.Checked)
        placement, self.last_checks = {"initiator": near.placement}, [near]
        if not self.backend.own_target_seg:
            placement["target"] = far.placement
            self.last_checks.append(far)
        return near.mismatch or far.mismatch, placement

    def sample_gpus(self, is_urgent: bool) -> dict[str, list[GpuState]]:
        """Ends the transfers and looks for other programs on the GPUs, about once a second unless `is_urgent`."""
        is_due = is_urgent or time.monotonic() - self._gpus_sampled_s >= _GPU_SAMPLE_INTERVAL_S
        if "vram" not in self.case.segs or not is_due:
            return {}
        self.release()
        self.enter("looking for other programs")
        far = ask(self._peer, m.SampleGpus(), m.GpusSampled)
        states = {"target": far.states, "initiator": self.side.sample_gpus()}
        self._gpus_sampled_s = time.monotonic()
        return states

    def close(self) -> None:
        self.release()
        self._close(tell_target=True)

    def abandon(self) -> None:
        """Closes this side after a failure, with transfers perhaps in flight. A target process is told when the run
        ends.
        """
        self._close(tell_target=isinstance(self._peer, InProcessPeer))

    def _close(self, tell_target: bool) -> None:
        # Links close first, because they may map memory that the target is about to free.
        while self.links:
            self.links.pop().close()
        try:
            if tell_target:
                try:
                    self.enter("closing", self._memory_allowance_s + self._gpu_allowance_s)
                except Stopped:
                    # An in-process peer must still be closed, or its objects would stay in the storage system.
                    if not isinstance(self._peer, InProcessPeer):
                        raise
                ask(self._peer, m.Close(), m.Done)
        finally:
            self.side.close()
