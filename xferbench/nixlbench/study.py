"""Turns the rows of the table into the sweep's cases, for one initiator and one target."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from msgspec import Struct

from xferbench.backends import AUTO
from xferbench.nixlbench.plan import Plan, ProcessPair
from xferbench.results.model import Share, SweepPoint
from xferbench.results.nixlbench_table import as_sweep_options
from xferbench.results.yardsticks import capacity_gb_s
from xferbench.sweep.case import Case, Flow, Pool
from xferbench.sweep.options import Sweep
from xferbench.sweep.routes import Hosts
from xferbench.sweep.study import CaseFields, Study
from xferbench.units import gb_per_s


class Figures(Struct):
    """The totals that one initiator and target pair measured for one row of the table."""

    flow: Flow
    transfers: int
    bytes: int
    seconds: float
    capacity_gb_s: float | None  # the pair's reference copy, or its limit across a network
    shared_gpu: bool

    @property
    def gb_s(self) -> float:
        return gb_per_s(self.bytes, self.seconds)


Exchange = Callable[[str, Figures | None], list[Figures]]
"""A barrier: it waits until every pair has called it with that name, and returns all pairs' figures in pair order."""


@dataclass(frozen=True, kw_only=True)
class _RowCase(Case):
    exchange: Exchange

    def agree_on_seconds(self, seconds: float) -> float:
        own = Figures(self.flows[0], 0, 0, seconds, None, False)
        return max(pair.seconds for pair in self.exchange(f"a part of {self.block_bytes} x {self.batch}", own))

    def before_timing(self) -> None:
        self.exchange(f"the start of {self.block_bytes} x {self.batch}", None)

    def complete(self, point: SweepPoint) -> None:
        capacity = capacity_gb_s(point)
        own = Figures(self.flows[0], point.transfers, point.bytes, point.seconds, capacity, point.shared_gpu)
        if len(pairs := self.exchange(f"the end of {self.block_bytes} x {self.batch}", own)) > 1:
            _add_up(point, pairs)


class PairStudy(Study):
    options: Sweep

    def __init__(self, plan: Plan, pair: ProcessPair, sweep: Sweep, exchange: Exchange | None) -> None:
        """`exchange` is None if the run has no other pair."""
        super().__init__(sweep)
        self._plan, self._pair, self._exchange = plan, pair, exchange
        self.figures: list[Figures] = []  # every pair's figures for the latest row

    def command(self, target: str | None) -> list[str]:
        return self._plan.command()

    def option_texts(self) -> dict[str, list[str]]:
        return as_sweep_options({name: [text] for name, text in self._plan.flag_texts().items()})

    def cases(self, hosts: Hosts) -> list[Case]:
        sweep, plan = self.options, self._plan
        segs = sweep.initiator_seg_type[0], "file" if plan.is_storage else sweep.target_seg_type[0]
        threads = sweep.num_threads[0]
        shared: CaseFields = self.shared_fields(segs, threads, hosts) | {
            "backend": plan.backend,
            "engine": None if sweep.engine == (AUTO,) else sweep.engine[0],
            "op": sweep.op_type[0],
            "flows": self._flows(segs, hosts),
            "scheme": sweep.scheme if plan.device_pairs > 1 and not plan.is_storage else None,
            "layout": sweep.layout[0],
            "cache": "hot",
            "times_requests": True,
            "vram_allocator": "fabric-or-vmm" if plan.flags.enable_vmm else "plain",
            "depth": sweep.pipeline_depth[0],
            "exchange": self._exchange_and_keep,
            "seed": sweep.seed + self._pair.number * threads,  # so that another pair's data does not pass the check
        }
        cases: list[Case] = []
        for block_bytes, batch in plan.rows():
            timed, warm_up = plan.iterations(block_bytes)
            schedule = replace(shared["schedule"], timed_count=timed * threads, warm_up_count=warm_up * threads)
            row: CaseFields = {"pool": Pool(hot_slots=plan.slots(block_bytes, batch)), "schedule": schedule}
            cases.append(_RowCase(**shared | row, block_bytes=block_bytes, batch=batch))
        return cases

    def _flows(self, segs: tuple[str, str], hosts: Hosts) -> tuple[Flow, ...]:
        """Returns the device pairs that this process drives. Device k is GPU k, wrapping round if GPUs are too few."""
        flags, count = self._plan.flags, self._plan.device_pairs
        if self._plan.is_storage:
            return (Flow(0, 0),)
        sides = zip(segs, (flags.num_initiator_dev, flags.num_target_dev), hosts, strict=True)
        ends = [
            [number * devices // count % ((seg == "vram" and len(host.gpus)) or count) for number in range(count)]
            for seg, devices, host in sides
        ]
        flows = tuple(map(Flow, *ends))
        return flows if flags.mode == "MG" else (flows[self._pair.number],)

    def _exchange_and_keep(self, name: str, figures: Figures | None) -> list[Figures]:
        self.figures = self._exchange(name, figures) if self._exchange else list(filter(None, [figures]))
        return self.figures


def total_capacity_gb_s(pairs: list[Figures]) -> float | None:
    """Returns the sum of the pairs' capacities, or None if one of them is not known."""
    known_gb_s = [pair.capacity_gb_s for pair in pairs if pair.capacity_gb_s]
    return sum(known_gb_s) if len(known_gb_s) == len(pairs) else None


def _add_up(point: SweepPoint, pairs: list[Figures]) -> None:
    """Make the point stand for all pairs. They started together, so the slowest one's time is that of the whole."""
    point.transfers, point.bytes = sum(pair.transfers for pair in pairs), sum(pair.bytes for pair in pairs)
    point.seconds = max(pair.seconds for pair in pairs)
    point.bandwidth_gb_s = point.worst_window_gb_s = gb_per_s(point.bytes, point.seconds)
    point.repeats_gb_s = [point.bandwidth_gb_s]
    point.ceiling_gb_s = None if point.crosses_network else total_capacity_gb_s(pairs)
    point.limit_gb_s = point.limit_path = point.limit_kind = None  # which links the pairs share is not known
    point.shared_gpu = any(pair.shared_gpu for pair in pairs)
    point.shares = [
        Share(
            op=point.op,
            initiator_device=pair.flow.initiator_device,
            target_device=pair.flow.target_device,
            bytes=pair.bytes,
            bandwidth_gb_s=gb_per_s(pair.bytes, point.seconds),
        )
        for pair in pairs
    ]
