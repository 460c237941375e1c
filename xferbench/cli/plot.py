"""`xferbench plot`."""

from pathlib import Path
from typing import Any

import click

from xferbench.errors import UsageError
from xferbench.results import store
from xferbench.results.model import Result
from xferbench.views.plot_file import can_plot, check_plot_path, save_plot
from xferbench.views.text import printable

_PATH = click.Path(path_type=Path, readable=False)


@click.command()
@click.argument("paths", metavar="RESULT...", nargs=-1, required=True, type=_PATH)
@click.option("-o", "--output", required=True, type=_PATH, metavar="FILE", help="The plot: .png, .svg or .pdf.")
def plot(paths: tuple[Path, ...], output: Path) -> None:
    """Draw saved results; several are overlaid."""
    results = {path: store.load(path) for path in paths}
    check_plot_path(output, paths)
    drawn = {path: result for path, result in results.items() if can_plot(result)}
    complaints = [printable(_why_empty(path, result)) for path, result in results.items() if path not in drawn]
    if not drawn:
        raise UsageError(f"nothing to plot: {'; '.join(complaints)}")
    for complaint in complaints:
        click.echo(f"warning: {complaint}", err=True)
    stems = [path.stem for path in drawn]
    save_plot(list(drawn.values()), output, stems if len(set(stems)) == len(stems) else [str(path) for path in drawn])
    click.echo(printable(f"plot: {output}"), err=True)


def _why_empty(path: Path, result: Result[Any]) -> str:
    reason = result.error or next((point.reason for point in result.points if point.reason), None)
    return f"{path} has no measured point" + (f" ({reason})" if reason else "")
