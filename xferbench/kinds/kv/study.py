"""Measures each plan as a sweep's point, beside the same bytes in one piece."""

from dataclasses import dataclass, replace

from msgspec import structs

from xferbench.errors import UsageError
from xferbench.kinds.device_study import DeviceStudy
from xferbench.kinds.kv.options import KvOptions
from xferbench.kinds.kv.plan import Plan
from xferbench.kinds.kv.point import KvPoint
from xferbench.measure.statistics import unless_beaten
from xferbench.results.model import SweepPoint
from xferbench.sweep.bounds import MAX_BATCH, MAX_POINTS
from xferbench.sweep.case import Case
from xferbench.sweep.study import Hosts


@dataclass(frozen=True, kw_only=True)
class _KvCase(Case):
    plan: Plan


class KvStudy(DeviceStudy):
    kind = "kv"
    size_advice = "lower --tokens or --requests, raise --tp or --pp, or only compute with --plan"

    def __init__(self, options: KvOptions, plans: list[Plan]) -> None:
        if (batch := max(plan.batch for plan in plans)) > MAX_BATCH:
            raise UsageError(
                f"a transfer of {batch} blocks is over the limit of {MAX_BATCH}; raise --page-size, {self.size_advice}"
            )
        # With one block size, the sweep gives one case for each way of moving a plan.
        super().__init__(replace(options, block_size=(1,)), options)
        self._plans = plans

    def cases(self, hosts: Hosts) -> list[Case]:
        ways = super().cases(hosts)
        if len(ways) * len(self._plans) > MAX_POINTS:
            raise UsageError(f"the sweep has more than {MAX_POINTS} points; shorten its lists")
        return [
            replace(_KvCase(**vars(way), plan=plan), block_bytes=plan.block_bytes, batch=plan.batch)
            for way in ways
            for plan in self._plans
        ]

    def blank_point(self, case: Case) -> KvPoint:
        assert isinstance(case, _KvCase)
        planned = {
            name: value for name, value in structs.asdict(case.plan).items() if name in KvPoint.__struct_fields__
        }
        return KvPoint(**planned | case.point_fields(), renew=self.sweep.renew)

    def complete(self, point: SweepPoint, case: Case) -> None:
        assert isinstance(point, KvPoint)
        # Several device pairs are ranks that each move their own part of the same requests.
        point.ms_per_request = 1e3 * point.seconds * len(case.flows) / point.transfers / point.requests

    def reference(self, case: Case) -> Case:
        return replace(case, block_bytes=case.block_bytes * case.batch, batch=1, layout="contiguous")

    def add_reference(self, point: SweepPoint, reference: SweepPoint) -> None:
        assert isinstance(point, KvPoint)
        point.one_piece_gb_s = unless_beaten(reference.bandwidth_gb_s, point.bandwidth_gb_s)
        point.one_piece_path = reference.path
        if reference.status == "skipped":
            point.warnings.append(f"not measured in one piece: {reference.reason}")
