"""Draws the plots of a report's HTML page."""

import base64
from dataclasses import replace

from msgspec import structs

from xferbench import packages
from xferbench.present.blocks import Block, Image, Paragraph
from xferbench.present.plot.series import Chart, arrange, has_timeline
from xferbench.present.report.content import Report
from xferbench.present.report.overlays import Overlay
from xferbench.present.report.runs import RecordedRun

# Plots take most of a page's time, so a page with more points has fewer of them.
_MAX_PLOTS = 12
_MIN_PLOTS = 2
_POINTS_PER_PLOT = 1000
_MAX_LINES = 24  # More lines cannot be told apart.
_LEFT_OUT: list[Block] = [Paragraph("The page has no room for this plot. A report on fewer files has it.")]

Plots = dict[RecordedRun | Overlay, list[Block]]


def _has_plot(run: RecordedRun) -> bool:
    """Whether the run needs a plot. The page draws heat maps itself, so a kind with those needs one only for a soak."""
    has_maps = run.view.grids or (run.view.fleet and run.view.fleet.grids)
    return bool(run.measured and not has_maps) or any(map(has_timeline, run.result.points))


def draw_plots(report: Report) -> Plots:
    runs = [run for run in report.in_full if _has_plot(run)]
    newest = {run.result.kind: run for run in reversed(runs)}
    runs.sort(key=lambda run: newest[run.result.kind] is not run)
    points = sum(len(run.result.points) for run in report.runs)
    drawn = max(_MIN_PLOTS, _MAX_PLOTS - points // _POINTS_PER_PLOT)
    overlaid = min(len(report.overlays), drawn // 2)
    plots: Plots = {}
    for number, overlay in enumerate(report.overlays):
        plots[overlay] = _plot(_overlay_chart(overlay)) if number < overlaid else _LEFT_OUT
    for number, run in enumerate(runs, overlaid):
        plots[run] = _plot(arrange([run.result])) if number < drawn else _LEFT_OUT
    return plots


def _overlay_chart(overlay: Overlay) -> Chart:
    changes = [change for comparison in overlay.comparisons for change in comparison.changes]
    shared = {id(p) for change in changes if change.base and change.new for p in change.base.points + change.new.points}
    results = [structs.replace(run.result, label=name) for run, name in zip(overlay.runs, overlay.names, strict=True)]
    return arrange(results, is_wanted=lambda point: id(point) in shared)


def _plot(chart: Chart) -> list[Block]:
    if reason := packages.why_missing("matplotlib", "This plot"):
        return [Paragraph(f"{reason}.")]
    from xferbench.present.plot.draw import render_chart

    first = int(chart.is_overlay)  # An overlay's first part names the run, and a case keeps all its runs.
    cases, notes = list(dict.fromkeys(one.parts[first:] for one in chart.series)), []
    if len(chart.series) > _MAX_LINES and not chart.grids:
        room = _MAX_LINES // len({one.parts[:first] for one in chart.series})
        kept = {cases[index * (len(cases) - 1) // (room - 1)] for index in range(room)}
        notes = [Paragraph(f"The plot shows {len(kept)} of {len(cases)} cases, evenly spaced. The table has them all.")]
        chart = replace(chart, series=[one for one in chart.series if one.parts[first:] in kept])
    return [Image(base64.b64encode(render_chart(chart, "png")).decode()), *notes]
