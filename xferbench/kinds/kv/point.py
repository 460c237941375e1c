"""The point of `xferbench kv`."""

from xferbench.results.model import SweepPoint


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
    total_bytes: int = 0  # of one transfer
    ms_per_request: float | None = None
    one_piece_gb_s: float | None = None  # `total_bytes` as a single block, through the same backend
    one_piece_path: str | None = None
