"""The point of `xferbench alltoall`."""

from msgspec import Struct, field

from xferbench.results.model import Latency, RanksPoint


class Phase(Struct, kw_only=True):
    """Dispatch or combine. Bytes are those of all ranks together; rates are those of the mean rank."""

    bytes: int  # as MORI counts: token rows, a rank's own included, without metadata
    off_rank_bytes: int  # what goes to another rank, with metadata
    time_us: float  # the median
    latency_us: Latency
    bandwidth_gb_s: float
    off_rank_gb_s: float
    repeats_gb_s: list[float] = field(default_factory=list)
    ceiling_gb_s: float | None = None  # a plain copy of `bytes`, timed in the same way
    ceiling_path: str | None = None
    alone_gb_s: float | None = None  # by the GPU's clock, while the other ranks rest
    alone_ceiling_gb_s: float | None = None


class AllToAllPoint(RanksPoint, kw_only=True):
    tokens: int  # the most that a rank sends
    hidden: int
    experts: int
    top_k: int
    dtype: str
    routing: str = "uniform"
    balance: str = "even"
    rank_tokens: list[int] = field(default_factory=list)
    received_rows: list[int] = field(default_factory=list)
    dispatch: Phase | None = None
    combine: Phase | None = None
    total_us: float | None = None
    repeats_us: list[float] = field(default_factory=list)
