"""How device pairs and traffic matrices are shown."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from xferbench.kinds.matrix.options import MatrixOptions
from xferbench.kinds.matrix.point import MatrixPoint
from xferbench.kinds.sweep import view as sweep
from xferbench.present.grid import Grid
from xferbench.present.text import MISSING, format_number
from xferbench.present.view import Column, Figure, Option, View
from xferbench.results.yardsticks import limit_gb_s, unbeaten
from xferbench.units import format_size

_SWEEP_OPTIONS: dict[str, Option[Any]] = {option.title: option for option in sweep.OPTIONS}
_SWEEP_COLUMNS: tuple[Column[Any], ...] = sweep.COLUMNS
_BANDWIDTH: Figure[Any] = sweep.BANDWIDTH


def _is_pair(point: MatrixPoint) -> bool:
    return point.matrix_file is None


def _device(title: str, field: str) -> Option[MatrixPoint]:
    return Option(title, lambda p: str(getattr(p, field)) if _is_pair(p) else MISSING, title + " {}", usual=MISSING)


_INITIATOR, _TARGET = _device("initiator", "initiator_device"), _device("target", "target_device")


def _block(point: MatrixPoint) -> str:
    return (
        format_size(point.block_bytes) if _is_pair(point) else f"{format_size(point.block_bytes, exact=False)} in all"
    )


def _percent_of_limit(point: MatrixPoint) -> float | None:
    limit = unbeaten(limit_gb_s(point), point.bandwidth_gb_s)
    return 100 * (point.bandwidth_gb_s or 0) / limit if limit else None


def _pair_grid(points: Sequence[MatrixPoint], figure: Figure[MatrixPoint], title: str) -> Grid:
    grid = Grid.of(points, _INITIATOR, _TARGET, figure, title)
    return replace(grid, row_title="initiator's device", column_title="target's device")


def _traffic_grid(point: MatrixPoint, title: str, field: str) -> Grid:
    ranks = [str(rank) for rank in sorted({rank for pair in point.pairs for rank in (pair.sender, pair.receiver)})]
    cells = {(str(pair.sender), str(pair.receiver)): getattr(pair, field) for pair in point.pairs}
    return Grid(
        title=title, unit="GB/s", row_title="sender", column_title="receiver", rows=ranks, columns=ranks, cells=cells
    )


def _grids(points: Sequence[MatrixPoint]) -> list[Grid]:
    grids = []
    for name, group in VIEW.groups(points, [_INITIATOR, _TARGET]).items():
        point, prefix = group[0], name and f"{name}: "
        if _is_pair(point):
            if any(map(_percent_of_limit, group)):
                grids.append(_pair_grid(group, Figure("", "%", _percent_of_limit), f"{prefix}share of the limit"))
            grids.append(_pair_grid(group, _BANDWIDTH, f"{prefix}each pair by itself"))
        elif point.pairs:
            total = format_number(point.bandwidth_gb_s)
            grids.append(_traffic_grid(point, f"{prefix}parts of the total of {total}", "bandwidth_gb_s"))
            grids.append(_traffic_grid(point, f"{prefix}each pair until it was done", "active_gb_s"))
    return grids


def _printed_grids(points: Sequence[MatrixPoint]) -> list[str]:
    return [line for grid in _grids(points) for line in ("", *grid.lines())][1:]


_OPTIONS = _SWEEP_OPTIONS | {
    "init/target": Option("init/target", lambda p: f"{p.initiator_seg}/{p.target_seg}"),
    "block": replace(_SWEEP_OPTIONS["block"], text=_block, phrase="{}"),
    "batch": replace(_SWEEP_OPTIONS["batch"], usual="1", always_column=False),
}

VIEW: View[MatrixPoint] = View(
    settings=MatrixOptions,
    options=(
        Option("matrix", lambda p: p.matrix_file or MISSING, usual=MISSING),
        *_OPTIONS.values(),
        _INITIATOR,
        _TARGET,
    ),
    columns=(
        Column("ms/round", lambda p: format_number(p.ms_per_round), when=lambda p: not _is_pair(p)),
        # Percentiles over transfers of different sizes would say nothing.
        *(replace(column, when=_is_pair) if column.title.endswith(" us") else column for column in _SWEEP_COLUMNS),
    ),
    figures=(_BANDWIDTH,),
    details=lambda p: sweep.details(p) if _is_pair(p) else sweep.soak_details(p),
    notes=sweep.notes,
    summary=_printed_grids,
    grids=_grids,
)
