"""`xferbench report`."""

from pathlib import Path

import click

from xferbench import files, settings
from xferbench.cli.options import PATH
from xferbench.cli.output import print_text
from xferbench.errors import RunError, UsageError, unknown_choice
from xferbench.present.report.content import Report, format_text, report_all, report_latest
from xferbench.present.report.runs import RecordedRun
from xferbench.present.text import printable
from xferbench.results import store
from xferbench.results.collect import collect
from xferbench.results.kinds import BUILT_IN, KINDS

_FORMATS = ("table", "html", "markdown", "csv", "json")
_SUFFIXES = {".html": "html", ".htm": "html", ".md": "markdown", ".csv": "csv", ".txt": "table", ".prom": "prometheus"}


@click.command()
@click.argument("paths", metavar="RESULT_OR_FOLDER...", nargs=-1, required=True, type=PATH)
@click.option("-o", "--output", type=PATH, metavar="FILE", help="Write .html, .md, .csv or .txt instead of printing.")
@click.option("--format", "data_format", type=settings.word, metavar="FORMAT",
              help=f"{', '.join(_FORMATS)} (the verdicts), or a kind's own, such as prometheus and exclude of cluster. "
                   "Default: by the name of the file, else table.")  # fmt: skip
@click.option("--latest", is_flag=True, help="Only the newest successful run of each kind.")
@click.option("--kind", metavar="KIND,...", help=f"Only these kinds: {', '.join(BUILT_IN)}.")
def report(
    paths: tuple[Path, ...], output: Path | None, data_format: str | None, latest: bool, kind: str | None
) -> None:
    """Show recorded results: the verdict, plots, the table, the machines, and trends over many runs."""
    kinds = tuple(KINDS) if kind is None else settings.many(settings.choice("kind", *KINDS))(kind)
    data_format = data_format or ("table" if output is None else _SUFFIXES.get(output.suffix.lower()))
    if data_format is None:
        raise UsageError(f"cannot tell the report's format from {output}; end it in .html, .md, .csv or .txt")
    found = collect(paths, lambda error: click.echo(printable(f"warning: left out: {error}"), err=True), tables=True)
    if not (runs := [RecordedRun(path, result) for path, result in found if result.kind in kinds]):
        others = ", ".join(sorted({result.kind for _, result in found}))
        raise RunError(f"no recorded run of kind {' or '.join(kinds)}; those found are {others}")
    if data_format not in (known := [*_FORMATS, *dict.fromkeys(name for run in runs for name in run.view.exports)]):
        raise unknown_choice("format for these runs", data_format, known)
    content = report_latest(runs) if latest else report_all(runs, named=paths)
    if output is None:
        print_text(_format(content, data_format), None if data_format == "table" else "utf-8")
        return
    files.check_writable(output, [path for path, _ in found], "the report would overwrite the result file")
    files.write_atomically(output, _format(content, data_format).encode())
    click.echo(printable(f"report: {output}"), err=True)


def _format(content: Report, data_format: str) -> str:
    if newest := next((run for run in content.runs if data_format in run.view.exports), None):
        export = newest.view.exports[data_format]
        return export(newest.result, lambda warning: click.echo(printable(f"warning: {warning}"), err=True))
    if data_format == "html":
        from xferbench.present.report.page import format_page

        return format_page(content)
    if data_format == "markdown":
        from xferbench.present.report.markdown import format_markdown

        return format_markdown(content)
    if data_format == "csv":
        from xferbench.present.spreadsheet import format_csv

        return format_csv([run.result for run in reversed(content.runs)])
    if data_format == "json":
        return store.encode([run.digest() for run in content.runs]).decode()
    return format_text(content)
