"""A report as one HTML page, with no script and nothing to fetch."""

import base64
from dataclasses import dataclass, replace
from importlib import resources

import jinja2
from msgspec import structs

from xferbench.present.hardware import describe_machines
from xferbench.present.plot.series import Chart, arrange, has_timeline
from xferbench.present.report.content import Report
from xferbench.present.report.heat_maps import Scale, grids_of
from xferbench.present.report.overlays import Overlay
from xferbench.present.report.runs import RecordedRun
from xferbench.present.table import Table
from xferbench.present.text import format_number, printable
from xferbench.version import __version__

# Plots take most of a page's time, so a page with more points has fewer of them.
_MAX_PLOTS = 12
_MIN_PLOTS = 2
_POINTS_PER_PLOT = 1000
_MAX_LINES = 24  # more cannot be told apart


@dataclass(frozen=True)
class Plot:
    png: str = ""  # in base64
    note: str = ""


_LEFT_OUT = Plot(note="The page has no room for this plot. A report on fewer files has it.")


def format_page(report: Report) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(number=format_number, printable=printable)
    environment.globals.update(
        describe_machines=describe_machines, grids_of=grids_of, Scale=Scale, Table=Table, zip=zip
    )
    folder = resources.files(__package__) / "templates"
    environment.loader = jinja2.FunctionLoader(lambda name: (folder / name).read_text("utf-8"))
    template = environment.get_template("page.html")
    return template.render(report=report, plots=_plots(report), version=__version__)


def _has_plot(run: RecordedRun) -> bool:
    """The page draws heat maps itself, so a kind that has them needs a picture only for a timeline."""
    return bool(run.measured and run.view.grids is None) or any(map(has_timeline, run.result.points))


def _plots(report: Report) -> dict[RecordedRun | Overlay, Plot]:
    runs = [run for run in report.in_full if _has_plot(run)]
    newest = {run.result.kind: run for run in reversed(runs)}
    runs.sort(key=lambda run: newest[run.result.kind] is not run)
    points = sum(len(run.result.points) for run in report.runs)
    drawn = max(_MIN_PLOTS, _MAX_PLOTS - points // _POINTS_PER_PLOT)
    overlaid = min(len(report.overlays), drawn // 2)
    plots: dict[RecordedRun | Overlay, Plot] = {}
    for number, overlay in enumerate(report.overlays):
        plots[overlay] = _plot(_overlay_chart(overlay)) if number < overlaid else _LEFT_OUT
    for number, run in enumerate(runs, overlaid):
        plots[run] = _plot(arrange([run.result])) if number < drawn else _LEFT_OUT
    return plots


def _overlay_chart(overlay: Overlay) -> Chart:
    shared = {id(point) for difference in overlay.differences for point in difference.points}
    results = [structs.replace(run.result, label=name) for run, name in zip(overlay.runs, overlay.names, strict=True)]
    return arrange(results, is_wanted=lambda point: id(point) in shared)


def _plot(chart: Chart) -> Plot:
    from xferbench.present.plot.draw import render_chart

    first = int(chart.is_overlay)  # a case keeps the lines of all its runs
    cases, note = list(dict.fromkeys(one.parts[first:] for one in chart.series)), ""
    if len(chart.series) > _MAX_LINES and not chart.grids:
        room = _MAX_LINES // len({one.parts[:first] for one in chart.series})
        kept = {cases[index * (len(cases) - 1) // (room - 1)] for index in range(room)}
        note = f"The plot shows {len(kept)} of {len(cases)} cases, evenly spaced. The table has them all."
        chart = replace(chart, series=[one for one in chart.series if one.parts[first:] in kept])
    return Plot(base64.b64encode(render_chart(chart, "png")).decode(), note)
