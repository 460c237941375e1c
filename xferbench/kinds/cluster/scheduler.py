"""Schedules a whole cluster run. It reaches the hosts through a `Fleet`, so it can also drive a simulated one."""

import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from statistics import median

from msgspec import structs

from xferbench.errors import RunError
from xferbench.judge.assess import judge_result
from xferbench.judge.fleet import unnamed_faults
from xferbench.judge.fleet_checks import shares_of_slow_gpus
from xferbench.kinds.cluster import schedule
from xferbench.kinds.cluster.all_reduce import FleetAllReduce
from xferbench.kinds.cluster.blame import Blame, list_hosts
from xferbench.kinds.cluster.fabric import describe_fabric
from xferbench.kinds.cluster.host_checks import run_checks
from xferbench.kinds.cluster.inventory import HostInventory, Inventory
from xferbench.kinds.cluster.options import ClusterOptions
from xferbench.kinds.cluster.schedule import Round, Step
from xferbench.kinds.cluster.setup_checks import SetupChecks
from xferbench.kinds.cluster.tasks import Fleet, Task, TaskMaker
from xferbench.kinds.cluster.topology import Switches, Topology, match_hosts
from xferbench.kinds.cluster.transport import choose_transport
from xferbench.results.cluster_point import ClusterPoint, PairTest, Stage
from xferbench.results.grouping import grouped
from xferbench.results.model import Suspect
from xferbench.results.recorder import Recorder

_MOST_PASSES = 16
_MOST_FAILURES = 3  # after this many in a row the survey skips a NIC, as each may cost a whole --timeout
_LOAD_S = 1.0
# A large fleet's file takes seconds to write, so it is saved less often. A kill must still lose under ten seconds.
_LEAST_SAVE_GAP_S, _MOST_SAVE_GAP_S, _SAVE_TIME_SHARE = 1.0, 4.0, 0.05


class ClusterScheduler:
    _maker: TaskMaker  # it is set once the transport is chosen

    def __init__(self, options: ClusterOptions, fleet: Fleet, recorder: Recorder) -> None:
        self._options, self._fleet, self._recorder = options, fleet, recorder
        self._points: list[ClusterPoint] = []  # from finished steps only; the result also has the current step's
        self._current_step: tuple[Sequence[Task], Stage] = (), "survey"
        self._next_save_s = 0.0
        self._failures: Counter[tuple[str, str | None, str]] = Counter()  # consecutive ones, by `Task.ends`
        self._topology = Topology({})
        self._checks: SetupChecks | None = None
        self._pattern, self._is_alone = "pairs", False  # of the current step
        self._all_reduce: FleetAllReduce | None = None
        self._gpu_shares: dict[tuple[str, int | None], float] = {}
        self.rounds = self.steps = 0

    @property
    def inventory(self) -> Inventory:
        return self._maker.inventory

    def run(self, inventories: Mapping[str, HostInventory], switches: Switches | None = None) -> None:
        options, recorder = self._options, self._recorder
        recorder.result.hosts = [structs.replace(found.host, hostname=name) for name, found in inventories.items()]
        if len(inventories) < 2:
            raise RunError(
                f"{len(inventories)} of {len(inventories) + len(self._fleet.lost)} hosts joined, and a pair takes two"
            )
        if switches:
            self._topology = Topology(match_hosts(switches, inventories, options.topology or ""))
        else:
            self._topology = Topology({name: inventory.switches for name, inventory in inventories.items()})
        run_checks(self._fleet, recorder.result, self._hosts_to_check(inventories), recorder.warn)
        self._gpu_shares = shares_of_slow_gpus(recorder.result)
        self._maker, self.rounds, wrong = choose_transport(options, self._fleet, inventories, recorder.warn)
        self._checks = SetupChecks(self.inventory, self._fleet)
        for message in self._checks.renamed_nics():
            recorder.warn(message)
        is_large = len(inventories) > schedule.MAX_HOSTS_FOR_ALL or options.pattern != "pairs"
        is_quick = options.pairs == "quick" or (options.pairs == "auto" and is_large)
        survey = self._plan_survey(is_quick)
        tasks = (self._maker.task(t, options.op_type[0], "load") for steps in survey for step in steps for t in step)
        recorder.plan([self._maker.blank_point(task) for task in tasks], 1)
        recorder.show()
        for task, point in wrong:  # the fault may not recur, and must not be lost
            self._record(self._label([point], task, "survey"))
        for steps in survey:
            self._run_round(steps, "survey")
        self._checks.look_for_flaps()
        self._narrow_down()
        self._load_uplinks()
        if options.pattern == "allreduce":
            self._run_all_reduce(options)
        elif options.pattern != "pairs":
            self._load(is_quick)
        self._checks.look_for_flaps()

    def _run_all_reduce(self, options: ClusterOptions) -> None:
        result, request, leaves = self._recorder.result, self._maker.request, self._topology.leaf_of
        self._all_reduce = FleetAllReduce(self._fleet, result, options, request, self.inventory, leaves)
        self._all_reduce.run(self._recorder.warn)

    def _narrow_down(self) -> None:
        """Runs the retests that `Blame` asks for. A healthy pair runs first and after each bad round, as a control."""
        for _ in range(_MOST_PASSES):
            found = self._update_result()
            if not (found and found.pending.tests):
                break
            self._run_controls(found, found.pending.tests)
            stages: list[tuple[Stage, list[PairTest], Topology | None]] = [
                ("retest", found.pending.together, None),
                ("retest", found.pending.retests, self._topology),
                ("watch", found.pending.watches, self._topology),
                ("control", found.pending.loopbacks, self._topology),
            ]
            for stage, tests, topology in stages:
                for steps in schedule.retest_rounds(tests, topology):
                    first = len(self._points)
                    self._run_round(steps, stage)
                    self._run_controls(found, [p.test for p in self._points[first:] if found.baseline.is_bad(p)])

    def _run_controls(self, found: Blame, tests: Sequence[PairTest]) -> None:
        """Measures a good pair on each rail of `tests`, and another one if the first has slowed."""
        for rail in dict.fromkeys(test.rail for test in tests if not test.gpus):
            for control in found.controls(rail):
                points = self._run_step([control], "control")
                if any(found.baseline.is_at_full_speed(point) for point in points if not point.is_for_latency):
                    break

    def save_progress(self) -> None:
        """Writes the points and suspects so far, if it is time. Call it often while waiting for the fleet."""
        if (started_s := time.monotonic()) < self._next_save_s:
            return
        self._update_result()
        if self._recorder.result.points or self._recorder.result.suspects:
            self._recorder.write()
        gap_s = (time.monotonic() - started_s) / _SAVE_TIME_SHARE
        self._next_save_s = time.monotonic() + min(max(gap_s, _LEAST_SAVE_GAP_S), _MOST_SAVE_GAP_S)

    def conclude(self, error: str | None = None, interrupted: bool = False) -> None:
        found, result = self._update_result(), self._recorder.result
        if found and result.fabric and (hosts := found.hosts_in_doubt()):
            self._recorder.warn(
                f"some pairs were bad, but the run ended before a cause was confirmed: look at {list_hosts(hosts)}"
            )
            result.fabric.unresolved_hosts = hosts
        result.suspects += unnamed_faults(result, judge_result(result))
        if not self._points and not interrupted:
            error = error or "no pair could be measured"
        self._recorder.result.ended_early = error is not None
        self._recorder.conclude(error, interrupted)

    def _update_result(self) -> Blame | None:
        """Updates the result's points and suspects, with the current step's verified points, and returns the blame."""
        result, (tasks, stage) = self._recorder.result, self._current_step
        unfinished = [
            point for task in tasks for point in self._label(self._fleet.points_so_far(task.initiator), task, stage)
        ]
        result.points[len(self._points) :] = unfinished
        result.suspects = [
            Suspect(kind="unreachable", host=host, evidence=f"{host} {cause}")
            for host, cause in self._fleet.lost.items()
        ]
        if self._checks is None:
            return None
        # An unfinished retest is not judged: it could clear a pair before the size at which it was bad has run.
        judged = result.points if stage == "survey" else self._points
        tolerance, lost = self._options.tolerance, self._fleet.lost
        found = Blame(judged, self.inventory, self._topology, tolerance, lost, self._checks.faulty, self._gpu_shares)
        for point in result.points:
            point.of_fleet = None if point.stage == "load" else found.baseline.share(point)
        result.suspects += [*self._checks.suspects, *found.suspects]
        if self._all_reduce:
            result.suspects = self._all_reduce.add_suspects(result.suspects)
        result.fabric = describe_fabric(found, self._topology, judged)
        return found

    def _hosts_to_check(self, joined: Collection[str]) -> Collection[str]:
        return joined

    def _plan_survey(self, is_quick: bool) -> list[Round]:
        """Returns the survey's rounds. Each covers every rail, so that a run that ends early has seen them all.

        Under NCCL the rails run one after another instead, as each change of rail restarts the processes.
        """
        rails, hosts = self.inventory.rails, self.inventory.hosts
        is_rail_by_rail = any(map(self._options.may_use_nccl, hosts.values()))
        within, across = schedule.leaf_rounds(self._topology, is_quick)
        plans = [(pairs, 1) for pairs in within or schedule.pair_rounds([*hosts], is_quick)]
        plans += [(pairs, schedule.QUICK_FLOWS if is_quick else 1) for pairs in across]
        return [
            schedule.round_of(pairs, some_rails, flows)
            for some_rails in ([[rail] for rail in rails] if is_rail_by_rail else [rails])
            for pairs, flows in plans
            if pairs
        ]

    def _run_round(self, steps: Round, stage: Stage) -> None:
        if steps:
            self.rounds += 1
        for step in steps:
            tests = [test for test in step if not (stage == "survey" and self._has_failed_too_often(test))]
            self._run_step(tests, stage)
            if stage == "survey":  # the progress bar counts only the planned tests
                for _ in step:
                    self._recorder.advance()

    def _run_step(self, step: Step, stage: Stage) -> list[ClusterPoint]:
        tests, first = list(filter(self._maker.can_run, step)), len(self._points)
        self.steps += 1
        self._is_alone = schedule.is_alone(tests, self._topology)
        for op in self._options.op_type:
            self._record(self._measure([self._maker.task(test, op, stage) for test in tests], stage))
            tests = [test for test in tests if not test.gpus]  # tests within a host are always writes, so run once
        return self._points[first:]

    def _has_failed_too_often(self, test: PairTest) -> bool:
        """Returns whether to skip the test. All operations are skipped together, or the rest would make it pass."""
        ops = self._options.op_type
        ends = (end for op in ops for end in self._maker.task(test, op, "load").ends)
        return any(self._failures[end] >= _MOST_FAILURES * len(ops) for end in ends)

    def _measure(self, tasks: Sequence[Task], stage: Stage) -> list[ClusterPoint]:
        points = []
        self._current_step = tasks, stage
        for task, outcome in zip(tasks, self._fleet.measure(tasks), strict=True):
            if outcome is None:
                points += self._label(self._fleet.points_so_far(task.initiator), task, stage)
                continue
            if outcome.error and not outcome.is_all_skipped and all(p.status != "failed" for p in outcome.points):
                blank = self._maker.blank_point(task)
                outcome.points.append(structs.replace(blank, status="failed", reason=outcome.error))
            points += self._label(outcome.points, task, stage)
            if report := outcome.probed:
                for point in outcome.points:
                    point.hops, point.blocked = report.hops, report.blocked if outcome.error else None
                    point.flow_ports = report.ports if task.is_tcp else None
            for end in task.ends:
                self._failures[end] = self._failures[end] + 1 if outcome.error else 0
            for warning in outcome.warnings:
                self._recorder.warn(warning)
        self._current_step = (), stage
        return points

    def _label(self, points: list[ClusterPoint], task: Task, stage: Stage) -> list[ClusterPoint]:
        for point in points:
            point.initiator_host, point.target_host = task.initiator, task.target
            point.initiator_nic, point.target_nic, point.rail = task.request.nic, task.target_nic, task.rail
            point.stage, point.round, point.step, point.alone = stage, self.rounds, self.steps, self._is_alone
            point.flow, point.pattern = task.flow, self._pattern
            if task.request.flow_label and point.backend == "verbs":  # a flow that never connected has no traits
                point.traits = structs.replace(point.traits, flow_labels=(task.request.flow_label,))
        return points

    def _load_uplinks(self) -> None:
        """Fills the leaves' uplinks on the first rail, to measure how far they are oversubscribed."""
        rail = self.inventory.rails[0]
        if self._topology.leaves and (found := self._working_hosts(rail)):
            suspects = {host for suspect in self._recorder.result.suspects for host in (suspect.host, *suspect.hosts)}
            if step := schedule.uplink_step(self._topology, rail, {*found[0]} - suspects):
                self._load_once("uplinks", step, found[1])

    def _load(self, is_quick: bool) -> None:
        for rail in self.inventory.rails:
            if found := self._working_hosts(rail):
                for step in schedule.load_steps(self._options.pattern, found[0], rail, is_quick):
                    self._load_once(self._options.pattern, step, found[1])

    def _working_hosts(self, rail: str | None) -> tuple[list[str], float] | None:
        """Returns the hosts that moved data on the rail and a large transfer's time, or None for under two hosts."""
        pairs = [p for p in self._points if p.stage == "survey" and p.rail == rail and p.status == "ok"]
        transfers_s = [p.seconds / p.transfers for p in pairs if p.block_bytes == max(self._maker.request.sizes)]
        able = {host for point in pairs for host in (point.sender, point.receiver)} - self._fleet.lost.keys()
        hosts = [host for host in self.inventory.hosts if host in able]
        return (hosts, median(transfers_s)) if transfers_s and len(hosts) > 1 else None

    def _load_once(self, pattern: str, step: Step, transfer_s: float) -> None:
        """Runs one step of a load. All flows move the same bytes between the same two barriers."""
        step, size_bytes = list(filter(self._maker.can_run, step)), max(self._maker.request.sizes)
        options, fan_in = self._options, max(Counter(test.receiver for test in step).values(), default=1)
        duration_s = options.duration or options.measure_time or _LOAD_S
        count = options.num_iter or max(2, round(duration_s / transfer_s / fan_in))
        # A host is the initiator of one flow at most.
        tasks = [self._maker.task(test, "write", "load") for test in step]
        for task in tasks:
            task.request.sizes, task.request.count, task.request.in_step = (size_bytes,), count, True
        self.rounds, self.steps, self._pattern, self._is_alone = self.rounds + 1, self.steps + 1, pattern, False
        points = self._measure(tasks, "load")
        measured = [p for p in points if p.status == "ok"]
        loads = grouped(measured, lambda p: (p.backend, p.case, p.pattern == "incast" and p.receiver))
        for flows in loads.values():
            rates = [point.bandwidth_gb_s or 0 for point in flows]
            total_gb_s = sum(point.bytes for point in flows) / max(point.seconds for point in flows) / 1e9
            fairness = sum(rates) ** 2 / len(rates) / sum(rate**2 for rate in rates)
            for point in flows:
                point.flows, point.total_gb_s, point.fairness = len(flows), total_gb_s, fairness
        self._record(points)

    def _record(self, points: Sequence[ClusterPoint]) -> None:
        self._recorder.result.points[len(self._points) :] = points  # in place of the step's unfinished ones
        for point in points:
            self._recorder.record(point, len(self._points))
            self._points.append(point)
