"""`xferbench alltoall` measures the dispatch and combine of an expert-parallel MoE layer."""

from xferbench.kinds.alltoall.options import AllToAll
from xferbench.kinds.alltoall.point import AllToAllPoint
from xferbench.results.kinds import Kind

KIND = Kind(
    help="Dispatch tokens to experts on several ranks, and combine the answers.",
    examples={
        "Use every GPU, with the sizes of decode and prefill": "--tokens 128,4096",
        "Try skewed routing in fp8": "--ranks 8 --dtype fp8 --routing skewed",
        "Run a small case without a GPU": "--device cpu --ranks 2 --tokens 16 --hidden 1024 --experts 16",
    },
    options=AllToAll,
    point=AllToAllPoint,
    view=f"{__name__}.view:VIEW",
    run="xferbench.ranks.job:run",
    rank_cases=f"{__name__}.case:plan",
)
