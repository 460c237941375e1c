"""Numbers and users' text, fit to be shown."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from xferbench.results.yardsticks import exceeds

MISSING = "-"


def printable(text: str) -> str:
    """One line, in which control characters are spelled out so that a terminal cannot act on them."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def format_number(value: float | None) -> str:
    """At least three significant digits, and no exponent in the range that measurements have."""
    if value is None or not math.isfinite(value):
        return MISSING
    if not 1e-5 <= abs(value) < 1e12:
        return f"{value:.3g}"
    return f"{value:.{max(0, 2 - math.floor(math.log10(abs(float(f'{value:.3g}')))))}f}"


def format_share(part: float | None, whole: float | None) -> str:
    if part is None or not whole:
        return MISSING
    return "<1%" if 0 < part / whole <= 0.005 else f"{part / whole:.0%}"


def format_limit_share(rate: float | None, limit: float | None) -> str:
    """A rate above the limit did not cross that link, or the limit is wrong. Either way it has no share of it."""
    return "above" if limit and exceeds(rate, limit) else format_share(rate, limit)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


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
