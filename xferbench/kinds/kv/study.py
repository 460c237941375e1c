"""Measures each plan as a sweep's point, beside the same bytes in one piece."""

from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from xferbench.errors import UsageError
from xferbench.kinds.kv.options import KvOptions
from xferbench.kinds.kv.plan import KvPlan
from xferbench.kinds.kv.planner import read_plans
from xferbench.kinds.kv.point import KvPoint
from xferbench.measure.initiator import run_study
from xferbench.measure.statistics import unless_beaten
from xferbench.results.kinds import Invocation
from xferbench.results.model import Result, SweepPoint
from xferbench.sweep.bounds import MAX_BATCH
from xferbench.sweep.case import Case
from xferbench.sweep.routes import Hosts
from xferbench.sweep.study import Study


@dataclass(frozen=True, kw_only=True)
class KvCase(Case):
    plan: KvPlan

    def blank_point(self) -> KvPoint:
        planned = {
            name: value for name, value in structs.asdict(self.plan).items() if name in KvPoint.__struct_fields__
        }
        return KvPoint(**planned | self.point_fields())

    def reference(self) -> Case:
        return replace(self, block_bytes=self.block_bytes * self.batch, batch=1, layout="contiguous")

    def complete(self, point: SweepPoint) -> None:
        assert isinstance(point, KvPoint)
        # Several device pairs are ranks that each move their own part of the same requests.
        point.ms_per_request = 1e3 * point.seconds * len(self.flows) / point.transfers / point.requests

    def add_reference(self, point: SweepPoint, reference: SweepPoint) -> None:
        assert isinstance(point, KvPoint)
        point.one_piece_gb_s = unless_beaten(reference.bandwidth_gb_s, point.bandwidth_gb_s)
        point.one_piece_path = reference.path
        if reference.status == "skipped":
            point.warnings.append(f"not measured in one piece: {reference.reason}")


class KvStudy(Study):
    kind = "kv"
    size_advice = "lower --tokens or --requests, raise --tp or --pp, or only compute with --plan"

    def __init__(self, options: KvOptions, plans: list[KvPlan]) -> None:
        if (batch := max(plan.batch for plan in plans)) > MAX_BATCH:
            raise UsageError(
                f"a transfer of {batch} blocks is over the limit of {MAX_BATCH}; raise --page-size, {self.size_advice}"
            )
        super().__init__(options)
        self._plans = plans

    def cases(self, hosts: Hosts) -> list[KvCase]:
        shapes = [{"plan": plan, "block_bytes": plan.block_bytes, "batch": plan.batch} for plan in self._plans]
        return self.combine(KvCase, shapes, hosts)


def run(options: KvOptions, invocation: Invocation) -> Result[Any]:
    return run_study(KvStudy(options, read_plans(options, invocation.observer.warn)), invocation)
