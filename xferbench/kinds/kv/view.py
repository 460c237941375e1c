"""How KV-cache transfers are shown."""

from typing import Any

from xferbench.kinds.kv.options import KvOptions
from xferbench.kinds.kv.point import KvPoint
from xferbench.kinds.sweep import view as sweep
from xferbench.present.text import MISSING, format_number, format_share
from xferbench.present.view import Column, Figure, Option, View
from xferbench.units import format_size

_SHAPE = ("block", "batch")  # they follow from the other options, so they must not tell a plot's lines apart
_SWEEP_OPTIONS: list[Option[Any]] = [option for option in sweep.OPTIONS if option.title not in _SHAPE]
_SWEEP_COLUMNS: dict[str, Column[Any]] = {column.title: column for column in sweep.COLUMNS}
_BANDWIDTH: Figure[Any] = sweep.BANDWIDTH


def _percent_of_one_piece(point: KvPoint) -> float | None:
    return 100 * point.bandwidth_gb_s / point.one_piece_gb_s if point.bandwidth_gb_s and point.one_piece_gb_s else None


VIEW: View[KvPoint] = View(
    settings=KvOptions,
    options=(
        Option("model", lambda p: p.model),
        Option("dtype", lambda p: p.kv_dtype),
        Option("access", lambda p: p.access_pattern or MISSING, "kvbench's {} access", usual=MISSING),
        *(option for option in _SWEEP_OPTIONS if option.number is None),
        Option("page", lambda p: str(p.page_size), "page size {}", always_column=True, number=lambda p: p.page_size),
        Option("tokens", lambda p: str(p.tokens), "{} tokens", number=lambda p: p.tokens),
        Option("requests", lambda p: str(p.requests), "{} requests", usual="1", number=lambda p: p.requests),
        Option("tp", lambda p: str(p.tp), "tp {}", number=lambda p: p.tp),
        Option("pp", lambda p: str(p.pp), "pp {}", usual="1", number=lambda p: p.pp),
        *(option for option in _SWEEP_OPTIONS if option.number is not None),
    ),
    columns=(
        Column("block", lambda p: format_size(p.block_bytes), 8),
        Column("batch", lambda p: str(p.batch), 7),
        Column("total", lambda p: format_size(p.total_bytes, exact=False), 9),
        Column("ms/request", lambda p: format_number(p.ms_per_request)),
        _SWEEP_COLUMNS["GB/s"],
        _SWEEP_COLUMNS["range"],
        _SWEEP_COLUMNS["limit"],
        _SWEEP_COLUMNS["share"],
        Column("one piece", lambda p: format_number(p.one_piece_gb_s)),
        Column("of it", lambda p: format_share(p.bandwidth_gb_s, p.one_piece_gb_s)),
        *(_SWEEP_COLUMNS[title] for title in ("reference", "verified", "path")),
    ),
    figures=(
        _BANDWIDTH,
        Figure("Time per request", "ms", lambda p: p.ms_per_request, higher_is_better=False),
        Figure("Paged against one piece", "%", _percent_of_one_piece),
    ),
    details=sweep.details,
    notes=sweep.notes,
)  # fmt: skip
