"""A report as one HTML page, with no script and nothing to fetch."""

import base64
from dataclasses import dataclass
from importlib import resources

import jinja2
from msgspec import structs

import xferbench
from xferbench.report.content import Report
from xferbench.report.heat_maps import Scale, grids_of
from xferbench.report.runs import Run
from xferbench.views.hardware import describe_machines
from xferbench.views.series import arrange
from xferbench.views.table import Table
from xferbench.views.text import format_number, printable

# A plot takes about half a second, and more lines than this cannot be told apart.
_MAX_PLOTS = 8
_MAX_LINES = 24
_MAX_PLOTTED_LINES = 96  # in the whole page


@dataclass(frozen=True)
class Plot:
    png: str = ""  # in base64
    note: str = ""


def format_page(report: Report) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(number=format_number, printable=printable)
    environment.globals.update(describe_machines=describe_machines, grids_of=grids_of, Scale=Scale, Table=Table)
    folder = resources.files(__package__) / "templates"
    environment.loader = jinja2.FunctionLoader(lambda name: (folder / name).read_text("utf-8"))
    template = environment.get_template("page.html")
    return template.render(report=report, plots=_plots(report), version=xferbench.__version__)


def _plots(report: Report) -> dict[Run, Plot]:
    plots: dict[Run, Plot] = {}
    drawn = lines = 0
    for run in report.in_full:
        if not run.measured or run.view.grids is not None:
            continue
        if drawn >= _MAX_PLOTS or lines >= _MAX_PLOTTED_LINES:
            plots[run] = Plot(note="Only the newest runs are plotted. A report on this file alone has its plot.")
            continue
        plots[run], count = _plot(run)
        drawn, lines = drawn + 1, lines + count
    return plots


def _plot(run: Run) -> tuple[Plot, int]:
    from xferbench.views.plot import render_plot

    result, series, note = run.result, arrange([run.result]).series, ""
    if len(series) > _MAX_LINES:
        note = f"The plot shows {_MAX_LINES} of {len(series)} cases, evenly spaced. The table has them all."
        series = [series[index * (len(series) - 1) // (_MAX_LINES - 1)] for index in range(_MAX_LINES)]
        result = structs.replace(result, points=[point for one in series for point in one.points])
    return Plot(base64.b64encode(render_plot([result], "png")).decode(), note), len(series)
