"""Groups the cases, and finds the errors that can be found before anything is allocated."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from xferbench.backends.contract import Backend, Route
from xferbench.backends.options import BackendOptions
from xferbench.errors import Unavailable, UsageError
from xferbench.measure.messages import Capacity
from xferbench.results.model import SweepPoint
from xferbench.sweep.case import Case
from xferbench.sweep.routes import Hosts, candidates, routes_of
from xferbench.units import format_size


@dataclass
class CaseGroup:
    """Consecutive cases that are measured over the same memory regions and backend connections."""

    cases: dict[int, Case]  # keyed by the index of the case's point in the result
    routes: list[Route]
    region_bytes: Counter[int] = field(default_factory=Counter)  # each connection's region size
    candidates: list[Backend] = field(default_factory=list)  # the backends to try, best first
    unavailable: Unavailable | None = None  # why no backend can run these cases
    passed_over: dict[str, Unavailable] = field(default_factory=dict)  # why each backend that was tried did not connect

    @property
    def first(self) -> Case:
        return next(iter(self.cases.values()))

    def blank_point(self, case: Case) -> SweepPoint:
        near = {route.initiator.gpu.uuid for route in self.routes if route.initiator.gpu}
        far = {route.target.gpu.uuid for route in self.routes if route.target.gpu}
        too_few_gpus = 0 < len(near) < case.device_counts[0] or 0 < len(far) < case.device_counts[1]
        point = case.blank_point()
        point.shared_gpu = too_few_gpus or any(route.shared_gpu for route in self.routes)
        return point


def group_cases(cases: Sequence[Case], hosts: Hosts, options: BackendOptions) -> list[CaseGroup]:
    groups = []
    for _, members in itertools.groupby(enumerate(cases), key=lambda member: member[1].connection_key):
        numbered = dict(members)
        first = cases[min(numbered)]
        routes = routes_of(first.flows, first.segs, first.traffic, hosts, options, first.vram_allocator)
        group = CaseGroup(numbered, routes)
        groups.append(group)
        for case in numbered.values():
            for measured_case in filter(None, (case, case.reference())):
                for lane in measured_case.lanes():
                    group.region_bytes[lane.connection] = max(lane.areas[-1].end, group.region_bytes[lane.connection])
        try:
            group.candidates = candidates(first.backend, group.routes)
        except Unavailable as unavailable:
            group.unavailable = unavailable
    return groups


def check_fits(
    group: CaseGroup, hosts: Hosts, capacities: tuple[Capacity, Capacity], share_dram: bool, advice: str
) -> None:
    """Raises UsageError if the group's regions exceed free memory. With `share_dram`, both sides use the same DRAM."""
    case, region_bytes = group.first, group.region_bytes
    needs: Counter[tuple[str, str]] = Counter()
    free_bytes: dict[tuple[str, str], int] = {}
    for connection, flow in enumerate(case.flows):
        ends = ((case.initiator_seg, flow.initiator_device), (case.target_seg, flow.target_device))
        for (seg, device), host, capacity in zip(ends, hosts, capacities, strict=True):
            if seg == "vram":
                key = (f"VRAM on GPU {device}", host.gpus[device].uuid)
                free_bytes[key] = capacity.vram_bytes[device]
            elif seg == "dram":
                key = ("DRAM" if share_dram else f"DRAM on the {host.role}", "")
                free_bytes[key] = capacity.dram_bytes
            else:
                continue
            needs[key] += region_bytes[connection]
    for key, need_bytes in needs.items():
        if need_bytes > free_bytes[key]:
            shortage = f"only {format_size(free_bytes[key], exact=False)} of that memory is free"
            raise _too_large(need_bytes, key[0], shortage, advice)
    limit_bytes, target_bytes = capacities[1].limit_bytes, sum(region_bytes.values())
    if limit_bytes is not None and target_bytes > limit_bytes and case.target_seg in ("dram", "vram"):
        raise _too_large(target_bytes, "the target's memory", f"its --max-memory is {format_size(limit_bytes)}", advice)


def _too_large(need_bytes: int, what: str, shortage: str, advice: str) -> UsageError:
    return UsageError(f"the sweep needs {format_size(need_bytes, exact=False)} of {what}, but {shortage}; {advice}")
