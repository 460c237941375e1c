"""The two studies of `xferbench matrix`."""

import hashlib
import itertools
from dataclasses import replace
from pathlib import Path

from xferbench.errors import UsageError
from xferbench.kinds.device_study import DeviceStudy
from xferbench.kinds.matrix.options import MatrixOptions
from xferbench.kinds.matrix.point import MatrixPoint, PairTraffic
from xferbench.kinds.matrix.traffic_file import Traffic, read_traffic
from xferbench.present.text import printable
from xferbench.results.model import SweepPoint
from xferbench.sweep.area import MAX_DESCRIPTORS
from xferbench.sweep.case import Case, Flow, Lane, Pool, lay_out
from xferbench.sweep.study import Hosts, Study
from xferbench.system.facts import Host
from xferbench.units import MIB

_MAX_DRAM_DEVICES = 1024  # what a target accepts; each flow has its own memory anyway

_PAIR_BLOCK_BYTES = 64 * MIB


def make_study(options: MatrixOptions) -> Study:
    if options.matrix_file is None:
        return PairsStudy(options)
    path = Path(options.matrix_file)
    return TrafficStudy(options, read_traffic(path), printable(path.name))


class PairsStudy(DeviceStudy):
    """Every pair of an initiator's and a target's device, one at a time."""

    kind = "matrix"

    def __init__(self, options: MatrixOptions) -> None:
        super().__init__(replace(options, block_size=options.block_size or (_PAIR_BLOCK_BYTES,)), options)
        self._devices = options.devices

    def cases(self, hosts: Hosts) -> list[Case]:
        cases: list[Case] = []
        # A pair's cases follow each other, so that they share its regions.
        for _, members in itertools.groupby(super().cases(hosts), key=lambda case: case.connection_key):
            group = list(members)
            segs = (group[0].initiator_seg, group[0].target_seg)
            near, far = (self._numbers(host, seg, "vram" in segs) for host, seg in zip(hosts, segs, strict=True))
            cases += [replace(case, flows=(Flow(*pair),)) for pair in itertools.product(near, far) for case in group]
        return cases

    def _numbers(self, host: Host, seg: str, beside_vram: bool) -> range:
        gpus = len(host.gpus)
        if seg != "vram":
            return range(1 if beside_vram or seg != "dram" else self._devices or 2)
        if 0 < gpus < (self._devices or 0):
            raise UsageError(f"--devices {self._devices}: the {host.role} has {gpus} GPU(s)")
        return range((self._devices or gpus) if gpus else 1)

    def blank_point(self, case: Case) -> MatrixPoint:
        return MatrixPoint(**case.point_fields(), renew=self.sweep.renew)


class TrafficStudy(DeviceStudy):
    """Every cell of a matrix as a flow, all at once. A write starts at the sender, and a read at the receiver."""

    kind = "matrix"
    size_advice = "lower the matrix's cells"

    def __init__(self, options: MatrixOptions, traffic: Traffic, name: str) -> None:
        super().__init__(replace(options, matrix_file=None, block_size=(traffic.total_bytes,)), options)
        self._traffic, self._name = traffic, name
        self._cpus = 0

    def cases(self, hosts: Hosts) -> list[Case]:
        self._cpus = len(hosts[0].cpus)
        return [replace(case, flows=self._flows(case, hosts)) for case in super().cases(hosts)]

    def _flows(self, case: Case, hosts: Hosts) -> tuple[Flow, ...]:
        """Where GPUs are too few, ranks share them."""
        near, far = (
            (seg == "vram" and len(host.gpus)) or min(self._traffic.ranks, _MAX_DRAM_DEVICES)
            for host, seg in zip(hosts, (case.initiator_seg, case.target_seg), strict=True)
        )
        return tuple(
            Flow(initiator % near, target % far, cell.size_bytes)
            for (initiator, target), cell in zip(self._ranks(case), self._traffic.cells, strict=True)
        )

    def _ranks(self, case: Case) -> list[tuple[int, int]]:
        """Each flow's initiating rank, and its other one."""
        ends = [(cell.sender, cell.receiver) for cell in self._traffic.cells]
        return ends if case.op == "write" else [(receiver, sender) for sender, receiver in ends]

    def lanes(self, case: Case, hosts: Hosts) -> list[Lane]:
        """The flows share one pool, in proportion: a pool each would take gigabytes for a small matrix."""
        slots = super().lanes(replace(case, flows=(Flow(0, 0),)), hosts)[0].area.slots
        if case.cache == "cold" and case.initiator_seg == "vram" and not self.sweep.total_buffer_size:
            slots *= len({flow.initiator_device for flow in case.flows})  # each GPU has a cache of its own
        slots = min(slots, MAX_DESCRIPTORS // len(case.flows))
        return lay_out(replace(case, cache="hot"), Pool(0, is_limit=False, hot_slots=slots), self.sweep.seed)

    def blank_point(self, case: Case) -> MatrixPoint:
        cells = [(cell.sender, cell.receiver, cell.size_bytes) for cell in self._traffic.cells]
        return MatrixPoint(
            **case.point_fields(),
            renew=self.sweep.renew,
            matrix_file=self._name,
            matrix_digest=hashlib.sha256(repr(cells).encode()).hexdigest()[:16],
            ranks=self._traffic.ranks,
        )

    def complete(self, point: SweepPoint, case: Case) -> None:
        assert isinstance(point, MatrixPoint)
        assert point.bandwidth_gb_s is not None
        point.transfers //= len(case.flows)  # rounds, so that bytes = transfers * block_bytes holds here too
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
                self._traffic.cells, parts or [(point.bytes, point.bandwidth_gb_s, None)], strict=True
            )
        ]
        point.shared_gpu |= self._ranks_share_a_gpu(case)
        if (threads := len(case.flows) * case.threads) > self._cpus > 0:
            point.warnings.append(f"{threads} threads take turns on {self._cpus} CPU(s), so not all move data at once")

    def _ranks_share_a_gpu(self, case: Case) -> bool:
        places = [
            {(ranks[0], flow.initiator_device) for ranks, flow in zip(self._ranks(case), case.flows, strict=True)},
            {(ranks[1], flow.target_device) for ranks, flow in zip(self._ranks(case), case.flows, strict=True)},
        ]
        return any(len({device for _, device in side}) < len(side) for side in places)
