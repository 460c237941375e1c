"""Expands options into cases, by combining every listed transfer setting with every shape that a kind gives."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from xferbench import backends
from xferbench.backends.contract import Backend
from xferbench.backends.options import BackendOptions
from xferbench.errors import Unavailable, UsageError
from xferbench.sweep.bounds import MAX_POINTS
from xferbench.sweep.case import Case, Flow, Pool, Schedule
from xferbench.sweep.options import FlowOptions, ModelOptions, PairOptions, Sweep
from xferbench.sweep.routes import Hosts, candidates, routes_of
from xferbench.system.facts import Host
from xferbench.units import MIB

CaseFields = dict[str, Any]
C = TypeVar("C", bound=Case)

_MIN_POOL_BYTES = 128 * MIB
_MAX_POOL_BYTES = 384 * MIB  # per thread, so that the initiator, which maps two pools, stays under 1 GiB


class Study(ABC):
    """Defines what a run measures. Each kind subclasses it, sets `kind`, and implements `cases`, usually with
    `combine`.
    """

    kind = "sweep"
    # These end the error messages for too little memory, and for a target that does not answer.
    size_advice = "lower the block size, the batch size or --total-buffer-size"
    unreachable_advice = "start `xferbench target` there, and check the address and any firewall"
    prefers_vram = True  # with no memory type given, measure only the pair with the most VRAM, not all pairs

    def __init__(self, options: PairOptions) -> None:
        self.options = options
        self._devices = options if isinstance(options, FlowOptions) else FlowOptions()
        self._model = options if isinstance(options, ModelOptions) else ModelOptions()

    @abstractmethod
    def cases(self, hosts: Hosts) -> Sequence[Case]: ...

    def command(self, target: str | None) -> list[str]:
        """Returns a command line that repeats the run."""
        return ["xferbench", self.kind, *(["--target", target] if target else []), *self.options.arguments()]

    def option_texts(self) -> dict[str, list[str]]:
        """Returns the options of `command` as text, for storing in the result."""
        return self.options.texts()

    def unused_options(self, cases: Sequence[Case]) -> dict[str, str]:
        """Returns the options that were given but affect none of `cases`, each with what it is meant for."""
        near_vram, far_vram = (any(case.segs[side] == "vram" for case in cases) for side in (0, 1))
        options, purposes = self.options, {}
        if all(case.cache != "hot" for case in cases):
            purposes["hot_slots"] = "--cache hot"
        if not near_vram:
            purposes["initiator_device"] = "--initiator-seg-type vram"
        if not far_vram:
            purposes["target_device"] = "--target-seg-type vram"
        if not (near_vram or far_vram):
            purposes["vram_allocator"] = "VRAM"
        if not options.needs_target:
            purposes["target_cpus"] = "a backend that has a target"
            if "vram" in options.target_seg_type:
                purposes["target_seg_type"] = "a backend that has a target"
        return {name: purposes[name] for name in options.changed() if name in purposes}

    def combine(
        self, case_type: type[C], shapes: Sequence[CaseFields], hosts: Hosts, traffics: Sequence[str] = ("stream",)
    ) -> list[C]:
        """Returns a case for each combination of options in each shape. A shape sets `block_bytes` and any other
        fields.
        """
        all_cases = (
            case_type(**fields | shape) for fields in self._option_combinations(hosts, traffics) for shape in shapes
        )
        cases = list(itertools.islice(all_cases, MAX_POINTS + 1))
        if len(cases) > MAX_POINTS:
            raise UsageError(f"the sweep has more than {MAX_POINTS} points; shorten its lists")
        return cases

    def shared_fields(self, segs: tuple[str, str], threads: int, hosts: Hosts) -> CaseFields:
        """Returns the case fields that do not vary with the shape, such as the memory types, pool and schedule."""
        options, cache_bytes = self.options, _cache_bytes(segs, threads, hosts)
        # Source and destination both rotate, so the working set is twice the pool.
        pool_bytes = options.total_buffer_size or min(max(_MIN_POOL_BYTES, 2 * cache_bytes), _MAX_POOL_BYTES * threads)
        return {
            "initiator_seg": segs[0],
            "target_seg": segs[1],
            "threads": threads,
            "device_counts": (self._devices.num_initiator_dev, self._devices.num_target_dev),
            "cache_bytes": cache_bytes,
            "pool": Pool(pool_bytes, bool(options.total_buffer_size), options.hot_slots),
            "seed": options.seed,
            "renew": options.renew,
            "vram_allocator": options.vram_allocator,
            "schedule": Schedule(options.measure_time, options.duration, options.num_iter, options.warmup_iter),
            "wants_reference": not options.no_ceiling,
            "link_gbit_s": options.link_gbit_s,
        }

    def _option_combinations(self, hosts: Hosts, traffics: Sequence[str]) -> Iterator[CaseFields]:
        options = self.options
        for backend in options.backend:
            for segs in self._seg_pairs(backend, hosts):
                flows, engines = self._flows(segs, hosts), self._engines(backend, segs, hosts)
                scheme = self._devices.scheme if len(flows) > 1 else None
                for traffic, threads in itertools.product(traffics, options.num_threads):
                    shared = self.shared_fields(segs, threads, hosts)
                    shared.update(backend=backend, flows=flows, scheme=scheme, traffic=traffic)
                    if backend != backends.AUTO and (most := backends.get(backend).most_blocks(options)):
                        shared["pool"] = replace(shared["pool"], most_blocks=most)
                    lists: dict[str, Sequence[Any]] = {
                        "op": options.op_type if traffic == "stream" else ("write",),
                        "beside_workload": self._model.beside or (None,),
                        "engine": engines,
                        "max_sms": self._model.max_sms or (None,),
                        "depth": (1,) if traffic == "ping-pong" else options.pipeline_depth,
                        "layout": options.layout,
                        "cache": options.cache,
                    }
                    for values in itertools.product(*lists.values()):
                        yield shared | dict(zip(lists, values, strict=True))

    def devices(
        self, segs: tuple[str, str], hosts: Hosts, initiators: int, targets: int
    ) -> tuple[list[int], list[int]]:
        """Returns the indices of `initiators` devices on the initiator, and of `targets` devices on the target."""
        devices = self._devices
        near = _devices(hosts[0], segs[0], devices.initiator_device, initiators, preferred_first=0)
        after_initiators = (near[-1] + 1) % max(len(hosts[1].gpus), 1) if segs[0] == "vram" else initiators
        # Between machines GPU k is paired with GPU k, as any other pair would cross network rails.
        first = after_initiators if hosts[0].machine == hosts[1].machine else near[0]
        far = _devices(hosts[1], segs[1], devices.target_device, targets, preferred_first=first)
        return near, far

    def _flows(self, segs: tuple[str, str], hosts: Hosts) -> tuple[Flow, ...]:
        initiators, targets = self._devices.num_initiator_dev, self._devices.num_target_dev
        near, far = self.devices(segs, hosts, initiators, targets)
        count = max(initiators, targets)
        return tuple(Flow(near[index * initiators // count], far[index * targets // count]) for index in range(count))

    def _seg_pairs(self, backend: str, hosts: Hosts) -> list[tuple[str, str]]:
        options = self.options
        own_seg = None if backend == backends.AUTO else backends.get(backend).own_target_seg
        is_default = not (options.initiator_seg_type or options.target_seg_type)
        default = ("dram", "vram") if is_default and all(host.gpus for host in hosts) else ("dram",)
        far = (own_seg,) if own_seg else options.target_seg_type or default
        pairs = list(itertools.product(options.initiator_seg_type or default, far))
        if not is_default:
            return pairs
        # The user named no memory types, so leave out those that this backend cannot serve.
        pairs = [segs for segs in pairs if self._likely_backend(backend, segs, hosts)] or pairs[:1]
        if self._model.beside or self._model.max_sms:
            pairs = [segs for segs in pairs if "vram" in segs] or pairs
        return [max(pairs, key=lambda segs: segs.count("vram"))] if self.prefers_vram else pairs

    def _likely_backend(self, backend: str, segs: tuple[str, str], hosts: Hosts) -> Backend | None:
        options, allocator = self.options.part(BackendOptions), self.options.vram_allocator
        routes = routes_of(self._flows(segs, hosts), segs, "stream", hosts, options, allocator)
        try:
            return candidates(backend, routes)[0]
        except Unavailable:
            return None

    def _engines(self, backend: str, segs: tuple[str, str], hosts: Hosts) -> list[str | None]:
        """Returns the requested engines that this backend has. None stands for the automatic choice."""
        likely = self._likely_backend(backend, segs, hosts)
        wanted = [None if engine == backends.AUTO else engine for engine in self.options.engine]
        if likely is None or (not likely.engines and backend != backends.AUTO):
            return [None]
        return [engine for engine in wanted if engine is None or engine in likely.engines] or wanted[:1]


class SweepStudy(Study):
    options: Sweep
    prefers_vram = False

    def command(self, target: str | None) -> list[str]:
        start = ["run"] if target is None else ["initiator", "--target", target]
        return ["xferbench", *start, *self.options.arguments()]

    def cases(self, hosts: Hosts) -> list[Case]:
        sweep = self.options
        common = {"is_default_size": not (sweep.block_size or sweep.max_block_size)}
        sizes = itertools.islice(itertools.product(sweep.batch_sizes(), sweep.block_sizes()), MAX_POINTS + 1)
        shapes = [common | {"batch": batch, "block_bytes": block_bytes} for batch, block_bytes in sizes]
        return self.combine(Case, shapes, hosts, sweep.traffic)


def _cache_bytes(segs: tuple[str, str], threads: int, hosts: Hosts) -> int:
    """Returns the size of the largest working set that either side's cache could hold."""
    sizes = [0]
    for host, seg in zip(hosts, segs, strict=True):
        if seg == "vram":  # a GPU's L2 is not LRU, and keeps part of a working set several times its size
            sizes += [2 * gpu.l2_bytes for gpu in host.gpus]
        else:
            sizes.append(max(host.cache_bytes.values(), default=0) * min(threads, host.last_level_caches))
    return max(sizes)


def _devices(host: Host, seg: str, first: int | None, count: int, preferred_first: int) -> list[int]:
    """Returns `count` device indices. For DRAM they only number the regions, and GPUs repeat if there are too few."""
    gpus = len(host.gpus)
    if seg != "vram" or not gpus:
        return list(range(count))
    if first is None:
        first = preferred_first if preferred_first + count <= gpus else 0
    elif first >= gpus:
        raise UsageError(f"--{host.role}-device {first}: the {host.role} has {gpus} GPU(s), numbered from 0")
    return [(first + index) % gpus for index in range(count)]
