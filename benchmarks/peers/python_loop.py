"""The timing loop of the peers that are Python libraries."""

import itertools
import statistics
import time
from collections.abc import Callable

from benchmarks.shapes import SECONDS_PER_TURN, Figures, Shape

_LATENCY_SAMPLES = 200


def time_transfers(transfer: Callable[[int], object], shape: Shape) -> Figures:
    """`transfer(slot)` returns once the bytes are there."""
    slots, count = itertools.cycle(range(shape.slots)), 1
    transfer(next(slots))
    while True:
        started_s = time.perf_counter()
        for slot in itertools.islice(slots, count):
            transfer(slot)
        if (elapsed_s := time.perf_counter() - started_s) >= SECONDS_PER_TURN * 0.7 and count > 1:
            break
        count *= 2
    samples_us = []
    for slot in itertools.islice(slots, min(count, _LATENCY_SAMPLES)):
        started_s = time.perf_counter()
        transfer(slot)
        samples_us.append((time.perf_counter() - started_s) * 1e6)
    return {
        "gb_s": count * shape.block_bytes * shape.batch / elapsed_s / 1e9,
        "latency_us": statistics.median(samples_us),
    }
