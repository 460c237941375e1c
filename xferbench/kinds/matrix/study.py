"""Builds the cases of `xferbench matrix`, for device pairs, for patterns of all GPUs, or for a traffic matrix."""

import hashlib
import itertools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from xferbench.errors import Unavailable, UsageError
from xferbench.kinds.matrix.options import HOST_PATTERNS, MatrixOptions
from xferbench.kinds.matrix.point import MatrixPoint, PairTraffic
from xferbench.kinds.matrix.traffic_file import TrafficMatrix, read_traffic
from xferbench.measure.initiator import run_study
from xferbench.present.text import printable
from xferbench.results.kinds import Invocation
from xferbench.results.model import Result, SweepPoint
from xferbench.sweep.area import MAX_DESCRIPTORS, Lane
from xferbench.sweep.case import Case, Flow, Pool, lay_out
from xferbench.sweep.routes import Hosts
from xferbench.sweep.study import Study
from xferbench.system.facts import Host
from xferbench.units import MIB

_MAX_DRAM_DEVICES = 1024  # a target accepts no more; flows that share a device number still have their own memory
_PAIR_BLOCK_BYTES = 64 * MIB


def run(options: MatrixOptions, invocation: Invocation) -> Result[Any]:
    if options.matrix_file is None:
        return run_study(PairsStudy(options), invocation)
    path = Path(options.matrix_file)
    traffic = read_traffic(path, invocation.observer.warn)
    return run_study(TrafficStudy(options, traffic, printable(path.name)), invocation)


class PairsStudy(Study):
    """Measures every pair of an initiator's and a target's device, one at a time or in the sets of a pattern."""

    options: MatrixOptions
    kind = "matrix"

    def cases(self, hosts: Hosts) -> list[Case]:
        return [
            case
            for pattern in self.options.pattern
            for case in PairsStudy(_options_for(pattern, self.options))._cases_of(pattern, hosts)
        ]

    def _cases_of(self, pattern: str, hosts: Hosts) -> list[Case]:
        options = self.options
        sizes = itertools.product(options.batch_size or (1,), options.block_size or (_PAIR_BLOCK_BYTES,))
        shapes = [{"batch": batch, "block_bytes": block_bytes, "pattern": pattern} for batch, block_bytes in sizes]
        of_one_pair = self.combine(_PatternCase, shapes, hosts, options.traffic)
        cases: list[Case] = []
        # A pair's cases follow each other, so that they share its regions.
        for _, members in itertools.groupby(of_one_pair, key=lambda case: case.connection_key):
            group = list(members)
            if pattern == "pairs":
                sets = self._pairs(group[0].segs, hosts)
            else:
                sets = _flow_sets(pattern, hosts, options.devices)
            cases += [replace(case, flows=flows) for flows in sets for case in group]
        return cases

    def _pairs(self, segs: tuple[str, str], hosts: Hosts) -> list[tuple[Flow, ...]]:
        sides = (self._device_numbers(host, seg, "vram" in segs) for host, seg in zip(hosts, segs, strict=True))
        return [(Flow(*pair),) for pair in itertools.product(*sides)]

    def _device_numbers(self, host: Host, seg: str, beside_vram: bool) -> range:
        if seg == "vram":
            return _gpu_numbers(host, self.options.devices)
        return range(1 if beside_vram or seg != "dram" else self.options.devices or 2)


@dataclass(frozen=True, kw_only=True)
class _PatternCase(Case):
    pattern: str = "pairs"

    def blank_point(self) -> MatrixPoint:
        return MatrixPoint(**self.point_fields(), pattern=self.pattern)


def _options_for(pattern: str, options: MatrixOptions) -> MatrixOptions:
    """Returns the options with the memory types and operation of `pattern`. The GPUs are always the initiators."""
    if pattern == "pairs":
        return options
    options = replace(options, pattern=("pairs",), initiator_seg_type=("vram",), target_seg_type=("vram",))
    if pattern in HOST_PATTERNS:
        return replace(options, target_seg_type=("dram",), op_type=(HOST_PATTERNS[pattern],))
    return options


def _gpu_numbers(host: Host, devices: int | None) -> range:
    if 0 < len(host.gpus) < (devices or 0):
        raise UsageError(f"--devices {devices}: the {host.role} has {len(host.gpus)} GPU(s)")
    return range((devices or len(host.gpus)) if host.gpus else 1)


def _flow_sets(pattern: str, hosts: Hosts, devices: int | None) -> list[tuple[Flow, ...]]:
    """Returns the pattern's sets of flows. The flows of a set run at once, and give one point."""
    for host in hosts[: 1 if pattern in HOST_PATTERNS else 2]:
        if not host.gpus:
            raise Unavailable(f"--pattern {pattern} needs GPUs, and the {host.role} has none", "use --pattern pairs")
    initiator_gpus = _gpu_numbers(hosts[0], devices)
    if pattern in HOST_PATTERNS:
        return [tuple(Flow(gpu, gpu) for gpu in initiator_gpus)]
    target_gpus = _gpu_numbers(hosts[1], devices)
    is_remote = hosts[0].machine != hosts[1].machine
    flows = [Flow(first, second) for first in initiator_gpus for second in target_gpus if is_remote or first != second]
    if not flows:
        raise Unavailable(f"--pattern {pattern} needs two GPUs or more", "use --pattern pairs")
    if pattern == "all-to-one":
        sets = [tuple(flow for flow in flows if flow.target_device == gpu) for gpu in target_gpus]
    else:
        sets = [tuple(flow for flow in flows if flow.initiator_device == gpu) for gpu in initiator_gpus]
    return list(filter(None, sets))


class TrafficStudy(Study):
    """Measures a traffic matrix by running one flow for each cell, all at once."""

    kind = "matrix"
    size_advice = "lower the matrix's cells"

    def __init__(self, options: MatrixOptions, matrix: TrafficMatrix, name: str) -> None:
        super().__init__(options)
        self._shape = {"matrix": matrix, "name": name, "block_bytes": matrix.total_bytes}

    def cases(self, hosts: Hosts) -> list[Case]:
        cases = self.combine(_TrafficCase, [self._shape | {"cpus": len(hosts[0].cpus)}], hosts)
        return [replace(case, flows=case.flows_on(hosts)) for case in cases]


@dataclass(frozen=True, kw_only=True)
class _TrafficCase(Case):
    matrix: TrafficMatrix
    name: str  # the name of the matrix file
    cpus: int  # the number of CPUs that the initiator may use

    @property
    def ranks(self) -> list[tuple[int, int]]:
        """Returns each flow's initiator rank and target rank. The sender initiates a write, and the receiver a read."""
        ends = [(cell.sender, cell.receiver) for cell in self.matrix.cells]
        return ends if self.op == "write" else [(receiver, sender) for sender, receiver in ends]

    def flows_on(self, hosts: Hosts) -> tuple[Flow, ...]:
        """Returns a flow for each cell. If a host has fewer GPUs than there are ranks, ranks share them."""
        initiator_devices, target_devices = (
            len(host.gpus) if seg == "vram" and host.gpus else min(self.matrix.ranks, _MAX_DRAM_DEVICES)
            for host, seg in zip(hosts, self.segs, strict=True)
        )
        return tuple(
            Flow(initiator % initiator_devices, target % target_devices, cell.size_bytes)
            for (initiator, target), cell in zip(self.ranks, self.matrix.cells, strict=True)
        )

    def lanes(self) -> list[Lane]:
        """Divides one buffer pool among the flows by their sizes, as a pool for each flow would take gigabytes."""
        slots = lay_out(replace(self, flows=(Flow(0, 0),)))[0].area.slots
        if self.cache == "cold" and self.initiator_seg == "vram" and not self.pool.is_limit:
            slots *= len({flow.initiator_device for flow in self.flows})  # each GPU has a cache of its own
        slots = min(slots, MAX_DESCRIPTORS // len(self.flows))
        return lay_out(replace(self, cache="hot", pool=Pool(hot_slots=slots)))

    def blank_point(self) -> MatrixPoint:
        cells = [(cell.sender, cell.receiver, cell.size_bytes) for cell in self.matrix.cells]
        digest = hashlib.sha256(repr(cells).encode()).hexdigest()[:16]
        return MatrixPoint(**self.point_fields(), matrix_file=self.name, matrix_digest=digest, ranks=self.matrix.ranks)

    def complete(self, point: SweepPoint) -> None:
        assert isinstance(point, MatrixPoint)
        assert point.bandwidth_gb_s is not None
        point.transfers //= len(self.flows)  # counts rounds, so that bytes = transfers * block_bytes holds here too
        point.ms_per_round = 1e3 * point.seconds / point.transfers
        point.latency_us = None  # percentiles over transfers of different sizes would say nothing
        parts = [(share.bytes, share.bandwidth_gb_s, share.active_gb_s) for share in point.shares]
        point.pairs = [
            PairTraffic(
                sender=cell.sender,
                receiver=cell.receiver,
                block_bytes=cell.size_bytes,
                bytes=moved_bytes,
                bandwidth_gb_s=part_gb_s,
                active_gb_s=active_gb_s or part_gb_s,
            )
            for cell, (moved_bytes, part_gb_s, active_gb_s) in zip(
                self.matrix.cells, parts or [(point.bytes, point.bandwidth_gb_s, None)], strict=True
            )
        ]
        point.shared_gpu |= self._ranks_share_a_gpu()
        if (threads := len(self.flows) * self.threads) > self.cpus > 0:
            point.warnings.append(f"{threads} threads take turns on {self.cpus} CPU(s), so not all move data at once")

    def _ranks_share_a_gpu(self) -> bool:
        ranks = zip(*self.ranks, strict=True)
        devices = zip(*((flow.initiator_device, flow.target_device) for flow in self.flows), strict=True)
        sides = zip(self.segs, ranks, devices, strict=True)
        return any(seg == "vram" and len(set(gpus)) < len(set(users)) for seg, users, gpus in sides)
