"""Defines the columns, figures and headlines that show KV-cache transfers, singly or as a stream of requests."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from msgspec import structs

from xferbench.judge.result_index import ResultIndex
from xferbench.kinds.kv import decision
from xferbench.kinds.kv.options import KvOptions
from xferbench.kinds.kv.point import KvPoint
from xferbench.kinds.sweep import view as sweep
from xferbench.present.headlines import best_choice
from xferbench.present.text import MISSING, format_number, format_share
from xferbench.present.view import Column, Figure, Option, Rows, View
from xferbench.results.model import Latency, Stream

# Block and batch follow from the other options, so they must not tell a plot's lines apart.
_SWEEP_OPTIONS = [option for option in sweep.OPTIONS if option not in (sweep.BLOCK, sweep.BATCH)]
_PAGE: Option[KvPoint] = Option(
    "page", lambda p: str(p.page_size), "page size {}", always_column=True, number=lambda p: p.page_size
)
_TIME: Figure[KvPoint] = Figure("Time per request", "ms", lambda p: p.ms_per_request, higher_is_better=False)
# Two passes differ more than the windows within one pass do, so a difference below 5% always counts as noise.
_MIN_NOISE = 0.05
# The limit and the path go in the notes, so that the table fits a terminal.
_BANDWIDTH, _RANGE, _, _SHARE = sweep.RATE_COLUMNS
*_LAST_COLUMNS, _PATH = sweep.LAST_COLUMNS
_ARRIVALS: Option[KvPoint] = Option("arrivals", lambda p: p.arrivals or MISSING, usual=MISSING)
_RATE: Option[KvPoint] = Option(
    "offered/s",
    lambda p: f"{p.rate:g}" if p.rate else MISSING,
    "{} requests/s",
    usual=MISSING,
    number=lambda p: p.rate or 0,
    is_load=True,
)
_BOUND: Option[KvPoint] = Option(
    "bound ms", lambda p: f"{p.max_p99_ms:g}" if p.max_p99_ms else MISSING, "p99 within {} ms", usual=MISSING
)
# A decision is made among these options. The others describe the requests and the memory that holds them.
_CHOICES = [_PAGE, *(option for option in sweep.OPTIONS if option is not sweep.MEMORY)]
_MEANING = "Latency is what the transfer adds to the time to first token: queueing, descriptors and moving the cache."
_OVERLOAD = "Where the queue grows, latency rises for as long as the run lasts."
# These are the figures' relative standard deviations between runs, on top of that of the bandwidth.
_CAPACITY_SPREAD, _P50_SPREAD, _P99_SPREAD = 0.15, 0.2, 0.6
_MAX_LOAD = 0.7  # caps the load in the noise estimate, which would be infinite at full load


def _has_load(point: KvPoint) -> bool:
    return point.arrivals is not None


def _has_no_load(point: KvPoint) -> bool:
    return point.arrivals is None


def _column(title: str, text: Callable[[Stream], str], width: int = 0) -> Column[KvPoint]:
    return Column(title, lambda p: text(p.stream) if p.stream else MISSING, width, when=_has_load)


def _figure(title: str, unit: str, value: Callable[[Stream], float | None], is_rate: bool = False) -> Figure[KvPoint]:
    return Figure(title, unit, lambda p: value(p.stream) if p.stream else None, higher_is_better=is_rate)


def _in_bound(point: KvPoint) -> str:
    if decision.is_untold(point):
        return MISSING
    return "yes" if decision.rate_within_bound(point) else "NO"


_LOAD_COLUMNS: tuple[Column[KvPoint], ...] = (
    replace(_column("offered/s", lambda s: format_number(s.offered_per_s)), when=lambda p: _has_load(p) and not p.rate),
    _column("done/s", lambda s: format_number(s.completed_per_s)),
    _column("count", lambda s: str(s.requests)),
    _column("p50 ms", lambda s: format_number(s.latency_ms.p50)),
    _column("p99 ms", lambda s: format_number(s.latency_ms.p99)),
    _column("max ms", lambda s: format_number(s.latency_ms.max)),
    _column("load", lambda s: f"{s.load_percent:.0f}%", 5),
    _column("queue", lambda s: "GROWS" if s.saturated else "steady", 6),
    Column("in bound", _in_bound, when=lambda p: bool(p.max_p99_ms)),
)
_LOAD_FIGURES = (
    _figure("Added to time to first token, p50", "ms", lambda s: s.latency_ms.p50),
    _figure("Added to time to first token, p99", "ms", lambda s: s.latency_ms.p99),
    replace(
        _figure("Completed", "requests/s", lambda s: s.completed_per_s, is_rate=True),
        reference=lambda p: p.stream.capacity_per_s if p.stream else None,
        reference_title="the rate at which the queue starts to grow",
    ),
)


def _compared(figure: Figure[KvPoint], own_spread: float, is_queued: bool = False) -> Figure[KvPoint]:
    def spread(point: KvPoint) -> float | None:
        if point.stream is None:
            return None
        # A queue magnifies a change of the service time by 1 / (1 - load).
        idle_share = 1 - min(point.stream.load_percent / 100, _MAX_LOAD) if is_queued else 1
        search_spread = _CAPACITY_SPREAD if point.max_p99_ms and not point.rate else 0
        return math.hypot(own_spread, search_spread, sweep.BANDWIDTH.spread(point) or 0) / idle_share

    return replace(figure, spread=spread)


_COMPARED = (
    _compared(_figure("p50", "ms", lambda s: s.latency_ms.p50), _P50_SPREAD, is_queued=True),
    _compared(_figure("p99", "ms", lambda s: s.latency_ms.p99), _P99_SPREAD, is_queued=True),
    _compared(_figure("capacity", "requests/s", lambda s: s.capacity_per_s, is_rate=True), _CAPACITY_SPREAD),
    _compared(_figure("completed", "requests/s", lambda s: s.completed_per_s, is_rate=True), 0),
    # A growing queue counts as a load of at least 100%, so that `compare` reports saturation as a regression.
    _compared(_figure("load", "%", lambda s: max(s.load_percent, 100 if s.saturated else 0)), _CAPACITY_SPREAD),
)


def _noise(point: KvPoint) -> float:
    """Returns the point's relative noise: two standard deviations of its windows, or its repeats' range if larger."""
    rates = point.repeats_gb_s
    return max(2 * (point.spread_percent or 0) / 100, (max(rates) - min(rates)) / max(rates) if any(rates) else 0)


def _is_slower(point: KvPoint, best: KvPoint) -> bool:
    noise = max(_MIN_NOISE, _noise(point), _noise(best))
    return (point.ms_per_request or 0) > (best.ms_per_request or 0) * (1 + noise)


def _best_pages(index: ResultIndex) -> Rows:
    """Names a best page size only if every other is slower by more than the noise."""
    rows = best_choice(_PAGE, _TIME, index)
    groups = index.view.groups([point for point in index.measured if point.ms_per_request], [_PAGE])
    for row, points in zip(rows, groups.values(), strict=True):
        best = min(points, key=lambda point: point.ms_per_request)
        tied = sorted({point.page_size for point in points if not _is_slower(point, best)})
        if len(_PAGE.values(points)) == 1:
            row["best page"] = MISSING
        elif tied[1:]:
            row["best page"] = f"none: {', '.join(map(str, tied))} are within the noise"
    return rows


def _capacities(points: Sequence[KvPoint]) -> dict[str, float]:
    groups = VIEW.groups([point for point in points if point.stream], [_RATE])
    rates = {name: [p.stream.capacity_per_s for p in group if p.stream] for name, group in groups.items()}
    return {name: statistics.median_high(values) for name, values in rates.items()}


def _alternatives(points: Sequence[KvPoint]) -> dict[str, list[KvPoint]]:
    return VIEW.groups([point for point in points if point.stream and point.max_p99_ms], [_RATE, *_CHOICES])


def _name_of(group: Sequence[KvPoint], point: KvPoint) -> str:
    shown = [option for option in VIEW.varying(group) if option in _CHOICES] + [_PAGE]
    phrases = [option.phrase.format(option.text(point)) for option in shown]
    return ", ".join(dict.fromkeys([point.backend, *phrases]))


def _summary(points: Sequence[KvPoint]) -> list[str]:
    decisions = []
    for name, group in _alternatives(points).items():
        decisions += [f"{name}:"] if name else []
        decisions += decision.describe(group, partial(_name_of, group))
    return decisions or [
        f"{f'{name}: the' if name else 'The'} queue starts to grow at about {format_number(per_s)} requests/s."
        for name, per_s in _capacities(points).items()
    ]


def _headlines(index: ResultIndex) -> Rows:
    decisions = []
    for name, group in _alternatives(index.measured).items():
        per_s = decision.rate_within_bound(point := decision.choose(group))
        why_none = "too few requests to tell" if any(map(decision.is_untold, group)) else "nothing met the bound"
        choice = _name_of(group, point) if per_s else why_none
        decisions.append({"case": name, "take": choice, "for": f"{per_s:g} requests/s" if per_s else MISSING})
    rates = _capacities(index.measured)
    rows = [{"case": name, "queue grows from": f"{format_number(rate)} requests/s"} for name, rate in rates.items()]
    return decisions or rows or _best_pages(index)


def _latencies_us(point: KvPoint) -> Mapping[str, Latency | None]:
    if point.stream is None:
        return {"": point.latency_us}
    values = structs.asdict(point.stream.latency_ms)
    return {"": Latency(samples=values.pop("samples"), **{name: ms and 1000 * ms for name, ms in values.items()})}


def _path_notes(points: Sequence[KvPoint]) -> list[str]:
    """Returns a line for each path that a backend took, naming the cases if it took several."""
    lines = []
    for backend, path in dict.fromkeys((point.backend, _PATH.text(point)) for point in points):
        own = [point for point in points if point.backend == backend]
        taking = [point for point in own if _PATH.text(point) == path]
        options = [option for option in _OPTIONS if len(option.values(taking)) < len(option.values(own))]
        cases = "".join(f", {option.phrase.format(' or '.join(option.values(taking)))}" for option in options)
        lines.append(f"Path of {backend}{cases}: {path}.")
    return lines


def _request_mb(point: KvPoint) -> float:
    """Returns the megabytes of one request on all the ranks that moved, which over `ms_per_request` give the GB/s."""
    ranks = point.decode_tp or min(point.tp * point.pp, len(point.shares) or 1)
    return ranks * point.total_bytes / point.requests / 1e6


def _notes(points: Sequence[KvPoint]) -> list[str]:
    if streams := [point.stream for point in points if point.stream]:
        overload = [_OVERLOAD] if any(stream.saturated for stream in streams) else []
        return [*_path_notes(points), _MEANING, *overload]
    # The table has no column for the reference copy, so it needs no note on it.
    lines = [*_path_notes(points), *sweep.notes([structs.replace(point, ceiling_gb_s=None) for point in points])]
    if any(point.request_prepare_ms and not point.renew for point in points):
        lines.append("Prepare: setting a transfer up, which latency leaves out. New: page table to last byte.")
    if any(point.kv_layout == "nhd" and point.prefill_tp != point.decode_tp for point in points):
        lines.append("nhd: a slice of heads is one block a token, whatever the page size. hnd makes it one a page.")
    return lines


def _details(point: KvPoint) -> list[str]:
    if _has_load(point):
        return []
    if not point.decode_tp:
        return sweep.details(point)
    rates = sorted(share.active_gb_s or share.bandwidth_gb_s for share in point.shares)
    pairs = (
        f"{len(rates)} rank pairs, each at {' to '.join(map(format_number, rates[:1] + rates[-1:]))} GB/s until done"
    )
    return ([pairs] if rates else []) + sweep.engine_details(point)


def _tokens(point: KvPoint) -> str:
    return f"up to {point.tokens}" if point.arrivals else str(point.tokens)


def _ranks(point: KvPoint) -> str:
    return f"{point.prefill_tp} to {point.decode_tp}" if point.decode_tp else str(point.tp)


def _percent_of_one_piece(point: KvPoint) -> float | None:
    return 100 * point.bandwidth_gb_s / point.one_piece_gb_s if point.bandwidth_gb_s and point.one_piece_gb_s else None


_OPTIONS: tuple[Option[KvPoint], ...] = (
    Option("model", lambda p: p.model),
    Option("dtype", lambda p: p.kv_dtype),
    Option("access", lambda p: p.access_pattern or MISSING, "kvbench's {} access", usual=MISSING),
    *(option for option in _SWEEP_OPTIONS if option.number is None),
    Option("order", lambda p: p.kv_layout or MISSING, usual=MISSING),
    _PAGE,
    Option("chunk", lambda p: str(p.chunk_tokens or MISSING), "chunks of {} tokens", usual=MISSING),
    Option("tokens", _tokens, "{} tokens", number=lambda p: p.tokens),
    Option("requests", lambda p: str(p.requests), "{} requests", usual="1", number=lambda p: p.requests),
    Option("tp", _ranks, "tp {}", number=lambda p: p.decode_tp or p.tp),
    Option("pp", lambda p: str(p.pp), "pp {}", usual="1", number=lambda p: p.pp),
    *(option for option in _SWEEP_OPTIONS if option.number is not None),
)
_SINGLE_COLUMNS: tuple[Column[KvPoint], ...] = (
    Column("MB/request", lambda p: format_number(_request_mb(p))),
    Column("ms/request", lambda p: format_number(p.ms_per_request)),
    Column("latency ms", lambda p: format_number(p.request_latency_ms)),
    Column("prepare ms", lambda p: format_number(p.request_prepare_ms)),
    Column("new ms", lambda p: format_number(p.new_request_ms)),
    _BANDWIDTH, _RANGE, _SHARE,
    Column("of one piece", lambda p: format_share(p.bandwidth_gb_s, p.one_piece_gb_s)),
)  # fmt: skip
_SINGLE_FIGURES = (sweep.BANDWIDTH, _TIME, Figure("Paged against one piece", "%", _percent_of_one_piece))

VIEW: View[KvPoint] = View(
    settings=KvOptions,
    options=(_ARRIVALS, _BOUND, _RATE, *_OPTIONS),
    columns=(*(replace(column, when=_has_no_load) for column in _SINGLE_COLUMNS), *_LOAD_COLUMNS, *_LAST_COLUMNS),
    figures=(*(replace(figure, is_plotted=_has_no_load) for figure in _SINGLE_FIGURES), *_LOAD_FIGURES),
    details=_details,
    summary=_summary,
    notes=_notes,
    headlines=_headlines,
    one_piece_gb_s=lambda p: p.one_piece_gb_s,
    derived_fields=("block_bytes", "batch", "traffic", "arrivals"),
    also_compared=_COMPARED,
    latencies=_latencies_us,
)
