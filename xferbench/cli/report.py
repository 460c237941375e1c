from pathlib import Path

import click

from xferbench import settings
from xferbench.api import report as api
from xferbench.cli.help import epilog
from xferbench.cli.options import PATH
from xferbench.cli.output import print_text
from xferbench.present.console import Console
from xferbench.results.kinds import BUILT_IN

_EXAMPLES = {
    "Print a run's verdict and table": "sweep.json",
    "Make one page of all recorded runs": "results/runs -o report.html",
    "Print the newest KV run as Markdown": "results/runs --latest --kind kv --format markdown",
}


@click.command(epilog=epilog("report", _EXAMPLES))
@click.argument("paths", metavar="RESULT_OR_FOLDER...", nargs=-1, required=True, type=PATH)
@click.option("-o", "--output", type=PATH, metavar="FILE", help="Write .html, .md, .csv or .txt instead of printing.")
@click.option("--format", "data_format", type=settings.word, metavar="FORMAT",
              help=f"{', '.join(api.FORMATS)} (the verdicts), or a kind's own, such as prometheus and exclude "
                   "of cluster. Default: by the name of the file, else table.")  # fmt: skip
@click.option("--latest", is_flag=True, help="Only the newest successful run of each kind.")
@click.option("--kind", metavar="KIND,...", help=f"Only these kinds: {', '.join(BUILT_IN)}.")
def report(
    paths: tuple[Path, ...], output: Path | None, data_format: str | None, latest: bool, kind: str | None
) -> None:
    """Show recorded results: the verdict, plots, the table, the machines, and trends over many runs."""
    text = api.report(paths, output, data_format=data_format, latest=latest, kind=kind, warn=Console().warn)
    if output is None:
        print_text(text, None if data_format in (None, "table") else "utf-8")
    else:
        Console().note(f"report: {output}")
