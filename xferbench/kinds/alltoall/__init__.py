"""Expert-parallel dispatch and combine."""

from xferbench.kinds.alltoall.options import AllToAll
from xferbench.kinds.alltoall.point import AllToAllPoint
from xferbench.results.kinds import Kind

KIND = Kind(
    help="Dispatch tokens to experts on several ranks, and combine the answers.",
    options=AllToAll,
    point=AllToAllPoint,
    view=f"{__name__}.view:VIEW",
    run="xferbench.kinds.rank_run:run",
    rank_cases=f"{__name__}.case:plan",
)
