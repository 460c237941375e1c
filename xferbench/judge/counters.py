"""Judges error counters by how fast they rose, since healthy links also make a few errors."""

from collections import Counter
from collections.abc import Iterator, Mapping

from xferbench.judge import thresholds as t
from xferbench.judge.parts import gpu_part, host_name, host_part, nic_part
from xferbench.judge.result_index import ROLES, ResultIndex
from xferbench.judge.verdict import Evidence, Part
from xferbench.results.link_limits import find_port
from xferbench.system.facts import NVLINK_COUNTER, PCIE_REPLAYS, Host
from xferbench.wording import format_number


def check_run(index: ResultIndex) -> Iterator[Evidence]:
    """Judges each host's counters over the whole run."""
    sides = dict(zip(ROLES, index.result.hosts, strict=False))
    for name, host in {host_name(host): host for host in reversed(sides.values())}.items():
        totals: Counter[str] = Counter()
        for point in index.transfers:
            rises: Counter[str] = Counter()
            for role, side in point.placement.items():
                if role in sides and host_name(sides[role]) == name:
                    rises |= Counter(side.counters)  # two sides on one host read the same counters
            totals += rises
        yield from check_counters(host, totals, sum(point.seconds for point in index.transfers))


def check_counters(host: Host, counters: Mapping[str, int], seconds: float) -> Iterator[Evidence]:
    """Judges the counters that rose on `host` within `seconds`. A shorter time than a limit's period counts as that."""
    for label, count in counters.items():
        part, name = _owner(host, label)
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
