"""Turns an area into block offsets. Both sides get the same ones from the seed."""

import numpy as np

from xferbench.core import pattern
from xferbench.core.transfer import Blocks, Offsets
from xferbench.sweep.area import GUARD_BYTES, Area, Window


def blocks_of(area: Area, role: str) -> Blocks:
    """The area as `role` sees it."""
    initiator = _offsets(area, seed=2 * area.seed)
    target = _offsets(area, seed=2 * area.seed + 1) if area.layout == "scattered" else initiator
    return Blocks(area.block_bytes, *((initiator, target) if role == "initiator" else (target, initiator)))


def _offsets(area: Area, seed: int) -> Offsets:
    start, step = np.uint64(area.offset + GUARD_BYTES), np.uint64(area.step_bytes)
    if area.layout == "scattered":
        cells = pattern.permutation(area.cells, seed % (1 << 64))[: area.descriptors]
        return (start + cells * step).reshape(area.slots, area.batch)
    slot_starts = start + np.arange(area.slots, dtype=np.uint64) * np.uint64(area.slot_bytes)
    offsets: Offsets = slot_starts[:, None] + np.arange(area.batch, dtype=np.uint64) * step
    return offsets


def extents(area: Area, window: Window) -> list[tuple[int, int]]:
    """The offset and size of each stretch that the window's transfers write, with a guard's width around it."""
    if area.layout == "scattered":
        return [(area.offset, area.end - area.offset)]
    return [
        (area.offset + slots.start * area.slot_bytes, len(slots) * area.slot_bytes + 2 * GUARD_BYTES)
        for slots in window.slot_ranges(area.slots)
    ]
