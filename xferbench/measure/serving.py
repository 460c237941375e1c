"""Measures a stream of requests: first back to back to find the capacity, and then each at its arrival time."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from xferbench.core.loop import Timing, wall_seconds
from xferbench.measure import passes
from xferbench.measure.pair import Pair
from xferbench.measure.statistics import latency_of
from xferbench.results.model import Stream
from xferbench.sweep.area import Lane, Window
from xferbench.sweep.arrivals import Arrivals, Counts, by_lane

_POISONS = (0x3C, 0xC3)  # used in turn, since one pattern byte in 256 equals the poison and so proves nothing
_ENOUGH_REQUESTS, _ENOUGH_S, _LONGEST_PILOT_S = 32, 0.2, 2.0
_OVERRUN = 1.5  # an overloaded stream is cut to last this many times as long as its arrivals
_FEWEST_REQUESTS, _SHORTEST_STREAM_S = 3, 1.0
_FIRST_LOAD, _LOWEST_LOAD = 0.7, 0.05  # the search's first and lowest rates, as shares of the capacity
_STEP_UP, _RESOLUTION = 1.3, 1.06
_MARGIN = 1.08  # the rate found is this far under the highest that passed, so that it passes again
_MAX_TRIALS = 16


@dataclass(frozen=True)
class RateSearch(Arrivals):
    """Requests a search for the highest rate within a bound on p99. Its own arrivals only measure the capacity."""

    max_p99_ms: float
    draw: Callable[[float, float], Arrivals]  # takes a rate and the capacity, which sets the number of requests


def meets_bound(stream: Stream, max_p99_ms: float) -> bool:
    return not stream.saturated and (stream.latency_ms.p99 or math.inf) <= max_p99_ms


@dataclass
class StreamSamples:
    """Collects the latencies and rates of a stream of requests over all repeats."""

    depth: int
    offered_per_s: float = 0.0
    latencies_ns: list[Counts] = field(default_factory=list)
    capacities_per_s: list[float] = field(default_factory=list)
    busy_s: float = 0.0
    wall_s: float = 0.0
    found: Arrivals | None = None  # what a search ended with, which later repeats serve again
    missed_per_s: float | None = None

    def add(self, due_ns: Counts, latencies_ns: Counts, offered_per_s: float, capacity_per_s: float) -> None:
        ends_ns = due_ns + latencies_ns
        self.busy_s += int((ends_ns - np.maximum(due_ns, np.append(0, ends_ns[:-1]))).sum()) / 1e9
        self.offered_per_s = offered_per_s
        # New lists keep a shallow copy of this object independent.
        self.latencies_ns = [*self.latencies_ns, latencies_ns]
        self.capacities_per_s = [*self.capacities_per_s, capacity_per_s]
        self.wall_s += max(int(ends_ns.max()) / 1e9, len(due_ns) / self.offered_per_s)

    def stream(self) -> Stream:
        latencies_ns = np.concatenate(self.latencies_ns)
        busy = self.busy_s * self.offered_per_s / len(latencies_ns)
        capacity_per_s = float(np.mean(self.capacities_per_s))
        return Stream(
            offered_per_s=self.offered_per_s,
            completed_per_s=len(latencies_ns) / self.wall_s,
            capacity_per_s=capacity_per_s,
            requests=len(latencies_ns),
            load_percent=100 * busy,
            # With several requests in flight, a lane that is always busy may still have spare capacity.
            saturated=busy >= 1 and (self.depth == 1 or self.offered_per_s > capacity_per_s),
            latency_ms=latency_of(latencies_ns / 1000),
            missed_per_s=self.missed_per_s,
        )


def measure(pair: Pair, arrivals: Arrivals, samples: StreamSamples, save: Callable[[Stream], None]) -> None:
    """Adds one repeat to `samples`. A long stream runs in parts, and `save` gets the verified figures between them."""
    pair.enter("serving requests back to back")
    capacity_per_s = _capacity_per_s(pair, arrivals.batches)
    if isinstance(arrivals, RateSearch) and samples.found is None:
        _search(pair, arrivals, capacity_per_s, samples, save)
        return
    arrivals = samples.found or arrivals
    for latencies_ns, is_whole in _serve(pair, arrivals, capacity_per_s):
        so_far = samples if is_whole else replace(samples)
        so_far.add(arrivals.due_ns[: len(latencies_ns)], latencies_ns, arrivals.offered_per_s, capacity_per_s)
        if not is_whole:
            save(so_far.stream())


def _search(
    pair: Pair, search: RateSearch, capacity_per_s: float, samples: StreamSamples, save: Callable[[Stream], None]
) -> None:
    """Serves the same requests at one rate after another, and adds the last of these trials to `samples`."""
    latencies_ns = np.zeros(0, np.int64)

    def add_trial(tally: StreamSamples) -> Stream:
        assert samples.found is not None
        tally.add(samples.found.due_ns[: len(latencies_ns)], latencies_ns, samples.found.offered_per_s, capacity_per_s)
        return tally.stream()

    def passes_at(per_s: float) -> bool:
        nonlocal latencies_ns
        samples.found = search.draw(per_s, capacity_per_s)
        for latencies_ns, _ in _serve(pair, samples.found, capacity_per_s):
            if (latencies_ns > search.max_p99_ms * 1e6).sum() > len(samples.found.due_ns) / 100:
                break  # the remaining requests cannot mend the p99
        if has_passed := meets_bound(stream := add_trial(StreamSamples(samples.depth)), search.max_p99_ms):
            save(stream)
        return has_passed

    # If a mean request alone takes too long, no lower rate can help.
    lowest_load = _LOWEST_LOAD if 1e3 / capacity_per_s < search.max_p99_ms else _FIRST_LOAD
    samples.missed_per_s = find_rate(passes_at, _FIRST_LOAD * capacity_per_s, lowest_load * capacity_per_s)
    add_trial(samples)


def find_rate(passes_at: Callable[[float], bool], first_per_s: float, lowest_per_s: float) -> float | None:
    """Bisects for the highest rate that passes, and returns the lowest that failed.

    The last rate tried is the answer. It lies a margin under that highest rate, or has failed if none passes.
    The rate that ends the search must fail twice, since a single stall of a host can fail any rate.
    """
    passed, per_s, is_confirming = 0.0, first_per_s, False
    failures: list[float] = []
    for trial in range(_MAX_TRIALS):
        per_s = float(f"{per_s:.3g}")  # so that the rate which is printed is the one that was tried
        if not passes_at(per_s):
            failures.append(per_s)
        elif is_confirming:
            break
        else:
            passed, failures = per_s, [rate for rate in failures if rate > per_s]
        failed = min(failures, default=math.inf)
        is_close = failed <= passed * _RESOLUTION
        is_confirming = bool(passed) and ((is_close and failures.count(failed) > 1) or trial >= _MAX_TRIALS - 4)
        if is_confirming:
            per_s = min(passed, failed) / _MARGIN
        elif is_close:
            per_s = failed
        elif passed:
            per_s = min(passed * _STEP_UP, math.sqrt(passed * failed))
        else:
            per_s /= 2
        if per_s < lowest_per_s and not passed:
            break
    return min(failures, default=None)


def _serve(pair: Pair, arrivals: Arrivals, capacity_per_s: float) -> Iterator[tuple[Counts, bool]]:
    """Yields the latencies so far after each verified part of the stream, and whether that part was the last."""
    # The target must know the number of requests in advance, so an overloaded stream is shortened before it starts.
    arriving_s = max(len(arrivals.due_ns) / arrivals.offered_per_s, _SHORTEST_STREAM_S)
    count = max(_FEWEST_REQUESTS, int(capacity_per_s * _OVERRUN * arriving_s))
    due_ns, batches = arrivals.due_ns[:count], arrivals.batches[:count]
    blocks = batches.sum(axis=1)
    service_ns = blocks / arrivals.batches.sum(axis=1).mean() / capacity_per_s * 1e9
    poisons = itertools.cycle(_POISONS)

    def serve(part: slice, part_due_ns: Counts) -> list[Timing]:
        return _serve_and_check(pair, part_due_ns, batches[part], next(poisons))

    for latencies_ns in serve_in_parts(due_ns, service_ns, serve):
        yield latencies_ns, len(latencies_ns) == len(due_ns)


def serve_in_parts(
    due_ns: Counts, service_ns: NDArray[np.float64], serve: Callable[[slice, Counts], list[Timing]]
) -> Iterator[Counts]:
    """Yields the latencies of all requests so far after each part. `service_ns` are estimates, which place the cuts.

    The stream's clock stands still between parts, and goes on from the moment when the last request was done. So a
    latency includes no pause for checking, but does include the wait behind the requests of an earlier part.
    """
    work_ns = np.cumsum(service_ns)
    predicted_ends_ns = work_ns + np.maximum.accumulate(due_ns - (work_ns - service_ns))
    latencies_ns, first, clock_ns = np.zeros_like(due_ns), 0, 0
    while first < len(due_ns):
        part = slice(first, _end_of_part(due_ns, predicted_ends_ns, first))
        starts_ns = np.maximum(due_ns[part], clock_ns)
        # A request is done when its last lane is.
        taken_ns = np.max([timing.total_ns for timing in serve(part, starts_ns - clock_ns)], axis=0)
        ends_ns = starts_ns + taken_ns.astype(np.int64)
        latencies_ns[part], first, clock_ns = ends_ns - due_ns[part], part.stop, int(ends_ns.max())
        yield latencies_ns[:first]


def _end_of_part(due_ns: Counts, predicted_ends_ns: NDArray[np.float64], first: int) -> int:
    """Returns the index of the next part's first request, chosen where the predicted queue is shortest."""
    latest = int(predicted_ends_ns.searchsorted(predicted_ends_ns[first] + passes.PART_S * 1e9, side="right"))
    if latest == len(due_ns):
        return latest
    candidates = np.arange((first + latest + 1) // 2, latest + 1)
    return int(candidates[(predicted_ends_ns[candidates - 1] - due_ns[candidates]).argmin()])


def _serve_and_check(pair: Pair, due_ns: Counts, batches: Counts, poison: int) -> list[Timing]:
    pair.poison([Window(0, lane.area.slots) for lane in pair.lanes], poison)
    pair.enter("serving requests", allowance_s=0)
    timings = pair.serve(due_ns, batches, np.zeros_like(batches[0]))
    # Only whole slots can be verified, so the rest of the last slot is transferred untimed.
    moved = batches.sum(axis=0)
    written, rest = _whole_slots(pair.lanes, moved)
    pair.serve(np.zeros(1, np.int64), rest[None, :], moved)
    passes.verify(pair, written, "stream of requests")
    return timings


def _whole_slots(lanes: list[Lane], moved: Counts) -> tuple[list[Window], Counts]:
    """Returns each lane's slots that hold the `moved` blocks, and how many blocks each area lacks to fill them."""
    windows, rest = [], []
    for lane, lane_moved in zip(lanes, by_lane(lanes, moved), strict=True):
        slot_blocks = np.array([area.batch for area in lane.areas])
        windows.append(Window(0, min(int((-(-lane_moved // slot_blocks)).max()), lane.area.slots)))
        rest.append(np.maximum(windows[-1].count * slot_blocks - lane_moved, 0))
    return windows, np.concatenate(rest)


def _capacity_per_s(pair: Pair, batches: Counts) -> float:
    """Returns the requests per second served back to back, timed on growing samples that span all request sizes."""
    by_size, count, moved = batches[batches.sum(axis=1).argsort()], 2, np.zeros_like(batches[0])
    generator = np.random.default_rng(pair.case.seed)
    while True:
        sample = by_size[generator.permutation((2 * np.arange(count) + 1) * len(by_size) // (2 * count))]
        seconds = wall_seconds(pair.serve(np.zeros(count, np.int64), sample, moved))
        moved += sample.sum(axis=0)  # the next sample then starts on uncached pages
        is_enough = count >= _ENOUGH_REQUESTS and (seconds >= _ENOUGH_S or 2 * count > len(by_size))
        if is_enough or seconds >= _LONGEST_PILOT_S:
            return count / seconds
        count *= 2
