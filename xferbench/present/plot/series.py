"""Sorts the points of one or more results into a plot's named lines."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from xferbench.errors import UsageError
from xferbench.present.plot.caption import describe_doubts, describe_runs
from xferbench.present.text import printable
from xferbench.present.view import Grid, Option, View, view_of
from xferbench.results.model import Point, Result, SweepPoint

_MAX_NAME_LENGTH = 48
_MAX_RUNS = 24
_MAX_SERIES_NAME_LENGTH = 140
_MAX_TITLE_LENGTH = 220


@dataclass(frozen=True)
class Series:
    parts: tuple[str, ...]  # the pieces of its name: the run, and the value of each option that differs between lines
    points: list[Point]  # in order along the axis

    @property
    def name(self) -> str:
        return shorten(", ".join(self.parts), _MAX_SERIES_NAME_LENGTH)


@dataclass(frozen=True)
class Chart:
    """What a plot shows, apart from how it looks."""

    view: View[Any]
    title: str
    axis: Option[Any] | None  # None when no number varies; each series is then one point
    is_overlay: bool  # several runs are drawn, and each series' first part names its run
    part_titles: list[str]
    series: list[Series]
    caption: list[str]
    doubts: list[str]  # reasons not to take the figures as they stand
    grids: list[Grid]  # if there are any, they are drawn in place of the series
    soaks: list[tuple[str, SweepPoint]]  # the points that have a timeline, by name


def arrange(
    results: Sequence[Result[Any]], names: Sequence[str] = (), is_wanted: Callable[[Point], bool] = lambda _: True
) -> Chart:
    """Makes a chart of the wanted points, with a caption on the whole runs. `names` name results without a label."""
    kinds = list(dict.fromkeys(result.kind for result in results))
    if len(kinds) != 1:
        raise UsageError(f"one plot holds one kind of result, and these are {' and '.join(kinds) or 'none'}")
    view = view_of(kinds[0])
    runs, given = _run_names(results, names), len(results)
    newest = sorted(range(given), key=lambda index: results[index].started)[-_MAX_RUNS:]
    named = [(runs[index], results[index]) for index in sorted(newest)]
    doubts = describe_doubts(named)
    if given > _MAX_RUNS:
        doubts.insert(0, f"Only the newest {_MAX_RUNS} of {given} runs are drawn. The report lists them all.")
    wanted = [(run, point) for run, result in named for point in result.points if is_wanted(point)]
    drawn = [(run, point) for run, point in wanted if view.has_figures(point)]
    # A soak test that failed has no figures, but its timeline shows how the link died.
    soaks = [(run, point) for run, point in wanted if has_timeline(point)]
    if not (drawn or soaks):
        raise UsageError("nothing to plot: no point has figures")
    points = [point for _, point in drawn or soaks]
    naming = view.varying([point for _, point in drawn + soaks])
    varying = view.varying(points)
    axis = next((option for option in varying if _is_scale(option, points)), None)
    parts = [option for option in varying if option is not axis]
    several = len(results) > 1

    def name_parts(run: str, point: Point, options: Sequence[Option[Any]]) -> tuple[str, ...]:
        values = tuple(shorten(option.phrase.format(option.text(point))) for option in options)
        return (run, *values) if several else values

    groups: dict[tuple[str, ...], list[Point]] = {}
    for run, point in drawn:
        groups.setdefault(name_parts(run, point, parts), []).append(point)
    if axis is not None and axis.number is not None:
        for group in groups.values():
            group.sort(key=axis.number)
    series = [Series(key, group) for key, group in groups.items()]
    if several and axis is None:  # the bars of one case stand together
        places = {case: place for place, case in enumerate(dict.fromkeys(line.parts[1:] for line in series))}
        series.sort(key=lambda line: places[line.parts[1:]])
    heading = runs[0] if results[0].label and not several else f"xferbench {kinds[0]}"
    return Chart(
        view=view,
        title=shorten(": ".join(filter(None, [heading, view.constants(points)])), _MAX_TITLE_LENGTH),
        axis=axis,
        is_overlay=several,
        part_titles=(["run"] if several else []) + [option.title for option in parts],
        series=series,
        caption=describe_runs(view, named),
        doubts=doubts,
        grids=[
            replace(grid, title=f"{run}, {grid.title}") if several else grid
            for run, result in named
            for grid in view.grids_of(result)
        ],
        soaks=[(", ".join(name_parts(run, point, naming)) or "each window", point) for run, point in soaks],
    )


def _is_scale(option: Option[Any], points: Sequence[Point]) -> bool:
    """Whether each value has a number of its own. "2 to 8" and "4 to 8" ranks would share a place on an axis."""
    return option.number is not None and len(set(map(option.number, points))) >= len(option.values(points))


def has_timeline(point: Point) -> bool:
    return isinstance(point, SweepPoint) and len(point.timeline) > 1


def _run_names(results: Sequence[Result[Any]], names: Sequence[str]) -> list[str]:
    fallbacks = names or [result.started for result in results]
    runs = [shorten(result.label or name) for result, name in zip(results, fallbacks, strict=True)]
    uses = Counter(runs)
    return [f"{run} ({number})" if uses[run] > 1 else run for number, run in enumerate(runs, 1)]


def shorten(text: str, length: int = _MAX_NAME_LENGTH) -> str:
    """Cuts `text` to `length` by dropping its middle, since names usually differ at their ends."""
    text, half = printable(text), length // 2
    return text if len(text) <= length else f"{text[: half - 1]}…{text[-half:]}"
