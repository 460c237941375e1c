"""Defines the columns and figures that show a GEMM with all-scatter."""

from collections.abc import Iterator
from functools import partial

from xferbench.judge.gpu_compute import check_gemm
from xferbench.judge.gpus import used_gpus
from xferbench.judge.result_index import ResultIndex
from xferbench.judge.verdict import Evidence
from xferbench.kinds import rank_view as ranks
from xferbench.kinds.gemm_scatter.options import GemmScatter
from xferbench.kinds.gemm_scatter.point import GemmScatterPoint
from xferbench.present.headlines import best_choice
from xferbench.present.text import format_number, format_share
from xferbench.present.view import Column, Figure, Option, View
from xferbench.results.yardsticks import unbeaten

# A rank's GEMM fills a GPU if C has this many elements, and neither its sides nor K are shorter than these.
_FULL_ELEMENTS, _FULL_SIDE, _FULL_K = 2048 * 2048, 512, 2048


def _gpu_speeds(index: ResultIndex) -> Iterator[Evidence]:
    """Holds each GPU's best reference GEMM to its rating, if a shape was large enough to fill it."""
    best_tflops: dict[str, float] = {}
    for point in index.measured:
        width = point.n // point.ranks
        fills = point.m * width >= _FULL_ELEMENTS and min(point.m, width) >= _FULL_SIDE and point.k >= _FULL_K
        if fills and point.datatype != "fp32":
            # The ranks' joint rate is set by the slowest GPU, so it is used only if all ranks share one GPU.
            joint = [point.ceiling_tflops or point.tflops] if len(set(point.gpus)) == 1 else []
            for uuid, tflops in zip(point.gpus, point.rank_tflops or joint, strict=False):
                best_tflops[uuid] = max(best_tflops.get(uuid, 0), tflops)
    for used in used_gpus(index):
        if tflops := best_tflops.get(used.gpu.uuid):
            yield check_gemm(used.host, used.gpu, tflops, used.others)


_RATE: Figure[GemmScatterPoint] = Figure(
    "All ranks together",
    "TFLOPS",
    lambda p: p.tflops,
    repeats=lambda p: p.repeats_tflops,
    spread=lambda p: ranks.spread_of(p.latency_us),
    reference=lambda p: unbeaten(p.ceiling_tflops, p.tflops),
    reference_title="reference GEMM",
    ceiling=lambda p: p.ceiling_tflops,
)

VIEW: View[GemmScatterPoint] = View(
    settings=GemmScatter,
    options=(
        ranks.DEVICE,
        Option("datatype", lambda p: p.datatype),
        ranks.RANKS,
        Option("M", lambda p: str(p.m), "M {}", number=lambda p: p.m),
        Option("N", lambda p: str(p.n), "N {}", number=lambda p: p.n),
        Option("K", lambda p: str(p.k), "K {}", number=lambda p: p.k),
        ranks.METHOD,
    ),
    columns=(
        Column("TFLOPS", lambda p: format_number(p.tflops), 7),
        Column("range", _RATE.range_text, needs_repeats=True),
        Column("reference", lambda p: format_number(_RATE.reference(p))),
        Column("total ms", lambda p: format_number(p.total_ms)),
        Column("gemm ms", lambda p: format_number(p.gemm_ms)),
        Column("comm", lambda p: format_share(p.communication_ms, p.total_ms)),
        *ranks.LAST_COLUMNS,
    ),
    figures=(
        _RATE,
        Figure("Time", "ms", lambda p: p.total_ms, higher_is_better=False, repeats=lambda p: p.repeats_ms),
    ),
    headlines=partial(best_choice, ranks.METHOD, _RATE),
    evidence=_gpu_speeds,
    own_gpu_remedy=ranks.OWN_GPU_REMEDY,
    route_fields=("method",),
)
