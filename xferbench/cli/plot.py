from pathlib import Path

import click

from xferbench.api import plot as api
from xferbench.cli.help import epilog
from xferbench.cli.options import PATH
from xferbench.present.console import Console

_EXAMPLES = {
    "Draw one run": "sweep.json -o sweep.png",
    "Overlay two runs": "before.json after.json -o both.svg",
}


@click.command(epilog=epilog("plot", _EXAMPLES))
@click.argument("paths", metavar="RESULT...", nargs=-1, required=True, type=PATH)
@click.option("-o", "--output", required=True, type=PATH, metavar="FILE", help="The plot: .png, .svg or .pdf.")
def plot(paths: tuple[Path, ...], output: Path) -> None:
    """Draw result files, saved nixlbench output or folders of them; several are overlaid."""
    console = Console()
    api.plot(paths, output, warn=console.warn)
    console.note(f"plot: {output}")
