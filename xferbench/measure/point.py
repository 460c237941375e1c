"""One repeat of one point, from choosing the engine to the ceiling."""

import copy
import functools
from collections import Counter, defaultdict
from collections.abc import Callable
from statistics import fmean

from xferbench.backends.support.data_address import NO_EFFECT
from xferbench.errors import Unavailable
from xferbench.measure import passes
from xferbench.measure.ceiling import Ceiling, Ceilings
from xferbench.measure.limit import set_limit
from xferbench.measure.network import settle_route
from xferbench.measure.pairing import Pairing
from xferbench.measure.runner import BackendRunner
from xferbench.measure.statistics import unless_beaten
from xferbench.measure.tally import Tally
from xferbench.measure.trial import Trial, try_engines
from xferbench.results.model import SweepPoint
from xferbench.sweep.case import Case, Lane
from xferbench.sweep.study import Hosts, Study

# A network needs longer than a copy to reach its pace.
_MAPPED_MEASURE_S, _UNMAPPED_MEASURE_S = 0.05, 0.2
_TRIAL_SHARE = 1 / 25


class PointMeasurement:
    """Lives through all repeats of a point, which keep the engine that the first one chose."""

    def __init__(self, study: Study, case: Case, lanes: list[Lane], hosts: Hosts) -> None:
        self._hosts = hosts
        self._counters: dict[str, Counter[str]] = defaultdict(Counter)  # by role, over all repeats
        self._study, self._case, self._lanes = study, case, lanes
        self._engine = case.engine
        self._tally = Tally(case, lanes, is_soak=study.sweep.duration is not None)
        self._ceilings: list[Ceiling] = []

    def repeat(
        self, pairing: Pairing, ceilings: Ceilings, point: SweepPoint, keep: Callable[[SweepPoint], None]
    ) -> None:
        """Measure once more, and fill in `point` with the figures of all repeats so far.

        A soak gives `keep` a point of its own each time that more of it is verified.
        """
        study, case = self._study, self._case
        if case.engine not in (None, *pairing.backend.engines):
            raise Unavailable(f"{pairing.backend.name} has no engine {case.engine!r}", "name one of its own")
        schedule = self._schedule(pairing)
        pairing.arrange(self._lanes)
        trial = self._try_engines(pairing, schedule.measure_s * _TRIAL_SHARE)
        runner = BackendRunner(pairing, trial.winner, case.depth, study.sweep.renew)
        self._engine, point.path = runner.engine, runner.transfers[0].path
        point.traits, point.moves_data = runner.transfers[0].traits, pairing.backend.moves_data
        before_timing = functools.partial(study.before_timing, case)
        passes.measure(runner, schedule, self._tally, before_timing, lambda: keep(self._so_far(point, pairing)))
        point.warnings += dict.fromkeys(warning for transfer in runner.transfers for warning in transfer.warnings)
        plain_copies_gb_s = dict(trial.plain_copies_gb_s)
        plain_engine = runner.engine if runner.transfers[0].is_plain_copy else None
        if plain_engine:
            trial_gb_s = plain_copies_gb_s.get(plain_engine, 0.0)
            plain_copies_gb_s[plain_engine] = max(trial_gb_s, *self._tally.repeat_windows_gb_s)
        runner.close()
        self._fill_in(point, pairing)
        for role, placement in point.placement.items():
            self._counters[role].update(placement.counters)
            placement.counters = dict(self._counters[role])

        burst_s = min(schedule.measure_s, _MAPPED_MEASURE_S) * _TRIAL_SHARE
        if not study.sweep.no_ceiling and (ceiling := ceilings.of(case, burst_s, plain_copies_gb_s, point)):
            self._ceilings.append(ceiling)
            self._fill_in_ceiling(point, plain_engine)
        study.complete(point, case)

    def _fill_in(self, point: SweepPoint, pairing: Pairing) -> None:
        self._tally.fill_in(point)
        point.verified = pairing.backend.moves_data
        settle_route(point, self._hosts)
        # Software RDMA keeps no count that a side could see, though the path names it.
        point.warnings += (each for each in pairing.warnings if not (point.crosses_network and NO_EFFECT in each))
        set_limit(point, self._case, self._hosts, self._study.sweep.link_gbit_s)

    def _so_far(self, blank: SweepPoint, pairing: Pairing) -> SweepPoint:
        point = copy.deepcopy(blank)
        self._fill_in(point, pairing)
        point.warnings.append(f"the soak was cut short after {point.seconds:.1f} s of transfers")
        self._study.complete(point, self._case)
        return point

    def _fill_in_ceiling(self, point: SweepPoint, plain_engine: str | None) -> None:
        point.repeats_ceiling_gb_s = [each.gb_s for each in self._ceilings]
        point.ceiling_gb_s = unless_beaten(fmean(point.repeats_ceiling_gb_s), point.bandwidth_gb_s)
        point.ceiling_is_own = False
        if point.ceiling_gb_s:
            point.ceiling_path = self._ceilings[-1].path
            # A free choice among plain copies of one block is the very contest that gives the ceiling.
            is_same_contest = self._case.engine is None and self._case.batch == 1
            has_won = plain_engine in {each.engine for each in self._ceilings}
            point.ceiling_is_own = plain_engine is not None and (has_won or is_same_contest)

    def _schedule(self, pairing: Pairing) -> passes.Schedule:
        sweep, ends = self._study.sweep, pairing.surroundings
        is_quick = pairing.links[0].peer_memory is not None or not pairing.backend.moves_data
        crosses_network = ends.local_address != ends.peer_address and not (is_quick or pairing.backend.own_target_seg)
        timed_count, warm_up_count = [
            None if total is None else -(-total // self._case.lanes_per_flow)
            for total in self._study.iterations(self._case)
        ]
        measure_s = sweep.measure_time or (_MAPPED_MEASURE_S if is_quick else _UNMAPPED_MEASURE_S)
        return passes.Schedule(measure_s, sweep.duration, timed_count, warm_up_count, crosses_network)

    def _try_engines(self, pairing: Pairing, burst_s: float) -> Trial:
        pairing.watchdog.enter("preparing", pairing.gpu_allowance_s)
        case, link = self._case, pairing.links[0]
        candidates = [self._engine] if self._engine else link.engines(pairing.side.jobs(None, case.depth)[0])
        return try_engines(pairing, candidates, case, self._study.sweep.renew, burst_s)
