"""What a contender is asked to move, and what it answers."""

from collections.abc import Callable, Generator
from typing import NamedTuple

from xferbench.units import MIB, format_size

SECONDS_PER_TURN = 0.05


class Shape(NamedTuple):
    block_bytes: int
    batch: int = 1
    cache: str = "hot"
    source: str = "dram"
    destination: str = "dram"
    layout: str = "contiguous"

    @property
    def pool_bytes(self) -> int:
        """What a cold run rotates through on each side, for every contender."""
        return max((256 if "vram" in (self.source, self.destination) else 128) * MIB, self.span_bytes)

    @property
    def span_bytes(self) -> int:
        return self.block_bytes * self.batch * (1 if self.layout == "contiguous" else 2)

    @property
    def slots(self) -> int:
        return self.pool_bytes // self.span_bytes if self.cache == "cold" else 1

    def __str__(self) -> str:
        size = format_size(self.block_bytes) + (f" x {self.batch} {self.layout}" if self.batch > 1 else "")
        route = f", {self.source.upper()} to {self.destination.upper()}" if "vram" in self[3:5] else ""
        return f"{size}{route}, {self.cache}"


Figures = dict[str, float]
"""Such as `gb_s` and `latency_us`."""

Turns = Generator[Figures, None, None]
"""Measures the same shape once more for each item that is taken. Closing it ends the contender's processes."""

Contender = Callable[[Shape], Turns]
