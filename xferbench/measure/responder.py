"""Handles an initiator's requests on the target. Each is validated, because the initiator is not trusted."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from xferbench import backends
from xferbench.backends.contract import Backend, Exposure
from xferbench.core.loop import Burst, Loop
from xferbench.core.transfer import Transfer
from xferbench.errors import RunError, Unavailable, UsageError
from xferbench.measure import messages as m
from xferbench.measure.chain import chained
from xferbench.measure.side import Side, measure_capacity
from xferbench.results.host import loaded_libraries
from xferbench.sweep.area import TABLE_BYTES_PER_DESCRIPTOR
from xferbench.units import format_size

_KEY_BYTES = 32


@dataclass
class Responder:
    """Carries out a `Pair`'s requests on the target's side."""

    side: Side
    notify: Callable[[m.Reply], None]  # sends an interim reply, such as Started, before `handle` returns
    max_memory_bytes: int | None = None
    allowed_backends: tuple[str, ...] = (backends.ALL,)
    in_initiator: bool = False  # it runs in the initiator's process, for a backend that needs no target

    def __post_init__(self) -> None:
        self._endpoints: dict[int, m.Endpoint] = {}
        self._exposures: dict[int, Exposure] = {}
        self._answers: list[Transfer] = []
        self._prepared = m.Prepare(None, 0)

    def handle(self, request: m.Work) -> m.Reply:
        match request:
            case m.Load(endpoint):
                versions = self._backend(endpoint).load(self.side.setup(endpoint))
                return m.Loaded(loaded_libraries() | versions)
            case m.Allocate():
                self._allocate(request)
            case m.Expose(connection):
                return self._expose(connection)
            case m.Accept(connection):
                if connection not in self._exposures:
                    raise RunError("the connection is not exposed")
                return m.Accepted(self._exposures[connection].accept(request.request))
            case m.Arrange():
                self._arrange(request)
            case m.Prepare():
                return self._prepare(request)
            case m.Poison(windows, byte):
                self.side.poison(windows, byte)
            case m.Answer():
                return self._answer(request)
            case m.Serve():
                return self._serve(request)
            case m.Check(windows, wants_placement):
                return self.side.check(windows, wants_placement)
            case m.SampleGpus():
                self._drop_answers()
                return m.GpusSampled(self.side.sample_gpus())
            case m.Close():
                self.close()
        return m.Done()

    def _backend(self, endpoint: m.Endpoint) -> Backend:
        is_named = endpoint.backend in self.allowed_backends
        if not is_named and backends.ALL not in self.allowed_backends:
            raise Unavailable(f"{endpoint.backend} is not allowed", f"use {', '.join(self.allowed_backends)}")
        try:
            backend = backends.get(endpoint.backend)
        except UsageError as error:
            raise Unavailable(str(error), "install the same backends on both sides") from None
        if backend.hazard and not (is_named or self.in_initiator):
            raise Unavailable(
                f"{backend.name} is not allowed: it {backend.hazard}",
                f"start the target with --allow-backend {','.join([*self.allowed_backends, backend.name])}",
            )
        if not self.in_initiator and (backend.own_target_seg or "file" in (endpoint.seg, endpoint.peer_seg)):
            raise RunError("a target never touches files; that backend runs in the initiator alone")
        if endpoint.traffic == "ping-pong" and not backend.ping_pong:
            raise Unavailable(f"{backend.name} has no ping-pong")
        return backend

    def _require_memory(self, seg: str, device: int, size_bytes: int) -> None:
        total_bytes = size_bytes + sum(region.size_bytes for region in self.side.regions.values())
        if self.max_memory_bytes is not None and total_bytes > self.max_memory_bytes:
            raise UsageError(
                f"the run needs {format_size(total_bytes, exact=False)} on the target, "
                f"over its --max-memory of {format_size(self.max_memory_bytes)}"
            )
        capacity = measure_capacity()
        if seg == "vram" and device >= len(capacity.vram_bytes):
            raise Unavailable(f"there is no GPU {device}")
        if seg != "file" and size_bytes > (capacity.vram_bytes[device] if seg == "vram" else capacity.dram_bytes):
            raise RunError(f"{format_size(size_bytes, exact=False)} of {seg.upper()} is not free")

    def _allocate(self, request: m.Allocate) -> None:
        endpoint, backend = request.endpoint, self._backend(request.endpoint)
        if request.connection in self._endpoints:
            raise RunError("the connection is already allocated")
        self._require_memory(endpoint.seg, endpoint.device, request.size_bytes)
        if not self.in_initiator:
            self.side.bind_to_numa_node(request.connection, endpoint, request.peer_gpu)
        self.side.regions[request.connection] = backend.allocate(self.side.setup(endpoint), request.size_bytes)
        self._endpoints[request.connection] = endpoint

    def _expose(self, connection: int) -> m.Exposed:
        if connection not in self._endpoints or connection in self._exposures:
            raise RunError("the connection is not waiting to be exposed")
        endpoint = self._endpoints[connection]
        self.side.watch_gpu(connection)
        setup = self.side.setup(endpoint, os.urandom(_KEY_BYTES))
        self._exposures[connection] = exposure = self._backend(endpoint).expose(self.side.regions[connection], setup)
        return m.Exposed(exposure.offer, setup.key)

    def _arrange(self, request: m.Arrange) -> None:
        self._drop_answers()
        for lane in request.lanes:
            if lane.connection not in self._exposures or lane.number >= self._endpoints[lane.connection].lanes:
                raise RunError("a lane belongs to no open connection")
        descriptors = sum(area.descriptors for lane in request.lanes for area in lane.areas)
        self._require_memory("dram", 0, descriptors * TABLE_BYTES_PER_DESCRIPTOR)
        self.side.arrange(request.lanes)

    def _prepare(self, request: m.Prepare) -> m.Prepared:
        self._drop_answers()
        jobs = self.side.jobs(request.engine, request.depth, request.max_sms)
        for lane, parts in zip(self.side.lanes, jobs, strict=True):
            if request.engine not in (None, *self._backend(self._endpoints[lane.connection]).engines):
                raise Unavailable(f"there is no engine {request.engine!r}")
            if answers := list(filter(None, map(self._exposures[lane.connection].answer, parts))):
                self._answers.append(chained(answers))
        self._prepared = request
        return m.Prepared(answers=bool(self._answers))

    def _answer(self, request: m.Answer) -> m.Answered:
        self.side.check_windows(request.windows)
        if len(self._answers) != len(request.windows) or request.depth > self._prepared.depth:
            raise RunError("no such answer was prepared")
        bursts = self.side.bursts(self._answers, request.windows, request.depth, request.rounds)
        return self._run(bursts)

    def _serve(self, request: m.Serve) -> m.Answered:
        """Runs the target's half of a stream of requests."""
        lanes, count = self.side.lanes, len(request.due_ms)
        is_whole = [len(draws) for draws in request.draws] == [len(lane.areas) for lane in lanes]
        if not (self._answers and count and is_whole):
            raise RunError("no such answer was prepared")
        for lane, draws in zip(lanes, request.draws, strict=True):
            if any(
                len(area_draws.batches) != count or max(area_draws.batches) > 2 * area.descriptors
                for area_draws, area in zip(draws, lane.areas, strict=True)
            ):
                raise RunError("the requests do not match the lanes")
        # Wait for a request only from half a timeout before it is due, so that a long gap does not time out.
        early_ns = (np.maximum(np.array(request.due_ms) - 500 * self.side.timeout_s, 0) * 1e6).astype(np.uint64)
        answers = [self._exposures[lane.connection].answer for lane in lanes]
        jobs = self.side.jobs(self._prepared.engine, 1, self._prepared.max_sms)
        return self._run(self.side.request_bursts(answers, jobs, request.draws, early_ns, depth=1))

    def _run(self, bursts: list[Burst]) -> m.Answered:
        self.side.background_threads.keep_off(bursts)
        timings = Loop().run(bursts, when_ready=lambda: self.notify(m.Started()))
        return m.Answered([timing.done for timing in timings], [timing.cpu for timing in timings])

    def _drop_answers(self) -> None:
        while self._answers:
            self._answers.pop().close()

    def close(self) -> None:
        self._drop_answers()
        while self._exposures:
            self._exposures.popitem()[1].close()
        self._endpoints.clear()
        self.side.close()
