"""The sweep over block sizes, as a kind of run."""

from xferbench.results.kinds import Kind
from xferbench.results.model import SweepPoint
from xferbench.sweep.options import Sweep

KIND = Kind(
    help="Start a target as a second process, and run a sweep against it.",
    options=Sweep,
    point=SweepPoint,
    view=f"{__name__}.view:VIEW",
    run="xferbench.measure.initiator:run_sweep",
    takes_target=True,
)
