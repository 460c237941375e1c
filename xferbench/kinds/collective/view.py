"""Defines the columns and figures that show a collective. The first columns are those of nccl-tests."""

from collections.abc import Callable, Sequence
from operator import attrgetter

from xferbench.judge import collectives
from xferbench.judge.result_index import ResultIndex
from xferbench.kinds import rank_view as ranks
from xferbench.kinds.collective.options import Collective
from xferbench.present.metrics import Metrics
from xferbench.present.text import MISSING, format_limit_share, format_number
from xferbench.present.view import Column, Figure, Option, Rows, View
from xferbench.results.model import CollectivePoint, Result
from xferbench.results.yardsticks import exceeds
from xferbench.units import format_size

_SIZE: Option[CollectivePoint] = Option(
    "size", lambda p: format_size(p.size_bytes), always_column=True, number=lambda p: p.size_bytes
)
_BUS: Figure[CollectivePoint] = Figure(
    "Bus bandwidth", "GB/s", lambda p: p.bus_gb_s, repeats=lambda p: p.repeats_gb_s, limit=lambda p: p.limit_gb_s
)
_GAUGES = (
    ("bus_bytes_per_second", "The bus bandwidth.", "bus_gb_s", 1e9),
    ("limit_bytes_per_second", "The bus bandwidth at which the links would be full.", "limit_gb_s", 1e9),
    ("time_seconds", "One call's time, as the mean over the ranks.", "time_us", 1e-6),
)


def _algorithm(point: CollectivePoint) -> str:
    return f"{point.algorithm}/{point.protocol}" if point.algorithm else MISSING


def _notes(points: Sequence[CollectivePoint]) -> list[str]:
    limits = dict.fromkeys(f"{format_number(p.limit_gb_s)} GB/s is {p.limit_path}" for p in points if p.limit_gb_s)
    notes = [f"limit: {'; '.join(limits) or 'none is known'}"]
    if any(exceeds(p.bus_gb_s, p.limit_gb_s) for p in points if p.limit_gb_s and p.algorithm not in (None, "RING")):
        notes.append("The limit is a ring's. NVLS, CollNet and trees send fewer bytes, so they can beat it.")
    return notes


def _headlines(index: ResultIndex) -> Rows:
    groups = index.view.groups(index.measured, [_SIZE])
    fastest = {name: max(points, key=lambda point: point.bus_gb_s) for name, points in groups.items()}
    return [
        {
            "case": name or point.op,
            "best busbw": f"{format_number(point.bus_gb_s)} GB/s",
            "at": format_size(point.size_bytes),
            "of limit": format_limit_share(point.bus_gb_s, point.limit_gb_s),
            "algorithm": _algorithm(point),
        }
        for name, point in fastest.items()
    ]


def _format_prometheus(result: Result[CollectivePoint], _warn: Callable[[str], None]) -> str:
    metrics, labels = Metrics("collective", result, result.verdict), ("op", "datatype", "size_bytes", "ranks", "device")
    metrics.gauge("ok", "0 if the run failed or was cut short.", (), {(): result.status == "ok"})
    points = {attrgetter(*labels)(point): point for point in filter(VIEW.has_figures, result.points)}
    for name, text, field, scale in _GAUGES:
        samples = {case: value * scale for case, point in points.items() if (value := getattr(point, field))}
        metrics.gauge(name, text, labels, samples)
    return metrics.text()


VIEW: View[CollectivePoint] = View(
    settings=Collective,
    options=(
        Option("op", lambda p: p.op),
        ranks.DEVICE,
        Option("library", lambda p: p.method),
        ranks.RANKS,
        Option("type", lambda p: p.datatype),
        _SIZE,
    ),
    columns=(
        Column("count", lambda p: str(p.count), 10),
        Column("time us", lambda p: format_number(p.time_us), 9),
        Column("algbw", lambda p: format_number(p.algorithm_gb_s), 7),
        Column("busbw", lambda p: format_number(p.bus_gb_s), 7),
        Column("range", _BUS.range_text, needs_repeats=True),
        Column("limit", lambda p: format_number(p.limit_gb_s), 6, when=lambda p: bool(p.limit_gb_s)),
        Column("slowest us", lambda p: format_number(p.slowest_us)),
        Column("on rank", lambda p: str(p.slowest_rank)),
        Column("verified", lambda p: "yes" if p.verified else "no", left=True),
        Column("algorithm", _algorithm, 11, left=True, when=lambda p: bool(p.algorithm)),
        Column("transport", lambda p: p.path or MISSING, left=True),
    ),
    figures=(_BUS, Figure("Time", "us", lambda p: p.time_us, higher_is_better=False, repeats=lambda p: p.repeats_us)),
    notes=_notes,
    headlines=_headlines,
    findings=collectives.find_slow_transports,
    evidence=collectives.check_speed,
    exports={"prometheus": _format_prometheus},
    own_gpu_remedy=ranks.OWN_GPU_REMEDY,
    route_fields=("op",),
    latencies=lambda _: {},
)
