"""Sorts the points of one or more results into a plot's named lines."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from xferbench.errors import UsageError
from xferbench.present.hardware import SHARED_GPU, describe_setup
from xferbench.present.text import counted, printable
from xferbench.present.view import Grid, Option, View, view_of
from xferbench.results.model import Point, Result, SweepPoint
from xferbench.results.yardsticks import limit_path

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_NAME_LENGTH = 48
_NAME_CHARACTERS = 60
_MAX_SUSPECTS = 8


@dataclass(frozen=True)
class Series:
    parts: tuple[str, ...]  # its value of each thing that tells lines apart
    points: list[Point]  # in order along the axis

    @property
    def name(self) -> str:
        return ", ".join(self.parts)


@dataclass(frozen=True)
class Chart:
    """What a plot shows, apart from how it looks."""

    view: View[Any]
    title: str
    axis: Option[Any] | None  # None when no number varies; each series is then one point
    part_titles: list[str]
    series: list[Series]
    caption: list[str]
    grids: list[Grid]  # if there are any, they are drawn in place of the series
    soaks: list[tuple[str, SweepPoint]]  # the points that have a timeline, by name


def arrange(results: Sequence[Result[Any]], names: Sequence[str] = ()) -> Chart:
    """`names` stand for results that have no label."""
    kinds = list(dict.fromkeys(result.kind for result in results))
    if len(kinds) != 1:
        raise UsageError(f"one plot holds one kind of result, and these are {' and '.join(kinds) or 'none'}")
    view = view_of(kinds[0])
    runs = _run_names(results, names)
    drawn = [(run, p) for run, result in zip(runs, results, strict=True) for p in result.points if view.has_figures(p)]
    # A soak that a dying link ended has no figures, but its timeline shows how that came.
    soaks = [(run, p) for run, result in zip(runs, results, strict=True) for p in result.points if has_timeline(p)]
    if not (drawn or soaks):
        raise UsageError("nothing to plot: no point has figures")
    points = [point for _, point in drawn or soaks]
    naming = view.varying([point for _, point in drawn + soaks])
    varying = view.varying(points)
    axis = next((option for option in varying if option.number), None)
    parts = [option for option in varying if option is not axis]
    several = len(results) > 1
    groups: dict[tuple[str, ...], list[Point]] = {}
    for run, point in drawn:
        values = [_phrase(option, point) for option in parts]
        groups.setdefault((run, *values) if several else tuple(values), []).append(point)
    if axis is not None and axis.number is not None:
        for group in groups.values():
            group.sort(key=axis.number)
    subject = runs[0] if results[0].label and not several else f"xferbench {kinds[0]}"
    return Chart(
        view=view,
        title=": ".join(filter(None, [subject, printable(view.constants(points))])),
        axis=axis,
        part_titles=["run"] * several + [option.title for option in parts],
        series=[Series(key, group) for key, group in groups.items()],
        caption=_caption(view, results, runs),
        grids=_grids(view, results, runs),
        soaks=[
            (", ".join([run] * several + [_phrase(option, point) for option in naming]) or "each window", point)
            for run, point in soaks
        ],
    )


def has_timeline(point: Point) -> bool:
    return isinstance(point, SweepPoint) and len(point.timeline) > 1


def _phrase(option: Option[Any], point: Point) -> str:
    return _shorten(option.phrase.format(option.text(point)))


def _grids(view: View[Any], results: Sequence[Result[Any]], runs: Sequence[str]) -> list[Grid]:
    if view.grids is None:
        return []
    return [
        replace(grid, title=f"{run}, {grid.title}") if len(results) > 1 else grid
        for run, result in zip(runs, results, strict=True)
        for grid in view.grids(list(filter(view.has_figures, result.points)))
    ]


def _run_names(results: Sequence[Result[Any]], names: Sequence[str]) -> list[str]:
    fallbacks = names or [result.started for result in results]
    runs = [_shorten(result.label or name) for result, name in zip(results, fallbacks, strict=True)]
    uses = Counter(runs)
    return [f"{run} ({number})" if uses[run] > 1 else run for number, run in enumerate(runs, 1)]


def _shorten(text: str) -> str:
    """Keeps both ends, where names usually differ."""
    text, half = printable(text), _MAX_NAME_LENGTH // 2
    return text if len(text) <= _MAX_NAME_LENGTH else f"{text[: half - 1]}…{text[-half:]}"


def _caption(view: View[Any], results: Sequence[Result[Any]], runs: Sequence[str]) -> list[str]:
    lines = []
    for run, result in zip(runs, results, strict=True):
        facts = [*describe_setup(result), printable(result.started[:10])]
        if result.status != "ok":
            facts.append("unfinished" if result.status == "running" else f"run {result.status}")
        left_out = Counter(point.status for point in result.points if point.status != "ok")
        facts += [f"{counted(count, 'point')} {status}" for status, count in left_out.items()]
        if unverified := sum(view.has_figures(point) and not point.verified for point in result.points):
            facts.append(f"{counted(unverified, 'point')} not verified")
        lines.append((f"{run}: " if len(results) > 1 else "") + "; ".join(facts))
        lines += [f"Suspect: {printable(suspect.evidence)}" for suspect in result.suspects[:_MAX_SUSPECTS]]
        if more := result.suspects[_MAX_SUSPECTS:]:
            lines.append(f"The report names {counted(len(more), 'more suspect')}.")
    points = [point for result in results for point in result.points if view.has_figures(point)]
    lines += map(printable, view.notes(points))
    if any(point.shared_gpu for point in points):
        lines.append(SHARED_GPU)
    return lines


def steadiness(point: SweepPoint) -> float:
    rates = [moment.gb_s for moment in point.timeline]
    return min(rates) / (max(rates) or 1)


def draw_timelines(panel: "Axes", soaks: Sequence[tuple[str, SweepPoint]], colours: Sequence[str]) -> None:
    for (name, point), colour in zip(soaks, colours, strict=False):
        edges_s = [0, *(moment.seconds for moment in point.timeline)]
        panel.stairs([moment.gb_s for moment in point.timeline], edges_s, baseline=None, color=colour, linewidth=1.3)
        panel.patches[-1].set_label(f" {textwrap.fill(name, _NAME_CHARACTERS)}")  # a leading "_" would hide it
    for gb_s, path in {limit: limit_path(point) for _, point in soaks if (limit := point.limit_gb_s)}.items():
        panel.axhline(gb_s, color="black", linestyle="--", linewidth=1, label=f" limit: {printable(path)}")
    panel.set_title("Bandwidth over time (GB/s)", loc="left", fontsize=11)
    panel.set_xlim(left=0)
    panel.set_ylim(0, 1.05 * panel.dataLim.ymax or 1)
    panel.set_xlabel("seconds")
    panel.set_ylabel("GB/s")
    panel.grid()
    panel.legend(loc="upper left", bbox_to_anchor=(1, 1))
