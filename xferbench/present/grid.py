"""Values by row and column: the content of a heat map, which can also be printed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xferbench.present.text import format_number, printable
from xferbench.present.view import Figure, Option, P


@dataclass(frozen=True, kw_only=True)
class Grid:
    title: str
    unit: str
    row_title: str
    column_title: str
    rows: Sequence[str]  # top to bottom
    columns: Sequence[str]
    cells: Mapping[tuple[str, str], float | None]  # by row and column; those left out are blank
    higher_is_better: bool = True

    @classmethod
    def of(cls, points: Sequence[P], row: Option[P], column: Option[P], figure: Figure[P], title: str = "") -> "Grid":
        """`points` should differ in `row` and `column` alone, and all have figures."""
        return cls(
            title=title or figure.title,
            unit=figure.unit,
            row_title=row.title,
            column_title=column.title,
            rows=row.values(sorted(points, key=row.number) if row.number else points),
            columns=column.values(sorted(points, key=column.number) if column.number else points),
            cells={(row.text(point), column.text(point)): figure.value(point) for point in points},
            higher_is_better=figure.higher_is_better,
        )

    def lines(self) -> list[str]:
        table = [["", *self.columns]]
        table += [[row, *(format_number(self.cells.get((row, each))) for each in self.columns)] for row in self.rows]
        width = max(len(cell) for line in table for cell in line) + 2
        heading = f"{self.title} ({self.unit}; rows: {self.row_title}, columns: {self.column_title})"
        return [printable(heading), *(printable("".join(cell.rjust(width) for cell in line)) for line in table)]
