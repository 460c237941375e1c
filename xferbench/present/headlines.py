"""The few figures that answer "what does it reach?". A kind's view chooses or makes them."""

from collections.abc import Sequence
from typing import Any

from xferbench.judge.result_index import ResultIndex
from xferbench.present.text import MISSING, TextTable, format_number, format_share, printable
from xferbench.present.view import Figure, Option, Rows
from xferbench.results.model import Point
from xferbench.results.yardsticks import exceeds


def headlines_of(index: ResultIndex) -> TextTable:
    rows = (index.view.headlines or each_point)(index)
    titles = [title for title in (rows[0] if rows else ()) if any(row[title] not in ("", MISSING) for row in rows)]
    return TextTable(titles, [[printable(row[title]) for title in titles] for row in rows], left={"case", "limit"})


def of_limit(rate: float | None, limit: float) -> str:
    return "above its limit" if exceeds(rate, limit) else f"{format_share(rate, limit)} of limit"


def best_choice(choice: Option[Any], figure: Figure[Any], index: ResultIndex) -> Rows:
    """Returns a row for each case, with the value of `choice` that does best by `figure`."""
    pick = max if figure.higher_is_better else min
    groups = index.view.groups([point for point in index.measured if figure.value(point)], [choice])
    best = {name: pick(points, key=lambda point: figure.value(point) or 0) for name, points in groups.items()}
    return [
        {"case": name, f"best {choice.title}": choice.text(point)} | _figures(index.view.figures, point)
        for name, point in best.items()
    ]


def each_point(index: ResultIndex) -> Rows:
    groups = index.view.groups(index.measured, ())
    return [{"case": name} | _figures(index.view.figures, points[0]) for name, points in groups.items()]


def _figures(figures: Sequence[Figure[Any]], point: Point) -> dict[str, str]:
    cells = {}
    for figure in figures:
        value, share = figure.value(point), ""
        if limit := figure.limit(point):
            share = f" ({of_limit(value, limit)})"
        elif reference := figure.reference(point):
            share = f" ({format_share(value, reference)} of {figure.reference_title})"
        cells[figure.title.lower()] = f"{format_number(value)} {figure.unit}{share}" if value else MISSING
    return cells
