"""Runs a point's bandwidth and latency passes. The destination is poisoned before each and verified after it."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from statistics import fmean, median

from xferbench.core.loop import Timing, by_round, wall_seconds
from xferbench.errors import RunError
from xferbench.measure import statistics
from xferbench.measure.calibration import Calibration, calibrate
from xferbench.measure.pair import Pair
from xferbench.measure.samples import PointSamples
from xferbench.results.model import Mismatch, Placement
from xferbench.sweep.area import Window
from xferbench.sweep.case import burst_bytes

# The passes use different poison bytes, since one pattern byte in 256 equals the poison and so proves nothing.
_BANDWIDTH_POISON, _LATENCY_POISON = 0xA5, 0x5A

# A longer pass is split into parts of this length, each verified and saved, so that a kill loses under ten seconds.
PART_S = 4.0
_UNKNOWN_TURN_S, _UNKNOWN_BYTES_S = 4e-4, 1e8  # the speed assumed for the first part if no warm-up has run

# These are the defaults of --measure-time. A network takes longer to reach full speed than a copy to mapped memory.
MAPPED_MEASURE_S, _UNMAPPED_MEASURE_S = 0.05, 0.2
_BESIDE_MEASURE_S = 0.5  # With --beside, this sizes the trials and the pass without the GEMM.
_WINDOWS = 10
_MAX_WINDOWS = 15
_FEWEST_WINDOWS = 3
_TRIAL_MARGIN = 1.03  # Windows are made a little too long, as short ones would add a whole window to the pass.
_SINGLE_WINDOW_FACTOR = 20  # a single window suffices if it lasts this many times --measure-time
_SHAPER_CREDIT_RATIO = 1.03  # an early window this much faster than the later ones is using a traffic shaper's credit
_MAX_CREDIT_BYTES, _MAX_DRAIN_S = 16e6, 0.5
_SOAK_WINDOW_S = 0.1
_SOAK_WINDOWS_PER_CHECK = 20
_LATENCY_SAMPLES = (5, 20_000)
_MAX_FIXED_LATENCY_SAMPLES = 1_000_000


class DataError(RunError):
    def __init__(self, mismatch: Mismatch, pass_name: str) -> None:
        what = "stray write outside" if mismatch.stray else "wrong data in"
        super().__init__(
            f"data check failed after the {pass_name}: {what} block {mismatch.block} of slot {mismatch.slot} at "
            f"offset {mismatch.offset}: expected 0x{mismatch.expected:02x}, found 0x{mismatch.found:02x}"
        )
        self.mismatch = mismatch


def measure_seconds(pair: Pair) -> float:
    """Returns the time limit of the bandwidth pass."""
    usual_s = MAPPED_MEASURE_S if _is_mapped_or_null(pair) else _UNMAPPED_MEASURE_S
    return pair.case.schedule.measure_s or (_BESIDE_MEASURE_S if pair.case.beside_workload else usual_s)


def _is_mapped_or_null(pair: Pair) -> bool:
    return pair.links[0].peer_memory is not None or not pair.backend.moves_data


def measure(pair: Pair, samples: PointSamples, save: Callable[[], None], trial_gb_s: float | None = None) -> None:
    """Runs both passes over the prepared transfers, and adds them to `samples` as one repeat.

    A long repeat calls `save` between its parts, when everything in `samples` has been verified.
    `trial_gb_s` is the rate in a trial that has just run, which stands for most of a one-way copy's warm-up.
    """
    schedule, lanes = pair.case.schedule, len(pair.lanes)
    parts = max(1, math.ceil(measure_seconds(pair) / PART_S))
    measure_s, duration_s = measure_seconds(pair) / parts, schedule.duration_s
    window_s = min(duration_s / _WINDOWS, _SOAK_WINDOW_S) if duration_s else measure_s / _WINDOWS
    timed_count, warm_up_count = [
        None if total is None else -(-total // pair.case.lanes_per_flow)
        for total in (schedule.timed_count, schedule.warm_up_count)
    ]
    addresses_differ = pair.side.local_address != pair.side.peer_address
    may_be_shaped = addresses_differ and not (_is_mapped_or_null(pair) or pair.backend.own_target_seg)

    pair.enter("warming up")
    turn_s = wall_seconds(pair.run([warm_up_count] * lanes)) / warm_up_count if warm_up_count else None
    if timed_count is None:
        if trial_gb_s and _is_mapped_or_null(pair) and pair.case.traffic == "stream":
            trial_turn_s = burst_bytes(pair.lanes, [1] * lanes) / (_TRIAL_MARGIN * trial_gb_s) / 1e9
            calibration = Calibration([trial_turn_s] * lanes, pair.case.depth)
            pair.run(calibration.counts(window_s / 5))  # the engine may have been prepared anew
        else:
            calibration = calibrate(pair, window_s, warm_up_s=2 * window_s)
        if may_be_shaped:
            calibration = _drain_shaper_credit(pair, calibration, window_s)
        counts, latency_count = calibration.counts(window_s), _latency_count(calibration, measure_seconds(pair))
    else:
        if warm_up_count is None:
            turn_s = max(calibrate(pair, window_s, warm_up_s=2 * window_s).turn_s)
        latency_count = min(timed_count, _MAX_FIXED_LATENCY_SAMPLES // lanes)

    samples.begin_repeat()
    if duration_s is not None:
        while samples.repeat_seconds < duration_s:
            if may_be_shaped:
                windows_left = math.ceil((duration_s - samples.repeat_seconds) / calibration.burst_s(counts))
                rounds = 1 + min(max(windows_left, _WINDOWS // 2), _WINDOWS)  # enough to use up a shaper's credit
                _run_back_to_back(pair, samples, counts, rounds, _soak_window_count)
            else:
                _run_windows(
                    pair, samples, counts, _SOAK_WINDOWS_PER_CHECK, lambda: samples.repeat_seconds >= duration_s
                )
            save()
    elif timed_count is not None:
        guess_s = _UNKNOWN_TURN_S + sum(lane.bytes_per_turn for lane in pair.lanes) / _UNKNOWN_BYTES_S
        _run_fixed_count(pair, samples, timed_count, turn_s or guess_s, save)
    else:
        for part in range(parts):
            if part:
                save()
            if may_be_shaped:
                rounds = _round_count(calibration.burst_s(counts), measure_s)
                while not _run_back_to_back(
                    pair, samples, counts, rounds, lambda seconds: _sustained_window_count(seconds, measure_s / 2)
                ):
                    counts = [2 * count for count in counts]
            else:
                limit_s = (part + 1) * measure_s
                is_enough = functools.partial(_is_enough, samples, limit_s, limit_s - measure_s / 2)
                _run_windows(pair, samples, counts, _MAX_WINDOWS, is_enough)
    _measure_latencies(pair, samples, latency_count, save)


def _part_count(left: int, left_s: float) -> int:
    """Returns how many of the `left` turns, which take `left_s`, to run next so that the parts are equally long."""
    return math.ceil(left / max(1, math.ceil(left_s / PART_S)))


def _run_fixed_count(pair: Pair, samples: PointSamples, left: int, turn_s: float, save: Callable[[], None]) -> None:
    """Runs exactly `left` turns on each lane, in parts that each make one window."""
    while left:
        count, before_s = _part_count(left, pair.case.agree_on_seconds(left * turn_s)), samples.repeat_seconds
        _run_windows(pair, samples, [count] * len(pair.lanes), 1, lambda: True)
        left, turn_s = left - count, (samples.repeat_seconds - before_s) / count
        if left:
            save()


def _measure_latencies(pair: Pair, samples: PointSamples, left: int, save: Callable[[], None]) -> None:
    """Times `left` turns one by one, in parts if they take long, and adds them to `samples`."""
    is_queued = pair.case.times_requests and pair.case.depth > 1
    # Alone, a transfer may take as long as a full pipeline. The queued pass adds one turn to that.
    turn_s = samples.turn_s * (pair.case.depth + 1 if is_queued else pair.case.depth)
    is_long = pair.case.agree_on_seconds(samples.repeat_seconds + left * turn_s) > PART_S
    while left:
        count = left
        if is_long:
            save()
            count = _part_count(left, pair.case.agree_on_seconds(left * turn_s))
        alone = _latency_pass(pair, count, queued=False)
        phased, seconds = alone, wall_seconds(alone)
        if is_queued:
            phased = _latency_pass(pair, count, queued=True)
            seconds += wall_seconds(phased)
        left, turn_s = left - count, seconds / count
        samples.add_latencies(alone, phased, [] if left else pair.preparations_ns())


def _drain_shaper_credit(pair: Pair, calibration: Calibration, window_s: float) -> Calibration:
    """Sends enough to use up a traffic shaper's credit, which can outlast the warm-up, and calibrates again."""
    turn_s = max(calibration.turn_s)
    if turn_s >= window_s:  # transfers this slow have used up any credit already
        return calibration
    bytes_s = sum(lane.bytes_per_turn / lane_s for lane, lane_s in zip(pair.lanes, calibration.turn_s, strict=True))
    pair.run(calibration.counts(min(_MAX_CREDIT_BYTES / bytes_s, _MAX_DRAIN_S)))
    return calibrate(pair, window_s)


def _round_count(window_s: float, limit_s: float) -> int:
    """Returns how many windows to run back to back. The first third is warm-up, and is normally discarded."""
    fewest = 1 + (1 if window_s >= _SINGLE_WINDOW_FACTOR * limit_s else _FEWEST_WINDOWS)
    return min(max(fewest, round(1.5 * limit_s / window_s)), _MAX_WINDOWS)


def _sustained_window_count(seconds: list[float], least_s: float) -> int:
    """Returns how many of the last windows show the sustained rate, or 0 if they last under `least_s` in all.

    A traffic shaper gathers credit while a link is idle, which makes the first windows too fast. It also gathers credit
    during a stall, so early windows do count if they were slower than the rest.
    """
    first = max(1, len(seconds) // 3)
    while len(seconds) - first > 2 and seconds[first] * _SHAPER_CREDIT_RATIO < median(seconds[first + 1 :]):
        first += 1
    first = max(range(1, first + 1), key=lambda start: fmean(seconds[start:]))
    return len(seconds) - first if sum(seconds[first:]) >= least_s else 0


def _soak_window_count(seconds: list[float]) -> int:
    """Returns how many of a soak's last windows count. Only too-fast early ones are left out, so no drop is missed."""
    early = range(1, min(len(seconds) // 2, len(seconds) - 2) + 1)
    first = max((end for end in early if seconds[end - 1] * _SHAPER_CREDIT_RATIO < median(seconds[end:])), default=0)
    return len(seconds) - max(range(first + 1), key=lambda start: fmean(seconds[start:]))


def _is_enough(samples: PointSamples, limit_s: float, least_s: float) -> bool:
    """Returns whether the bandwidth pass may stop: it has reached `limit_s`, or `least_s` with a steady rate."""
    seconds, rates = samples.repeat_seconds, samples.repeat_windows_gb_s
    if seconds >= limit_s:
        return len(rates) >= _FEWEST_WINDOWS or seconds >= _SINGLE_WINDOW_FACTOR * limit_s
    return seconds >= least_s and statistics.is_quiet(rates)


def _latency_count(calibration: Calibration, measure_s: float) -> int:
    # Alone, a transfer takes longer than its turn in a pipeline.
    alone_s = max(calibration.turn_s) * math.sqrt(calibration.depth)
    fewest, most = _LATENCY_SAMPLES
    if 100 * alone_s <= measure_s:
        fewest = 100  # the fewest samples that give a 99th percentile
    return min(max(fewest, round(measure_s / 5 / alone_s)), most)


def _run_windows(
    pair: Pair, samples: PointSamples, counts: list[int], max_windows: int, is_enough: Callable[[], bool]
) -> None:
    """Runs and verifies up to `max_windows` windows, and asks `is_enough` between them whether to stop."""
    with _bandwidth_pass(pair, samples, counts, max_windows) as windows:
        while len(windows) < max_windows and not (windows and is_enough()):
            windows.append(pair.run(counts))
            samples.add_window(counts, windows[-1])


def _run_back_to_back(
    pair: Pair, samples: PointSamples, counts: list[int], rounds: int, how_many: Callable[[list[float]], int]
) -> bool:
    """Runs `rounds` windows with no pause, so that a traffic shaper gathers no credit between them.

    `how_many` takes their durations and says how many of the last to add to `samples`. Returns whether any were added.
    """
    with _bandwidth_pass(pair, samples, counts, rounds) as windows:
        windows += by_round(pair.run(counts, rounds=rounds))
        timed = how_many([wall_seconds(timings) for timings in windows])
        for timings in windows[rounds - timed :]:
            samples.add_window(counts, timings)
    return timed > 0


@contextlib.contextmanager
def _bandwidth_pass(
    pair: Pair, samples: PointSamples, counts: list[int], max_windows: int
) -> Iterator[list[list[Timing]]]:
    """Poisons the destination, yields a list for the timings of the caller's windows, and then verifies them."""
    poisoned = pair.windows([count * max_windows for count in counts])
    pair.poison(poisoned, _BANDWIDTH_POISON)
    pair.enter("bandwidth pass", allowance_s=0)
    pair.case.before_timing()
    windows: list[list[Timing]] = []
    yield windows
    pair.case.after_timing()
    written = [Window(window.first_slot, count * len(windows)) for window, count in zip(poisoned, counts, strict=True)]
    placement = verify(pair, written, "bandwidth pass", wants_placement=True)
    for role, earlier in samples.placement.items():  # the point's figures cover its earlier parts and repeats too
        placement[role].throttled = sorted({*earlier.throttled, *placement[role].throttled})
    samples.placement = placement
    placement["initiator"].cpus = sorted({timing.cpu for timings in windows for timing in timings})
    if "target" in placement:
        placement["target"].cpus = sorted(pair.target_cpus)


def _latency_pass(pair: Pair, count: int, queued: bool) -> list[Timing]:
    counts = [count] * len(pair.lanes)
    windows = pair.windows(counts)
    pair.poison(windows, _LATENCY_POISON)
    pair.enter("latency pass", allowance_s=0)
    timings = pair.run(counts, time_each=True, queued=queued)
    verify(pair, windows, "latency pass")
    return timings


def verify(pair: Pair, written: list[Window], pass_name: str, wants_placement: bool = False) -> dict[str, Placement]:
    """Raises DataError if any byte is wrong, and otherwise returns each role's placement, blank unless wanted."""
    if not pair.backend.moves_data:
        written = [Window(window.first_slot, 0) for window in written]
    mismatch, placement = pair.check(written, wants_placement)
    if mismatch is not None:
        raise DataError(mismatch, pass_name)
    return placement
