"""Decides, for each suspect of an earlier run, whether a retest shows that it is mended."""

from collections.abc import Iterator, Sequence
from statistics import median_low
from typing import Literal, NamedTuple

from xferbench.judge import thresholds as t
from xferbench.judge.fleet import NOT_CLEARED, check_fleet, fleet_nic, suspect_part
from xferbench.judge.fleet_checks import check_server, host_checks
from xferbench.judge.fleet_pairs import least_share_of
from xferbench.judge.parts import name_in_fleet
from xferbench.judge.result_index import ResultIndex
from xferbench.judge.verdict import Evidence, Finding, Part
from xferbench.results.cluster_point import ClusterPoint
from xferbench.results.model import Suspect

_REMEDIES = {
    "mended": "none; it can go back into service",
    "not mended": "see the parts above, and retest after the next repair",
    "not cleared": "keep it out of service, and retest it with hosts that pass",
}


class RetestOutcome(NamedTuple):
    suspect: Suspect
    part: Part
    state: Literal["mended", "not mended", "not cleared"]
    seen: str


def hosts_of(suspect: Suspect) -> list[str]:
    return list(dict.fromkeys(filter(None, [suspect.host, suspect.peer, *suspect.hosts])))


def is_within_a_host(suspect: Suspect) -> bool:
    return suspect.kind == "gpu" or (suspect.kind in ("link", "switch", "path") and hosts_of(suspect) == [suspect.host])


def may_pass_through(point: ClusterPoint, suspect: Suspect) -> bool:
    """Returns whether the point's bytes went through the suspect, or may have."""
    hosts, ends = hosts_of(suspect), {point.sender, point.receiver}
    if point.is_own:
        is_its_gpu = suspect.gpu is None or suspect.gpu in point.gpus
        return point.sender == suspect.host and is_its_gpu and (is_within_a_host(suspect) or suspect.kind == "host")
    nics = {point.rail, *(nic for _, host, nic in point.ends if host in hosts)}
    if is_within_a_host(suspect) or (suspect.nic and suspect.cause != "inspected" and suspect.nic not in nics):
        return False
    if suspect.kind == "switch" and suspect.is_certain:
        return len(ends & {*hosts}) == 1
    return not hosts or (ends <= {*hosts} if suspect.kind in ("link", "path") else not ends.isdisjoint(hosts))


def judge_retest(index: ResultIndex) -> Iterator[RetestOutcome]:
    result = index.result
    hosts = {host.hostname: host for host in result.hosts}
    least_share = least_share_of(result)
    evidence = check_fleet(index) if result.earlier_suspects else ()
    doubts = [one for one in evidence if one.status == "untested" and one.blocks_pass]
    large = [p for p in result.points if p.stage not in ("load", "control") and not p.is_for_latency]
    for suspect in result.earlier_suspects:
        part, points = suspect_part(suspect, hosts), [p for p in large or result.points if may_pass_through(p, suspect)]
        if again := [other for other in result.suspects if _may_be_the_same(suspect, other)]:
            yield RetestOutcome(suspect, part, "not mended", again[0].evidence)
            continue
        if result.status in ("running", "interrupted") or result.ended_early:
            yield RetestOutcome(suspect, part, "not cleared", "the run did not finish")
            continue
        if is_within_a_host(suspect) and (check := host_checks(result).get(suspect.host or "")):
            blocking = [one.seen for one in check_server(check, ()) if one.blocks_pass]
            seen = next(iter(blocking), f"its host passes the check; before: {suspect.evidence}")
            yield RetestOutcome(suspect, part, "not cleared" if blocking else "mended", seen)
            continue
        on_the_way = {fleet_nic(hosts, host, nic).key for point in points for _, host, nic in point.ends}
        own = [one for one in doubts if one.part.key == part.key or (not part.host and one.part.key in on_the_way)]
        own += [one for one in doubts if one.part.host == part.host and "host" in (one.part.kind, part.kind)]
        doubt = _doubt(suspect, points, least_share) or (own and f"not tested: {own[0].seen}")
        if doubt:
            yield RetestOutcome(suspect, part, "not cleared", doubt)
        else:
            share = median_low(point.of_fleet or 1 for point in points)
            seen = f"runs at {share:.2f} of the fleet in {len(points)} tests; before: {suspect.evidence}"
            yield RetestOutcome(suspect, part, "mended", seen)


def check_retest(index: ResultIndex) -> Iterator[Evidence]:
    for suspect, part, state, seen in judge_retest(index):
        if state == "mended":
            yield Evidence(part, "pass", "is mended")
        elif state == "not cleared":
            code = NOT_CLEARED if suspect.is_certain else ""
            ends = [Part(host, "host", host) for host in hosts_of(suspect) if suspect.kind == "link" and not part.host]
            for kept_out in ends or [part]:
                yield Evidence(kept_out, "untested", f"whether it is mended ({seen})", code=code, blocks_pass=True)


def describe_retest(index: ResultIndex) -> Iterator[Finding]:
    for _, part, state, seen in judge_retest(index):
        yield Finding(state.replace(" ", "-"), f"{state}: {name_in_fleet(part)}", seen, _REMEDIES[state])


def _may_be_the_same(earlier: Suspect, now: Suspect) -> bool:
    """Returns whether `now` covers the earlier suspect. With fewer hosts, a fault may be named as another kind."""
    earlier_hosts, hosts = {*hosts_of(earlier)}, {*hosts_of(now)}
    if earlier_hosts and hosts and earlier_hosts.isdisjoint(hosts):
        return False
    if {earlier.kind, now.kind} & {"host", "unreachable"}:
        return earlier.host == now.host or not (earlier.host or now.is_certain)
    if is_within_a_host(earlier) or is_within_a_host(now):
        is_same_gpu = None in (earlier.gpu, now.gpu) or earlier.gpu == now.gpu
        return is_within_a_host(earlier) == is_within_a_host(now) and is_same_gpu
    is_same_rail = None in (earlier.nic, now.nic) or earlier.nic == now.nic
    return is_same_rail and ((earlier.kind == "nic") == (now.kind == "nic") or not (now.is_certain and hosts))


def _doubt(suspect: Suspect, points: Sequence[ClusterPoint], least_share: float) -> str | None:
    """Says why these points of the suspect do not show that it is mended, or returns None if they do."""
    if not points:
        return "it was not measured, as it or its partners took no part"
    latest = {point.test: point for point in points}.values()
    judged = points if suspect.cause == "intermittent" else latest
    least_of_fleet = 1 / t.FLEET_LATENCY.value if points[0].is_for_latency else least_share
    if bad := sum(not (p.status == "ok" and p.verified and (p.of_fleet or 1) >= least_of_fleet) for p in judged):
        return f"{bad} of its {len(judged)} tests were slow or failed"
    # Partners that have slowed would make a part that is still slow look healthy.
    if (share := median_low([p.of_earlier for p in latest if p.of_earlier] or [1])) < least_of_fleet:
        return f"it runs at {share:.2f} of the earlier run's healthy rate"
    if suspect.kind == "path" and suspect.name and not any(suspect.name in point.hops for point in points):
        return f"no flow went through {suspect.name}"
    return None
