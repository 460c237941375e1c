"""A report as one HTML page, with no script and nothing to fetch."""

import base64
from dataclasses import dataclass
from importlib import resources

import jinja2
from msgspec import structs

from xferbench.present.hardware import describe_machines
from xferbench.present.plot.series import arrange, has_timeline
from xferbench.present.report.content import Report
from xferbench.present.report.heat_maps import Scale, grids_of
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


def _plots(report: Report) -> dict[RecordedRun, Plot]:
    runs = [run for run in report.in_full if _has_plot(run)]
    newest = {run.result.kind: run for run in reversed(runs)}
    runs.sort(key=lambda run: newest[run.result.kind] is not run)
    points = sum(len(run.result.points) for run in report.runs)
    drawn = max(_MIN_PLOTS, _MAX_PLOTS - points // _POINTS_PER_PLOT)
    left_out = Plot(note=f"Only {drawn} runs are plotted. A report on this file alone has its plot.")
    return {run: _plot(run) if number < drawn else left_out for number, run in enumerate(runs)}


def _plot(run: RecordedRun) -> Plot:
    from xferbench.present.plot.draw import render_plot

    result, series, note = run.result, arrange([run.result]).series, ""
    if len(series) > _MAX_LINES and run.view.grids is None:
        note = f"The plot shows {_MAX_LINES} of {len(series)} cases, evenly spaced. The table has them all."
        series = [series[index * (len(series) - 1) // (_MAX_LINES - 1)] for index in range(_MAX_LINES)]
        result = structs.replace(result, points=[point for one in series for point in one.points])
    return Plot(base64.b64encode(render_plot([result], "png")).decode(), note)
