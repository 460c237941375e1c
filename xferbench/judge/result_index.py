"""Groups and names a result's points for the verdict and its findings."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from xferbench.gpu import vendor_info
from xferbench.judge.view import Option, view_of
from xferbench.results.end import End
from xferbench.results.grouping import grouped
from xferbench.results.model import Point, Result, SweepPoint
from xferbench.wording import counted

ROLES = ("initiator", "target")


class ResultIndex:
    def __init__(self, result: Result[Any]) -> None:
        self.result = result
        self.vendor = vendor_info.vendor_info_of(*result.hosts)
        self.view = view_of(result.kind)
        self.measured: list[Any] = list(filter(self.view.has_figures, result.points))
        # A point that moves no data measures only the loop, and says nothing of a path.
        self.transfers: list[SweepPoint] = [
            point
            for point in self.measured
            if isinstance(point, SweepPoint) and point.moves_data and (point.bandwidth_gb_s or 0) > 0
        ]

    @functools.cached_property
    def series(self) -> dict[str, list[SweepPoint]]:
        """Maps each series' name to its points, which differ only in size and are sorted by block size, then batch."""
        sizes = [option for option in self.view.options if option.number and not option.is_load]
        groups = self.view.groups(self.transfers, sizes)
        return {name: sorted(points, key=lambda p: (p.block_bytes, p.batch)) for name, points in groups.items()}

    @functools.cached_property
    def _naming_options(self) -> list[Option[Any]]:
        varying = self.view.varying(self.measured)
        return [option for option in self.view.options if option in varying or option.always_column]

    def name(self, point: Point) -> str:
        """Names a point by enough of its options to find its row in the table."""
        return ", ".join(option.phrase.format(option.text(point)) for option in self._naming_options)

    def extent(self, points: Sequence[Point]) -> str:
        return f"{len(points)} of {counted(len(self.measured), 'point')}"

    def most_of_a_series(self, holds: Callable[[SweepPoint], object], fewest: int = 1) -> list[SweepPoint]:
        """Returns the points for which `holds` is true, in series where it is true of at least half.

        Single points jitter, so fewer than `fewest` in all count as none.
        """
        found: list[SweepPoint] = []
        for points in self.series.values():
            hits = list(filter(holds, points))
            found += hits if 2 * len(hits) >= len(points) else []
        return found if len(found) >= fewest else []

    @property
    def one_machine(self) -> bool:
        machines = {host.machine for host in self.result.hosts}
        return len(machines) == 1 and "" not in machines

    def sides(self, point: SweepPoint) -> list[End]:
        """Returns the initiator's end and the target's, or nothing if the result does not describe its hosts."""
        if not (hosts := self.result.hosts):
            return []
        return [
            End(hosts[0], point.initiator_seg, point.initiator_device, "initiator"),
            End(hosts[-1], point.target_seg, point.target_device, "target"),
        ]


def carriers(point: SweepPoint) -> str:
    """Names the interfaces that carried the data, the initiator's first."""
    return " to ".join(dict.fromkeys(side.interface for side in point.placement.values() if side.interface))


def without_limit(points: Sequence[SweepPoint]) -> str:
    """Lists the memory pairs whose points have no known limit, with the interfaces if they crossed a network."""
    names = []
    for memories, alike in grouped(points, lambda point: f"{point.initiator_seg}/{point.target_seg}").items():
        ports = dict.fromkeys(carriers(p) if p.crosses_network else "" for p in alike if not p.limit_gb_s)
        if ports and all(ports):
            names.append(f"{memories} via {' or '.join(ports)}")
        elif ports:
            names.append(f"some {memories} points" if any(p.limit_gb_s for p in alike) else memories)
    return ", ".join(names)


def more_cases(count: int) -> str:
    return f" ({counted(count, 'more case')} like it)" if count else ""


def rate_gb_s(point: SweepPoint) -> float:
    return point.bandwidth_gb_s or 0.0


def transfer_bytes(point: SweepPoint) -> int:
    return point.block_bytes * point.batch


def uses_vram(point: SweepPoint) -> bool:
    return "vram" in (point.initiator_seg, point.target_seg)
