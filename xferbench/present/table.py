"""A result as lines of plain text, which can be printed while its points arrive."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from xferbench.present.hardware import SHARED_GPU, describe_setup
from xferbench.present.text import INDENT, MISSING, TextTable, counted, printable
from xferbench.present.view import Column, Option, view_of
from xferbench.results.grouping import grouped
from xferbench.results.model import Point, Result

_GAP = 2
_NO_REASON = "no reason given"


class Table:
    """A result's table, printed through `start`, `add` and `end`. `points`, even planned ones, set the columns."""

    def __init__(self, result: Result[Any], points: Sequence[Point], repeats: int = 1) -> None:
        self._result = result
        self._view = view_of(result.kind)
        self._options = [option for option in self._view.options if _needs_column(option, points)]
        self._option_columns = [_option_column(option, points) for option in self._options]
        self.constants = printable(self._view.constants(points, without=self._options))
        self.points = self._view.fleet.worst(result.points) if self._view.fleet else result.points
        measured = list(filter(self._view.has_figures, self.points))
        self.columns = self._option_columns + [
            replace(column, width=max([column.width, *(len(printable(column.text(point))) for point in measured)]))
            for column in self._view.columns
            if (column.when is None or any(map(column.when, points))) and (repeats > 1 or not column.needs_repeats)
        ]
        self._repeats = repeats
        self._shared_gpu_planned = bool(self._view.lacking_own_gpu(points))
        self._skipped: list[Point] = []
        self._measured: list[Point] = []
        self._footnotes: dict[str, int] = {}

    @classmethod
    def of(cls, result: Result[Any]) -> "Table":
        """Makes the table of a finished result."""
        repeats_of = view_of(result.kind).headline.repeats
        return cls(result, result.points, max((len(repeats_of(point)) for point in result.points), default=1))

    def start(self) -> list[str]:
        label = printable(self._result.label or "")
        case = ", ".join(filter(None, [self.constants, f"{self._repeats} repeats" if self._repeats > 1 else ""]))
        heading = [label, *describe_setup(self._result), SHARED_GPU if self._shared_gpu_planned else "", case]
        return [*filter(None, heading), "", self._line([column.title for column in self.columns])]

    def add(self, point: Point) -> list[str]:
        """Returns the lines to print for a point. Consecutive skips with one reason are held back to share a line."""
        has_same_reason = point.status == "skipped" and all(point.reason == held.reason for held in self._skipped[:1])
        lines = [] if has_same_reason else self._fold_skipped()
        if point.status == "skipped":
            self._skipped.append(point)
            return lines
        numbers = (self._footnotes.setdefault(text, len(self._footnotes) + 1) for text in dict.fromkeys(point.warnings))
        marks = "".join(f" [{number}]" for number in numbers)
        if point.status == "failed":
            case = self._line([column.text(point) for column in self._option_columns])
            failure = f"FAILED: {printable(point.reason or _NO_REASON)}{marks}"
            return [*lines, f"{case}  {failure}" if case else failure]
        if self._view.has_figures(point):
            self._measured.append(point)
        row = self._line([column.text(point) for column in self.columns]) + marks
        return [*lines, row, *(INDENT + printable(line) for line in self._view.details(point))]

    def end(self) -> list[str]:
        notes = [*self._left_out(), *map(printable, self._view.notes(self._measured))]
        notes += [f"[{number}] {printable(text)}" for text, number in self._footnotes.items()]
        if self._view.lacking_own_gpu(self._measured) and not self._shared_gpu_planned:
            notes.append(SHARED_GPU)
        summary = list(map(printable, self._view.summary(self._measured)))
        return self._fold_skipped() + [line for part in (summary, notes) if part for line in ("", *part)]

    def sheet(self) -> TextTable:
        """Returns the table as cells, without skipped points. Details and warnings go in a last column."""
        rows, figures = [], len(self.columns) - len(self._option_columns)
        for point in self.points:
            if point.status == "ok":
                cells, notes = [column.text(point) for column in self.columns], [*self._view.details(point)]
            elif point.status == "failed":
                cells = [column.text(point) for column in self._option_columns] + [MISSING] * figures
                notes = [f"FAILED: {point.reason or _NO_REASON}"]
            else:
                continue
            rows.append([*cells, "; ".join([*notes, *dict.fromkeys(point.warnings)])])
        titles = [column.title for column in self.columns]
        if any(row[-1] for row in rows):
            titles.append("notes")
        left = {"notes", *(column.title for column in self.columns if column.left)}
        return TextTable(titles, [row[: len(titles)] for row in rows], left)

    def notes(self) -> list[str]:
        """Returns the notes to print under the table that `sheet` makes."""
        measured = list(filter(self._view.has_figures, self._result.points))
        return [*self._left_out(), *map(printable, self._view.notes(measured))]

    def _left_out(self) -> list[str]:
        shown, recorded = len(self.points), len(self._result.points)
        note = f"These are the worst {shown} of {recorded} points; --format csv has them all."
        return [note] if shown < recorded else []

    def skips(self) -> list[tuple[str, str]]:
        """Returns, for each reason to skip, a description of the skipped points and that reason."""
        by_reason = grouped((point for point in self.points if point.status == "skipped"), lambda point: point.reason)
        return [self._describe_skipped(points) for points in by_reason.values()]

    def _fold_skipped(self) -> list[str]:
        points, self._skipped = self._skipped, []
        if not points:
            return []
        cases, reason = self._describe_skipped(points)
        return [cases, INDENT + reason]

    def _describe_skipped(self, points: Sequence[Point]) -> tuple[str, str]:
        cases = "; ".join(_span(option, points) for option in self._options)
        heading = f"skipped {counted(len(points), 'point')}" + (f": {cases}" if cases else "")
        return printable(heading), printable(points[0].reason or _NO_REASON)

    def _line(self, cells: Sequence[str]) -> str:
        """Aligns one row. A cell that is too wide takes padding from the next ones, so the rest stays in line."""
        line, start = "", 0
        for column, cell in zip(self.columns, map(printable, cells), strict=False):
            end = start + max(column.width, len(column.title))
            earliest = len(line) + 1 if line else 0
            line = line.ljust(max(start if column.left else end - len(cell), earliest)) + cell
            start = end + _GAP
        return line


def format_table(result: Result[Any]) -> str:
    table = Table.of(result)
    return "\n".join([*table.start(), *(line for point in table.points for line in table.add(point)), *table.end(), ""])


def _needs_column(option: Option[Any], points: Sequence[Point]) -> bool:
    return option.always_column or option.varies(points) or option.undecided in option.values(points[:1])


def _option_column(option: Option[Any], points: Sequence[Point]) -> Column[Any]:
    widths = [option.width if value == option.undecided else len(printable(value)) for value in option.values(points)]
    return Column(option.title, option.text, max(widths, default=0), left=option.number is None)


def _span(option: Option[Any], points: Sequence[Point]) -> str:
    values = option.values(sorted(points, key=option.number) if option.number else points)
    return option.phrase.format(f"{values[0]} to {values[-1]}" if option.number and values[2:] else ", ".join(values))
