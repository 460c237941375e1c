"""The sweep over block sizes, as a kind of run."""

from typing import Any

from xferbench.kinds.start import on_pair
from xferbench.results.kinds import Invocation, Kind
from xferbench.results.model import Result, SweepPoint
from xferbench.sweep.options import Sweep


def run(options: Sweep, invocation: Invocation) -> Result[Any]:
    from xferbench.sweep.study import SweepStudy

    return on_pair(SweepStudy(options), invocation)


KIND = Kind(
    help="Start a target as a second process, and run a sweep against it.",
    options=Sweep,
    point=SweepPoint,
    view=f"{__name__}.view:VIEW",
    run=f"{__name__}:run",
    takes_target=True,
)
