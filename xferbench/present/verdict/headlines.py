"""The few figures that answer "what does it reach?", for each kind of result."""

from collections.abc import Callable, Sequence
from typing import Any

from xferbench.kinds.sweep.view import LATENCY
from xferbench.present.sheet import Sheet
from xferbench.present.text import MISSING, format_limit_share, format_number, format_share, printable
from xferbench.present.verdict.plateau import plateau_of
from xferbench.present.verdict.subject import Subject, rate_gb_s
from xferbench.present.view import Figure
from xferbench.results.model import Point, SweepPoint
from xferbench.results.yardsticks import exceeds, limit_gb_s, limit_path, reference_gb_s
from xferbench.units import format_size


def headlines_of(subject: Subject) -> Sheet:
    rows = _ROWS.get(subject.result.kind, _each_point)(subject)
    titles = [title for title in (rows[0] if rows else ()) if any(row[title] not in ("", MISSING) for row in rows)]
    return Sheet(
        titles, [[printable(row[title]) for title in titles] for row in rows], left=frozenset({"case", "limit"})
    )


Rows = list[dict[str, str]]


def _plateaus(subject: Subject) -> Rows:
    title = "plateau" if len(subject.transfers) > len(subject.routes) else "rate"
    rows = []
    for name, points in subject.routes.items():
        plateau = plateau_of(points)
        best, latency_us = plateau.point, LATENCY.value(plateau.smallest)
        rows.append({
            "case": name,
            title: f"{'>= ' * plateau.is_rising}{format_number(best.bandwidth_gb_s)} GB/s",
            "of limit": format_limit_share(best.bandwidth_gb_s, limit_gb_s(best)),
            "limit": limit_path(best) if limit_gb_s(best) else "unknown",
            "of reference": format_share(best.bandwidth_gb_s, reference_gb_s(best)),
            "latency": f"{format_number(latency_us)} us at {_size(plateau.smallest)}" if latency_us else MISSING,
            "half the plateau": f"{'<= ' * plateau.is_half_a_bound}{_size(plateau.half)}" if points[1:] else MISSING,
        })  # fmt: skip
    return rows


def _size(point: SweepPoint) -> str:
    return format_size(point.block_bytes) + (f" x {point.batch}" if point.batch > 1 else "")


def _pairs(subject: Subject) -> Rows:
    devices = [option for option in subject.view.options if option.title in ("initiator", "target")]
    groups = subject.view.groups(subject.transfers, devices)
    if len(groups) == len(subject.transfers):
        return _each_point(subject)
    rows = []
    for name, points in groups.items():
        # A device with itself is no link.
        links = sorted([point for point in points if not point.shared_gpu] or points, key=rate_gb_s)
        picks = {"slowest pair": links[0], "median": links[len(links) // 2], "fastest": links[-1]}
        rows.append({"case": name} | {title: _pair(point) for title, point in picks.items()})
    return rows


def _pair(point: SweepPoint) -> str:
    share = _of_limit(point.bandwidth_gb_s, limit) if (limit := limit_gb_s(point)) else ""
    rate = ", ".join(filter(None, [f"{format_number(point.bandwidth_gb_s)} GB/s", share]))
    return f"{rate} ({point.initiator_device}/{point.target_device})"


def _of_limit(rate: float | None, limit: float) -> str:
    return "above its limit" if exceeds(rate, limit) else f"{format_share(rate, limit)} of limit"


def _best(choice_title: str, unit: str) -> Callable[[Subject], Rows]:
    """For each case, the choice that does best by the figure with this unit."""

    def rows(subject: Subject) -> Rows:
        choice = next(option for option in subject.view.options if option.title == choice_title)
        figure = next(figure for figure in subject.view.figures if figure.unit == unit)
        pick = max if figure.higher_is_better else min
        groups = subject.view.groups([point for point in subject.measured if figure.value(point)], [choice])
        best = {name: pick(points, key=lambda point: figure.value(point) or 0) for name, points in groups.items()}
        return [
            {"case": name, f"best {choice.title}": choice.text(point)} | _figures(subject.view.figures, point)
            for name, point in best.items()
        ]

    return rows


def _each_point(subject: Subject) -> Rows:
    groups = subject.view.groups(subject.measured, ())
    return [{"case": name} | _figures(subject.view.figures, points[0]) for name, points in groups.items()]


def _figures(figures: Sequence[Figure[Any]], point: Point) -> dict[str, str]:
    cells = {}
    for figure in figures:
        value, share = figure.value(point), ""
        if limit := figure.limit(point):
            share = f" ({_of_limit(value, limit)})"
        elif reference := figure.reference(point):
            share = f" ({format_share(value, reference)} of {figure.reference_title})"
        cells[figure.title.lower()] = f"{format_number(value)} {figure.unit}{share}" if value else MISSING
    return cells


_ROWS: dict[str, Callable[[Subject], Rows]] = {
    "sweep": _plateaus,
    "kv": _best("page", "ms"),
    "matrix": _pairs,
    "alltoall": _best("method", "µs"),
    "gemm-scatter": _best("method", "TFLOPS"),
}
