"""Finds rails that should be there and are not."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

from xferbench.judge import thresholds as t
from xferbench.judge.parts import host_name
from xferbench.judge.verdict import Evidence, Part
from xferbench.results.link_limits import find_port
from xferbench.results.rails import nearest_gpus, shares_switch
from xferbench.system.facts import Host, Port

_FINDING = "rail-missing", "a rail is missing"
MISSING_CARD_REMEDY = (
    "see whether `lspci` lists the card; reseat it if not, and else read the driver's messages in `dmesg`"
)


def check_missing(host: Host, rails: Sequence[Port], like_rails: Sequence[Sequence[Port]]) -> Iterator[Evidence]:
    """Yields evidence of missing rails. An uneven layout alone only warns, since a server may be built that way."""
    short, owner = _gpus_short_of_rails(host, rails), host_name(host)
    names = [f"NIC of GPU {', '.join(map(str, gpus))}" for gpus in short]
    seen = f"{len(host.gpus)} GPUs have {len(rails)} rails"
    found = dict(_absent_compared_with_like_hosts(host, rails, like_rails))
    if short and not found:
        why = f"is on the PCI bus, but has no RDMA device: {seen}"
        found = {Part(owner, "nic", f"NIC at {address}", address=address): why for address in host.nics_without_rdma}
    if short and not found and _lacks_one_rail_of_a_full_server(host, rails):
        found = {Part(owner, "nic", names[0]): f"is missing: {seen}, and every other GPU has one on its PCIe switch"}
    yield from (Evidence(part, "fail", why, MISSING_CARD_REMEDY, *_FINDING) for part, why in found.items())
    for name in [] if found else names:
        remedy = f"unless the server is built so, {MISSING_CARD_REMEDY}"
        yield Evidence(Part(owner, "nic", name), "warn", f"may be missing: {seen}", remedy, *_FINDING)


def _absent_compared_with_like_hosts(
    host: Host, rails: Sequence[Port], like_rails: Sequence[Sequence[Port]]
) -> Iterator[tuple[Part, str]]:
    fuller = [ports for ports in like_rails if len(ports) > len(rails)]
    if rails and 2 * len(fuller) > len(like_rails):
        # Linux renumbers the remaining cards, so the missing one is found by its address.
        addresses = {port.pci_address for port in host.ports if port.kind == "rdma"}
        absent = [port for port in fuller[0] if port.pci_address not in addresses]
        for port in absent if len(absent) == len(fuller[0]) - len(rails) else []:
            name = f"NIC at {port.pci_address}" if find_port(host, port.name) else port.nic
            part = Part(host_name(host), "nic", name, address=port.pci_address)
            yield part, "is missing, though hosts of this model have it"


def _lacks_one_rail_of_a_full_server(host: Host, rails: Sequence[Port]) -> bool:
    """Whether a whole server has a rail on the PCIe switch of each GPU but one."""
    are_beside_gpus = all(any(shares_switch(rail, gpu) for gpu in host.gpus) for rail in rails)
    return are_beside_gpus and len(rails) + 1 == len(host.gpus) >= t.WHOLE_SERVER_GPUS.value


def _gpus_short_of_rails(host: Host, rails: Sequence[Port]) -> list[tuple[int, ...]]:
    """Returns each set of equally near GPUs that lacks a rail, if few are missing from an even layout.

    Most servers are built with four, eight or more GPUs, and with a power of two rails for each.
    """
    if not (rails and host.gpus) or len(host.gpus) % 4:
        return []
    counts = Counter(nearest_gpus(port, host.gpus) for port in rails)
    per_gpu = 2.0 ** round(math.log2(statistics.median_high(count / len(gpus) for gpus, count in counts.items())))
    if not 0 < per_gpu * len(host.gpus) - len(rails) <= min(t.MOST_MISSING_RAILS.value, len(rails) / 3):
        return []
    unserved = tuple(gpu.index for gpu in host.gpus if not any(gpu.index in gpus for gpus in counts))
    short = [gpus for gpus, count in counts.items() if count < per_gpu * len(gpus)]
    return short + ([(index,) for index in unserved] if per_gpu >= 1 else [unserved] if unserved else [])
