"""`xferbench gemm-scatter` measures a GEMM in which each rank computes some columns and sends them to all."""

from xferbench.kinds.gemm_scatter.options import GemmScatter
from xferbench.kinds.gemm_scatter.point import GemmScatterPoint
from xferbench.results.kinds import Kind

KIND = Kind(
    help="Multiply two matrices on several ranks, and deliver the product to all.",
    examples={
        "Compare the fused kernel with torch on eight GPUs": "--ranks 8 --method torch,fused",
        "Run a small case without a GPU": "--device cpu --ranks 2 -m 256 -n 256 -k 256",
    },
    options=GemmScatter,
    point=GemmScatterPoint,
    view=f"{__name__}.view:VIEW",
    run="xferbench.ranks.job:run",
    rank_cases=f"{__name__}.case:plan",
    spellings={  # so that the command lines of Iris's examples work
        "--m": ("-m", "--m"),
        "--n": ("-n", "--n"),
        "--k": ("-k", "--k"),
        "--ranks": ("-r", "--ranks", "--num-ranks"),
        "--output": ("-o", "--output", "--output-file"),
    },
    ignored_switches=(("-v", "--validate"), ("-b", "--benchmark")),
)
