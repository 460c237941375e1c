"""`xferbench plot`."""

from pathlib import Path
from typing import Any

import click

from xferbench.cli.options import PATH
from xferbench.errors import UsageError
from xferbench.present.plot.file import can_plot, check_plot_path, save_plot
from xferbench.present.text import printable
from xferbench.results.collect import collect
from xferbench.results.model import Result


@click.command()
@click.argument("paths", metavar="RESULT...", nargs=-1, required=True, type=PATH)
@click.option("-o", "--output", required=True, type=PATH, metavar="FILE", help="The plot: .png, .svg or .pdf.")
def plot(paths: tuple[Path, ...], output: Path) -> None:
    """Draw result files, saved nixlbench output or folders of them; several are overlaid."""
    found = collect(paths, tables=True)
    check_plot_path(output, [path for path, _ in found])
    drawn = [(path, result) for path, result in found if can_plot(result)]
    complaints = [_why_empty(path, result) for path, result in found if not can_plot(result)]
    if not drawn:
        raise UsageError(printable(f"nothing to plot: {'; '.join(complaints)}"))
    complaints += [f"{path}: {text}" for path, each in drawn if each.from_table for text in each.warnings]
    for complaint in complaints:
        click.echo(printable(f"warning: {complaint}"), err=True)
    stems_differ = len({path.stem for path, _ in drawn}) == len({path for path, _ in drawn})
    save_plot([result for _, result in drawn], output, [path.stem if stems_differ else str(path) for path, _ in drawn])
    click.echo(printable(f"plot: {output}"), err=True)


def _why_empty(path: Path, result: Result[Any]) -> str:
    reason = result.error or next((point.reason for point in result.points if point.reason), None)
    return f"{path} has no measured point" + (f" ({reason})" if reason else "")
