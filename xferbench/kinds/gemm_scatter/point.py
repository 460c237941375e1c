"""The point of `xferbench gemm-scatter`."""

from msgspec import field

from xferbench.results.model import Latency, RanksPoint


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
