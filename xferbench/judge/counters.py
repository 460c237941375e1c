"""Judges error counters by how fast they rose, since healthy links also make a few errors."""

from collections import Counter
from collections.abc import Iterator, Mapping

from xferbench.judge import thresholds as t
from xferbench.judge.parts import gpu_part, host_name, host_part, nic_part
from xferbench.judge.result_index import ROLES, ResultIndex
from xferbench.judge.verdict import Evidence, Part
from xferbench.results.link_limits import find_port
from xferbench.results.model import Placement
from xferbench.system.facts import NVLINK_COUNTER, PCIE_REPLAYS, Host
from xferbench.wording import format_number


def check_run(index: ResultIndex) -> Iterator[Evidence]:
    """Judges each part's counters over the whole run. Each side labels them with its own numbers for the GPUs."""
    parts: dict[object, Part] = {}
    totals: Counter[tuple[Part, str]] = Counter()
    for point in index.transfers:
        rises: Counter[tuple[Part, str]] = Counter()
        for role, host in zip(ROLES, index.result.hosts, strict=False):
            for label, count in point.placement.get(role, Placement()).counters.items():
                part, name = _owner(host, label)
                key = parts.setdefault(part.key, part), name
                rises[key] = max(rises[key], count)  # two sides on one host read the same counters
        totals += rises
    seconds = sum(point.seconds for point in index.transfers)
    for (part, name), count in totals.items():
        yield from _check_counter(part, name, count, seconds)


def check_counters(host: Host, counters: Mapping[str, int], seconds: float) -> Iterator[Evidence]:
    """Judges the counters that rose on `host` within `seconds`."""
    for label, count in counters.items():
        yield from _check_counter(*_owner(host, label), count, seconds)


def _check_counter(part: Part, name: str, count: int, seconds: float) -> Iterator[Evidence]:
    """Yields evidence if the counter rose faster than its limit. A short time gets a whole period's allowance."""
    limit = t.COUNTER_LIMITS.get(name, t.CONGESTION)
    allowed = limit.allowed * max(1, seconds / limit.period_s)
    if count > allowed:
        seen = f"{name} rose by {count:,} in {format_number(seconds)} s, where {allowed:,.0f} are allowed"
        yield Evidence(part, limit.status, seen, _remedy(name), "link-errors", "error counters rose during the run")


def _owner(host: Host, label: str) -> tuple[Part, str]:
    """Splits a stored label, such as "GPU 0 PCIe replays" or "eth0 rx_errors", into its part and its counter."""
    for gpu in host.gpus:
        if label.startswith(prefix := f"GPU {gpu.index} "):
            return gpu_part(host, gpu), label.removeprefix(prefix)
    if label in t.COUNTER_LIMITS:
        return host_part(host), label
    device, _, name = label.partition(" ")
    port = find_port(host, device)
    return nic_part(host, port) if port else Part(host_name(host), "nic", device.removesuffix(":1")), name


def _remedy(name: str) -> str:
    if name == PCIE_REPLAYS:
        return "PCIe replays mean a poor signal: reseat the card and its riser, and look for AER lines in `dmesg`"
    if name.startswith(NVLINK_COUNTER):
        return "`nvidia-smi nvlink -e` names the link; have the board or the bridge serviced if it goes on"
    return "for errors check the cable, the optics and the switch port; for drops and retransmissions, congestion"
