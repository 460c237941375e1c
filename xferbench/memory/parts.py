"""Splits untimed work on a large DRAM range among a few threads, because one core cannot saturate the memory."""

import os
from collections.abc import Callable
from typing import TypeVar

from xferbench.threads import run_concurrently
from xferbench.units import MIB, round_up

T = TypeVar("T")

_MIN_PART_BYTES = 8 * MIB  # smaller ranges stay on the calling core, whose cache a hot point relies on
_MAX_THREADS = 8
_PAGE_BYTES = 4096


def in_parts(work: Callable[[int, int], T], offset: int, size_bytes: int) -> list[T]:
    """Splits the range, calls `work(offset, size_bytes)` on the parts in parallel, and returns the results in order."""
    count = min(size_bytes // _MIN_PART_BYTES, _MAX_THREADS, len(os.sched_getaffinity(0)))
    if count < 2:
        return [work(offset, size_bytes)]
    starts = range(offset, offset + size_bytes, round_up(-(-size_bytes // count), _PAGE_BYTES))
    return run_concurrently(
        lambda index: work(starts[index], min(starts.step, starts.stop - starts[index])), len(starts)
    )
