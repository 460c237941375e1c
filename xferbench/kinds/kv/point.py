"""The point of `xferbench kv`."""

from xferbench.results.model import SweepPoint
from xferbench.results.stream import Stream


class KvPoint(SweepPoint, kw_only=True):
    """One transfer is the KV cache of `requests` prompts."""

    model: str
    tokens: int
    requests: int = 1
    page_size: int  # in tokens
    tp: int = 1
    pp: int = 1
    kv_dtype: str
    access_pattern: str | None = None  # set when the shape follows kvbench's formulas
    prefill_tp: int | None = None  # these three are set when all ranks move
    decode_tp: int | None = None
    kv_layout: str | None = None
    total_bytes: int = 0  # what one decode rank receives in one transfer
    request_bytes: int | None = None  # what all decode ranks together receive for one request
    ms_per_request: float | None = None
    request_latency_ms: float | None = None  # from posting a transfer until all of it has arrived
    request_prepare_ms: float | None = None  # building one transfer's descriptors, on the busiest rank
    one_piece_gb_s: float | None = None  # `total_bytes` as a single block, through the same backend
    one_piece_path: str | None = None
    arrivals: str | None = None  # set for a stream of requests; the figures above are then those of its longest
    rate: float | None = None  # requests a second, as asked for
    stream: Stream | None = None
