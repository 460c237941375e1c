"""How KV-cache transfers are shown."""

from functools import partial

from xferbench.kinds.kv.options import KvOptions
from xferbench.kinds.kv.point import KvPoint
from xferbench.kinds.sweep import view as sweep
from xferbench.present.text import MISSING, format_number, format_share
from xferbench.present.verdict.headlines import best_choice
from xferbench.present.view import Column, Figure, Option, View
from xferbench.units import format_size

# Block and batch follow from the other options, so they must not tell a plot's lines apart.
_SWEEP_OPTIONS = [option for option in sweep.OPTIONS if option not in (sweep.BLOCK, sweep.BATCH)]
_PAGE: Option[KvPoint] = Option(
    "page", lambda p: str(p.page_size), "page size {}", always_column=True, number=lambda p: p.page_size
)
_TIME: Figure[KvPoint] = Figure("Time per request", "ms", lambda p: p.ms_per_request, higher_is_better=False)


def _percent_of_one_piece(point: KvPoint) -> float | None:
    return 100 * point.bandwidth_gb_s / point.one_piece_gb_s if point.bandwidth_gb_s and point.one_piece_gb_s else None


VIEW: View[KvPoint] = View(
    settings=KvOptions,
    options=(
        Option("model", lambda p: p.model),
        Option("dtype", lambda p: p.kv_dtype),
        Option("access", lambda p: p.access_pattern or MISSING, "kvbench's {} access", usual=MISSING),
        *(option for option in _SWEEP_OPTIONS if option.number is None),
        _PAGE,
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
        *sweep.RATE_COLUMNS,
        Column("one piece", lambda p: format_number(p.one_piece_gb_s)),
        Column("of it", lambda p: format_share(p.bandwidth_gb_s, p.one_piece_gb_s)),
        sweep.REFERENCE,
        *sweep.LAST_COLUMNS,
    ),
    figures=(sweep.BANDWIDTH, _TIME, Figure("Paged against one piece", "%", _percent_of_one_piece)),
    details=sweep.details,
    notes=sweep.notes,
    derived_fields=("block_bytes", "batch", "traffic"),
    headlines=partial(best_choice, _PAGE, _TIME),
    one_piece_gb_s=lambda p: p.one_piece_gb_s,
)  # fmt: skip
