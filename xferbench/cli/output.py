"""Prints a measuring command's table, progress, verdict and errors."""

import itertools
import os
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from xferbench import files, interrupts
from xferbench.cli.help import OUTPUT, GroupedOption
from xferbench.cli.options import PATH, Decorator, format_option
from xferbench.errors import Inconclusive, RunError, XferbenchError
from xferbench.present.console import Console
from xferbench.present.plot.file import can_plot, check_plot_path, save_plot
from xferbench.present.table import Table, format_table
from xferbench.present.text import counted
from xferbench.present.view import view_of
from xferbench.redaction import redact
from xferbench.results import store
from xferbench.results.model import Point, Result
from xferbench.results.observer import Observer
from xferbench.settings import COMMON

if TYPE_CHECKING:
    from xferbench.present.progress import Progress

_LOG_INTERVAL_S = 10.0


def output_options(exports: Iterable[str] = ()) -> tuple[Decorator, ...]:
    group: dict[str, Any] = {"cls": GroupedOption, "group": OUTPUT}
    return (
        click.option("-o", "--output", "output_path", type=PATH, metavar="FILE",
                     cls=GroupedOption, group=COMMON, order=1,
                     help="Where to write the result.  [default: results/runs/<time>.json]"),
        click.option("--plot", "plot_path", type=PATH, metavar="FILE", help="Also draw a plot: .png, .svg or .pdf.",
                     **group),
        format_option(["table", "json", "csv", *exports], **group),
        click.option("--label", metavar="TEXT", help="A name for this run, kept in the result and shown in plots.",
                     **group),
    )  # fmt: skip


class Output(Observer):
    """Prints a run's data to stdout and its messages to stderr. It chooses the result's `path` but does not save it."""

    def __init__(
        self, path: Path | None = None, plot: Path | None = None, data_format: str = "table", label: str | None = None
    ) -> None:
        self.path = path or store.default_output()
        self.label = redact(label) if label else None
        if plot is not None:
            check_plot_path(plot, [self.path])
        files.check_writable(self.path)
        self._earlier_version = files.version_of(self.path)
        self._plot = plot
        self._format = data_format
        self._table: Table | None = None
        self._shown: list[Point] = []
        self._progress: Progress | None = None
        self._has_bar = False
        self._next_log_s = 0.0
        self._console = Console()

    def planned(self, result: Result[Any], points: Sequence[Point], repeats: int) -> None:
        view = view_of(result.kind)
        prints_rows = not (view.fleet or view.tests_server)
        if self._format == "table" and prints_rows:
            self._table = Table(result, points, repeats)
            self._console.print(*self._table.start())
        if sys.stderr is None:
            return
        self._has_bar = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        if self._has_bar or not prints_rows:  # without rows, a log gets progress lines
            from xferbench.present.progress import Progress

            self._progress = Progress(len(points) * repeats, sys.stderr)
            self._next_log_s = time.monotonic() + _LOG_INTERVAL_S
            self._show_progress(self._progress)

    def advanced(self) -> None:
        if self._progress is not None:
            self._progress.done_steps += 1
            self._show_progress(self._progress)

    def finished(self, point: Point) -> None:
        if self._table is not None:
            self._shown.append(point)
            self._console.print(*self._table.add(point))

    def warn(self, message: str) -> None:
        self._console.warn(message)

    def conclude(self, result: Result[Any]) -> int:
        """Prints the rest of the output, draws the plot, and returns the exit status."""
        self.close()
        view = view_of(result.kind)
        if self._format == "table":
            if not (view.fleet or view.tests_server):
                self._end_table(result)
        elif self._format in view.exports:
            self._console.write(view.exports[self._format](result, self.warn), "utf-8")
        elif self._format == "json":
            self._console.write(store.encode(result).decode(), "utf-8")
        else:
            from xferbench.present.spreadsheet import format_csv

            self._console.write(format_csv([result]), "utf-8")
        self._print_verdict(result)
        if self._format == "table" and view.fleet and result.points:
            self._console.print("", *format_table(result).splitlines())
        for message in result.warnings:
            self.warn(message)
        if self._earlier_version is not None and files.version_of(self.path) == self._earlier_version:
            self._console.note(f"not saved: {self.path} is left as it was")
        elif self.path.exists():
            self._console.note(f"result: {self.path}")
        output_errors = []
        try:
            self._draw_plot(result)
        except XferbenchError as error:
            output_errors.append(str(error))
        if self._console.failure is not None:
            output_errors.append(self._console.failure)
        errors = list(filter(None, [result.error, *output_errors]))
        if result.status == "interrupted":
            self._console.note("interrupted")
        elif result.status != "ok" and not errors:
            reasons = (point.reason for point in result.points if point.status == "failed" and point.reason)
            errors.append(next(reasons, "the run failed"))
        if result.suspects:
            errors.append(f"the fleet has {counted(len(result.suspects), 'suspect')}")
        for message in errors:
            self._console.note(f"error: {message}")
        if result.status == "interrupted":
            return interrupts.EXIT_STATUS
        is_unsaved = result.status == "ok" and result.error  # a good run has an error only if its file was not written
        if (view.fleet or view.tests_server) and not (result.ended_early or is_unsaved or output_errors):
            from xferbench.judge.assess import judge_result

            return {"pass": 0, "fail": 1, "inconclusive": Inconclusive.exit_status}[judge_result(result).outcome]
        return int(bool(errors))

    def close(self) -> None:
        """Removes the progress bar from the terminal."""
        self._console.show_bar("")
        self._progress = None

    def _end_table(self, result: Result[Any]) -> None:
        if self._table is None:
            if all(point.status == "skipped" for point in result.points) and result.status != "ok":
                return  # the error message is all that there is to show
            self._table = Table.of(result)
            self._console.print(*self._table.start())
        # A run that was cut short may keep points that it never announced.
        key = view_of(result.kind).key
        shown = set(map(key, self._shown))
        for point in result.points:
            if key(point) not in shown:
                self.finished(point)
        self._console.print(*self._table.end())

    def _print_verdict(self, result: Result[Any]) -> None:
        from xferbench.present.verdict import finding_lines, word_verdict

        is_check = view_of(result.kind).tests_server
        if not (result.suspects or any(point.status == "ok" or is_check for point in result.points)):
            return  # the error message is all that there is to show
        verdict = word_verdict(result)
        if self._format == "table":
            rows = len(verdict.headlines.rows)
            repeats_the_table = not is_check and rows == sum(point.status == "ok" for point in result.points)
            lines = verdict.lines(with_headlines=not repeats_the_table)
            self._console.print(*(["", *lines] if self._table else lines))
        else:
            faults = [f"Verdict: {verdict.summary}", *verdict.fault_lines()] if verdict.faults else []
            for line in itertools.chain(faults, *map(finding_lines, verdict.further_findings)):
                self._console.note(line)

    def _draw_plot(self, result: Result[Any]) -> None:
        if self._plot is not None and can_plot(result):
            save_plot([result], self._plot)
            self._console.note(f"plot: {self._plot}")
        elif self._plot is not None and result.status == "ok":
            self.warn(f"{self._plot} was not drawn: no point has figures")

    def _show_progress(self, progress: "Progress") -> None:
        if self._has_bar:
            self._console.show_bar(progress.line())
        elif time.monotonic() >= self._next_log_s:
            self._next_log_s = time.monotonic() + _LOG_INTERVAL_S
            self._console.note(f"progress: {progress.words()}")


def print_text(text: str, encoding: str | None = None) -> None:
    """Prints a command's whole output, and raises RunError if that fails."""
    console = Console()
    console.write(text, encoding)
    if console.failure is not None:
        raise RunError(console.failure)
