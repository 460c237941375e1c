"""The options of `xferbench kv` that make a stream of requests."""

from dataclasses import dataclass

from xferbench.errors import UsageError
from xferbench.settings import many, positive_number, setting, text
from xferbench.sweep.options import PairOptions

MAX_RATE_PER_S = 1e7


@dataclass(frozen=True, kw_only=True)
class LoadOptions(PairOptions):
    help_title = "A stream of requests"

    rate: tuple[float, ...] = setting(
        (),
        many(positive_number(MAX_RATE_PER_S)),
        "PER_SECOND,...",
        "Send requests at this mean rate, with Poisson arrivals and the lengths in --tokens, or as in --trace.",
    )
    trace: str | None = setting(
        None, text, "FILE", "Replay arrival times and prompt lengths from Mooncake's JSON Lines or Azure's CSV."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.has_load and self.num_threads != (1,):
            raise UsageError("a stream of requests has one queue; use --pipeline-depth in place of --num-threads")
        if self.has_load and self.reregister_mem:
            raise UsageError(
                "a stream of requests builds descriptors over memory that stays registered; drop --reregister-mem"
            )

    @property
    def has_load(self) -> bool:
        return bool(self.rate or self.trace)
