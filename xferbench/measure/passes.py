"""The two timed passes of a point. Each runs over a freshly poisoned destination and is checked afterwards."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean, median

from xferbench.core.loop import Timing, by_round, wall_seconds
from xferbench.errors import RunError
from xferbench.measure import statistics
from xferbench.measure.pace import Pace, calibrate
from xferbench.measure.runner import BackendRunner
from xferbench.measure.tally import Tally
from xferbench.results.model import Mismatch, Placement
from xferbench.sweep.area import Window

# Two values, since one byte in 256 of the pattern equals any one poison.
_BANDWIDTH_POISON, _LATENCY_POISON = 0xA5, 0x5A

_WINDOWS = 10
_MAX_WINDOWS = 15
_FEWEST_WINDOWS = 3
_ONE_IS_ENOUGH = 20  # times the measuring time
_HEAD_START_RATIO = 1.03
_LARGEST_BURST_BYTES, _MAX_SPENDING_S = 16e6, 0.5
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


@dataclass(frozen=True)
class Schedule:
    """How long to measure. Counts are per lane."""

    measure_s: float
    duration_s: float | None = None
    timed_count: int | None = None
    warm_up_count: int | None = None
    crosses_network: bool = False

    @property
    def window_s(self) -> float:
        return min(self.duration_s / _WINDOWS, _SOAK_WINDOW_S) if self.duration_s else self.measure_s / _WINDOWS


def measure(
    runner: BackendRunner,
    schedule: Schedule,
    tally: Tally,
    before_timing: Callable[[], None],
    after_soak_check: Callable[[], None],
) -> None:
    """Add one repeat to `tally`."""
    pairing, lanes = runner.pairing, len(runner.lanes)
    pairing.watchdog.enter("warming up", pairing.gpu_allowance_s)
    if schedule.warm_up_count:
        runner.run([schedule.warm_up_count] * lanes)
    if schedule.timed_count is None:
        pace = calibrate(runner, schedule.window_s, warm_up_s=2 * schedule.window_s)
        if schedule.crosses_network:
            pace = _past_the_burst(runner, pace, schedule.window_s)
        counts, latency_count = pace.counts(schedule.window_s), _latency_count(pace, schedule.measure_s)
    else:
        if schedule.warm_up_count is None:
            calibrate(runner, schedule.window_s, warm_up_s=2 * schedule.window_s)
        counts = [schedule.timed_count] * lanes
        latency_count = min(schedule.timed_count, _MAX_FIXED_LATENCY_SAMPLES // lanes)

    tally.begin_repeat()
    bandwidth = _BandwidthPass(runner, tally, before_timing)
    is_unbroken = schedule.crosses_network and runner.can_run_rounds
    if schedule.duration_s is not None:
        duration_s = schedule.duration_s
        while tally.repeat_seconds < duration_s:
            if is_unbroken:
                windows_left = math.ceil((duration_s - tally.repeat_seconds) / pace.burst_s(counts))
                bandwidth.unbroken(counts, 1 + min(windows_left, _WINDOWS), _without_head_start)
            else:
                bandwidth.one_by_one(counts, _SOAK_WINDOWS_PER_CHECK, lambda: tally.repeat_seconds >= duration_s)
            after_soak_check()
    elif schedule.timed_count is not None:
        bandwidth.one_by_one(counts, 1, lambda: True)
    elif is_unbroken:
        rounds, limit_s = _round_count(pace.burst_s(counts), schedule.measure_s), schedule.measure_s
        while not bandwidth.unbroken(counts, rounds, lambda seconds: _sustained(seconds, limit_s / 2)):
            counts = [2 * count for count in counts]
    else:
        bandwidth.one_by_one(counts, _MAX_WINDOWS, lambda: _is_enough(tally, schedule.measure_s))
    _latency_pass(runner, latency_count, tally)


def _past_the_burst(runner: BackendRunner, pace: Pace, window_s: float) -> Pace:
    """A shaper lets megabytes through at any speed, more than small transfers move in a whole warm-up."""
    turn_s = max(pace.turn_s)
    if turn_s >= window_s:  # these are slowed already
        return pace
    bytes_s = sum(lane.bytes_per_turn / each_s for lane, each_s in zip(runner.lanes, pace.turn_s, strict=True))
    runner.run(pace.counts(min(_LARGEST_BURST_BYTES / bytes_s, _MAX_SPENDING_S)))
    return calibrate(runner, window_s)


def _round_count(window_s: float, limit_s: float) -> int:
    """A third of them lead in."""
    fewest = 1 + (1 if window_s >= _ONE_IS_ENOUGH * limit_s else _FEWEST_WINDOWS)
    return min(max(fewest, round(1.5 * limit_s / window_s)), _MAX_WINDOWS)


def _sustained(seconds: list[float], least_s: float) -> int:
    """How many of the last rounds count: none if they are too short to trust.

    A shaper saves up while the link is idle, and the first rounds spend that. It also saves up during a hiccup, so
    early rounds do count if they were the slower.
    """
    first = max(1, len(seconds) // 3)
    while len(seconds) - first > 2 and seconds[first] * _HEAD_START_RATIO < median(seconds[first + 1 :]):
        first += 1
    first = max(range(1, first + 1), key=lambda start: fmean(seconds[start:]))
    return len(seconds) - first if sum(seconds[first:]) >= least_s else 0


def _without_head_start(seconds: list[float]) -> int:
    """A soak must not miss a drop, so it leaves out no round but the first, and that only if it was the quicker."""
    return len(seconds) - (seconds[0] < seconds[1])


def _is_enough(tally: Tally, limit_s: float) -> bool:
    seconds, rates = tally.repeat_seconds, tally.repeat_windows_gb_s
    if seconds >= limit_s:
        return len(rates) >= _FEWEST_WINDOWS or seconds >= _ONE_IS_ENOUGH * limit_s
    return seconds >= limit_s / 2 and statistics.is_quiet(rates)


def _latency_count(pace: Pace, measure_s: float) -> int:
    # Alone, a transfer takes longer than its turn in a pipeline.
    alone_s = max(pace.turn_s) * math.sqrt(pace.depth)
    fewest, most = _LATENCY_SAMPLES
    if 100 * alone_s <= measure_s:
        fewest = 100  # what p99 needs
    return min(max(fewest, round(measure_s / 5 / alone_s)), most)


@dataclass(frozen=True)
class _BandwidthPass:
    runner: BackendRunner
    tally: Tally
    before_timing: Callable[[], None]

    def one_by_one(self, counts: list[int], max_windows: int, is_enough: Callable[[], bool]) -> None:
        poisoned = self._begin(counts, max_windows)
        windows: list[list[Timing]] = []
        while len(windows) < max_windows and not (windows and is_enough()):
            windows.append(self.runner.run(counts))
            self.tally.add_window(counts, windows[-1])
        self._end(poisoned, counts, windows)

    def unbroken(self, counts: list[int], rounds: int, count_timed: Callable[[list[float]], int]) -> bool:
        """Windows with no pause in which a link could save up. `count_timed` says how many of the last ones count."""
        poisoned = self._begin(counts, rounds)
        windows = by_round(self.runner.run(counts, rounds=rounds))
        timed = count_timed([wall_seconds(timings) for timings in windows])
        for timings in windows[rounds - timed :]:
            self.tally.add_window(counts, timings)
        self._end(poisoned, counts, windows)
        return timed > 0

    def _begin(self, counts: list[int], max_windows: int) -> list[Window]:
        poisoned = self.runner.windows([count * max_windows for count in counts])
        self.runner.pairing.poison(poisoned, _BANDWIDTH_POISON)
        self.runner.pairing.watchdog.enter("bandwidth pass")
        self.before_timing()
        return poisoned

    def _end(self, poisoned: list[Window], counts: list[int], windows: list[list[Timing]]) -> None:
        written = [Window(each.first_slot, count * len(windows)) for each, count in zip(poisoned, counts, strict=True)]
        self.tally.placement = placement = _verify(self.runner, written, "bandwidth pass")
        placement["initiator"].cpus = sorted({timing.cpu for timings in windows for timing in timings})
        if "target" in placement:
            placement["target"].cpus = sorted(self.runner.target_cpus)


def _latency_pass(runner: BackendRunner, count: int, tally: Tally) -> None:
    counts = [count] * len(runner.lanes)
    windows = runner.windows(counts)
    runner.pairing.poison(windows, _LATENCY_POISON)
    runner.pairing.watchdog.enter("latency pass")
    timings = runner.run(counts, time_each=True)
    _verify(runner, windows, "latency pass")
    tally.add_latencies(timings, runner.prepare_ns)


def _verify(runner: BackendRunner, written: list[Window], pass_name: str) -> dict[str, Placement]:
    if not runner.pairing.backend.moves_data:
        written = [Window(window.first_slot, 0) for window in written]
    mismatch, placement = runner.pairing.check(written)
    if mismatch is not None:
        raise DataError(mismatch, pass_name)
    return placement
