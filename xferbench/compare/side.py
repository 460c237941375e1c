"""One side of a comparison: its runs, and their points pooled by case."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from xferbench.compare.statistics import FEWEST_REPEATS, undisturbed_shares
from xferbench.results import nixlbench_table
from xferbench.results.model import Result
from xferbench.views.kinds import view_of
from xferbench.views.view import Figure, View

Run = tuple[Path, Result[Any]]


@dataclass(eq=False)
class Case:
    """The points, one a run, that stand for the same thing."""

    kind: str
    from_table: bool
    points: list[Any]

    @cached_property
    def view(self) -> View[Any]:
        return view_of(self.kind)

    @cached_property
    def identity(self) -> dict[str, Any]:
        return dict(zip(self.view.identity, self.view.key(self.points[0]), strict=True))

    @cached_property
    def measured(self) -> list[Any]:
        return [p for p in self.points if p.status == "ok" and _is_possible(self.view.headline.value(p))]

    @cached_property
    def failure(self) -> str | None:
        for point in self.points:
            if point.status == "failed":
                return str(point.reason or "no reason given")
            if point.status == "ok" and not _is_possible(value := self.view.headline.value(point)):
                return "it has no figure" if value is None else f"its figure is {value:g}"
        return None

    @cached_property
    def why_unmeasured(self) -> str:
        return f"failed: {self.failure}" if self.failure else f"skipped: {self.points[0].reason or 'no reason given'}"

    @cached_property
    def speeds(self) -> list[list[float]]:
        """Each run's repeats of the headline figure, inverted if that is a time."""
        figure = self.view.headline
        return [
            [value if figure.higher_is_better else 1 / value for value in _repeats(figure, p)] for p in self.measured
        ]

    @cached_property
    def shares(self) -> list[list[float]]:
        """Each run's shares of its ceilings, from the runs that measured one beside every repeat."""
        runs = zip(self.speeds, map(self.view.headline.repeat_ceilings, self.measured), strict=True)
        return [
            undisturbed_shares(speeds, ceilings)
            for speeds, ceilings in runs
            if len(ceilings) == len(speeds) >= FEWEST_REPEATS
            and all(map(_is_possible, ceilings))
            and len(set(ceilings)) > 1  # a line rate says nothing of the machine's state
        ]


class Side:
    def __init__(self, runs: Sequence[Run], without: Sequence[Run] = ()) -> None:
        """A copy of a file is no further repeat. The files of `without` are left out, unless there are no others."""
        left_out = {path.resolve() for path, _ in without}
        by_content: dict[bytes, Run] = {}
        for run in [run for run in runs if run[0].resolve() not in left_out] or runs:
            by_content.setdefault(msgspec.json.encode(run[1]), run)
        self.runs = list(by_content.values())
        pooled: dict[tuple[str, bool, tuple[object, ...]], list[Any]] = {}
        for _, result in self.runs:
            view, from_table = view_of(result.kind), nixlbench_table.is_table(result)
            for point in result.points:
                pooled.setdefault((result.kind, from_table, view.key(point)), []).append(point)
        self.cases = [Case(kind, from_table, points) for (kind, from_table, _), points in pooled.items()]


def _is_possible(value: float | None) -> bool:
    return value is not None and 1e-15 < value < 1e15


def _repeats(figure: Figure[Any], point: Any) -> list[float]:
    repeats = list(figure.repeats(point))
    return repeats if len(repeats) > 1 and all(map(_is_possible, repeats)) else [figure.value(point) or 0.0]
