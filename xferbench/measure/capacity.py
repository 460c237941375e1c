"""Refuses a sweep that does not fit in memory before any of it is allocated."""

from collections import Counter

from xferbench.errors import UsageError
from xferbench.measure.messages import Capacity
from xferbench.sweep.case import Case
from xferbench.sweep.study import Hosts, Study
from xferbench.units import format_size


def check_fits(
    case: Case,
    region_bytes: dict[int, int],
    hosts: Hosts,
    capacities: tuple[Capacity, Capacity],
    one_group: bool,
    advice: str = Study.size_advice,
) -> None:
    """`one_group` says that both sides' DRAM comes out of the same allowance."""
    needs: Counter[tuple[str, str]] = Counter()
    free_bytes: dict[tuple[str, str], int] = {}
    for connection, flow in enumerate(case.flows):
        ends = ((case.initiator_seg, flow.initiator_device), (case.target_seg, flow.target_device))
        for (seg, device), host, capacity in zip(ends, hosts, capacities, strict=True):
            if seg == "vram":
                key = (f"VRAM on GPU {device}", host.gpus[device].uuid)
                free_bytes[key] = capacity.vram_bytes[device]
            elif seg == "dram":
                key = ("DRAM" if one_group else f"DRAM on the {host.role}", "")
                free_bytes[key] = capacity.dram_bytes
            else:
                continue
            needs[key] += region_bytes[connection]
    for key, need_bytes in needs.items():
        if need_bytes > free_bytes[key]:
            raise _too_large(
                need_bytes, key[0], f"only {format_size(free_bytes[key], exact=False)} of that memory is free", advice
            )
    limit_bytes, target_bytes = capacities[1].limit_bytes, sum(region_bytes.values())
    if limit_bytes is not None and target_bytes > limit_bytes and case.target_seg in ("dram", "vram"):
        raise _too_large(target_bytes, "the target's memory", f"its --max-memory is {format_size(limit_bytes)}", advice)


def _too_large(need_bytes: int, what: str, but: str, advice: str) -> UsageError:
    return UsageError(f"the sweep needs {format_size(need_bytes, exact=False)} of {what}, but {but}; {advice}")
