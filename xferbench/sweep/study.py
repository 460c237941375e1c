"""The cases that a sweep's options mean on two given hosts."""

import itertools
from collections.abc import Iterator

from xferbench import backends
from xferbench.backends.contract import Backend, End, Route
from xferbench.backends.options import BackendOptions
from xferbench.errors import Unavailable, UsageError
from xferbench.results.model import SweepPoint
from xferbench.sweep.bounds import MAX_POINTS
from xferbench.sweep.case import Case, Flow, Lane, Pool, lay_out
from xferbench.sweep.options import Sweep
from xferbench.system.facts import Host
from xferbench.units import MIB

Hosts = tuple[Host, Host]
"""The initiator's and the target's."""

_MIN_POOL_BYTES = 128 * MIB
_MAX_POOL_BYTES = 384 * MIB  # per thread; the initiator maps two pools, and should stay under 1 GiB


class Study:
    """What a run measures. Workloads built on the sweep override the members above `__init__`."""

    kind = "sweep"
    size_advice = "lower the block size, the batch size or --total-buffer-size"  # when memory is short

    def command(self, target: str | None) -> list[str]:
        """A command line that repeats the run."""
        start = ["run"] if target is None else ["initiator", "--target", target]
        return ["xferbench", *start, *self.sweep.arguments()]

    def cases(self, hosts: Hosts) -> list[Case]:
        cases = list(itertools.islice(self._all_cases(hosts), MAX_POINTS + 1))
        if len(cases) > MAX_POINTS:
            raise UsageError(f"the sweep has more than {MAX_POINTS} points; shorten its lists")
        return cases

    def blank_point(self, case: Case) -> SweepPoint:
        return SweepPoint(**case.point_fields(), renew=self.sweep.renew)

    def iterations(self, case: Case) -> tuple[int | None, int | None]:
        """The case's fixed numbers of timed and of warm-up transfers; None is calibrated."""
        return self.sweep.num_iter, self.sweep.warmup_iter

    def before_timing(self, case: Case) -> None:
        """Called right before the bandwidth pass, for runs that must start together."""

    def complete(self, point: SweepPoint, case: Case) -> None:
        """Add figures of the workload's own to a measured point."""

    def reference(self, case: Case) -> Case | None:
        """A case with the same `connection_key` that is measured right before this one, but is no point itself."""

    def add_reference(self, point: SweepPoint, reference: SweepPoint) -> None:
        """Take figures from the measured reference, which may have been skipped."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep

    def lanes(self, case: Case, hosts: Hosts) -> list[Lane]:
        given_bytes = self.sweep.total_buffer_size
        # Source and destination both rotate, so the working set is twice the pool.
        wanted_bytes = max(_MIN_POOL_BYTES, 2 * self.cache_bytes(case, hosts))
        default_bytes = min(wanted_bytes, _MAX_POOL_BYTES * case.threads)
        return lay_out(
            case, Pool(given_bytes or default_bytes, bool(given_bytes), self.sweep.hot_slots), self.sweep.seed
        )

    def cache_bytes(self, case: Case, hosts: Hosts) -> int:
        """The most cache that the case's transfers could stay in."""
        sizes = [0]
        for host, seg in zip(hosts, (case.initiator_seg, case.target_seg), strict=True):
            if seg == "vram":  # a GPU's L2 is not LRU, and keeps part of a working set several times its size
                sizes += [2 * gpu.l2_bytes for gpu in host.gpus]
            else:
                sizes.append(max(host.cache_bytes.values(), default=0) * min(case.threads, host.last_level_caches))
        return max(sizes)

    def routes(self, case: Case, hosts: Hosts) -> list[Route]:
        options = self.sweep.part(BackendOptions)
        return [
            Route(
                End(hosts[0], case.initiator_seg, flow.initiator_device),
                End(hosts[1], case.target_seg, flow.target_device),
                case.traffic,
                options,
            )
            for flow in case.flows
        ]

    def candidates(self, case: Case, hosts: Hosts) -> list[Backend]:
        """The backends that may run the case, best first. Raises Unavailable if there is none."""
        routes = self.routes(case, hosts)
        for end in (routes[0].initiator, routes[0].target):
            if end.seg == "vram" and not end.host.gpus:
                raise Unavailable(
                    f"VRAM needs a GPU, and the {end.host.role} has none ({end.host.gpu_absence})",
                    f"use --{end.host.role}-seg-type dram, or --gpus all in a container",
                )
        usable, obstacles = [], []
        for name in backends.auto_order(routes[0]) if case.backend == backends.AUTO else [case.backend]:
            backend = backends.get(name)
            try:
                if case.traffic == "ping-pong" and not backend.ping_pong:
                    raise Unavailable(f"{name} has no ping-pong", "use --traffic stream")
                for route in routes:
                    backend.probe(route)
                usable.append(backend)
            except Unavailable as obstacle:
                obstacles.append(obstacle)
        if not usable:
            raise obstacles[-1]
        return usable

    def flows(self, initiator_seg: str, target_seg: str, hosts: Hosts) -> tuple[Flow, ...]:
        sweep = self.sweep
        initiators, targets = sweep.num_initiator_dev, sweep.num_target_dev
        near = _devices(hosts[0], initiator_seg, sweep.initiator_device, initiators, preferred_first=0)
        after_initiators = (near[-1] + 1) % max(len(hosts[1].gpus), 1) if initiator_seg == "vram" else initiators
        far = _devices(hosts[1], target_seg, sweep.target_device, targets, preferred_first=after_initiators)
        count = max(initiators, targets)
        return tuple(Flow(near[index * initiators // count], far[index * targets // count]) for index in range(count))

    def seg_pairs(self, backend: str, hosts: Hosts) -> list[tuple[str, str]]:
        sweep = self.sweep
        own_seg = None if backend == backends.AUTO else backends.get(backend).own_target_seg
        is_default = not (sweep.initiator_seg_type or sweep.target_seg_type)
        default = ("dram", "vram") if is_default and all(host.gpus for host in hosts) else ("dram",)
        far = (own_seg,) if own_seg else sweep.target_seg_type or default
        pairs = list(itertools.product(sweep.initiator_seg_type or default, far))
        if is_default:  # nobody asked for the pairs that this backend is not meant for
            return [pair for pair in pairs if self._first_candidate(backend, pair, hosts)] or pairs[:1]
        return pairs

    def _first_candidate(self, backend: str, pair: tuple[str, str], hosts: Hosts) -> Backend | None:
        flows = self.flows(*pair, hosts)
        trial = Case(backend=backend, op="write", initiator_seg=pair[0], target_seg=pair[1], flows=flows, block_bytes=1)
        try:
            return self.candidates(trial, hosts)[0]
        except Unavailable:
            return None

    def _engines(self, backend: str, pair: tuple[str, str], hosts: Hosts) -> list[str | None]:
        """One list of engines serves several backends: each takes those that it has."""
        likely = self._first_candidate(backend, pair, hosts)
        wanted = [None if engine == backends.AUTO else engine for engine in self.sweep.engine]
        if likely is None or (not likely.engines and backend != backends.AUTO):
            return [None]
        return [engine for engine in wanted if engine is None or engine in likely.engines] or wanted[:1]

    def _all_cases(self, hosts: Hosts) -> Iterator[Case]:
        sweep = self.sweep
        shapes = (sweep.layout, sweep.cache, sweep.batch_sizes(), sweep.block_sizes())
        for backend in sweep.backend:
            for pair in self.seg_pairs(backend, hosts):
                flows, engines = self.flows(*pair, hosts), self._engines(backend, pair, hosts)
                for traffic, threads in itertools.product(sweep.traffic, sweep.num_threads):
                    ops = sweep.op_type if traffic == "stream" else ("write",)
                    depths = (1,) if traffic == "ping-pong" else sweep.pipeline_depth
                    for op, engine, depth, layout, cache, batch, block_bytes in itertools.product(
                        ops, engines, depths, *shapes
                    ):
                        yield Case(
                            backend=backend,
                            engine=engine,
                            op=op,
                            initiator_seg=pair[0],
                            target_seg=pair[1],
                            flows=flows,
                            scheme=sweep.scheme if len(flows) > 1 else None,
                            block_bytes=block_bytes,
                            batch=batch,
                            layout=layout,
                            cache=cache,
                            threads=threads,
                            depth=depth,
                            traffic=traffic,
                        )


def _devices(host: Host, seg: str, first: int | None, count: int, preferred_first: int) -> list[int]:
    """DRAM "devices" are just separate regions. Where GPUs are too few, devices share them."""
    gpus = len(host.gpus)
    if seg != "vram" or not gpus:
        return list(range(count))
    if first is None:
        first = preferred_first if preferred_first + count <= gpus else 0
    elif first >= gpus:
        raise UsageError(f"--{host.role}-device {first}: the {host.role} has {gpus} GPU(s), numbered from 0")
    return [(first + index) % gpus for index in range(count)]
