import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from xferbench import files, settings
from xferbench.errors import RunError, UsageError, unknown_choice
from xferbench.present.report.content import Report, report_all, report_latest
from xferbench.present.report.layout import format_markdown, format_page, format_text
from xferbench.present.report.runs import RecordedRun
from xferbench.present.spreadsheet import format_csv
from xferbench.redaction import as_utf8
from xferbench.results import store
from xferbench.results.collect import Sources, collect, listed
from xferbench.results.kinds import KINDS
from xferbench.results.model import Result

FORMATS: dict[str, Callable[[Report], str]] = {
    "table": format_text,
    "html": format_page,
    "markdown": format_markdown,
    "csv": lambda content: format_csv([run.result for run in reversed(content.runs)]),
    "json": lambda content: store.encode([run.digest() for run in content.runs]).decode(),
}
_SUFFIXES = {".html": "html", ".htm": "html", ".md": "markdown", ".csv": "csv", ".txt": "table", ".prom": "prometheus"}


def report(
    results: Sources,
    output: str | os.PathLike[str] | None = None,
    *,
    data_format: str | None = None,
    latest: bool = False,
    kind: str | Sequence[str] | None = None,
    warn: Callable[[str], None] = warnings.warn,
) -> str:
    """Returns a report on results, result files or folders, as text. With `output`, it is also written there.

    `data_format` is table, html, markdown, csv, json or a kind's own. It follows from `output`, or else is table.
    """
    output, sources = None if output is None else Path(output), listed(results)
    kinds = tuple(KINDS) if kind is None else settings.many(settings.choice("kind", *KINDS))(kind)
    implied = "table" if output is None else _SUFFIXES.get(output.suffix.lower())
    data_format = settings.word(data_format) if data_format else implied
    if data_format is None:
        raise UsageError(f"cannot tell the report's format from {output}; end it in .html, .md, .csv or .txt")
    inputs: list[Path] = []

    def leave_out(path: Path, error: UsageError) -> None:
        inputs.append(path)
        warn(f"left out: {error}")

    found = collect(sources, leave_out)
    inputs += [path for path, _ in found]
    if not (runs := [RecordedRun(path, result) for path, result in found if result.kind in kinds]):
        others = ", ".join(sorted({result.kind for _, result in found}))
        raise RunError(f"no recorded run of kind {' or '.join(kinds)}; those found are {others}")
    if data_format not in (known := [*FORMATS, *dict.fromkeys(name for run in runs for name in run.view.exports)]):
        raise unknown_choice("format for these runs", data_format, known)
    named = {Path(source) for source in sources if not isinstance(source, Result)}
    named |= {path for path, result in found if any(result is source for source in sources)}
    content = report_latest(runs) if latest else report_all(runs, named)
    if output is not None:
        files.check_writable(output, inputs, "the report would overwrite the result file")
    newest = next((run for run in content.runs if data_format in run.view.exports), None)
    if not newest and data_format not in FORMATS:
        raise RunError(f"no successful run has the format {data_format}; drop --latest to take the newest that has it")
    text = as_utf8(newest.view.exports[data_format](newest.result, warn) if newest else FORMATS[data_format](content))
    if output is not None:
        files.write_atomically(output, text.encode())
    return text
