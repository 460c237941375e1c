"""How each figure moved over the runs that measured the same case on the same hosts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from xferbench.present.blocks import RichCell, TableBlock
from xferbench.present.report.runs import RecordedRun, newest_first
from xferbench.present.text import MISSING, TextTable, counted, format_number
from xferbench.present.view import Figure
from xferbench.results.grouping import grouped
from xferbench.results.model import Point, SweepPoint

_MAX_DRAWN_RUNS = 30
_LEAST_RANGE = 0.3  # A sparkline spans at least this share of its highest value, so that noise looks flat.
_BARS = "▁▂▃▄▅▆▇█"


@dataclass(frozen=True)
class History:
    """The trends of one kind of result on one set-up."""

    title: str
    scope: str
    trends: TableBlock  # It has a row for each case, and a column for each figure.


def find_histories(runs: Sequence[RecordedRun]) -> list[History]:
    # Without hosts, nothing says that the hardware was the same.
    by_setup = grouped((run for run in newest_first(runs) if run.result.hosts), lambda run: run.setup)
    return list(filter(None, (_history(alike[::-1]) for alike in by_setup.values())))


def _history(runs: Sequence[RecordedRun]) -> History | None:
    view, (kind, hardware, mode) = runs[0].view, runs[0].setup
    by_case: dict[tuple[object, ...], dict[RecordedRun, Point]] = {}
    for run in runs:
        for point in run.measured:
            by_case.setdefault((view.key(point), run.conditions.key, *_modes(point)), {})[run] = point
    repeated = [points for points in by_case.values() if len(points) > 1]
    if view.fleet:
        worst = set(map(view.key, view.fleet.worst(runs[-1].measured)))
        repeated = [points for key, points in by_case.items() if key[0] in worst and len(points) > 1]
    if not repeated:
        return None
    newest = [list(points.values())[-1] for points in repeated]
    options = view.varying(newest) or [option for option in view.options if option.always_column]
    modes = {tuple(_modes(point)) for point in newest}
    conditions = list({run.conditions.key: run.conditions for run in runs}.values())
    rows, rich_cells = [], {}
    for index, (points, point) in enumerate(zip(repeated, newest, strict=True)):
        parts = [option.phrase.format(option.text(point)) for option in options]
        parts += next(iter(points)).conditions.apart_from(conditions)
        name = ", ".join([*parts, *(_modes(point) if len(modes) > 1 else ())])
        row = [name, str(len(points))]
        for figure in view.figures:
            if trend := _trend(figure, points.values()):
                rich_cells[index, len(row)] = trend
            row.append(f"{_bars(trend.sparkline)} {trend.text}" if trend else MISSING)
        rows.append(row)
    titles = ["case", "runs", *(f"{figure.title} ({figure.unit})" for figure in view.figures)]
    used = [run for run in runs if any(run in points for points in repeated)]
    first, last = (f"{run.date} (commit {run.commit})" for run in (used[0], used[-1]))
    return History(
        title=f"{kind} on {hardware}, {mode} build",
        scope="; ".join(filter(None, [f"{counted(len(used), 'run')} from {first} to {last}", view.constants(newest)])),
        trends=TableBlock(TextTable(titles, rows, left=set(titles) - {"runs"}), rich_cells=rich_cells),
    )


def _modes(point: Point) -> list[str]:
    """Returns the circumstances, such as a shared GPU, that keep points with equal options in separate trends."""
    modes = list(point.traits.modes) if isinstance(point, SweepPoint) else []
    return ["shared GPU", *modes] if point.shared_gpu else modes


def _trend(figure: Figure[Any], points: Iterable[Point]) -> RichCell | None:
    """Returns the change from the first point to the last, with a sparkline, if two or more have the figure."""
    values = [value for value in map(figure.value, points) if value is not None and value > 0]
    if len(values) < 2:
        return None
    first, last, drawn = values[0], values[-1], values[-_MAX_DRAWN_RUNS:]
    low, high = min(drawn), max(drawn)
    heights = [0.5 + (value - (low + high) / 2) / max(high - low, _LEAST_RANGE * high) for value in drawn]
    return RichCell(f"{format_number(first)} to {format_number(last)} ({last / first - 1:+.0%})", sparkline=heights)


def _bars(heights: Iterable[float]) -> str:
    return "".join(_BARS[round(height * (len(_BARS) - 1))] for height in heights)
