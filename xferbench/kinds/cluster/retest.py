"""`cluster --retest`, which measures only the suspects of an earlier run, against hosts that passed in it."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import median

from xferbench import redaction
from xferbench.errors import RunError, UsageError
from xferbench.judge.assess import judge_result
from xferbench.judge.collectives import fleet_runs
from xferbench.judge.fleet_pairs import host_model
from xferbench.judge.fleet_retest import hosts_of, is_within_a_host, judge_retest, may_pass_through
from xferbench.judge.result_index import ResultIndex
from xferbench.kinds.cluster import schedule
from xferbench.kinds.cluster.blame import list_hosts
from xferbench.kinds.cluster.inventory import HostInventory
from xferbench.kinds.cluster.options import ClusterOptions
from xferbench.kinds.cluster.scheduler import ClusterScheduler
from xferbench.kinds.cluster.tasks import Fleet, Task
from xferbench.kinds.cluster.topology import Switches
from xferbench.results import store
from xferbench.results.cluster_point import ClusterPoint, PairTest, Stage
from xferbench.results.model import Result, Suspect
from xferbench.results.recorder import Recorder
from xferbench.sweep.options import Sweep
from xferbench.wording import format_number

_PARTNERS = 3
_BAD_PAIRS = 3  # how many of a switch's or a path's slowest pairs run again
_INTERMITTENT_FLOWS = 4  # a fault that comes and goes needs time to show
_PATH_FLOWS = 8  # ports differ between runs, so it takes several flows to meet the same path
_SIZES = frozenset({"block_size", "start_block_size", "max_block_size"})


def read_earlier(options: ClusterOptions) -> tuple[Result[ClusterPoint], ClusterOptions]:
    """Returns the earlier result, and the options with that run's in place of those that were not given."""
    earlier = store.load(options.retest or "")
    if earlier.kind != "cluster":
        raise UsageError(f"--retest: {options.retest} is a result of {earlier.kind}, not of cluster")
    if not _suspects_of(earlier):
        raise UsageError(f"--retest: {options.retest} has no suspects; drop --retest to measure the whole fleet")
    given = options.changed()
    names = {field.name for field in Sweep.fields()} | {"tolerance"}
    names -= given.keys() | (_SIZES if _SIZES & given.keys() else set())
    if earlier.options.get("pattern") == ["allreduce"] and "pattern" not in given:  # no other load names suspects
        names.add("pattern")
    inherited = {
        name: texts[0] if len(texts) == 1 else texts
        for name, texts in earlier.options.items()
        if name in names and redaction.HIDDEN not in "".join(texts)
    }
    return earlier, replace(options, **inherited)  # type: ignore[arg-type]


def _suspects_of(earlier: Result[ClusterPoint]) -> list[Suspect]:
    """Returns the result's suspects, plus the parts that its run could neither clear nor confirm."""
    uncleared = [outcome.suspect for outcome in judge_retest(ResultIndex(earlier)) if outcome.state == "not cleared"]
    unresolved = earlier.fabric.unresolved_hosts if earlier.fabric else []
    unconfirmed = [Suspect(kind="host", host=h, is_certain=False, evidence=f"{h} was in bad pairs") for h in unresolved]
    return [*earlier.suspects, *uncleared, *unconfirmed]


class RetestScheduler(ClusterScheduler):
    """Surveys only the earlier suspects and their partners. Whatever is bad is then narrowed down as in any run."""

    def __init__(
        self, options: ClusterOptions, fleet: Fleet, recorder: Recorder, earlier: Result[ClusterPoint]
    ) -> None:
        self._given_options = options
        # The sizes and the backend that the earlier run chose are kept, so that the rates can be compared.
        if surveyed := [point for point in earlier.points if point.stage == "survey" and point.status == "ok"]:
            if not options.has_sizes:
                options = replace(options, block_size=tuple(sorted({point.block_bytes for point in surveyed})))
            if "backend" not in options.changed():
                options = replace(options, backend=(surveyed[0].backend,))
        super().__init__(options, fleet, recorder)
        self._earlier = earlier
        self._suspects = recorder.result.earlier_suspects = _suspects_of(earlier)
        leaves = earlier.fabric.leaves if earlier.fabric else {}
        self._leaf_of = {host: leaf for leaf, hosts in leaves.items() for host in hosts}
        self._groups: list[tuple[Suspect, list[str], list[str]]] = []  # each suspect, its hosts and their partners
        self._earlier_gb_s: dict[Hashable, float] = {}  # the healthy rates, by `_likeness`

    def run(self, inventories: Mapping[str, HostInventory], switches: Switches | None = None) -> None:
        parts, named = judge_result(self._earlier).parts, {h for s in self._suspects for h in (s.host, s.peer)}
        passed = {p.host for p in parts if p.status == "pass"} - {p.host for p in parts if p.status == "fail"} - named
        # If the whole fleet was at fault no host has passed, and the link's limit decides.
        candidates = [host for host in inventories if host in passed] or [h for h in inventories if h not in named]
        for suspect in self._suspects:
            own = self._own_hosts(suspect, inventories)
            self._groups.append((suspect, own, self._partners(suspect, own, candidates, inventories)))
        if not any(own or not hosts_of(s) or s.host in self._fleet.lost for s, own, _ in self._groups):
            absent = list_hosts([host for suspect in self._suspects for host in hosts_of(suspect)])
            raise UsageError(f"--retest: no suspect is among the hosts that joined; the suspects are on {absent}")
        chosen = {host for _, own, partners in self._groups for host in (*own, *partners)}
        # The checks of the set-up go by the majority, so most hosts must be healthy ones.
        chosen.update(candidates[: len(named) if len(chosen & passed) < len(named) else 0])
        if self._options.pattern == "allreduce":  # its search finds a slow group only beside enough healthy ones
            chosen.update(candidates[: _PARTNERS * sum(len(own) for _, own, _ in self._groups)])
        rates_gb_s = defaultdict(list)
        for p in self._earlier.points:
            if p.bandwidth_gb_s and p.of_fleet and {p.sender, p.receiver} <= chosen:
                rates_gb_s[self._likeness(p)].append(p.bandwidth_gb_s / p.of_fleet)
        self._earlier_gb_s = {likeness: median(rates) for likeness, rates in rates_gb_s.items()}
        fabric = self._earlier.fabric
        if not switches and fabric and not fabric.is_inferred and chosen <= self._leaf_of.keys():
            switches = {host: [leaf] for host, leaf in self._leaf_of.items()}
        super().run({name: found for name, found in inventories.items() if name in chosen}, switches)

    def _own_hosts(self, suspect: Suspect, joined: Collection[str]) -> list[str]:
        """Returns the suspect's hosts to retest, if they `joined`: those in its slowest pairs, plus its first few."""
        of_pairs = [host for test in self._slowest_tests(suspect, joined) for host in test.hosts]
        own = [host for host in hosts_of(suspect) if host in joined]
        return list(dict.fromkeys([*(host for host in of_pairs if host in own), *own[:_PARTNERS]]))

    def _slowest_tests(self, suspect: Suspect, joined: Collection[str]) -> list[PairTest]:
        """Returns the earlier run's slowest tests through a suspect that lies between hosts."""
        if suspect.kind not in ("link", "switch", "path"):
            return []
        points = [
            p for p in self._earlier.points if p.stage != "load" and not p.is_own and may_pass_through(p, suspect)
        ]
        points.sort(key=lambda p: (not p.alone, p.status == "ok", p.is_for_latency, p.of_fleet or 0))
        tests = dict.fromkeys(p.test for p in points if p.sender in joined and p.receiver in joined)
        return list(tests)[: _BAD_PAIRS if hosts_of(suspect) else 0]

    def _partners(
        self, suspect: Suspect, own: Sequence[str], candidates: Sequence[str], inventories: Mapping[str, HostInventory]
    ) -> list[str]:
        """Returns healthy partners, if possible of the same model and leaf. For a switch, their leaves differ."""
        leaves, models = {self._leaf_of.get(h) for h in own}, {host_model(inventories[h].host) for h in own}
        in_doubt = {host for other in self._suspects if other.kind == "switch" for host in other.hosts}

        one_of_each_leaf = {self._leaf_of.get(host): host for host in candidates}.values()

        def unfitness(host: str) -> tuple[bool, ...]:
            is_placed = host in one_of_each_leaf if suspect.kind == "switch" else self._leaf_of.get(host) in leaves
            return host_model(inventories[host].host) not in models, not is_placed, host in in_doubt

        of_pairs = [host for test in self._slowest_tests(suspect, inventories) for host in test.hosts]
        fittest = sorted((host for host in candidates if host not in hosts_of(suspect)), key=unfitness)[:_PARTNERS]
        return [host for host in dict.fromkeys([*fittest, *of_pairs]) if host not in own]

    def _rails_of(self, suspect: Suspect) -> Sequence[str | None]:
        rails, host = self.inventory.rails, suspect.host or ""
        return [
            rail for rail in rails if suspect.nic in (rail, self.inventory.nic(host, rail)) and suspect.nic
        ] or rails

    def _hosts_to_check(self, joined: Collection[str]) -> Collection[str]:
        hosts: set[str] = set()
        for suspect, own, partners in self._groups:
            if suspect.cause == "inspected" or suspect.kind in ("host", "unreachable") or is_within_a_host(suspect):
                hosts.update(own, partners)
        return hosts

    def _plan_survey(self, is_quick: bool) -> list[schedule.Round]:
        tests = dict.fromkeys(test for group in self._groups for test in self._tests(*group))
        # Each host must pass with some other, or it would count as untested.
        idle = [host for host in self.inventory.hosts if all(host not in test.hosts for test in tests)]
        met = [host for _, _, partners in self._groups for host in partners]
        pairs = [(host, other) for host in idle for other in [h for h in (*met, *idle) if h != host][:1]]
        tests |= dict.fromkeys(_both_ways(pairs, self.inventory.rails[:1]))
        return schedule.retest_rounds(tests, self._topology)

    def _tests(self, suspect: Suspect, own: list[str], partners: list[str]) -> Iterator[PairTest]:
        if is_within_a_host(suspect):
            return
        rails, fittest = self._rails_of(suspect), partners[:_PARTNERS]
        # The partners are also tested with each other, as the healthy rate must not come from the suspect.
        yield from _both_ways(list(itertools.combinations(fittest, 2)), rails)
        if len(own) == 1:
            flows = _INTERMITTENT_FLOWS if suspect.cause == "intermittent" else 1
            yield from _both_ways([(own[0], partner) for partner in fittest], rails, flows)
        else:
            yield from _both_ways([*itertools.pairwise(own), *zip(own, itertools.cycle(fittest))], rails)
        for test in self._slowest_tests(suspect, self.inventory.hosts):
            yield test
            yield from _both_ways([test.hosts], rails)

    def _narrow_down(self) -> None:
        """First runs further flows over each suspect path, as retests, since only those have their hops probed."""
        for suspect in (suspect for suspect in self._suspects if suspect.kind == "path"):
            pairs = dict.fromkeys(test.hosts for test in self._slowest_tests(suspect, self.inventory.hosts))
            tests = _both_ways(list(pairs), self._rails_of(suspect), _PATH_FLOWS)
            for steps in schedule.retest_rounds(dict.fromkeys(tests), self._topology):
                self._run_round(steps, "retest")
        super()._narrow_down()

    def _run_all_reduce(self, options: ClusterOptions) -> None:
        """Runs the all-reduce, and raises if it is slower than the earlier run's was without the suspects."""
        super()._run_all_reduce(self._given_options)  # so that a default size is scaled up, as in the earlier run
        now = fleet_runs(self._recorder.result)[-1]  # a search among so few hosts may find no slow one by itself
        confirming = [r for r in fleet_runs(self._earlier) if r.purpose == "confirm" and r.size_bytes == now.size_bytes]
        gb_s, earlier_gb_s = now.bus_gb_s or 0, max((run.bus_gb_s or 0 for run in confirming), default=0)
        if gb_s < (1 - options.tolerance / 100) * earlier_gb_s:
            raise RunError(
                f"the all-reduce reaches {format_number(gb_s)} GB/s, and reached {format_number(earlier_gb_s)} without "
                "the suspects; retest with more hosts that passed"
            )

    def _load_uplinks(self) -> None:
        """Does nothing, since a few hosts cannot fill the uplinks."""

    def _label(self, points: list[ClusterPoint], task: Task, stage: Stage) -> list[ClusterPoint]:
        for point in super()._label(points, task, stage):
            if point.bandwidth_gb_s and (earlier_gb_s := self._earlier_gb_s.get(self._likeness(point))):
                point.of_earlier = point.bandwidth_gb_s / earlier_gb_s
        return points

    def _likeness(self, point: ClusterPoint) -> Hashable:
        crosses_leaves = self._leaf_of.get(point.sender) != self._leaf_of.get(point.receiver)
        return point.backend, point.op, point.case, point.test.rail, point.test.gpus, crosses_leaves


def _both_ways(pairs: Sequence[schedule.HostPair], rails: Sequence[str | None], flows: int = 1) -> Iterator[PairTest]:
    return itertools.chain(*schedule.round_of(pairs, rails, flows))
