"""Summarises a sweep over sizes by its plateau rate, its smallest transfer's latency and its half-rate size."""

import itertools
import statistics
from collections.abc import Sequence

from xferbench.judge.result_index import ResultIndex, rate_gb_s, transfer_bytes
from xferbench.present.text import MISSING, format_limit_share, format_number, format_share
from xferbench.present.view import Figure, Rows
from xferbench.results.grouping import grouped
from xferbench.results.model import SweepPoint
from xferbench.results.yardsticks import limit_path, reference_gb_s
from xferbench.units import format_size

_NEIGHBOURS = 3
_RISING_RATIO = 1.1
_LEVEL_SHARE = 0.9


def plateau_rows(latency: Figure[SweepPoint], index: ResultIndex) -> Rows:
    title = "plateau" if len(index.transfers) > len(index.series) else "rate"
    rows = []
    for name, points in index.series.items():
        best, is_rising = plateau_of(points)
        ordered = _by_size(points)
        half = next(point for point in ordered if rate_gb_s(point) >= rate_gb_s(best) / 2)
        # If the next smaller size was not measured, the size that reaches half the plateau is only an upper bound.
        is_exact = any(transfer_bytes(point) < transfer_bytes(half) <= 2 * transfer_bytes(point) for point in ordered)
        at_least, at_most = ">= " if is_rising else "", "" if is_exact else "<= "
        latency_us = latency.value(ordered[0])
        rows.append({
            "case": name,
            title: f"{at_least}{format_number(best.bandwidth_gb_s)} GB/s",
            "of limit": format_limit_share(best.bandwidth_gb_s, best.limit_gb_s),
            "limit": limit_path(best) if best.limit_gb_s else "unknown",
            "of reference": format_share(best.bandwidth_gb_s, reference_gb_s(best)),
            "latency": f"{format_number(latency_us)} us at {_size(ordered[0])}" if latency_us else MISSING,
            "half the plateau": f"{at_most}{_size(half)}" if points[1:] else MISSING,
        })  # fmt: skip
    return rows


def _size(point: SweepPoint) -> str:
    return format_size(point.block_bytes) + (f" x {point.batch}" if point.batch > 1 else "")


def _by_size(points: Sequence[SweepPoint]) -> list[SweepPoint]:
    return sorted(points, key=lambda point: (transfer_bytes(point), point.batch))


def plateau_of(points: Sequence[SweepPoint]) -> tuple[SweepPoint, bool]:
    """Returns the point that represents a series' plateau, and whether the rate still rises at the largest size."""
    ordered = _by_size(points)
    by_batch = grouped(ordered, lambda point: point.batch)
    lines = list(by_batch.values()) if any(line[1:] for line in by_batch.values()) else [ordered]
    return max(map(_top_of, lines), key=lambda top: rate_gb_s(top[0]))


def _top_of(line: Sequence[SweepPoint]) -> tuple[SweepPoint, bool]:
    """Returns the last point and True if the rate still rises, or else the plateau's median point and False."""
    rates = list(map(rate_gb_s, line))
    # The level is a median of neighbouring points, so that one outlier cannot set it.
    starts = range(len(rates) - _NEIGHBOURS + 1)
    level = max((statistics.median(rates[start : start + _NEIGHBOURS]) for start in starts), default=max(rates))
    steps = list(itertools.pairwise(rates[-_NEIGHBOURS:]))
    if steps and rates[-1] >= level and all(later > _RISING_RATIO * earlier for earlier, later in steps):
        return line[-1], True
    highest = sorted((point for point in line if rate_gb_s(point) >= _LEVEL_SHARE * level), key=rate_gb_s)
    return highest[(len(highest) - 1) // 2], False
