"""The point of `xferbench matrix`."""

from msgspec import Struct, field

from xferbench.results.model import SweepPoint


class PairTraffic(Struct, kw_only=True):
    """One cell of a traffic matrix."""

    sender: int
    receiver: int
    block_bytes: int
    bytes: int
    bandwidth_gb_s: float  # over the point's wall time, so that the pairs add up
    active_gb_s: float  # over the time until this pair was done


class MatrixPoint(SweepPoint, kw_only=True):
    """One device pair, the pairs of a pattern, or a traffic matrix, whose `block_bytes` is the sum of its cells."""

    pattern: str = "pairs"
    matrix_file: str | None = None
    matrix_digest: str | None = None  # of the cells, so that a renamed file is the same case and an edited one is not
    ranks: int | None = None
    ms_per_round: float | None = None  # a round moves every cell once
    pairs: list[PairTraffic] = field(default_factory=list)
