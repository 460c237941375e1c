"""What the views of the multi-rank workloads share."""

from typing import Any

from xferbench.present.text import MISSING, format_number
from xferbench.present.view import Column, Option
from xferbench.results.model import Latency

OWN_GPU_REMEDY = "use no more --ranks than there are GPUs"

METHOD: Option[Any] = Option("method", lambda p: p.method, always_column=True)
DEVICE: Option[Any] = Option("device", lambda p: p.device)
RANKS: Option[Any] = Option("ranks", lambda p: str(p.ranks), "ranks {}", number=lambda p: p.ranks)

LAST_COLUMNS: tuple[Column[Any], ...] = (
    Column("vs torch", lambda p: MISSING if p.speedup is None else f"{p.speedup:.2f}x"),
    Column("barrier us", lambda p: format_number(p.barrier_us)),
    Column("verified", lambda p: "yes" if p.verified else "no", left=True),
    Column("path", lambda p: p.path or MISSING, left=True),
)


def spread_of(latency: Latency | None) -> float | None:
    """Returns the relative gap between mean and median, which stands in for the spread, as ranks time no windows."""
    return abs(latency.mean / latency.p50 - 1) if latency and latency.p50 else None
