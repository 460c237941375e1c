"""Formats numbers, users' text and tables for display."""

import textwrap
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from xferbench.results.yardsticks import exceeds
from xferbench.wording import MISSING as MISSING
from xferbench.wording import counted as counted
from xferbench.wording import format_number as format_number
from xferbench.wording import format_share as format_share
from xferbench.wording import printable as printable

INDENT = "    "
_PROSE_CHARACTERS = 120


def format_limit_share(rate: float | None, limit: float | None) -> str:
    """Returns the rate as a percentage of the limit, or "above" if it exceeds the limit, which then cannot apply."""
    return "above" if limit and exceeds(rate, limit) else format_share(rate, limit)


def wrapped(text: str, indent: str = "") -> list[str]:
    """Wraps text into lines for a terminal, without breaking paths or options."""
    return textwrap.wrap(
        printable(text),
        _PROSE_CHARACTERS,
        initial_indent=indent,
        subsequent_indent=INDENT,
        break_long_words=False,
        break_on_hyphens=False,
    )


@dataclass(frozen=True)
class TextTable:
    titles: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: Collection[str] = ()  # The columns with these titles align left, and the others right.
    under: Collection[str] = ()  # A terminal shows the columns with these titles under their row.

    def lines(self) -> list[str]:
        table = [[printable(cell) for cell in row] for row in (self.titles, *self.rows)]
        beside = [
            (index, str.ljust if title in self.left else str.rjust, max(len(row[index]) for row in table))
            for index, title in enumerate(self.titles)
            if title not in self.under
        ]
        lines = []
        for row in table:
            lines.append("  ".join(pad(row[index], width) for index, pad, width in beside).rstrip())
            for title, cell in zip(self.titles, row, strict=True):
                if title in self.under and row is not table[0]:
                    lines += wrapped(cell, INDENT)
        return lines
