"""`xferbench collective` measures NCCL's, RCCL's or gloo's collectives as nccl-tests does."""

from xferbench.kinds.collective.options import Collective
from xferbench.results.kinds import Kind
from xferbench.results.model import CollectivePoint

KIND = Kind(
    help="Measure all-reduce and other collectives, as nccl-tests does.",
    examples={
        "Measure all-reduce on all GPUs of this host": "-b 8 -e 8G -f 2",
        "Measure two other operations at one size": "--op all-gather,all-to-all -b 1G -e 1G",
        "Run without a GPU, on gloo": "--device cpu --ranks 2 -b 1K -e 1M -f 32",
    },
    options=Collective,
    point=CollectivePoint,
    view=f"{__name__}.view:VIEW",
    run="xferbench.ranks.job:run",
    rank_cases=f"{__name__}.case:plan",
    short_flags_keep_case=True,
    spellings={
        "--minbytes": ("-b", "--minbytes"),
        "--maxbytes": ("-e", "--maxbytes"),
        "--stepfactor": ("-f", "--stepfactor"),
        "--stepbytes": ("-i", "--stepbytes"),
        "--num-iter": ("-n", "--iters", "--num-iter"),
        "--warmup-iter": ("-w", "--warmup-iters", "--warmup-iter"),
        "--datatype": ("-d", "--datatype"),
        "--ngpus": ("-g", "--ngpus"),
    },
)
