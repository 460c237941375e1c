"""One side of a comparison: its runs, and their points pooled by case."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec

from xferbench.judge.collectives import as_collective
from xferbench.judge.identity import Conditions
from xferbench.judge.view import Figure, View, view_of
from xferbench.results.model import Result, SweepPoint

ResultFile = tuple[Path, Result[Any]]


@dataclass(eq=False)
class PooledCase:
    """The points, one from each run, that measured the same case in the same place."""

    kind: str
    from_table: bool
    conditions: Conditions
    points: list[Any]
    started: str = ""  # This is when its newest run started.

    @cached_property
    def view(self) -> View[Any]:
        return view_of(self.kind)

    @cached_property
    def identity(self) -> dict[str, Any]:
        return self.view.case_fields(self.points[0]) | self.conditions.case

    @property
    def hostnames(self) -> tuple[str, ...]:
        return self.view.fleet.hosts(self.points[0]) if self.view.fleet else self.conditions.hostnames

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
    def figure(self) -> float | None:
        """The headline figure that the run reported, or the mean of several runs'."""
        return self.mean_of(self.view.headline) if self.measured else None

    @cached_property
    def speeds(self) -> list[list[float]]:
        return self.speeds_of(self.view.headline)

    def speeds_of(self, figure: Figure[Any]) -> list[list[float]]:
        """Returns each run's repeats of the figure, inverted if lower is better, or nothing if any run lacks it."""
        if not all(_is_possible(figure.value(point)) for point in self.measured):
            return []
        return [
            [value if figure.higher_is_better else 1 / value for value in _repeats(figure, p)] for p in self.measured
        ]

    def mean_of(self, figure: Figure[Any]) -> float:
        return fmean(figure.value(point) or 0 for point in self.measured)

    def spread_of(self, figure: Figure[Any]) -> float | None:
        """Returns the mean of the runs' spreads, or None if no run has one."""
        spreads = [value for value in map(figure.spread, self.measured) if value is not None and 0 <= value < 1e15]
        return fmean(spreads) if spreads else None

    def latencies_us(self, statistic: str) -> list[float]:
        """Returns each run's latency, or nothing if any run lacks it. Workloads of ranks have a time as headline."""
        latencies = (point.latency_us if isinstance(point, SweepPoint) else None for point in self.measured)
        values = [getattr(latency, statistic, 0.0) for latency in latencies]
        return values if all(map(_is_possible, values)) else []


class RunSet:
    def __init__(self, runs: Sequence[ResultFile], without: Sequence[ResultFile] = ()) -> None:
        """Pools the runs, counting copies of a file once. Those in `without` are left out, unless none would remain."""
        left_out = {path.resolve() for path, _ in without}
        by_content: dict[bytes, ResultFile] = {}
        for run in [run for run in runs if run[0].resolve() not in left_out] or runs:
            by_content.setdefault(msgspec.json.encode(run[1]), run)
        self.runs = list(by_content.values())
        pooled: dict[tuple[object, ...], PooledCase] = {}
        for result in (own for _, run in self.runs for own in (run, *as_collective(run))):
            view, from_table = view_of(result.kind), result.from_table
            conditions = view.conditions(result)
            for point in filter(view.is_compared, view.fleet.standing(result.points) if view.fleet else result.points):
                key = (result.kind, from_table, conditions.key, view.key(point))
                case = pooled.setdefault(key, PooledCase(result.kind, from_table, conditions, []))
                case.points.append(point)
                case.started = max(case.started, result.started)
        self.cases = list(pooled.values())
        self.hostnames = {name for case in self.cases for name in case.hostnames}
        self.hostnames |= {host.hostname for _, result in self.runs for host in result.hosts}


def _is_possible(value: float | None) -> bool:
    return value is not None and 1e-15 < value < 1e15


def _repeats(figure: Figure[Any], point: Any) -> list[float]:
    repeats = list(figure.repeats(point))
    return repeats if len(repeats) > 1 and all(map(_is_possible, repeats)) else [figure.value(point) or 0.0]
