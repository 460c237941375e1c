"""Finds a fleet's faults that need no measurement: missing parts, wrong MTUs or addresses, flaps and cables."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from xferbench.judge.counters import check_counters
from xferbench.results.grouping import grouped
from xferbench.results.model import Suspect, SuspectCause
from xferbench.system.facts import Host, Port

Broadcasts = Mapping[str, Mapping[str, Sequence[tuple[str, str]]]]
"""By host and rail, the hosts and rails whose broadcasts arrived there."""


def _nic(host: str, nic: str, cause: SuspectCause, seen: str, is_certain: bool = True) -> Suspect:
    evidence = f"{host} {nic} {seen}"
    return Suspect(
        kind="nic", host=host, nic=nic, direction="both", cause=cause, is_certain=is_certain, evidence=evidence
    )


def unusable_rail(host: str, nic: str, port: Port | None, usable: int, hosts: int) -> Suspect:
    fault = "is missing" if not port else "has no address" if port.is_up else f"is {port.state}"
    return _nic(host, nic, "unusable", f"{fault}; {usable} of {hosts} hosts can use theirs")


def missing_gpus(hosts: Mapping[str, Host]) -> Iterator[Suspect]:
    for names in grouped(hosts, lambda name: hosts[name].cpu_model).values():
        counts = {name: len(hosts[name].gpus) for name in names}
        usual, holders = max(Counter(counts.values()).items(), key=lambda item: item[::-1])
        for name, count in counts.items():
            if count < usual and 2 * holders >= len(counts):
                evidence = f"{name} has {count} GPU(s), where {holders} host(s) with its CPU have {usual}"
                yield Suspect(kind="gpu", host=name, cause="unusable", evidence=evidence)


def odd_mtus(ports: Mapping[str, Port]) -> Iterator[Suspect]:
    """Yields the ports of one rail, given by host, whose MTU is not the most common one."""
    counts = Counter(port.mtu_bytes for port in ports.values() if port.mtu_bytes)
    for host, port in ports.items() if len(counts) > 1 else ():
        usual = max(counts, key=lambda mtu_bytes: (counts[mtu_bytes], mtu_bytes))
        if port.mtu_bytes and port.mtu_bytes != usual:
            seen = f"has an MTU of {port.mtu_bytes}, where {counts[usual]} of {len(ports)} hosts have {usual}"
            yield _nic(host, port.nic, "mtu", seen, is_certain=counts[usual] > counts[port.mtu_bytes])


def shared_addresses(hosts: Mapping[str, Host], nics: Mapping[str, tuple[str, str]]) -> Iterator[Suspect]:
    """Yields the NICs of one rail that have another host's address. `nics` has each host's NIC and its address."""
    by_address = grouped(nics, lambda name: nics[name][1])
    # An address that all hosts have is private to each, like loopback's.
    for address, names in by_address.items() if len(by_address) > 1 else ():
        for name in names:
            # Several members may run on one host.
            if other := next((peer for peer in names if hosts[peer].hostname != hosts[name].hostname), None):
                yield _nic(name, nics[name][0], "address", f"has the address {address}, and so has {other}")


def flapping_port(name: str, host: Host, nic: str, risen: Mapping[str, int], seconds: float) -> Iterator[Suspect]:
    """Yields the NIC as a suspect if its link-down counters rose too fast. `risen` has each counter's increase."""
    counters = {f"{nic} {counter}": count for counter, count in risen.items()}
    if seen := [one.seen for one in check_counters(host, counters, seconds) if one.status == "fail"]:
        yield _nic(name, nic, "intermittent", f"lost its link during the run: {seen[0]}")


def swapped_cables(heard: Broadcasts) -> Iterator[Suspect]:
    """Yields each NIC, by its rail's name, that is on the network which most hosts use for another rail."""
    for host, by_rail in heard.items():
        for rail, senders in by_rail.items():
            counts = Counter(sent_on for _, sent_on in senders)
            other = max(counts.keys() - {rail}, key=counts.__getitem__, default=None)
            are_separate = len(dict(senders)) == len(senders)  # on one shared network, every rail hears every other
            if other and are_separate and counts[other] > counts[rail]:
                seen = f"is wired to the network of {other}, whose broadcasts it hears from {counts[other]} host(s)"
                yield _nic(host, rail, "cables", seen, is_certain=counts[other] > counts[rail] + 1)
