"""Turns a case into a point: chooses the engine, runs the passes, and then measures the reference copy."""

import contextlib
import copy
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import get_args

from xferbench.errors import Unavailable
from xferbench.gpu import management
from xferbench.judge.thresholds import GPU_START_S
from xferbench.measure import passes, serving
from xferbench.measure.beside import ConcurrentGemm
from xferbench.measure.calibration import brief_rate_gb_s
from xferbench.measure.limit import record_network_path, set_limit
from xferbench.measure.pair import Pair
from xferbench.measure.reference_copy import ReferenceCopies, ReferenceCopy
from xferbench.measure.samples import PointSamples
from xferbench.measure.statistics import unless_beaten
from xferbench.results.model import Stream, SweepPoint
from xferbench.sweep.case import Case
from xferbench.system.facts import GpuState
from xferbench.traits import SmUse
from xferbench.units import MIB

_TRIAL_SHARE, _REFERENCE_SHARE = 1 / 50, 1 / 25  # the lengths of their bursts, as shares of --measure-time
# With a hot cache each engine is tried this often, as another process on the core can briefly halve its rate.
_HOT_ROUNDS = 3
_HOPELESS_RATIO = 3  # an engine this many times slower than the best is not tried again
# After a transfer this large that gets under this share of its limit once started, other programs are looked for.
_LARGE_BYTES, _SLOW_SHARE = 16 * MIB, 0.7
_AS_FAST_SHARE = 0.97


class Measurement:
    """Gathers all repeats of one case. Later repeats use the engine that the first one chose."""

    def __init__(self, case: Case) -> None:
        self._case, self._engine, self._samples = case, case.engine, PointSamples(case)
        self._tuned_case = case  # the case with the SMs and the pace that were chosen beside a GEMM
        # Each role's error counters, summed over repeats.
        self._counters: dict[str, Counter[str]] = defaultdict(Counter)
        self._gpu_states: dict[tuple[str, int], GpuState] = {}  # by role and index, merged over repeats
        self._references: list[ReferenceCopy] = []
        self._stream_samples = serving.StreamSamples(case.depth)
        self._gemm = ConcurrentGemm(case, case.beside_workload) if case.beside_workload else None

    def repeat(
        self,
        pair: Pair,
        references: ReferenceCopies,
        point: SweepPoint,
        save: Callable[[SweepPoint], None] = lambda _: None,
        keep: Callable[[SweepPoint], None] = lambda _: None,
    ) -> None:
        """Measures the case once more, and fills in `point` with the figures of all repeats so far.

        During a long repeat, `save` gets a partial copy of the point each time that more of it is verified.
        `keep` gets a copy once all of it is, before the look for other programs and the reference copy.
        """
        case = self._case
        if case.engine not in (None, *pair.backend.engines):
            raise Unavailable(f"{pair.backend.name} has no engine {case.engine!r}", "name one of its own")
        pair.arrange(case)
        if self._gemm and not self._engine and (best := self._gemm.choose(pair, _candidates(pair))):
            self._engine, self._tuned_case = best.engine, replace(case, max_sms=best.max_sms, pace_gb_s=best.pace_gb_s)
        pair.case = tuned = self._tuned_case
        measure_s = min(passes.measure_seconds(pair), passes.PART_S)
        engine, plain_copies_gb_s = _try_engines(pair, self._engine, measure_s * _TRIAL_SHARE)
        first = pair.transfers[0]
        self._engine, point.path = engine, first.path
        point.traits = first.traits.with_rdma_of([transfer.traits for transfer in pair.transfers])
        if tuned != case:
            point.path += f", on {tuned.max_sms} SMs{', paced' if tuned.pace_gb_s else ''}"
        point.moves_data = pair.backend.moves_data
        point.latency_clock = "gpu" if first.own_loop else "host"
        trial_gb_s = plain_copies_gb_s.get(engine or "", 0.0)
        measure = self._gemm.measure if self._gemm else functools.partial(passes.measure, trial_gb_s=trial_gb_s)
        measure(pair, self._samples, lambda: save(self._partial_point(point, pair)))
        if self._gemm:
            point.beside = self._gemm.outcome(self._samples.gb_s)
        if case.max_sms and not first.traits.max_sms and not case.renew:
            point.warnings.append("--max-sms has no effect: this transfer runs no kernel of xferbench's")
        point.warnings += dict.fromkeys(warning for transfer in pair.transfers for warning in transfer.warnings)
        plain_engine = engine if first.is_plain_copy else None
        if plain_engine:
            plain_copies_gb_s[plain_engine] = max(trial_gb_s, *self._samples.repeat_windows_gb_s)
        pair.release()
        case.time_preparing(point, pair.time_preparing)
        self._fill_in(point, pair)
        if (arrivals := case.arrivals()) is not None:
            serving.measure(
                pair, arrivals, self._stream_samples, lambda so_far: save(self._with_partial_stream(so_far, point))
            )
            case.add_stream(point, self._stream_samples.stream())
        for role, placement in point.placement.items():
            self._counters[role].update(placement.counters)
            placement.counters = dict(self._counters[role])
        if not case.runs_in_step:  # completing such a point waits for the other pairs
            case.complete(verified := copy.deepcopy(point))
            keep(verified)
        self._sample_gpus(point, pair)

        burst_s = min(measure_s, passes.MAPPED_MEASURE_S) * _REFERENCE_SHARE
        if case.wants_reference and (reference := references.measure(burst_s, plain_copies_gb_s, point)):
            self._references.append(reference)
            self._fill_in_reference(point, plain_engine)
        case.complete(point)

    def _sample_gpus(self, point: SweepPoint, pair: Pair) -> None:
        """Adds to the point what other programs did on its GPUs after this repeat and around the earlier ones."""
        moving_s = point.seconds - GPU_START_S.value * point.transfers / len(pair.lanes)
        is_slow = point.bytes / 1e9 < _SLOW_SHARE * (point.limit_gb_s or 0) * moving_s
        sampled = pair.sample_gpus(is_urgent=is_slow and point.block_bytes * point.batch >= _LARGE_BYTES)
        for role, placement in point.placement.items():
            for state in (*sampled.get(role, ()), *placement.gpus):
                earlier = self._gpu_states.get((role, state.index), state)
                self._gpu_states[role, state.index] = management.merge_states(state, earlier)
            placement.gpus = [self._gpu_states[role, state.index] for state in placement.gpus]

    def _fill_in(self, point: SweepPoint, pair: Pair) -> None:
        self._samples.fill_in(point)
        point.verified = pair.backend.moves_data
        record_network_path(point, pair.hosts)
        for checked in pair.last_checks:
            # Software RDMA has no byte counters, so a side may see nothing of data that did cross the network.
            # A backend that names both sides' ports has kept to them, whatever other ports' counters say.
            if not (point.crosses_network and checked.seems_local) and not point.traits.target_rdma_ports:
                point.warnings += checked.warnings
        set_limit(point, self._case, pair.hosts)

    def _partial_point(self, blank: SweepPoint, pair: Pair) -> SweepPoint:
        point = copy.deepcopy(blank)
        self._fill_in(point, pair)
        point.warnings.append(f"the point was cut short after {point.seconds:.1f} s of transfers")
        self._case.complete(point)
        return point

    def _with_partial_stream(self, stream_so_far: Stream, measured: SweepPoint) -> SweepPoint:
        point = copy.deepcopy(measured)
        self._case.add_stream(point, stream_so_far)
        if stream_so_far.saturated:  # `add_stream` has already warned of an unsaturated stream that is cut short
            point.warnings.append(f"the stream was cut short after {stream_so_far.requests} requests")
        self._case.complete(point)
        return point

    def _fill_in_reference(self, point: SweepPoint, plain_engine: str | None) -> None:
        point.repeats_ceiling_gb_s = [reference.gb_s for reference in self._references]
        point.ceiling_gb_s = unless_beaten(fmean(point.repeats_ceiling_gb_s), point.bandwidth_gb_s)
        point.ceiling_is_own = False
        if point.ceiling_gb_s:
            point.ceiling_path = self._references[-1].path
            # Choosing the fastest plain copy of one block is the same trial that gives the reference copy.
            is_same_trial = self._case.engine is None and self._case.batch == 1 and not self._case.max_sms
            has_won = plain_engine in {reference.engine for reference in self._references}
            point.ceiling_is_own = plain_engine is not None and (has_won or is_same_trial)


def _candidates(pair: Pair) -> Sequence[str]:
    return pair.links[0].engines(pair.side.jobs(None, pair.case.depth, pair.case.max_sms)[0][0])


def _try_engines(pair: Pair, chosen: str | None, burst_s: float) -> tuple[str | None, dict[str, float]]:
    """Prepares the best engine, and returns it with the trial rates of the engines that are plain copies.

    If there is only one candidate, it is taken without a trial.
    """
    pair.enter("preparing")
    candidates, prepared = [chosen] if chosen else _candidates(pair), None
    rates_gb_s: dict[str, float] = {}
    plain_copies_gb_s: dict[str, float] = {}
    holds_sms: dict[str, SmUse | None] = {}
    rounds = 0 if len(candidates) < 2 else _HOT_ROUNDS if pair.case.cache == "hot" else 1
    for engine in list(candidates) * rounds:
        best_gb_s = max(rates_gb_s.values(), default=0)
        if rates_gb_s.get(engine, math.inf) * _HOPELESS_RATIO < best_gb_s:
            continue
        with contextlib.suppress(Unavailable):
            prepared = None
            pair.prepare(engine)
            prepared, holds_sms[engine] = engine, pair.transfers[0].traits.holds_sms
            pair.enter(f"trying the {engine} engine")
            rates_gb_s[engine] = max(brief_rate_gb_s(pair, burst_s, best_gb_s), rates_gb_s.get(engine, 0.0))
            if pair.transfers[0].is_plain_copy:
                plain_copies_gb_s[engine] = rates_gb_s[engine]
    best = choose_engine(rates_gb_s, holds_sms) if rates_gb_s else next(iter(candidates), None)
    # Prepare again so that the trial leaves no trace in the point, except on a GPU, where graphs take long to build.
    if prepared is None or best != prepared or holds_sms[prepared] is None or pair.case.renew:
        pair.prepare(best)
    return best, plain_copies_gb_s


def choose_engine(rates_gb_s: dict[str, float], holds_sms: dict[str, SmUse | None]) -> str:
    """Returns the engine that occupies the GPU's SMs least, among those about as fast as the fastest."""
    least_gb_s = _AS_FAST_SHARE * max(rates_gb_s.values())
    as_fast = [engine for engine, gb_s in rates_gb_s.items() if gb_s >= least_gb_s]
    return min(as_fast, key=lambda engine: (get_args(SmUse).index(holds_sms[engine] or "never"), -rates_gb_s[engine]))
