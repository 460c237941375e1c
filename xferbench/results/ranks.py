"""The points of the workloads that run on several ranks."""

from msgspec import Struct, field

from xferbench.results.model import Latency, Point


class RanksPoint(Point, kw_only=True):
    """Times run from one barrier to the next, so they are the slowest rank's and include one barrier."""

    method: str
    device: str
    ranks: int
    path: str | None = None
    gpus: list[str] = field(default_factory=list)  # the UUID of each rank's GPU
    barrier_us: float | None = None  # an empty step; never subtracted
    speedup: float | None = None  # over the fastest torch method of the same case and run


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


class GemmScatterPoint(RanksPoint, kw_only=True):
    m: int
    n: int
    k: int
    datatype: str
    tiling: dict[str, int] = field(default_factory=dict)
    tflops: float | None = None  # of all ranks together
    repeats_tflops: list[float] = field(default_factory=list)
    ceiling_tflops: float | None = None  # torch.matmul with nothing sent
    total_ms: float | None = None
    repeats_ms: list[float] = field(default_factory=list)
    latency_us: Latency | None = None
    gemm_ms: float | None = None  # the same method with nothing sent
    communication_ms: float | None = None
    communication_percent: float | None = None
    off_rank_bytes: int = 0  # of all ranks together
    error_over_tolerance: float | None = None  # of the worst element on any rank
