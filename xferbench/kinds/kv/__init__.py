"""A language model's KV cache on its way from prefill to decode."""

from typing import Any

from xferbench.kinds.kv.options import KvOptions
from xferbench.kinds.kv.point import KvPoint
from xferbench.kinds.start import on_pair
from xferbench.results.kinds import Invocation, Kind
from xferbench.results.model import Result


def run(options: KvOptions, invocation: Invocation) -> Result[Any]:
    from xferbench.kinds.kv.planner import read_plans
    from xferbench.kinds.kv.study import KvStudy

    return on_pair(KvStudy(options, read_plans(options, invocation.observer.warn)), invocation)


KIND = Kind(
    help="""Time a model's KV cache on its way from prefill to decode.

    One rank's pages move, scattered on both sides, beside the same bytes in one piece. Lists sweep.
    """,
    options=KvOptions,
    point=KvPoint,
    view=f"{__name__}.view:VIEW",
    run=f"{__name__}:run",
    plan=f"{__name__}.plan_output:describe_plans",
    takes_target=True,
)
