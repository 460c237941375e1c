"""Judges the parts of a fleet from a cluster result: its suspects, counters, and the bytes that each NIC carried."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from xferbench.judge import rates
from xferbench.judge import thresholds as t
from xferbench.judge.counters import check_counters
from xferbench.judge.fleet_pairs import carried_by, is_cpu_bound, is_under_its_limit, least_share_of
from xferbench.judge.nics import missed_rdma
from xferbench.judge.parts import gpu_part, host_part, name_in_fleet, nic_part
from xferbench.judge.result_index import ResultIndex, rate_gb_s
from xferbench.judge.speed import MARGINAL, REMEDIES
from xferbench.judge.verdict import Evidence, Finding, Part, Status, Verdict
from xferbench.results.cluster_point import ClusterPoint
from xferbench.results.grouping import grouped
from xferbench.results.link_limits import GPU_KINDS, find_port, interfaces_of
from xferbench.results.model import Result, Suspect
from xferbench.system.facts import Host
from xferbench.system.traffic import RETRANSMISSIONS
from xferbench.wording import counted

_Hosts = Mapping[str, Host]

NOT_CLEARED = "not-cleared"  # the code of an earlier suspect that a retest shows neither as mended nor as faulty

_REMEDIES = {
    "host": "look at what all of its NICs or GPUs share: `xferbench doctor` there shows its load, limits and links",
    "nic": "check that port's speed and errors (`ethtool`, `ibstat`); then reseat or swap its cable, and then the card",
    "link": "check the switch ports and the route between the two hosts",
    "gpu": "run `xferbench check` on that host, and reseat the GPU if its link is narrow",
    "unreachable": "see that the host is up, can run xferbench, and can reach the coordinator and the others",
    "switch": "check that switch's uplinks: their state, speed and error counters, and then their cables",
    "path": "check the speed and the error counters of the switch ports on that flow's way",
}
_REMEDIES_BY_CAUSE = {
    "mtu": "set the same MTU on every NIC of the rail, and at least that on the switch ports between them",
    "cables": "swap the host's cables, so that each NIC is on its own rail",
    "address": "give each of these NICs an address of its own",
    "cpu": "free the host's CPUs or raise its quota, and measure again",
}
_GPU_LINK_REMEDY = "run `xferbench check` on that host, and check the link between the two GPUs"
_FLEET_REMEDY = "look at what the hosts share: the switches, the MTU, and whether this backend can fill the link"
_RDMA_REMEDY = (
    "check RDMA between two of the hosts with `ib_write_bw`, and for VRAM that nvidia-peermem or dma-buf works"
)


def check_fleet(index: ResultIndex) -> Iterator[Evidence]:
    result = index.result
    hosts = {host.hostname: host for host in result.hosts}
    points = [point for point in index.measured if point.stage != "load"]
    for suspect in result.suspects:
        if suspect.cause != "inspected":  # those suspects came from descriptions and counters, which are judged anew
            yield _as_evidence(suspect, hosts)
    for name in result.fabric.unresolved_hosts if result.fabric else ():
        yield Evidence(Part(name, "host", name), "untested", "the cause of its bad pairs", blocks_pass=True)
    for name, check in result.checks.items():
        if all(point.test == "counters" for point in check):  # a broken second check keeps the first's counters
            yield Evidence(Part(name, "host", name), "untested", "its GPUs, as its check did not run", blocks_pass=True)
    yield from _check_counters(index.measured, hosts)
    yield from _check_gpus([point for point in points if point.is_own], hosts, least_share_of(result))
    between = [point for point in result.points if not point.is_own and point.stage != "load"]
    yield from _check_nics(index, between, hosts, least_share_of(result))
    tried = {point.op for point in between if point.status != "skipped"}
    for op, reason in {point.op: point.reason for point in between if point.op not in tried}.items():
        seen = f"its {op}s, as every pair skipped them ({reason})"
        yield Evidence(Part("", "link", "the network"), "untested", seen, blocks_pass=True)


def excluded_hosts(result: Result[Any], verdict: Verdict) -> set[str]:
    """Returns the hosts with a part that failed or that a retest did not clear, and both ends of each faulty link."""
    ends = (host for s in result.suspects if s.kind == "link" and s.is_certain for host in (s.host, s.peer) if host)
    failed = (part.host for part in verdict.parts if part.status == "fail")
    uncleared = (one.part.host for one in verdict.not_tested if one.code == NOT_CLEARED)
    return {*failed, *ends, *uncleared} - {""}


def unnamed_faults(result: Result[Any], verdict: Verdict) -> list[Suspect]:
    """Returns a suspect for each failed part that the result has none for, such as a port whose errors rose."""
    hosts = {host.hostname: host for host in result.hosts}
    named = {suspect_part(suspect, hosts).key for suspect in result.suspects}
    suspects = []
    for part in (part for part in verdict.parts if part.status == "fail" and part.key not in named):
        evidence = f"{name_in_fleet(part)}: {part.reason}"
        suspect = Suspect(kind=part.kind, host=part.host or None, cause="inspected", evidence=evidence)
        suspect.name = part.name if part.host and part.kind in ("link", "switch", "path") else None
        suspect.nic = part.name if part.kind == "nic" else None
        if host := hosts.get(part.host):
            suspect.gpu = next((gpu.index for gpu in host.gpus if gpu_part(host, gpu).key == part.key), None)
        suspects.append(suspect)
    return suspects


def final_points(points: Sequence[ClusterPoint], key: Callable[[ClusterPoint], Hashable]) -> list[ClusterPoint]:
    """Returns the points with each retest in place of the point that it repeats, and without watch and control runs."""
    standing = {key(point): point for point in points if point.stage in ("own", "survey", "load")}
    standing |= {key(point): point for point in points if point.stage == "retest" and key(point) in standing}
    return list(standing.values())


def describe_fabric(index: ResultIndex) -> Iterator[Finding]:
    """Yields the facts about the fabric that bear on the figures and are no faults."""
    yield from _find_marginal_links(index)
    if (facts := index.result.fabric) is None:
        return
    seen = []
    if (ratio := facts.oversubscription or 1) > 1 / (1 - t.FLEET_TOLERANCE.value / 100):
        seen.append(f"flows between leaves that run at once get 1/{ratio:g} of a NIC's rate, which is {ratio:g}:1")
        if facts.is_inferred:
            seen = [f"pairs that passed alone got 1/{ratio:g} of that beside others, which is about {ratio:g}:1"]
    if facts.one_flow_share:
        seen.append(f"one flow between leaves gets {facts.one_flow_share:.2f} of a NIC's rate")
    if seen:
        remedy = "none, if the fabric was built so"
        if facts.is_inferred:
            remedy += "; --topology measures the ratio itself"
        yield Finding("oversubscribed", "the uplinks are oversubscribed", "; ".join(seen), remedy)
    if facts.slowed_to is not None:
        evidence = (
            f"pairs that had passed reached {facts.slowed_to:.2f} of their rate later, so no part is blamed for it"
        )
        yield Finding("fleet-slowed", "the whole fleet slowed", evidence, "look for other load, and measure again")


def _find_marginal_links(index: ResultIndex) -> Iterator[Finding]:
    """Yields a finding if links within hosts are a little below their limit, but not enough to be suspects."""
    suspected = {suspect.host for suspect in index.result.suspects}
    own = final_points([p for p in index.measured if p.is_own and p.sender not in suspected], lambda point: point.test)
    if marginal := list(filter(rates.is_in_doubt, own)):
        worst, hosts = min(marginal, key=rate_gb_s), counted(len({point.sender for point in marginal}), "host")
        extent = f"{len(marginal)} of {counted(len(own), 'link')} within hosts, on {hosts}"
        link = " to ".join("DRAM" if gpu is None else f"GPU {gpu}" for gpu in worst.gpus)
        evidence = f"{extent}; {rates.describe_shortfall(f'{worst.sender} {link}', worst)}"
        remedy = REMEDIES[worst.limit_kind or ""].format(index.vendor)
        yield Finding(*MARGINAL, evidence, f"measure again; if it stays so, {remedy}")


def fleet_nic(hosts: _Hosts, name: str, nic: str | None) -> Part:
    """Returns the host's NIC of that name, or the host itself if no NIC is named."""
    if nic and name in hosts and (port := find_port(hosts[name], nic)):
        return nic_part(hosts[name], port)
    return Part(name, "nic", nic) if nic else Part(name, "host", name)


def fleet_gpu(hosts: _Hosts, name: str, number: int | None) -> Part:
    gpus = [gpu_part(hosts[name], gpu) for gpu in hosts[name].gpus if gpu.index == number] if name in hosts else []
    return gpus[0] if gpus else Part(name, "gpu", "a GPU" if number is None else f"GPU {number}")


def suspect_part(suspect: Suspect, hosts: _Hosts) -> Part:
    """Returns a suspect's part. One that lies between hosts belongs to none of them."""
    host, on = suspect.host, f" on {suspect.nic}" if suspect.nic else ""
    if host and suspect.cause == "inspected" and suspect.name:
        return Part(host, suspect.kind, suspect.name)  # type: ignore[arg-type]
    if suspect.kind in ("switch", "path"):
        name = suspect.name or ("over " if suspect.kind == "switch" else "from ") + next(iter(suspect.hosts), "?")
        return Part("", suspect.kind, f"{suspect.kind} {name}{on}")
    if host is None:
        return Part("", "link", f"the whole fleet{on}")
    if suspect.kind == "link" and suspect.peer == host:
        return Part(host, "link", f"{fleet_gpu(hosts, host, suspect.gpu).name} to another GPU")
    if suspect.kind == "link":
        return Part("", "link", f"{host} and {suspect.peer}{on}")
    return fleet_gpu(hosts, host, suspect.gpu) if suspect.kind == "gpu" else fleet_nic(hosts, host, suspect.nic)


def _as_evidence(suspect: Suspect, hosts: _Hosts) -> Evidence:
    part = suspect_part(suspect, hosts)
    remedy = _REMEDIES_BY_CAUSE.get(suspect.cause) or _REMEDIES[suspect.kind]
    if suspect.kind == "link" and suspect.cause == "measured" and suspect.peer == suspect.host:
        remedy = _GPU_LINK_REMEDY if suspect.host else _FLEET_REMEDY
    kind = suspect.kind.upper() if suspect.kind in ("nic", "gpu") else suspect.kind
    title = "a host is unreachable" if kind == "unreachable" else f"suspect {kind}"
    status: Status = "fail" if suspect.is_certain or not part.host else "warn"
    seen = suspect.evidence.removeprefix(f"{part.host} ").removeprefix(f"{part.name} ")
    if suspect.kind == "unreachable":
        seen = f"is unreachable: it {seen}"
    return Evidence(part, status, seen, remedy, f"suspect-{suspect.kind}", title, blocks_pass=True)


def _check_counters(points: Sequence[ClusterPoint], hosts: _Hosts) -> Iterator[Evidence]:
    """Judges each counter over the time in which its host was tested."""
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    seconds: dict[str, float] = defaultdict(float)
    for point in points:
        for role, name, _ in point.ends[: 1 if point.is_own else 2]:
            seconds[name] += point.seconds
            sides = point.placement.values() if point.is_own else filter(None, [point.placement.get(role)])
            for label, count in {label: count for side in sides for label, count in side.counters.items()}.items():
                totals[name][label] += count
    for name in filter(hosts.__contains__, totals):
        # Pairs that share an uplink lose packets in a healthy fabric, and the pair tests have judged that already.
        del totals[name][RETRANSMISSIONS]
        yield from check_counters(hosts[name], totals[name], seconds[name])


def _check_gpus(points: Sequence[ClusterPoint], hosts: _Hosts, least_share: float) -> Iterator[Evidence]:
    """Passes each GPU whose own links all passed at their last test."""
    doubts: dict[Part, str | None] = {}
    for point in final_points(points, lambda point: point.test):
        is_good = (point.of_fleet or 1) >= least_share and not rates.is_in_doubt(point)
        for part in (fleet_gpu(hosts, point.sender, gpu) for gpu in point.gpus if gpu is not None):
            doubts[part] = doubts.get(part) or (None if is_good else "one of its links is slower than healthy ones")
    for part, doubt in doubts.items():
        yield Evidence(part, "untested" if doubt else "pass", doubt or "its links keep up", blocks_pass=bool(doubt))


def _check_nics(
    index: ResultIndex, points: Sequence[ClusterPoint], hosts: _Hosts, least_share: float
) -> Iterator[Evidence]:
    """Passes each NIC, or each host if no rail was named, that sent and received its own bytes at a healthy rate."""
    by_rail = grouped([point for point in points if not point.is_for_latency] or points, lambda point: point.rail)
    passed: dict[tuple[str, str | None], set[bool]] = defaultdict(set)  # whether it passed as the sender
    doubts: dict[tuple[str, str | None], str] = {}
    elsewhere: dict[tuple[str, str | None], str] = {}
    for rail, on_rail in by_rail.items():
        measured = [point for point in on_rail if point.status == "ok"]
        if measured and (bypass := _rdma_bypass(index, measured)):
            part = Part("", "link", "the whole fleet" + (f" on {rail}" if rail else ""))
            yield Evidence(part, "fail", bypass, _RDMA_REMEDY, "rdma-unused", "RDMA is not used")
        if measured and not any(p.limit_gb_s and (p.limit_kind not in GPU_KINDS or rates.is_rdma(p)) for p in measured):
            seen = "its speed against a limit, so the hosts pass only against each other (--link-gbit-s gives one)"
            yield Evidence(Part("", "link", "the network"), "untested", seen)
        for point in on_rail:
            shortfall = _shortfall(point, least_share)
            for role, name, nic in point.ends:
                carriers = interfaces_of(point.placement.get(role))
                if point.status == "ok" and nic and not (name in hosts and carried_by(point, role, hosts[name], nic)):
                    elsewhere[name, nic] = f"its tests went over {', '.join(carriers) or 'no NIC'}"
                elif shortfall:
                    doubts[name, nic] = shortfall
                else:
                    for own in [nic] if nic else [None, *(carriers if point.crosses_network else ())]:
                        passed[name, own].add(name == point.sender)
    for (name, nic), ways in passed.items():
        # A target may not see which of its NICs the bytes took, so one way is enough if the other shows no fault.
        if len(ways) == 2 or (name, nic) not in doubts:
            doubts.pop((name, nic), None)
            elsewhere.pop((name, nic), None)
            yield Evidence(fleet_nic(hosts, name, nic), "pass", "keeps up with the fleet")
    for (name, nic), doubt in (elsewhere | doubts).items():
        yield Evidence(fleet_nic(hosts, name, nic), "untested", doubt, blocks_pass=True)
    tested = {name for name, _ in (*passed, *doubts, *elsewhere)}
    for name in (name for name in hosts if name not in tested):
        yield Evidence(host_part(hosts[name]), "untested", "it met no other host", blocks_pass=True)


def _rdma_bypass(index: ResultIndex, points: Sequence[ClusterPoint]) -> str | None:
    """Returns why none of a rail's points used real RDMA although they should have, or else None."""
    if all(point.traits.emulated_by and point.traits.over_rdma for point in points):
        return f"{points[0].traits.emulated_by} emulates RDMA in software on every host"
    if all(point.traits.over_sockets for point in points) and missed_rdma(index, points[0]):
        return "the hosts have RDMA, but all data took TCP"
    return None


def _shortfall(point: ClusterPoint, least_share: float) -> str | None:
    """Says why the point does not show that its NICs are healthy, or returns None if it does."""
    if point.status != "ok" or not point.verified:
        return "no pair with it worked"
    if (point.of_fleet or 1) < (1 / t.FLEET_LATENCY.value if point.is_for_latency else least_share):
        return "it was slower than the fleet"
    has_limit = point.limit_gb_s and (point.limit_kind not in GPU_KINDS or rates.is_rdma(point))
    if not has_limit or point.is_for_latency or rates.judge_point(point) == "pass":
        return None
    if rates.tests_its_link(point) or is_under_its_limit(point):
        return f"the fleet is slower than healthy links of {point.limit_path}"
    if rate_gb_s(point) >= t.LINK_SHARES["given"].marginal * (point.limit_gb_s or 0):
        return None
    why = "the CPU was the bound" if is_cpu_bound(point) else rates.why_not_a_test(point)
    return f"its full speed of {point.limit_path}, as {why}"
