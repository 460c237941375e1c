"""`xferbench kv` measures the transfer of a language model's KV cache from prefill to decode."""

from xferbench.kinds.kv.options import KvOptions
from xferbench.kinds.kv.point import KvPoint
from xferbench.results.kinds import Kind

KIND = Kind(
    help="""Time a model's KV cache on its way from prefill to decode.

    One rank's pages move, scattered on both sides, beside the same bytes in one piece. Lists sweep.
    With --rate, --trace or --max-p99-ms, a stream shows what the transfer adds to the time to first token.
    """,
    examples={
        "Show what one request moves, and measure nothing": "--model config.json --tokens 8k --plan",
        "Choose a page size": "--model config.json --tokens 8k --tp 4 --page-size 16,64,256",
        "Find the most requests a second to another host": "--model config.json --max-p99-ms 50 --target node2:5555",
    },
    options=KvOptions,
    point=KvPoint,
    view=f"{__name__}.view:VIEW",
    run=f"{__name__}.load:run",
    plan=f"{__name__}.plan_output:describe_plans",
    takes_target=True,
)
