"""Finds the suspects in the points measured so far, and the further pair tests that are needed to confirm others."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from xferbench.judge import thresholds as t
from xferbench.judge.fleet_pairs import FleetBaseline, JudgedRun, is_under_its_limit, risen_counters, share_of_limit
from xferbench.kinds.cluster.blame_nics import blame_intermittent_nics, blame_steady_nics
from xferbench.kinds.cluster.blame_paths import blame_paths_and_links
from xferbench.kinds.cluster.blame_switches import blame_switches
from xferbench.kinds.cluster.inventory import Inventory
from xferbench.kinds.cluster.rail_blame import Culprit, Direction, PendingTests, RailBlame, is_late
from xferbench.kinds.cluster.topology import Topology
from xferbench.results.cluster_point import ClusterPoint, PairTest
from xferbench.results.grouping import grouped
from xferbench.results.model import Suspect, SuspectCause

_GPU_SHARE_MARGIN = 0.75  # below 1, as a narrow GPU link may slow a NIC's reads more than it slows a copy engine
_VERBS = {"send": "sends", "receive": "receives"}
_MOST_NAMED_HOSTS = 8


def list_hosts(hosts: Sequence[str]) -> str:
    more = len(hosts) - _MOST_NAMED_HOSTS
    return ", ".join(hosts[:_MOST_NAMED_HOSTS]) + (f" and {more} more" if more > 0 else "")


class Blame:
    """Analyses a cluster's points. `suspects` holds the parts found at fault, and `pending` the tests to run next.

    The bad runs of `lost` hosts, and of the hosts and rails that are known to be `faulty`, need no other cause.
    `gpu_shares` has the share of the fleet's rate of each GPU that its host's check found to be slow.
    """

    def __init__(
        self,
        points: Sequence[ClusterPoint],
        inventory: Inventory,
        topology: Topology,
        tolerance_percent: float,
        lost: Collection[str],
        faulty: Collection[tuple[str | None, str | None]],
        gpu_shares: Mapping[tuple[str, int | None], float],
    ) -> None:
        self._inventory, self._lost = inventory, lost
        self.baseline = baseline = FleetBaseline(points, inventory.hosts, tolerance_percent)
        self.pending = PendingTests()
        self._loopbacks_gb_s: dict[str, list[float]] = defaultdict(list)
        for point in points:
            if point.is_own and point.stage == "control" and not point.is_for_latency:
                self._loopbacks_gb_s[point.sender].append(point.bandwidth_gb_s or 0)
        self._gpu_shares = gpu_shares
        self.rails = [
            RailBlame(
                rail, inventory, topology, baseline, self._is_due_to_a_gpu,
                {*lost, *(host for host, its_rail in faulty if host and its_rail == rail)}, self.pending,
            )
            for rail in inventory.rails
        ]  # fmt: skip
        for rail in self.rails:
            if rail.unexplained and not rail.is_dead:
                blame_steady_nics(rail)
                blame_switches(rail)
                blame_intermittent_nics(rail)
                blame_paths_and_links(rail)
        self.suspects = [
            *(self._dead_rail(rail) for rail in self.rails if rail.is_dead),
            *self._name([culprit for rail in self.rails for culprit in rail.culprits]),
            *self._under_the_limit(),
        ]

    def controls(self, rail: str | None) -> list[PairTest]:
        return next((blame.controls() for blame in self.rails if blame.rail == rail), [])

    def hosts_in_doubt(self) -> list[str]:
        """Returns the hosts with tests still pending, and those of pairs that often failed for no known cause."""
        hosts = {host for test in self.pending.tests for host in test.hosts}
        for rail in self.rails:
            bad = [run for run in rail.unexplained if run.alone and not is_late(run)]
            counts = Counter(frozenset(run.test.hosts) for run in bad)
            retests = Counter(frozenset(run.test.hosts) for run in bad if run.stage == "retest")
            least = int(t.BAD_RUNS.value)
            hosts.update(*(pair for pair in retests if retests[pair] >= least and counts[pair] >= 2 * least))
        return sorted(hosts)

    def _is_due_to_a_gpu(self, run: JudgedRun) -> bool:
        if not (fault := run.fault):
            return False
        ends = self._gpu_shares.keys() & zip((fault.initiator_host, fault.target_host), fault.gpus, strict=True)
        return any((self.baseline.share(fault) or 0) >= _GPU_SHARE_MARGIN * self._gpu_shares[end] for end in ends)

    def _dead_rail(self, rail: RailBlame) -> Suspect:
        faults = _faults(rail.runs)
        evidence = f"no pair works{_on(rail.rail)}, so no host can be singled out ({faults[-1].reason})"
        return Suspect(kind="link", nic=rail.rail, cause=_cause(faults), evidence=evidence)

    def _name(self, culprits: Sequence[Culprit]) -> Iterator[Suspect]:
        """Yields a suspect for each part. A fault that is on all rails of its hosts is named once, without a NIC."""
        alike = grouped(culprits, lambda c: (c.kind, frozenset(c.hosts), c.end, c.is_certain))
        parts: dict[object, tuple[str | None, list[Culprit]]] = {}
        for group in alike.values():
            rails = [r for r in self._inventory.rails if all(self._inventory.has(h, r) for h in group[0].hosts)]
            for culprit in group:
                rail = None if len(group) == len(rails) > 1 else culprit.rail
                parts.setdefault((culprit.kind, frozenset(culprit.hosts), rail), (rail, []))[1].append(culprit)
        for rail, group in sorted(parts.values(), key=lambda part: (part[1][0].hosts[0], part[0] or "")):
            if suspect := self._suspect(rail, group):
                yield suspect

    def _suspect(self, rail: str | None, group: Sequence[Culprit]) -> Suspect | None:
        first, runs = group[0], [run for culprit in group for run in culprit.runs]
        host, faults = first.hosts[0], _faults(runs)
        ways: dict[Direction, list[JudgedRun]] = defaultdict(list)
        for run in runs:
            is_out = run.test.sender in (first.hosts if first.kind in ("switch", "path") else [host])
            ways["send" if is_out else "receive"].append(run)
        # Pairs that ran at once may have shared an uplink, so their rates are quoted only if no pair ran by itself.
        shown = {way: _faults([run for run in own if run.alone] or own) for way, own in ways.items()}
        seen = " and ".join(self.baseline.describe(shown[way], _VERBS[way]) for way in sorted(ways, reverse=True))
        suspect = Suspect(kind=first.kind, nic=rail, cause=_cause(faults), is_certain=first.is_certain, evidence="")
        suspect.direction = "both" if len(ways) == 2 else next(iter(ways))
        remark = first.remark
        if first.kind in ("switch", "path"):
            suspect.hosts, suspect.name = list(first.hosts), first.name
            switch = " ".join(filter(None, ["the switch", first.name, "over", list_hosts(first.hosts)]))
            subject = (switch if first.kind == "switch" else "a path") + _on(rail)
        else:
            suspect.host, suspect.nic = host, self._inventory.nic(host, rail)
            subject = " ".join(filter(None, [host, suspect.nic]))
        if first.kind == "link":
            suspect.peer = first.hosts[1]
        elif first.kind == "nic":
            suspect.kind = "nic" if rail else "host"
            if first.is_intermittent and suspect.cause == "measured":
                suspect.cause = "intermittent"
            rails = len({culprit.rail for culprit in group})
            partners = len({name for run in runs for name in run.test.hosts}) - 1
            remark = (remark or f"with all {partners} partners") + (f", on all {rails} NICs" if rails > 1 else "")
            if all(p.status == "ok" and p.traits.over_sockets and self.baseline.is_behind_the_fleet(p) for p in faults):
                if self._request_loopbacks([host, *(test.sender for test in self.controls(first.rail)[:1])], runs=1):
                    return None
                best_gb_s = {name: max(rates) for name, rates in self._loopbacks_gb_s.items()}
                if shortage := self.baseline.is_short_of_cpu(host, faults, best_gb_s):
                    # The loopback is repeated, so that one moment of CPU load cannot excuse a bad NIC.
                    if self._request_loopbacks([host], runs=int(t.BAD_RUNS.value)):
                        return None
                    suspect.kind, suspect.nic, suspect.cause, suspect.is_certain = "host", None, "cpu", False
                    subject, remark = host, f"it is short of CPU, as {shortage}"
        suspect.evidence = "; ".join([f"{subject} {seen}", remark, *risen_counters(faults, first.hosts)])
        return suspect

    def _request_loopbacks(self, hosts: Sequence[str], runs: int) -> bool:
        """Queues a loopback test for each host that has had fewer than `runs`, and returns whether any was due."""
        missing = [PairTest.loopback(name) for name in hosts if len(self._loopbacks_gb_s.get(name, ())) < runs]
        self.pending.loopbacks += [test for test in missing if test not in self.pending.loopbacks]
        return bool(missing)

    def _under_the_limit(self) -> Iterator[Suspect]:
        """Yields suspects where all like hosts are far below the link's limit, which no comparison of pairs can show.

        Their median pair must also be slow when it runs by itself, since oversubscription is no fault.
        """
        slow = []  # each slow class's typical pair, the hosts that are in all of its pairs, and whether it ran alone
        for alike in self.baseline.peers.values():
            if alike[0].is_own or alike[0].is_for_latency:
                continue
            surveyed = [p for p in alike if p.stage == "survey" and not {p.sender, p.receiver} & {*self._lost}]
            if not (good := [point for point in surveyed if self.baseline.is_at_full_speed(point)]):
                continue
            typical = sorted(good, key=lambda point: point.bandwidth_gb_s or 0)[len(good) // 2]
            again = [point for point in alike if point.stage == "retest" and point.test == typical.test]
            if not all(map(is_under_its_limit, [typical, *again])):
                continue
            in_all = {typical.sender, typical.receiver}.intersection(*({p.sender, p.receiver} for p in surveyed))
            self.pending.retests += [typical.test] * (missing := max(int(t.BAD_RUNS.value) - 1 - len(again), 0))
            slow.append((typical, in_all, not missing))
        named = set()
        for typical, in_all, is_confirmed in slow:
            host, rail = next(iter(in_all)) if len(in_all) == 1 else None, typical.rail
            if any(other.rail == rail and len(hosts) != 1 and host not in hosts for other, hosts, _ in slow):
                host = None  # pairs without this host are as slow
            if is_confirmed and (host, rail) not in named:
                named.add((host, rail))
                who = f"{host}, which is like no other host," if host else "the whole fleet"
                evidence = f"{who} runs at {share_of_limit(typical)}{_on(rail)}, and so does a pair alone"
                yield Suspect(
                    kind="link" if host is None else "nic" if rail else "host", host=host, nic=rail, evidence=evidence
                )


def _faults(runs: Sequence[JudgedRun]) -> list[ClusterPoint]:
    return [run.fault for run in runs if run.fault]


def _cause(faults: Sequence[ClusterPoint]) -> SuspectCause:
    return "mtu" if 2 * sum(point.blocked == "large frames" for point in faults) > len(faults) else "measured"


def _on(rail: str | None) -> str:
    return f" on {rail}" if rail else ""
