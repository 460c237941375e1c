"""The point of `xferbench kv`."""

from xferbench.results.model import Stream, SweepPoint


class KvPoint(SweepPoint, kw_only=True):
    """Holds one measurement of `xferbench kv`, in which a transfer is the KV cache of `requests` prompts."""

    model: str
    tokens: int
    requests: int = 1
    page_size: int  # in tokens
    chunk_tokens: int | None = None  # set if one side holds chunks in place of pages
    tp: int = 1
    pp: int = 1
    kv_dtype: str
    access_pattern: str | None = None  # set when the shape follows kvbench's formulas
    prefill_tp: int | None = None  # this and the next two are set when every rank's transfers are measured
    decode_tp: int | None = None
    kv_layout: str | None = None
    total_bytes: int = 0  # what one decode rank receives in one transfer
    request_bytes: int | None = None  # what all decode ranks together receive for one request
    ms_per_request: float | None = None
    request_latency_ms: float | None = None  # from posting a transfer until all of it has arrived
    request_prepare_ms: float | None = None  # the busiest rank's time to build one transfer's descriptors
    new_request_ms: float | None = None  # from a new page table until all has arrived: preparing and latency
    one_piece_gb_s: float | None = None  # the bandwidth of `total_bytes` as a single block, on the same backend
    one_piece_path: str | None = None
    arrivals: str | None = None  # names a stream's source; the fields above then describe its longest request
    rate: float | None = None  # requests a second, as asked for
    max_p99_ms: float | None = None  # the bound on the stream's p99; without `rate`, the rate was searched for
    stream: Stream | None = None
