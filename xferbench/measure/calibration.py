"""Warms transfers up, and finds how many of them make a burst of a given duration."""

from dataclasses import dataclass

from xferbench.core.loop import Timing, wall_seconds
from xferbench.measure.pair import Pair
from xferbench.results.grouping import grouped
from xferbench.sweep.case import burst_bytes
from xferbench.units import gb_per_s

_TRIAL_BURSTS = 2  # these follow the two or more of `calibrate`
_CONTENDER_SHARE = 0.8
_BALANCING_BURSTS = 2
_MAX_COUNT = 1 << 32  # ends the doubling of a burst even if the clock stands still


@dataclass(frozen=True)
class Calibration:
    """Holds each lane's seconds per turn (a transfer, or a ping-pong round trip), measured with all lanes running."""

    turn_s: list[float]
    depth: int

    def counts(self, seconds: float) -> list[int]:
        """Returns how many turns each lane needs for a burst of about `seconds`."""
        # Filling and draining the pipeline must be a small part of the burst.
        fewest = 1 if self.depth == 1 else 4 * self.depth
        seconds = max(seconds, fewest * max(self.turn_s))
        return [min(max(fewest, round(seconds / turn_s)), _MAX_COUNT) for turn_s in self.turn_s]

    def burst_s(self, counts: list[int]) -> float:
        return max(count * turn_s for count, turn_s in zip(counts, self.turn_s, strict=True))


def calibrate(pair: Pair, burst_s: float, warm_up_s: float = 0.0) -> Calibration:
    """Times the lanes by doubling a burst until it lasts half of `burst_s`, and repeating it for `warm_up_s`.

    The quickest of at least two such bursts counts, as a first transfer builds connections and any may be delayed.
    """
    count, spent_s = pair.case.depth, 0.0
    long_enough: list[list[Timing]] = []
    while len(long_enough) < 2 or (spent_s < warm_up_s and count < _MAX_COUNT):
        timings = pair.run([count] * len(pair.lanes))
        spent_s += wall_seconds(timings)
        if wall_seconds(timings) >= burst_s / 2 or count >= _MAX_COUNT:
            long_enough.append(timings)
        else:
            count, long_enough = 2 * count, []
    quickest = min(long_enough, key=wall_seconds)
    calibration = _calibration_of(pair, [count] * len(pair.lanes), quickest)
    # The slower direction ran its last transfers alone and so seemed too quick. Time both again, with balanced counts.
    for _ in range(_BALANCING_BURSTS if warm_up_s and pair.case.traffic == "bidirectional" else 0):
        counts = calibration.counts(burst_s)
        calibration = _calibration_of(pair, counts, pair.run(counts))
    return calibration


def _calibration_of(pair: Pair, counts: list[int], timings: list[Timing]) -> Calibration:
    """Gives each lane the wall time of all lanes in its direction, so that they get equal counts."""
    by_op = grouped(range(len(timings)), lambda index: pair.lanes[index].op)
    seconds = {op: wall_seconds([timings[index] for index in indices]) for op, indices in by_op.items()}
    turn_s = [seconds[lane.op] / count for lane, count in zip(pair.lanes, counts, strict=True)]
    return Calibration(turn_s, pair.case.depth)


def brief_rate_gb_s(pair: Pair, burst_s: float, to_beat_gb_s: float = 0.0) -> float:
    """Returns the best rate of a few short bursts, since interference only ever slows a burst down.

    It takes fewer if the rate is far below `to_beat_gb_s`.
    """
    calibration = calibrate(pair, burst_s)
    counts = calibration.counts(burst_s)
    size_bytes, seconds = burst_bytes(pair.lanes, counts), calibration.burst_s(counts)
    is_timed = max(counts) == 1 and seconds > burst_s  # `calibrate` has already timed this burst twice
    if not is_timed and gb_per_s(size_bytes, seconds) >= _CONTENDER_SHARE * to_beat_gb_s:
        seconds = min(seconds, *(wall_seconds(pair.run(counts)) for _ in range(_TRIAL_BURSTS)))
    return gb_per_s(size_bytes, seconds)
