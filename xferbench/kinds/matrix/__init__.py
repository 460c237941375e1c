"""Every device pair by itself, or a whole traffic matrix at once."""

from typing import Any

from xferbench.kinds.matrix.options import MatrixOptions
from xferbench.kinds.matrix.point import MatrixPoint
from xferbench.kinds.start import on_pair
from xferbench.results.kinds import Invocation, Kind
from xferbench.results.model import Result


def run(options: MatrixOptions, invocation: Invocation) -> Result[Any]:
    from xferbench.kinds.matrix.study import make_study

    return on_pair(make_study(options), invocation)


KIND = Kind(
    help="""Measure every device pair, or all flows of a traffic matrix at once.

    FILE is a square table in text or CSV, whose cell (i, j) holds the bytes that rank i sends to rank j, like 4M.
    --plot draws heat maps.
    """,
    options=MatrixOptions,
    point=MatrixPoint,
    view=f"{__name__}.view:VIEW",
    run=f"{__name__}:run",
    takes_target=True,
    argument="matrix_file",
)
