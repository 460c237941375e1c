"""Defines the tables and heat maps that show device pairs and traffic matrices."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from xferbench.judge.result_index import ResultIndex, rate_gb_s
from xferbench.kinds.matrix.options import MatrixOptions
from xferbench.kinds.matrix.point import MatrixPoint
from xferbench.kinds.sweep import view as sweep
from xferbench.present.headlines import each_point, of_limit
from xferbench.present.text import MISSING, format_number
from xferbench.present.view import Column, Figure, Grid, Option, Rows, View
from xferbench.results.yardsticks import unbeaten
from xferbench.units import format_size


def _is_pair(point: MatrixPoint) -> bool:
    return point.matrix_file is None


def _device(title: str, field: str, pattern_with_one_device: str) -> Option[MatrixPoint]:
    def text(point: MatrixPoint) -> str:
        if not _is_pair(point):
            return MISSING
        return str(getattr(point, field)) if point.pattern in ("pairs", pattern_with_one_device) else "all"

    return Option(title, text, title + " {}", usual=MISSING)


_INITIATOR = _device("initiator", "initiator_device", "one-to-all")
_TARGET = _device("target", "target_device", "all-to-one")
_DEVICE_AXES: dict[str, Any] = {"row_title": "initiator's device", "column_title": "target's device"}


def _block(point: MatrixPoint) -> str:
    return (
        format_size(point.block_bytes) if _is_pair(point) else f"{format_size(point.block_bytes, exact=False)} in all"
    )


def _percent_of_limit(point: MatrixPoint) -> float | None:
    limit = unbeaten(point.limit_gb_s, point.bandwidth_gb_s)
    return 100 * (point.bandwidth_gb_s or 0) / limit if limit else None


def _pair_grid(points: Sequence[MatrixPoint], figure: Figure[MatrixPoint], title: str) -> Grid:
    return replace(Grid.of(points, _INITIATOR, _TARGET, figure, title), **_DEVICE_AXES)


def _traffic_grid(point: MatrixPoint, title: str, field: str) -> Grid:
    ranks = [str(rank) for rank in sorted({rank for pair in point.pairs for rank in (pair.sender, pair.receiver)})]
    cells = {(str(pair.sender), str(pair.receiver)): getattr(pair, field) for pair in point.pairs}
    return Grid(
        title=title, unit="GB/s", row_title="sender", column_title="receiver", rows=ranks, columns=ranks, cells=cells
    )


def _pattern_grid(points: Sequence[MatrixPoint], title: str) -> Grid:
    """Returns each device pair's rate within a pattern. The rates of a pair's two directions are added."""
    cells: dict[tuple[str, str], float] = {}
    for point in filter(VIEW.has_figures, points):
        for part in point.shares or (point,):
            place = str(part.initiator_device), str(part.target_device) if point.target_seg == "vram" else "host"
            cells[place] = cells.get(place, 0) + (getattr(part, "active_gb_s", None) or part.bandwidth_gb_s or 0)
    rows, columns = (sorted({place[side] for place in cells}, key=lambda name: name.zfill(4)) for side in (0, 1))
    return Grid(title=title, unit="GB/s", rows=rows, columns=columns, cells=cells, **_DEVICE_AXES)


def _grids(points: Sequence[MatrixPoint]) -> list[Grid]:
    grids = []
    for name, group in VIEW.groups(points, [_INITIATOR, _TARGET]).items():
        point, prefix = group[0], f"{name}: " if name else ""
        if point.pattern != "pairs":
            if any(map(VIEW.has_figures, group)):
                grids.append(_pattern_grid(group, f"{prefix}each pair beside the others"))
        elif _is_pair(point):
            if any(map(_percent_of_limit, group)):
                grids.append(_pair_grid(group, Figure("", "%", _percent_of_limit), f"{prefix}share of the limit"))
            grids.append(_pair_grid(group, sweep.BANDWIDTH, f"{prefix}each pair by itself"))
        elif point.pairs:
            total = format_number(point.bandwidth_gb_s)
            grids.append(_traffic_grid(point, f"{prefix}parts of the total of {total}", "bandwidth_gb_s"))
            grids.append(_traffic_grid(point, f"{prefix}each pair until it was done", "active_gb_s"))
    return grids


def _printed_grids(points: Sequence[MatrixPoint]) -> list[str]:
    return [line for grid in _grids(points) for line in ("", *grid.lines())][1:]


def _pair_rows(index: ResultIndex) -> Rows:
    groups = index.view.groups(index.transfers, [_INITIATOR, _TARGET])
    if len(groups) == len(index.transfers):
        return each_point(index)
    rows = []
    for name, points in groups.items():
        # A copy within one GPU crosses no link, so it is left out unless there is nothing else.
        links = sorted([point for point in points if not point.shared_gpu] or points, key=rate_gb_s)
        picks = {"slowest pair": links[0], "median": links[len(links) // 2], "fastest": links[-1]}
        rows.append({"case": name} | {title: _pair(point) for title, point in picks.items()})
    return rows


def _pair(point: Any) -> str:
    share = f", {of_limit(point.bandwidth_gb_s, point.limit_gb_s)}" if point.limit_gb_s else ""
    return f"{format_number(point.bandwidth_gb_s)} GB/s{share} ({_INITIATOR.text(point)}/{_TARGET.text(point)})"


_REPLACED: dict[Option[Any], Option[Any]] = {
    sweep.MEMORY: replace(sweep.MEMORY, text=lambda p: f"{p.initiator_seg}/{p.target_seg}"),
    sweep.BLOCK: replace(sweep.BLOCK, text=_block, phrase="{}"),
    sweep.BATCH: replace(sweep.BATCH, usual="1", always_column=False),
}

VIEW: View[MatrixPoint] = View(
    settings=MatrixOptions,
    options=(
        Option("matrix", lambda p: p.matrix_file or MISSING, usual=MISSING),
        Option("pattern", lambda p: p.pattern, usual="pairs"),
        *(_REPLACED.get(option, option) for option in sweep.OPTIONS),
        _INITIATOR,
        _TARGET,
    ),
    columns=(
        Column("ms/round", lambda p: format_number(p.ms_per_round), when=lambda p: not _is_pair(p)),
        *sweep.RATE_COLUMNS,
        sweep.REFERENCE,
        # Percentiles over transfers of different sizes would say nothing.
        *(replace(column, when=_is_pair) for column in sweep.LATENCY_COLUMNS),
        *sweep.TRIP_COLUMNS,
        *sweep.LAST_COLUMNS,
    ),
    figures=(sweep.BANDWIDTH,),
    details=lambda p: sweep.details(p) if _is_pair(p) and p.pattern == "pairs" else sweep.soak_details(p),
    notes=sweep.notes,
    summary=_printed_grids,
    grids=_grids,
    headlines=_pair_rows,
    own_gpu_remedy="use a machine with a GPU for every rank or device",
    visits_every_pair=True,
    derived_fields=("target_device", "scheme"),
)
