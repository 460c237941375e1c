"""The two timed passes of a point. Each runs over a freshly poisoned destination and is checked afterwards."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from xferbench.core.loop import wall_seconds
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

    @property
    def window_s(self) -> float:
        return min(self.duration_s / _WINDOWS, _SOAK_WINDOW_S) if self.duration_s else self.measure_s / _WINDOWS


def measure(runner: BackendRunner, schedule: Schedule, tally: Tally, before_timing: Callable[[], None]) -> None:
    """Add one repeat to `tally`."""
    pairing, lanes = runner.pairing, len(runner.lanes)
    pairing.watchdog.enter("warming up", pairing.gpu_allowance_s)
    if schedule.warm_up_count:
        runner.run([schedule.warm_up_count] * lanes)
    if schedule.timed_count is None:
        pace = calibrate(runner, schedule.window_s, warm_up_s=2 * schedule.window_s)
        counts, latency_count = pace.counts(schedule.window_s), _latency_count(pace, schedule.measure_s)
    else:
        if schedule.warm_up_count is None:
            calibrate(runner, schedule.window_s, warm_up_s=2 * schedule.window_s)
        counts = [schedule.timed_count] * lanes
        latency_count = min(schedule.timed_count, _MAX_FIXED_LATENCY_SAMPLES // lanes)

    tally.begin_repeat()
    if schedule.duration_s is not None:
        duration_s = schedule.duration_s
        while tally.repeat_seconds < duration_s:
            _bandwidth_pass(
                runner,
                counts,
                _SOAK_WINDOWS_PER_CHECK,
                lambda: tally.repeat_seconds >= duration_s,
                tally,
                before_timing,
            )
    else:
        max_windows = _MAX_WINDOWS if schedule.timed_count is None else 1
        _bandwidth_pass(
            runner, counts, max_windows, lambda: _is_enough(tally, schedule.measure_s), tally, before_timing
        )
    _latency_pass(runner, latency_count, tally)


def _is_enough(tally: Tally, limit_s: float) -> bool:
    seconds, rates = tally.repeat_seconds, tally.repeat_windows_gb_s
    if seconds >= limit_s:
        return len(rates) >= _FEWEST_WINDOWS or seconds >= 20 * limit_s
    return seconds >= limit_s / 2 and statistics.is_quiet(rates)


def _latency_count(pace: Pace, measure_s: float) -> int:
    # Alone, a transfer takes longer than its turn in a pipeline.
    alone_s = max(pace.turn_s) * math.sqrt(pace.depth)
    fewest, most = _LATENCY_SAMPLES
    if 100 * alone_s <= measure_s:
        fewest = 100  # what p99 needs
    return min(max(fewest, round(measure_s / 5 / alone_s)), most)


def _bandwidth_pass(
    runner: BackendRunner,
    counts: list[int],
    max_windows: int,
    is_enough: Callable[[], bool],
    tally: Tally,
    before_timing: Callable[[], None],
) -> None:
    poisoned = runner.windows([count * max_windows for count in counts])
    runner.pairing.poison(poisoned, _BANDWIDTH_POISON)
    runner.pairing.watchdog.enter("bandwidth pass")
    before_timing()
    cpus: set[int] = set()
    windows = 0
    while windows < max_windows and not (windows and is_enough()):
        timings = runner.run(counts)
        tally.add_window(counts, wall_seconds(timings))
        tally.add_finishes(timings)
        cpus.update(timing.cpu for timing in timings)
        windows += 1
    written = [Window(window.first_slot, count * windows) for window, count in zip(poisoned, counts, strict=True)]
    tally.placement = _verify(runner, written, "bandwidth pass")
    tally.placement["initiator"].cpus = sorted(cpus)
    if "target" in tally.placement:
        tally.placement["target"].cpus = sorted(runner.target_cpus)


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
