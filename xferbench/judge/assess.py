"""The judge's entry points, which gather all the evidence that a result or a description of hosts holds."""

from collections.abc import Iterator, Sequence
from typing import Any

from xferbench.judge import (
    conditions,
    counters,
    directions,
    expectations,
    fleet_checks,
    gaps,
    gpu_links,
    gpus,
    nics,
    server,
    speed,
    topology,
)
from xferbench.judge.hosts import advise
from xferbench.judge.parts import parts_of
from xferbench.judge.result_index import ResultIndex
from xferbench.judge.verdict import Evidence, Finding, Verdict, decide
from xferbench.results.grouping import grouped
from xferbench.results.model import Result
from xferbench.system.facts import Host

_DOUBTS = (
    conditions.find_throttling,
    conditions.find_busy_machine,
    speed.find_other_process,
    conditions.find_unstable_rate,
)
_EXPLANATIONS = (
    topology.find_shared_gpu,
    topology.find_no_peer_access,
    gpu_links.find_gpus_over_pcie,
    topology.find_remote_numa,
    nics.find_rdma_unused,
    directions.find_slow_direction,
    directions.find_lopsided,
    gaps.find_gaps,
)


def judge_hosts(hosts: Sequence[Host]) -> Verdict:
    """Judges machines by their descriptions alone."""
    return decide([part for host in hosts for part in parts_of(host)], _described(hosts), advise(hosts))


def judge_result(result: Result[Any]) -> Verdict:
    """Judges every part of the result's hosts. Its description can fail a part, but only a measured speed passes it."""
    index = ResultIndex(result)
    checks = fleet_checks.host_checks(result)
    checked = {name: gpus.hosts_under_load(check)[0] for name, check in checks.items()}
    hosts = [checked.get(host.hostname, host) for host in gpus.hosts_under_load(index)]
    evidence = [one for one in _described(hosts) if one.status != "pass"]
    described = grouped(evidence, lambda one: one.part.host)
    for name, check in checks.items():  # in a fleet, a NIC passes only on transfers between hosts
        found = fleet_checks.check_server(check, described.get(name, []))
        evidence += [one for one in found if one.status != "pass" or one.part.kind == "gpu"]
    findings, measured = find_doubts(result), []
    if index.view.tests_server and result.hosts:
        evidence += [*expectations.check_host(result.hosts[0], result.options, result.like, evidence)]
        evidence += fleet_checks.check_server(index, evidence)
        measured = server.measured_parts(result.hosts[0])
    elif not index.view.fleet:  # these checks know of one initiator and one target
        evidence += [*gpus.check_run(index), *nics.check_run(index), *counters.check_run(index)]
        evidence += [*speed.check_run(index, evidence), *speed.check_bytes(index)]
        findings += [finding for find in _EXPLANATIONS for finding in find(index)]
        measured = list(speed.measured_parts(index))
    evidence += index.view.evidence(index)
    findings += index.view.findings(index)
    parts = [part for host in result.hosts for part in parts_of(host)]
    return decide(parts, evidence, findings, measured, _is_sound(index))


def _is_sound(index: ResultIndex) -> bool:
    result = index.result
    went_well = result.status == "ok" and not result.suspects and all(p.status != "failed" for p in result.points)
    return went_well and bool(index.measured) and all(point.verified for point in index.measured)


def find_doubts(result: Result[Any]) -> list[Finding]:
    """Returns the findings that put the figures in doubt, such as throttling or other load."""
    index = ResultIndex(result)
    doubts = [finding for find in (() if index.view.fleet else _DOUBTS) for finding in find(index)]
    return [*conditions.find_debug_build(result.hosts, result.build), *doubts]


def _described(hosts: Sequence[Host]) -> Iterator[Evidence]:
    known = gpu_links.distinct_gpus(hosts)
    for host in hosts:
        yield from gpus.check_host(host, known)
        yield from nics.check_host(host, hosts)
