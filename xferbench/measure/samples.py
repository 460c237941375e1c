"""Collects a point's raw measurements over all its repeats, and computes its figures from them."""

from collections import Counter

import numpy as np

from xferbench.core.loop import Timing, wall_seconds
from xferbench.core.transfer import Offsets
from xferbench.measure import statistics
from xferbench.measure.windows import RateSample, WindowSummary
from xferbench.results.model import Placement, Share, SweepPoint, TimelineWindow
from xferbench.sweep.case import Case, burst_bytes
from xferbench.units import gb_per_s

UNSTABLE_WARNING = "unstable: the rate changed by more than half during the pass"

Span = tuple[int, int]
"""A start time and an end time, in nanoseconds of the monotonic clock."""


class PointSamples:
    def __init__(self, case: Case) -> None:
        self._case = case
        self._lanes = case.lanes()
        self._turns = [0] * len(self._lanes)
        self._active_ns: Counter[tuple[int, str]] = Counter()
        self._repeat_bytes: list[int] = []
        self._repeat_seconds: list[float] = []
        self._repeat_samples: list[RateSample] = []
        self._windows = WindowSummary()
        self._sleeps = self._preemptions = 0
        self._first_ns: int | None = None
        self._total_ns: list[Offsets] = []
        self._post_ns: list[Offsets] = []
        self._wait_ns: list[Offsets] = []
        self._prepare_ns: list[int] = []
        self.spans: list[Span] | None = None  # set it to a list to have every window's span appended
        self.placement: dict[str, Placement] = {}

    def begin_repeat(self) -> None:
        self._repeat_bytes.append(0)
        self._repeat_seconds.append(0.0)
        self._repeat_samples.append(RateSample())

    @property
    def gb_s(self) -> float:
        return gb_per_s(sum(self._repeat_bytes), sum(self._repeat_seconds))

    @property
    def turn_s(self) -> float:
        """Returns the mean seconds per turn of the slowest lane."""
        return sum(self._repeat_seconds) / min(self._turns)

    @property
    def repeat_seconds(self) -> float:
        return self._repeat_seconds[-1]

    @property
    def repeat_windows_gb_s(self) -> list[float]:
        return self._repeat_samples[-1].rates_gb_s

    def add_window(self, counts: list[int], timings: list[Timing]) -> None:
        window_bytes, seconds = burst_bytes(self._lanes, counts), wall_seconds(timings)
        self._turns = [turns + count for turns, count in zip(self._turns, counts, strict=True)]
        self._repeat_bytes[-1] += window_bytes
        self._repeat_seconds[-1] += seconds
        self._sleeps += sum(timing.sleeps for timing in timings)
        self._preemptions += sum(timing.preemptions for timing in timings)
        started_ns, ended_ns = min(timing.started_ns for timing in timings), max(timing.ended_ns for timing in timings)
        if self._first_ns is None:
            self._first_ns = started_ns
        rate_gb_s = gb_per_s(window_bytes, seconds)
        self._repeat_samples[-1].add(rate_gb_s)
        self._windows.add(TimelineWindow(seconds=(ended_ns - self._first_ns) / 1e9, gb_s=rate_gb_s))
        self._add_finishes(timings, started_ns)
        if self.spans is not None:
            self.spans.append((started_ns, ended_ns))

    def _add_finishes(self, timings: list[Timing], started_ns: int) -> None:
        """Adds up, for each device pair and direction, the time from the window's start until it finished."""
        finishes_ns: dict[tuple[int, str], int] = {}
        for lane, timing in zip(self._lanes, timings, strict=True):
            key = (lane.connection, lane.op)
            finishes_ns[key] = max(timing.ended_ns - started_ns, finishes_ns.get(key, 1))
        self._active_ns.update(finishes_ns)

    def add_latencies(self, alone: list[Timing], phased: list[Timing], prepare_ns: list[int]) -> None:
        """Records total latencies from the `alone` timings, and post and wait times from the `phased` ones."""
        self._total_ns += [timing.total_ns for timing in alone]
        self._post_ns += [timing.post_ns for timing in phased]
        self._wait_ns += [timing.total_ns - timing.post_ns for timing in phased]
        self._prepare_ns += prepare_ns

    def fill_in(self, point: SweepPoint) -> None:
        point.transfers = sum(
            turns * lane.transfers_per_turn for turns, lane in zip(self._turns, self._lanes, strict=True)
        )
        point.bytes, point.seconds = sum(self._repeat_bytes), sum(self._repeat_seconds)
        point.bandwidth_gb_s = self.gb_s
        point.repeats_gb_s = list(map(gb_per_s, self._repeat_bytes, self._repeat_seconds))
        point.pool_bytes = sum(area.pool_bytes for lane in self._lanes for area in lane.areas)
        point.context_switches, point.preemptions = self._sleeps + self._preemptions, self._preemptions
        point.placement = self.placement
        point.shares = self._shares(point.seconds)
        self._fill_in_windows(point)
        if self._prepare_ns:  # latencies are measured last, so a partial point may have none
            self._fill_in_latencies(point)

    def _fill_in_windows(self, point: SweepPoint) -> None:
        windows = self._windows
        point.windows, point.worst_window_gb_s = windows.count, windows.worst_gb_s
        point.spread_percent = windows.spread_percent
        point.timeline = windows.timeline if self._case.schedule.duration_s else []
        if any(statistics.is_unstable(sample.rates_gb_s) for sample in self._repeat_samples):
            point.unstable = True
            point.warnings.append(UNSTABLE_WARNING)

    def _fill_in_latencies(self, point: SweepPoint) -> None:
        total_ns, post_ns, wait_ns = map(np.concatenate, (self._total_ns, self._post_ns, self._wait_ns))
        if self._case.traffic == "ping-pong":
            point.round_trip_us = statistics.latency_of(total_ns)
        point.latency_us = statistics.latency_of(total_ns / self._lanes[0].transfers_per_turn)
        phases_ns = {"prepare": np.array(self._prepare_ns), "post": post_ns, "wait": wait_ns}
        point.phases_us = {name: statistics.latency_of(samples_ns) for name, samples_ns in phases_ns.items()}
        point.prepare_us, point.post_us = point.phases_us["prepare"].mean, point.phases_us["post"].mean

    def _shares(self, seconds: float) -> list[Share]:
        moved_bytes: Counter[tuple[int, str]] = Counter()
        for turns, lane in zip(self._turns, self._lanes, strict=True):
            moved_bytes[lane.connection, lane.op] += turns * lane.bytes_per_turn
        shares = [
            Share(
                op=op,
                initiator_device=self._case.flows[connection].initiator_device,
                target_device=self._case.flows[connection].target_device,
                bytes=share_bytes,
                bandwidth_gb_s=gb_per_s(share_bytes, seconds),
                active_gb_s=gb_per_s(share_bytes, self._active_ns[connection, op] / 1e9 or seconds),
            )
            for (connection, op), share_bytes in moved_bytes.items()
        ]
        return shares if len(shares) > 1 else []
