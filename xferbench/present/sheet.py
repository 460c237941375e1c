"""Rows of text under titles, which a terminal, Markdown or HTML can show."""

from collections.abc import Sequence
from dataclasses import dataclass

from xferbench.present.text import printable


@dataclass(frozen=True)
class Sheet:
    titles: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: frozenset[str] = frozenset()  # the titles of columns that hold words; the others align right

    def lines(self) -> list[str]:
        table = [[printable(cell) for cell in row] for row in (self.titles, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        pads = [str.ljust if title in self.left else str.rjust for title in self.titles]
        return [
            "  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)).rstrip()
            for row in table
        ]
