"""Holds one rail's runs while the checks for NICs, switches and paths each remove the bad runs that they explain."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from xferbench.judge.fleet_pairs import FleetBaseline, JudgedRun
from xferbench.kinds.cluster.inventory import Inventory
from xferbench.kinds.cluster.topology import Topology
from xferbench.results.cluster_point import PairTest
from xferbench.results.grouping import grouped

Direction = Literal["send", "receive"]
DIRECTIONS: tuple[Direction, ...] = ("send", "receive")


class NicEnd(NamedTuple):
    """One direction of one host's NIC."""

    host: str
    direction: Direction

    def partner_in(self, test: PairTest) -> "NicEnd":
        return NicEnd(test.receiver, "receive") if self.direction == "send" else NicEnd(test.sender, "send")


def ends_of(test: PairTest) -> tuple[NicEnd, NicEnd]:
    return NicEnd(test.sender, "send"), NicEnd(test.receiver, "receive")


@dataclass
class Culprit:
    """A part of one rail with the bad runs that it explains."""

    kind: Literal["nic", "switch", "path", "link"]
    rail: str | None
    hosts: Sequence[str]
    runs: list[JudgedRun]
    remark: str = ""
    name: str | None = None
    is_certain: bool = True
    is_intermittent: bool = False
    end: NicEnd | None = None  # the direction of a NIC with a steady fault


@dataclass
class PendingTests:
    """The pair tests that must run before further parts can be blamed."""

    together: list[PairTest] = field(default_factory=list)  # these may run concurrently, as only a pass is evidence
    retests: list[PairTest] = field(default_factory=list)
    watches: list[PairTest] = field(default_factory=list)
    loopbacks: list[PairTest] = field(default_factory=list)  # to tell a host that is short of CPU from a bad NIC

    @property
    def tests(self) -> list[PairTest]:
        return [*self.together, *self.retests, *self.watches, *self.loopbacks]


def islands_of(groups: Mapping[str, str], runs: Iterable[JudgedRun]) -> list[list[str]]:
    """Returns the connected components of hosts, which are joined by passing both ways or by being in one group."""
    passed = {(groups.get(run.test.sender), groups.get(run.test.receiver)) for run in runs if not run.fault}
    members: dict[str, set[str]] = {group: {group} for group in groups.values()}
    for near, far in passed:
        if near and far and (far, near) in passed and members[near] is not members[far]:
            smaller, larger = sorted((members[near], members[far]), key=len)
            larger |= smaller
            members |= dict.fromkeys(smaller, larger)
    return list(grouped(groups, lambda host: id(members[groups[host]])).values())


class RailBlame:
    """Holds a rail's runs. Each `blame_*` function takes the bad ones that it explains, adding culprits or tests.

    A good run always counts. A bad one proves something only if it ran alone, since healthy pairs share uplinks.
    """

    def __init__(
        self,
        rail: str | None,
        inventory: Inventory,
        topology: Topology,
        baseline: FleetBaseline,
        is_explained: Callable[[JudgedRun], bool],
        left_out: Collection[str],
        pending: PendingTests,
    ) -> None:
        self.rail, self.inventory, self.topology, self.baseline = rail, inventory, topology, baseline
        self.pending = pending
        self.hosts = [host for host in inventory.hosts if inventory.has(host, rail) and host not in left_out]
        self.places = {host: place for place, host in enumerate(self.hosts)}
        self.runs = self._runs_without(is_explained)
        self.leaf_of = {host: topology.leaf_of[host] for host in self.hosts if topology.leaves} or self._infer_leaves()
        if len(set(self.leaf_of.values())) > 1:
            baseline.allow_for_uplinks(rail, self.leaf_of, bool(topology.leaves))
            self.runs = self._runs_without(is_explained) if rail in baseline.crossing_shares else self.runs
        self.by_end: dict[NicEnd, list[JudgedRun]] = defaultdict(list)
        for run in self.runs:
            for end in ends_of(run.test):
                self.by_end[end].append(run)
        self.by_test = grouped(self.runs, lambda run: run.test)
        self.flows = grouped(self.by_test, lambda test: test.hosts)  # the tests, by sender and receiver
        self.unexplained = [run for run in self.runs if run.fault]
        self.culprits: list[Culprit] = []
        self.is_dead = bool(self.runs) and all(point.status != "ok" for run in self.runs for point in run.points)

    def controls(self) -> list[PairTest]:
        """Returns two tests that passed, between hosts with few bad runs, and with no host in common if possible."""
        bad = Counter(host for run in self.runs if run.fault for host in run.test.hosts)
        good = [run.test for run in self.runs if run.stage == "survey" and not (run.fault or run.is_capped)]
        good = [test for test in good if self.places.keys() >= {*test.hosts}]  # a lost host can run no control
        used = [run.test for run in self.runs if run.stage == "control"]
        ranked = sorted(good, key=lambda test: (bad[test.sender] + bad[test.receiver], test not in used[:1]))
        others = sorted(ranked[1:], key=lambda test: not {*test.hosts}.isdisjoint(ranked[0].hosts))
        return ranked[:1] + others[:1]

    def recovered(self) -> list[JudgedRun]:
        """Returns the runs that were bad while other pairs ran, and whose test then passed when it ran by itself."""
        return [run for run in self.unexplained if not run.alone and self.has_recovered(run.test)]

    def _runs_without(self, is_explained: Callable[[JudgedRun], bool]) -> list[JudgedRun]:
        return [
            run
            for run in self.baseline.runs(self.rail)
            if not run.fault
            or (run.stage != "control" and self.places.keys() >= {*run.test.hosts} and not is_explained(run))
        ]

    def _infer_leaves(self) -> dict[str, str]:
        """Infers the leaf switches from which hosts reach each other at full speed, so wide uplinks go unseen."""
        islands = islands_of({host: host for host in self.hosts}, self.runs)
        return {host: island[0] for island in islands if len(island) > 1 for host in island}

    def take(self, explains: Callable[[PairTest], bool]) -> list[JudgedRun]:
        taken = [run for run in self.unexplained if explains(run.test)]
        self.unexplained = [run for run in self.unexplained if not explains(run.test)]
        return taken

    def test_of(self, end: NicEnd, partner: str, flow: int = 0) -> PairTest:
        sender, receiver = (end.host, partner) if end.direction == "send" else (partner, end.host)
        return PairTest(sender, receiver, self.rail, flow=flow)

    def passes(self, end: NicEnd) -> bool:
        """Returns whether the NIC has shown its full rate, or the most that a retest could show."""
        return any(not run.fault and (run.stage == "retest" or not run.is_capped) for run in self.by_end.get(end, ()))

    def unshared(self) -> list[JudgedRun]:
        """Returns the unexplained runs that a shared uplink cannot have caused, as it slows several pairs at once."""
        bad_in_step = Counter(run.step for run in self.unexplained)
        return [run for run in self.unexplained if run.alone or bad_in_step[run.step] == 1 or is_wrong(run)]

    def crowded_steps(self) -> set[int]:
        """Returns the steps in which several pairs were slow, counting those that already have a cause."""
        slow = (run for run in self.baseline.runs(self.rail) if run.fault and run.fault.status == "ok")
        return {step for step, count in Counter(run.step for run in slow if not run.alone).items() if count > 1}

    def has_passed(self, test: PairTest) -> bool:
        return any(not run.fault for run in self.by_test[test])

    def count_alone(self, test: PairTest) -> tuple[int, int]:
        """Returns how many of the test's isolated runs after the survey were bad, and how many were good."""
        runs = [run for run in self.by_test.get(test, ()) if run.alone and run.stage != "survey"]
        return (bad := sum(bool(run.fault) for run in runs)), len(runs) - bad

    def has_recovered(self, test: PairTest) -> bool:
        bad, good = self.count_alone(test)
        return good >= min(max(bad, 1), 2)


def is_wrong(run: JudgedRun) -> bool:
    return bool(run.fault and run.fault.mismatch)


def is_late(run: JudgedRun) -> bool:
    return bool(run.fault and run.fault.status == "ok" and run.fault.is_for_latency)
