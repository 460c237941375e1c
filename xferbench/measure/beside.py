"""Implements --beside, which measures how much a transfer and a GEMM on the same GPU slow each other."""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from xferbench.core.loop import wall_seconds
from xferbench.errors import RunError, Unavailable
from xferbench.gpu import driver
from xferbench.gpu.gemm import Gemm
from xferbench.measure import passes
from xferbench.measure.calibration import calibrate
from xferbench.measure.pair import LOAD_ALLOWANCE_S, Pair
from xferbench.measure.samples import PointSamples, Span
from xferbench.results.model import Beside, BesideTrial
from xferbench.sweep.case import Case, burst_bytes
from xferbench.units import gb_per_s

# Either GEMM reaches the GPU's power limit, which then slows it by up to a tenth for a moment, once every second.
# So it is warmed up and timed for whole seconds.
_GEMM_TIMING_S = 1.0
_PAUSE_S = 0.2
_TRIAL_S = 0.15  # a trial must outlast many GEMM steps
_PCIE_SMS, _VRAM_SMS = (2, 4), (4, 16, 64)  # a few SMs fill a PCIe link
# More SMs keep the pace even when some loads are slow, but each of them is taken from a compute-bound GEMM.
_PACED_SMS, _PACE_SHARES = (4, 6), (0.95, 0.88)
_ENOUGH_KEPT_PERCENT = 90
_NO_PROGRESS = "the GEMM made no progress, even alone"

_Setting = tuple[str, int | None, float | None]  # an engine, its most SMs, and its pace in GB/s


class ConcurrentGemm:
    """Measures one case's transfers alone and then during a GEMM, and sums the figures of all repeats."""

    def __init__(self, case: Case, workload: str) -> None:
        self._workload, self._transfer_alone = workload, PointSamples(case)
        # Each holds the total FLOP and the total seconds.
        self._gemm_alone, self._gemm_beside = np.zeros(2), np.zeros(2)
        self._trials: list[BesideTrial] = []

    def choose(self, pair: Pair, engines: Sequence[str]) -> BesideTrial | None:
        """Tries the engines beside the GEMM, `kernel` in several ways, and returns the best trial if any ran."""
        if not engines:
            return None
        case, gpu = pair.case, _driving_gpu(pair)
        settings: list[_Setting] = [(engine, case.max_sms, None) for engine in engines]
        if "gather" in engines:
            settings.append(("gather-held", case.max_sms, None))
        if "kernel" in engines:
            settings += _sparing_kernels(pair, gpu.sm_count)
        pair.enter("preparing the GEMM", LOAD_ALLOWANCE_S)
        bursts: dict[_Setting, tuple[float, Span]] = {}
        with Gemm(gpu.index, self._workload).running() as ends_ns:
            time.sleep(_GEMM_TIMING_S + _PAUSE_S)
            alone = [_pause(_PAUSE_S)]
            for engine, max_sms, pace_gb_s in settings:
                pair.case = replace(case, max_sms=max_sms, pace_gb_s=pace_gb_s)
                with contextlib.suppress(Unavailable):
                    bursts[engine, max_sms, pace_gb_s] = _trial_burst(pair, engine, _TRIAL_S)
            pair.enter("running the GEMM")
            alone.append(_pause(_PAUSE_S))
        pair.case = case
        if not (alone_per_s := _steps_per_s(ends_ns, alone)):
            raise RunError(_NO_PROGRESS)
        for (engine, max_sms, pace_gb_s), (gb_s, span) in bursts.items():
            kept = 100 * _steps_per_s(ends_ns, [span]) / alone_per_s
            trial = BesideTrial(engine=engine, max_sms=max_sms, pace_gb_s=pace_gb_s, gb_s=gb_s, kept_percent=kept)
            self._trials.append(trial)
        if best := best_trial(self._trials) if self._trials else None:
            best.is_chosen = True
        return best

    def measure(self, pair: Pair, samples: PointSamples, save: Callable[[], None]) -> None:
        """Adds one repeat to `samples`, as `passes.measure` does, while the GEMM runs.

        The GEMM also runs alone before and after, so that a drifting GPU clock does not bias the comparison.
        """
        pair.enter("preparing the GEMM", LOAD_ALLOWANCE_S)
        gemm = Gemm(_driving_gpu(pair).index, self._workload)
        passes.measure(pair, self._transfer_alone, lambda: None)
        pair.enter("running the GEMM")
        samples.spans, case = [], pair.case
        measure_s = case.schedule.measure_s or 2 * _GEMM_TIMING_S  # a steady pass ends after half of its time
        pair.case = replace(case, schedule=replace(case.schedule, measure_s=measure_s))
        with gemm.running() as ends_ns:
            time.sleep(_GEMM_TIMING_S + _PAUSE_S)
            before = _pause(_GEMM_TIMING_S)
            passes.measure(pair, samples, save)
            pair.enter("running the GEMM")
            time.sleep(_PAUSE_S)
            after = _pause(_GEMM_TIMING_S)
        pair.case = case
        for total, spans in ((self._gemm_alone, [before, after]), (self._gemm_beside, samples.spans)):
            total += (gemm.step_flop * steps_within(ends_ns, spans), sum(end - start for start, end in spans) / 1e9)

    def outcome(self, beside_gb_s: float) -> Beside:
        alone_flop_s, beside_flop_s = (float(flop / seconds) for flop, seconds in (self._gemm_alone, self._gemm_beside))
        if not alone_flop_s:
            raise RunError(_NO_PROGRESS)
        alone_gb_s = self._transfer_alone.gb_s
        return Beside(
            workload=self._workload,
            kept_percent=100 * beside_flop_s / alone_flop_s,
            alone_tflop_s=alone_flop_s / 1e12,
            transfer_kept_percent=100 * beside_gb_s / alone_gb_s,
            transfer_alone_gb_s=alone_gb_s,
            trials=self._trials,
        )


def best_trial(trials: Sequence[BesideTrial]) -> BesideTrial:
    """Returns the trial with the highest product of its rate and the share of its speed that the GEMM kept.

    That share counts twice where the GEMM loses more than a tenth.
    """
    return max(
        trials, key=lambda trial: trial.gb_s * trial.kept_percent * min(trial.kept_percent, _ENOUGH_KEPT_PERCENT)
    )


def _sparing_kernels(pair: Pair, sm_count: int) -> list[_Setting]:
    """Returns the ways to try `kernel` on fewer SMs and, over PCIe, paced to just under its rate alone."""
    case = pair.case
    is_over_pcie = "dram" in case.segs
    counts = () if case.max_sms else _PCIE_SMS if is_over_pcie else _VRAM_SMS
    settings: list[_Setting] = [("kernel", count, None) for count in counts if count < sm_count]
    paced_sms = (case.max_sms,) if case.max_sms else _PACED_SMS
    if is_over_pcie and max(paced_sms) < sm_count:
        pair.case = replace(case, max_sms=max(paced_sms))
        alone_gb_s, _ = _trial_burst(pair, "kernel", _TRIAL_S / 5)
        settings += [("kernel", count, share * alone_gb_s) for count in paced_sms for share in _PACE_SHARES]
    return settings


def _trial_burst(pair: Pair, engine: str, seconds: float) -> tuple[float, Span]:
    """Returns the engine's rate in GB/s in a burst of about `seconds`, and when that ran."""
    pair.prepare(engine)
    pair.enter(f"trying the {engine} engine")
    counts = calibrate(pair, seconds / 10).counts(seconds)
    timings = pair.run(counts)
    span = min(timing.started_ns for timing in timings), max(timing.ended_ns for timing in timings)
    return gb_per_s(burst_bytes(pair.lanes, counts), wall_seconds(timings)), span


def _steps_per_s(ends_ns: Sequence[int], spans: Sequence[Span]) -> float:
    return 1e9 * steps_within(ends_ns, spans) / sum(end - start for start, end in spans)


def steps_within(ends_ns: Sequence[int], spans: Sequence[Span]) -> float:
    """Returns how many GEMM steps ran within the spans. A step that lies partly in one counts in proportion."""
    steps = np.interp(np.array(spans), ends_ns, np.arange(len(ends_ns)))
    return float((steps[:, 1] - steps[:, 0]).sum())


def _pause(seconds: float) -> Span:
    started_ns = time.monotonic_ns()
    time.sleep(seconds)
    return started_ns, time.monotonic_ns()


def _driving_gpu(pair: Pair) -> driver.Device:
    route = pair.routes[0]
    gpu = route.initiator.gpu or route.target.gpu
    if not (device := gpu and driver.device_with_uuid(gpu.uuid)):
        raise Unavailable("--beside needs VRAM on a GPU that the initiator sees", "use --initiator-seg-type vram")
    return device
