"""Draws results with matplotlib: lines along the number that varies, or bars when none does."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import matplotlib
import matplotlib.figure
import matplotlib.style
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from xferbench.present.plot.beside import draw_beside, has_beside
from xferbench.present.plot.heat_map import draw_heat_maps
from xferbench.present.plot.series import Chart, Series, arrange, shorten
from xferbench.present.plot.timeline import draw_timelines
from xferbench.present.text import format_limit_share, format_number, printable
from xferbench.present.view import Figure, Option
from xferbench.results.model import Point, Result

_WIDTH_INCHES = 13.0
_PANEL_INCHES = 5.0
_TEXT_LINE_INCHES = 0.2
_BAR_INCHES = 0.32
_CAPTION_CHARACTERS = 165
_TITLE_CHARACTERS = 115
_MAX_NAMES = 64  # bars, or entries of a legend
_MAX_HEAT_MAPS = 12
_MAX_SENTENCE_LENGTH = 480
_MAX_TICKS = 9
# Maps the largest top-to-bottom ratio of a log axis to the ticks that each decade then has room for.
_TICK_STEPS = {10: (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8), 100: (1, 1.5, 2, 3, 5, 7), 2e4: (1, 2, 5), math.inf: (1,)}
_GREY = "#555555"
_DOUBT_COLOUR = "#a33a00"
# Okabe and Ito's colours, which stay apart for colour-blind readers, without their yellow.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c6d31")
_LIMIT_LINE: dict[str, Any] = {"linestyle": "--", "linewidth": 1.1}
_REFERENCE_LINE: dict[str, Any] = {"linestyle": ":", "linewidth": 1.3}
_MARKERS: tuple[dict[str, Any], ...] = (
    {"marker": "o", "markersize": 4.5},
    {"marker": "s", "markersize": 7, "markerfacecolor": "none"},
    {"marker": "^", "markersize": 6},
    {"marker": "x", "markersize": 7},
)
_STYLE = {
    "text.parse_math": False,  # a dollar sign in a label is a dollar sign
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "legend.title_fontsize": 9,
    "savefig.dpi": 130,
    "svg.hashsalt": "xferbench",
}

Drawing = Callable[[matplotlib.figure.FigureBase], float]  # draws into an area and returns its height in inches


def render_plot(results: Sequence[Result[Any]], file_format: str, names: Sequence[str] = ()) -> bytes:
    """Returns the plot as a png, svg or pdf file's bytes. `names` name the results that have no label."""
    return render_chart(arrange(results, names), file_format)


def render_chart(chart: Chart, file_format: str) -> bytes:
    content = io.BytesIO()
    # "default" sets aside the user's matplotlibrc, which could hand labels to TeX.
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        _draw(chart).savefig(content, format=file_format)
    return content.getvalue()


def _draw(chart: Chart) -> matplotlib.figure.Figure:
    """Stacks the timelines, if there are any, on the heat maps or the series."""
    drawings: list[Drawing] = []
    legend = []
    if chart.soaks:
        drawings.append(lambda area: draw_timelines(area, chart.soaks, _COLOURS))
    if chart.grids:
        drawings.append(lambda area: draw_heat_maps(area, chart.grids[:_MAX_HEAT_MAPS], _WIDTH_INCHES))
    else:
        figures, styles = _plotted_figures(chart), _styles(chart.series, chart.is_overlay)
        if has_beside(chart.series):
            drawings.append(lambda area: draw_beside(area, chart.series, styles))
        drawings.append(lambda area: _draw_panels(area, chart, figures, styles))
        legend = _legend(chart, figures, styles)
    canvas = matplotlib.figure.Figure(layout="constrained")
    rows = canvas.add_gridspec(len(drawings), 1)
    heights_inches = [draw(canvas.add_subfigure(rows[row])) for row, draw in enumerate(drawings)]
    rows.set_height_ratios(heights_inches)
    _frame(canvas, chart, sum(heights_inches), legend)
    return canvas


def _plotted_figures(chart: Chart) -> list[Figure[Any]]:
    points = [point for series in chart.series for point in series.points]
    return [
        figure
        for figure in chart.view.figures
        if any(figure.is_plotted(point) and _positive(figure.value(point)) for point in points)
    ]


def _draw_panels(
    area: matplotlib.figure.FigureBase, chart: Chart, figures: Sequence[Figure[Any]], styles: Sequence[dict[str, Any]]
) -> float:
    if not figures:
        return _TEXT_LINE_INCHES
    panels = area.subplots(1, len(figures), squeeze=False, sharey=chart.axis is None)[0]
    for panel, figure in zip(panels, figures, strict=True):
        panel.set_title(f"{figure.title} ({figure.unit})", loc="left", fontsize=11)
        if chart.axis is None:
            _draw_bars(panel, figure, chart.series[:_MAX_NAMES], styles)
        else:
            _draw_lines(panel, figure, chart.axis, chart.series, styles)
    return _PANEL_INCHES if chart.axis else 1.4 + _BAR_INCHES * min(len(chart.series), _MAX_NAMES)


def _caption(chart: Chart) -> Iterator[str]:
    """Yields the chart's caption, with what its names mean and what had no room."""
    if len(chart.part_titles) > 1 and not chart.grids:
        yield f"Names give {', '.join(chart.part_titles)}."
    yield from chart.caption
    if len(chart.grids) > _MAX_HEAT_MAPS:
        yield f"Only the first {_MAX_HEAT_MAPS} of {len(chart.grids)} maps are drawn."
    if len(chart.soaks) > len(_COLOURS):
        yield f"Only the {len(_COLOURS)} least steady of {len(chart.soaks)} timelines are drawn."
    if len(chart.series) > _MAX_NAMES and not chart.grids:
        what = "bars are drawn" if chart.axis is None else "lines are named"
        yield f"Only the first {_MAX_NAMES} of {len(chart.series)} {what}."


def _styles(series: Sequence[Series], is_overlay: bool) -> list[dict[str, Any]]:
    """Returns each series' style. Markers show the run or the name part with fewest values; colours show the rest."""
    values = [list(dict.fromkeys(column)) for column in zip(*(trace.parts for trace in series), strict=True)]
    marked = min(reversed(range(len(values))), key=lambda index: len(values[index])) if len(values) > 1 else None
    if marked is not None and is_overlay and len(values[0]) <= len(_MARKERS):
        marked = 0
    if marked is not None and len(values[marked]) > len(_MARKERS):
        marked = None
    families = [tuple(part for index, part in enumerate(trace.parts) if index != marked) for trace in series]
    numbers = {family: number for number, family in enumerate(dict.fromkeys(families))}
    colours: Sequence[Any] = _COLOURS
    if len(numbers) > len(colours):
        colours = [matplotlib.colormaps["turbo"](number / (len(numbers) - 1)) for number in numbers.values()]
    markers = [numbers[family] if marked is None else values[marked].index(trace.parts[marked])
               for trace, family in zip(series, families, strict=True)]  # fmt: skip
    return [
        {"color": colours[numbers[family]], "linewidth": 1.5, **_MARKERS[marker % len(_MARKERS)]}
        for family, marker in zip(families, markers, strict=True)
    ]


def _draw_lines(
    panel: Axes, figure: Figure[Any], axis: Option[Any], series: Sequence[Series], styles: Sequence[dict[str, Any]]
) -> None:
    assert axis.number is not None
    panel.set_xscale("log", base=2)
    panel.set_yscale("log")
    colours_by_limit: dict[float | None, set[Any]] = {}
    for trace, style in zip(series, styles, strict=True):
        for point in trace.points:
            colours_by_limit.setdefault(figure.limit(point), set()).add(style["color"])
    for trace, style in zip(series, styles, strict=True):
        places = [axis.number(point) for point in trace.points]
        panel.plot(places, [_positive(figure.value(point)) or math.nan for point in trace.points], zorder=3, **style)
        for yardstick, line in ((figure.limit, _LIMIT_LINE), (figure.reference, _REFERENCE_LINE)):
            heights = [_positive(yardstick(point)) or math.nan for point in trace.points]
            if known := [index for index, height in enumerate(heights) if height > 0]:
                alone = [index for index in known if not {index - 1, index + 1} & {*known}]  # too short for a line
                marks: dict[str, Any] = {"marker": "_", "markersize": 14, "markevery": alone}
                # A shared limit is grey, or it would seem to belong only to the line that is drawn last.
                is_shared = line is _LIMIT_LINE and len(colours_by_limit[heights[known[-1]]]) > 1
                panel.plot(places, heights, color=_GREY if is_shared else style["color"], alpha=0.8, **line, **marks)
        spans = [_repeat_range(figure, point) for point in trace.points]
        if any(spans):
            lows, highs = zip(*(span or (math.nan, math.nan) for span in spans), strict=True)
            panel.fill_between(places, lows, highs, color=style["color"], alpha=0.18, linewidth=0.5)
    _label_x_axis(panel, {axis.number(point): axis.text(point) for trace in series for point in trace.points})
    _label_y_axis(panel)
    panel.set_xlabel(axis.title)
    panel.set_ylabel(figure.unit)
    panel.grid()


def _label_x_axis(panel: Axes, labels: dict[float, str]) -> None:
    """Puts x ticks at the first and the last measured value, and at as many others as have room."""
    places = sorted(place for place in labels if place > 0)
    least_step = math.log2(places[-1] / places[0]) / _MAX_TICKS
    ticks = places[:1]
    for place in places[1:]:
        if place == places[-1] or math.log2(min(place / ticks[-1], places[-1] / place)) >= least_step:
            ticks.append(place)
    panel.set_xticks(ticks, [printable(labels[place]) for place in ticks], fontsize=9)
    panel.xaxis.set_minor_locator(ticker.NullLocator())


def _label_y_axis(panel: Axes) -> None:
    low, high = panel.get_ylim()
    # A flat line must look flat, not have its noise fill the panel.
    stretch = math.sqrt(max(1.0, 4 * low / high))
    panel.set_ylim(low / stretch, high * stretch)
    steps = next(steps for widest, steps in _TICK_STEPS.items() if high / low <= widest)
    panel.yaxis.set_major_locator(ticker.LogLocator(subs=steps, numticks=20))
    panel.yaxis.set_major_formatter(lambda value, _: f"{value:,.0f}" if 1e3 <= value < 1e9 else f"{value:g}")
    panel.yaxis.set_minor_locator(ticker.NullLocator())
    panel.tick_params(axis="y", labelsize=9)


def _draw_bars(panel: Axes, figure: Figure[Any], series: Sequence[Series], styles: Sequence[dict[str, Any]]) -> None:
    ends = []
    for row, (trace, style) in enumerate(zip(series, styles, strict=False)):
        point = trace.points[0]
        if not (value := _positive(figure.value(point))):
            continue
        panel.barh(row, value, height=0.6, color=style["color"])
        span, limit, reference = _repeat_range(figure, point), _positive(figure.limit(point)), figure.reference(point)
        if span:
            panel.barh(row, span[1] - span[0], left=span[0], height=0.8, color=_GREY, alpha=0.3)
        for mark, line in ((limit, _LIMIT_LINE), (reference, _REFERENCE_LINE)):
            if mark:
                panel.plot([mark, mark], [row - 0.45, row + 0.45], color="black", **line)
        end = max(value, limit or 0, reference or 0, *(span or ()))
        text = format_number(value)
        if limit:
            text += f" of {format_number(limit)} ({format_limit_share(value, limit)})"
        elif reference:
            text += f", reference {format_number(reference)}"
        panel.annotate(text, (end, row), xytext=(5, 0), textcoords="offset points", va="center", fontsize=9)
        ends.append(end)
    panel.set_xlim(0, 1.35 * max(ends, default=1))
    panel.set_ylim(len(series) - 0.4, -0.6)
    panel.set_yticks(range(len(series)), [textwrap.fill(trace.name, 70) for trace in series], fontsize=9)
    panel.tick_params(axis="y", length=0)
    panel.grid(axis="x")


def _legend(chart: Chart, figures: Sequence[Figure[Any]], styles: Sequence[dict[str, Any]]) -> list[tuple[Artist, str]]:
    entries: list[tuple[Artist, str]] = []
    if (chart.axis is not None or has_beside(chart.series)) and chart.part_titles:
        entries += [(Line2D([], [], **style), trace.name) for trace, style in zip(chart.series, styles, strict=True)]
        del entries[_MAX_NAMES:]
    cases = [(figure, point) for figure in figures for trace in chart.series for point in trace.points]
    if any(_positive(figure.limit(point)) for figure, point in cases):
        entries.append((Line2D([], [], color=_GREY, **_LIMIT_LINE), "limit"))
    for title in dict.fromkeys(figure.reference_title for figure, point in cases if figure.reference(point)):
        entries.append((Line2D([], [], color=_GREY, **_REFERENCE_LINE), title))
    if any(_repeat_range(figure, point) for figure, point in cases):
        entries.append((Patch(color=_GREY, alpha=0.25, linewidth=0), "range of repeats"))
    return entries


def _frame(
    canvas: matplotlib.figure.Figure, chart: Chart, panel_inches: float, legend: list[tuple[Artist, str]]
) -> None:
    """Adds the title, legend and caption. The picture grows to hold them, so that the panels keep their size."""
    canvas.suptitle(textwrap.fill(chart.title, _TITLE_CHARACTERS), x=0.01, ha="left", fontweight="bold")
    caption, doubts = _wrapped(_caption(chart)), _wrapped(chart.doubts)
    longest = max((len(name) for _, name in legend), default=0)
    columns = max(1, _CAPTION_CHARACTERS // (longest + 10))
    rows = math.ceil(len(legend) / columns)
    caption_inches = _TEXT_LINE_INCHES * (0.85 * len(caption) + 0.8)
    doubts_inches = _TEXT_LINE_INCHES * 0.85 * len(doubts)
    footer_inches = caption_inches + doubts_inches + _TEXT_LINE_INCHES * (rows + 0.5)
    height_inches = panel_inches + footer_inches
    canvas.set_size_inches(_WIDTH_INCHES, height_inches)
    canvas.set_layout_engine(
        "constrained", rect=(0, footer_inches / height_inches, 0.995, panel_inches / height_inches)
    )
    for lines, inches, colour in ((doubts, caption_inches, _DOUBT_COLOUR), (caption, 0.08, _GREY)):
        text = "\n".join(lines)
        canvas.text(0.01, inches / height_inches, text, fontsize=9, color=colour, va="bottom", linespacing=1.35)
    if legend:
        handles, names = zip(*legend, strict=True)
        box = canvas.legend(
            handles,
            [""] * len(names),
            ncols=math.ceil(len(legend) / rows),
            loc="upper center",
            bbox_to_anchor=(0.5, footer_inches / height_inches),
            borderaxespad=0,
            handlelength=3,
        )
        # Set afterwards, because some matplotlib versions drop a name that starts with an underscore.
        for entry, name in zip(box.get_texts(), names, strict=True):
            entry.set_text(name)


def _wrapped(sentences: Iterable[str]) -> list[str]:
    shortened = (shorten(sentence, _MAX_SENTENCE_LENGTH) for sentence in sentences)
    return [line for sentence in shortened for line in textwrap.wrap(sentence, _CAPTION_CHARACTERS)]


def _positive(value: float | None) -> float | None:
    """Returns `value` if it is positive and finite, as a log axis needs, and else None."""
    return value if value is not None and 0 < value < math.inf else None


def _repeat_range(figure: Figure[Any], point: Point) -> tuple[float, float] | None:
    repeats = [value for value in figure.repeats(point) if _positive(value)]
    return (min(repeats), max(repeats)) if len(repeats) > 1 else None
