"""Exports a cluster result as Prometheus metrics, or as a list of hosts for Slurm to exclude."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from statistics import median

from xferbench.control.hosts import is_host_name
from xferbench.judge.assess import judge_result
from xferbench.judge.collectives import fleet_runs
from xferbench.judge.fleet import excluded_hosts
from xferbench.kinds.cluster.maps import in_order
from xferbench.kinds.sweep.view import LATENCY
from xferbench.present.metrics import Metrics, Samples
from xferbench.results.cluster_point import ClusterPoint
from xferbench.results.model import Result

_SUSPECT_LABELS = ("kind", "host", "nic", "gpu", "peer", "direction", "name")
_END_LABELS = ("host", "nic", "direction", "backend", "memory", "transfer_bytes")


def format_exclude(result: Result[ClusterPoint], warn: Callable[[str], None]) -> str:
    """Returns the bad hosts as a comma list. It uses no ranges, since Slurm's releases differ in those they take."""
    verdict = judge_result(result)
    hosts = in_order(excluded_hosts(result, verdict))
    for host in hosts:
        if not is_host_name(host):
            warn(f"{host!r} is a suspect, but not a name that Slurm could know, so the list lacks it")
    for part in verdict.parts:
        if part.status == "fail" and not part.host:
            warn(f"{part.name} has failed, which no list of hosts can mend")
    if not _is_complete(result):
        warn("the run was cut short, so the list may lack bad hosts")
    elif verdict.outcome == "inconclusive":
        warn("the run was inconclusive, so the list may lack bad hosts")
    return ",".join(filter(is_host_name, hosts)) + "\n"


def _is_complete(result: Result[ClusterPoint]) -> bool:
    """Returns whether every test has run. A pair that fails makes the run a failed one, but does not end it."""
    has_failed_pair = any(point.status == "failed" for point in result.points)
    return result.status == "ok" or (result.status == "failed" and has_failed_pair and not result.ended_early)


def format_prometheus(result: Result[ClusterPoint], _warn: Callable[[str], None]) -> str:
    """Returns Prometheus metrics. They are per NIC, not per pair, so that they grow linearly with the fleet."""
    verdict = judge_result(result)
    metrics = Metrics("cluster", result, verdict)
    bad = excluded_hosts(result, verdict)
    hosts = in_order([*bad, *(host.hostname for host in result.hosts)])
    parts = {tuple(getattr(suspect, label) for label in _SUSPECT_LABELS): 1 for suspect in result.suspects}
    pairs = [point for point in result.points if point.stage == "survey" and point.status == "ok"]
    rates = _medians((p, p.bandwidth_gb_s * 1e9) for p in pairs if p.bandwidth_gb_s and not p.is_for_latency)
    times = _medians((p, time_us / 1e6) for p in pairs if p.is_for_latency and (time_us := LATENCY.value(p)))
    metrics.gauge("complete", "0 if the run was cut short.", (), {(): _is_complete(result)})
    metrics.gauge("suspects", "How many parts are suspects.", (), {(): len(result.suspects)})
    metrics.gauge("suspect", "1 for each part that is a suspect.", _SUSPECT_LABELS, parts)
    metrics.gauge(
        "host_suspect", "1 if the host is on the exclude list.", ["host"], {(host,): host in bad for host in hosts}
    )
    metrics.gauge("bandwidth_bytes_per_second", "The median over the partners.", _END_LABELS, rates)
    metrics.gauge("latency_seconds", "The median over the partners.", _END_LABELS, times)
    wholes = {(run.purpose, len(run.hosts), run.size_bytes): (run.bus_gb_s or 0) * 1e9 for run in fleet_runs(result)}
    labels = ("purpose", "hosts", "size_bytes")
    metrics.gauge("all_reduce_bus_bytes_per_second", "The bus bandwidth, or 0 if it failed.", labels, wholes)
    return metrics.text()


def _medians(readings: Iterable[tuple[ClusterPoint, float]]) -> Samples:
    by_end: dict[tuple[object, ...], list[float]] = defaultdict(list)
    for point, value in readings:
        case = (point.backend, f"{point.initiator_seg}/{point.target_seg}", point.block_bytes * point.batch)
        for _, host, nic in point.ends:
            by_end[host, nic, "send" if host == point.sender else "receive", *case].append(value)
    return {labels: median(values) for labels, values in by_end.items()}
