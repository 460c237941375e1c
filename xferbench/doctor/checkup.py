"""Probes each backend on each pair of memory types."""

import itertools
import os
import shlex
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

from msgspec import Struct

from xferbench.backends import BACKENDS
from xferbench.backends.options import BackendOptions
from xferbench.doctor.probe_run import LIMIT_IN_TIMEOUTS, run_probe
from xferbench.errors import RunError
from xferbench.gpu import driver, vendor_info
from xferbench.judge.assess import judge_hosts
from xferbench.judge.verdict import Finding, Outcome, Part
from xferbench.measure.gpudirect_probe import record_gpudirect
from xferbench.results.grouping import grouped
from xferbench.results.host import describe_host
from xferbench.results.model import Result, SweepPoint
from xferbench.results.rails import rails_of
from xferbench.system.facts import Host, Port

SEGS = ("dram", "vram")
_PAIRS = list(itertools.product(SEGS, SEGS))
_MAX_AT_ONCE = 4

Pair = tuple[str, str]


class Probe(Struct):
    backend: str
    initiator_seg: str
    target_seg: str
    status: Literal["ok", "unverified", "unavailable", "failed"]
    paths: dict[str, str] = {}  # The keys are operations, such as "write".
    cause: str | None = None
    remedy: str | None = None
    warnings: list[str] = []


class Checkup(Struct, kw_only=True):
    hosts: list[Host]
    interfaces_gb_s: dict[str, float | None]  # It gives the line rate of each of this host's Ethernet NICs.
    probes: list[Probe]
    findings: list[Finding]
    outcome: Outcome = "inconclusive"  # It is that of the hosts' descriptions, whatever the probes found.
    parts: list[Part] = []
    rails: dict[str, int | None] = {}  # It gives the GPU of each of this host's rails.

    @property
    def is_healthy(self) -> bool:
        """Whether no part or probe failed, and some probe could run. An unavailable backend is no fault."""
        states = {probe.status for probe in self.probes}
        return self.outcome != "fail" and "failed" not in states and states != {"unavailable"}


def checkup_of(hosts: list[Host], probes: list[Probe]) -> Checkup:
    """Judges the hosts, of which the first is this side."""
    rates_gb_s = {port.name: port.gbit_s and port.gbit_s / 8 for port in hardware_interfaces(hosts[0])}
    verdict = judge_hosts(hosts)
    return Checkup(
        hosts=hosts,
        interfaces_gb_s=rates_gb_s,
        probes=probes,
        findings=verdict.findings,
        outcome=verdict.outcome,
        parts=verdict.parts,
        rails=rails_of(hosts[0]),
    )


class Doctor:
    def __init__(self, options: BackendOptions, timeout_s: float, target: str | None, token: str | None) -> None:
        self._options, self._timeout_s, self._target, self._token = options, timeout_s, target, token
        self._stop = threading.Event()
        self._loadable = BACKENDS.loadable()
        self._seen_hosts: list[list[Host]] = []

    def examine(self, named: Sequence[str] | None) -> Checkup:
        """Probes the named backends, or else all that suit this machine's GPUs and are safe to try."""
        foreign = vendor_info.other_backends(driver.vendor_info())
        backends = named or [name for name in BACKENDS if name not in foreign]
        probe = self._probe_backend if named else self._probe_if_safe
        # A target serves one initiator at a time.
        at_once = 1 if self._target else min(_MAX_AT_ONCE, len(os.sched_getaffinity(0)))
        with ThreadPoolExecutor(at_once) as pool:
            try:
                if self._target:
                    pool.submit(self._reach_target).result()
                probes = list(itertools.chain(*pool.map(probe, backends)))
            finally:
                self._stop.set()
        hosts = self._hosts()
        record_gpudirect(hosts[0], LIMIT_IN_TIMEOUTS * self._timeout_s)
        return checkup_of(hosts, probes)

    def _reach_target(self) -> None:
        """Raises if the target does not answer, so that each backend need not time out on it in turn."""
        result, abnormal_end = self._run({"backend": "null", "initiator_seg_type": "dram"})
        if result is None or result.status != "ok":
            raise RunError(abnormal_end or (result and result.error) or "the target cannot be reached")
        self._seen_hosts.append(result.hosts)

    def _run(self, sweep: dict[str, Any]) -> tuple[Result[SweepPoint] | None, str | None]:
        options = {"filepath": tempfile.gettempdir()} | self._options.changed()
        return run_probe(options | sweep, self._timeout_s, self._target, self._token, self._stop)

    def _probe_if_safe(self, name: str) -> list[Probe]:
        if not (backend := self._loadable.get(name)) or not backend.hazard:
            return self._probe_backend(name)
        cause, remedy = f"not tried: {name} {backend.hazard}", f"ask for it with `xferbench doctor --backend {name}`"
        return [Probe(name, *pair, "unavailable", cause=cause, remedy=remedy) for pair in _PAIRS]

    def _probe_backend(self, backend: str) -> list[Probe]:
        """Probes all pairs in one process, since starting one is slow. After a failure, the rest get one each."""
        probes = self._probe_pairs(backend, _PAIRS)
        for pair in _PAIRS:
            if not any(_covers(probe, pair) for probe in probes):
                probes += self._probe_pairs(backend, [pair])
        return probes

    def _probe_pairs(self, backend: str, pairs: list[Pair]) -> list[Probe]:
        if self._stop.is_set():
            return []
        near, far = zip(*pairs, strict=True)
        sweep = {"backend": backend, "initiator_seg_type": near, "target_seg_type": far}
        result, abnormal_end = self._run(sweep)
        if result is None or not (result.points or abnormal_end):
            return [self._failure(backend, pair, result.error if result else abnormal_end) for pair in pairs]
        self._seen_hosts.append(result.hosts)
        by_pair = grouped(result.points, lambda point: (point.initiator_seg, point.target_seg))
        probes = [
            self._judge(backend, pair, points, result.hosts)
            for pair, points in by_pair.items()
            if len(points) > 1 or points[0].status == "failed"  # A lone point is the write, and the read never ran.
        ]
        states = {point.status for point in result.points}
        is_explained = "failed" in states or states == {"skipped"}
        if cause := abnormal_end or (None if is_explained else result.error):
            # The first pair without an outcome was under way. If there is none, the last broke while closing.
            pair = next((pair for pair in pairs if not any(_covers(probe, pair) for probe in probes)), None)
            if pair is None:
                last = next((probe for probe in reversed(probes) if probe.status != "unavailable"), probes[-1])
                probes.remove(last)
                pair = (last.initiator_seg, last.target_seg)
            probes.append(self._failure(backend, pair, cause))
        return probes

    def _judge(self, backend: str, pair: Pair, points: list[SweepPoint], hosts: list[Host]) -> Probe:
        if failed := next((point for point in points if point.status == "failed"), None):
            return self._failure(backend, pair, failed.reason)
        probe = Probe(backend, *pair, "ok")
        probe.paths = {point.op: point.path for point in points if point.path}
        probe.warnings = list(dict.fromkeys(warning for point in points for warning in point.warnings))
        if skipped := next((point for point in points if point.status == "skipped"), None):
            probe.status, probe.cause = "unavailable", _missing_gpu(pair, hosts) or skipped.cause
            probe.remedy = skipped.remedy or "use another backend"
        elif not all(point.verified for point in points):
            probe.status = "unverified"
        return probe

    def _failure(self, backend: str, pair: Pair, cause: str | None) -> Probe:
        arguments = ["initiator", "--target", self._target] if self._target else ["run"]
        arguments += ["--backend", backend, "--initiator-seg-type", pair[0]]
        arguments += ["--target-seg-type", pair[1]] if pair[1] in SEGS else []
        command = shlex.join(["xferbench", *arguments, "--block-size", "64K", *self._options.arguments()])
        remedy = f"run it alone, to see the library's own messages: {command}"
        return Probe(backend, *pair, "failed", cause=cause, remedy=remedy)

    def _hosts(self) -> list[Host]:
        """Returns the hosts, with the libraries that any probe loaded on them."""
        hosts = max(self._seen_hosts, key=len, default=[]) or [describe_host("initiator")]
        for seen in self._seen_hosts:
            for host, same in zip(hosts, seen, strict=False):
                host.libraries = host.libraries | same.libraries
        return hosts


def hardware_interfaces(host: Host) -> list[Port]:
    return [port for port in host.ports if port.kind == "ethernet" and port.pci_address]


def _missing_gpu(pair: Pair, hosts: list[Host]) -> str | None:
    """Says which side lacks the GPU that the pair needs. It leaves out why, which the host's description gives."""
    roles = [host.role for seg, host in zip(pair, hosts, strict=False) if seg == "vram" and not host.gpus]
    return f"VRAM needs a GPU, and the {roles[0]} has none" if roles else None


def _covers(probe: Probe, pair: Pair) -> bool:
    """Whether the probe stands for this pair. A target that is no memory, such as a file, matches any target."""
    return probe.initiator_seg == pair[0] and (probe.target_seg == pair[1] or probe.target_seg not in SEGS)
