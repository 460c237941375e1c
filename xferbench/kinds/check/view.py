"""Shows a check: a row for each test, Prometheus metrics, and one line for a scheduler."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import get_args

from xferbench.judge.result_index import ResultIndex
from xferbench.judge.verdict import Status
from xferbench.kinds.check.options import CheckOptions
from xferbench.kinds.sweep import view as sweep
from xferbench.present.metrics import Metrics
from xferbench.present.verdict import word_verdict
from xferbench.present.view import Column, Figure, Option, Rows, View
from xferbench.results.grouping import grouped
from xferbench.results.model import CheckPoint, Result
from xferbench.wording import MISSING, format_number, format_share, printable

_GEMM: Figure[CheckPoint] = Figure("GEMM", "TFLOPS", lambda p: p.tflop_s, is_plotted=lambda p: bool(p.tflop_s))


def _headlines(index: ResultIndex) -> Rows:
    rows = []
    for test, points in grouped(index.measured, lambda point: point.test).items():
        slowest, unit = min(points, key=lambda point: point.speed), "TFLOPS" if test == "GEMM" else "GB/s"
        median = f"{format_number(statistics.median(point.speed for point in points))} {unit}"
        share = f"{format_share(slowest.speed, slowest.limit_gb_s)} of {slowest.limit_path}"
        least = f"{format_number(slowest.speed)} ({slowest.subject})" if points[1:] else MISSING
        rows.append({"case": test, "median": median, "slowest": least, "limit": share if slowest.limit_gb_s else ""})
    return rows


def _format_line(result: Result[CheckPoint], _warn: Callable[[str], None]) -> str:
    """Returns the outcome on one line, with each failed part and its reason."""
    words = word_verdict(result)
    failed = [f"{part.name}: {part.reason}" for part in words.verdict.parts if part.status == "fail"]
    return printable(f"FAIL  {'; '.join(failed)}" if failed else words.summary) + "\n"


def _format_prometheus(result: Result[CheckPoint], _warn: Callable[[str], None]) -> str:
    verdict = result.verdict
    metrics = Metrics("check", result, verdict)
    statuses = {(p.kind, p.name, status): p.status == status for p in verdict.parts for status in get_args(Status)}
    rates = {(p.test, p.subject): p.speed * 1e9 for p in result.points if p.speed and not p.tflop_s}
    gemms = {(p.subject,): p.speed * 1e12 for p in result.points if p.speed and p.tflop_s}
    metrics.gauge("part", "1 for the part's status, and 0 for the others.", ["kind", "name", "status"], statuses)
    metrics.gauge("bandwidth_bytes_per_second", "The rate of one test.", ["test", "part"], rates)
    metrics.gauge("gemm_flop_per_second", "The rate of the GEMM.", ["part"], gemms)
    return metrics.text()


VIEW: View[CheckPoint] = View(
    settings=CheckOptions,
    options=(
        Option("test", lambda p: p.test, always_column=True),
        Option("part", lambda p: p.subject, always_column=True),
    ),
    columns=(
        *sweep.RATE_COLUMNS,
        Column("TFLOPS", lambda p: format_number(p.tflop_s), when=lambda p: p.test == "GEMM"),
        Column("attempts", lambda p: str(p.attempts), when=lambda p: p.attempts > 1),
        sweep.VERIFIED,
    ),
    figures=(replace(sweep.BANDWIDTH, reference=lambda _: None), _GEMM),
    is_compared=lambda p: p.moves_data,
    headlines=_headlines,
    exports={"line": _format_line, "prometheus": _format_prometheus},
    tests_server=True,
    visits_every_pair=True,
    derived_fields=("test", "initiator_device", "target_device", "nic", "target_nic", "numa_node", "block_bytes"),
    route_fields=("test",),
    latencies=lambda _: {},
)
