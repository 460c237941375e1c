"""Turns an area into block offsets. Both sides compute the same offsets from the area's seed."""

import numpy as np

from xferbench.core import pattern
from xferbench.core.transfer import Blocks, Offsets
from xferbench.memory.region import GUARD_BYTES
from xferbench.sweep.area import Area, Cut, Window


def blocks_of(area: Area, role: str) -> Blocks:
    """Returns the offsets of the area's blocks, with those on `role`'s side as local and the others as remote."""
    near, far = area.cuts or (Cut(area.block_bytes, 0, 1),) * 2
    initiator = _offsets(area, near, area.chunk_pages[0], seed=2 * area.seed)
    is_mirrored = area.layout != "scattered" and near == far
    target = initiator if is_mirrored else _offsets(area, far, area.chunk_pages[1], seed=2 * area.seed + 1)
    local, remote = (initiator, target) if role == "initiator" else (target, initiator)
    return Blocks(area.block_bytes, local, remote, area.layers, area.pieces)


def _offsets(area: Area, cut: Cut, chunk_pages: int, seed: int) -> Offsets:
    if chunk_pages:
        return _chunk_offsets(area, chunk_pages, seed)
    start, step_bytes = np.uint64(area.offset + GUARD_BYTES + cut.offset), area.step_of(cut.page_bytes)
    if area.layout == "scattered":
        layer_positions = area.positions(pages_each=1)
        firsts = start + _shuffled(layer_positions, area.slots * area.table_pages, seed) * np.uint64(step_bytes)
        firsts = _repeated(firsts, area.layers, layer_positions * step_bytes)
    else:
        slot_starts = start + np.arange(area.slots, dtype=np.uint64) * np.uint64(area.slot_bytes)
        firsts = _repeated(slot_starts, area.pages, step_bytes)
    return _repeated(firsts, cut.pieces, cut.row_bytes).reshape(area.slots, area.batch)


def _chunk_offsets(area: Area, chunk_pages: int, seed: int) -> Offsets:
    """Returns offsets that fill scattered chunks without gaps. A transfer's last chunk may be partly empty."""
    chunk_blocks, chunks = chunk_pages * area.layers * area.pieces, -(-area.table_pages // chunk_pages)
    positions = _shuffled(area.positions(chunk_pages), area.slots * chunks, seed)
    starts = np.uint64(area.offset + GUARD_BYTES) + positions * np.uint64(chunk_blocks * area.block_bytes)
    offsets = _repeated(starts, min(chunk_blocks, area.batch), area.block_bytes)
    return offsets.reshape(area.slots, -1)[:, : area.batch].copy()


def _shuffled(positions: int, count: int, seed: int) -> Offsets:
    return pattern.permutation(positions, seed % (1 << 64))[:count]


def _repeated(offsets: Offsets, count: int, stride_bytes: int) -> Offsets:
    """Replaces each offset with `count` offsets that start at it and lie `stride_bytes` apart."""
    return offsets[..., None] + np.arange(count, dtype=np.uint64) * np.uint64(stride_bytes) if count > 1 else offsets


def extents(area: Area, window: Window) -> list[tuple[int, int]]:
    """Returns the offset and size of each byte range that the window's transfers write, widened by the guards."""
    if area.layout == "scattered":
        return [(area.offset, area.end - area.offset)]
    return [
        (area.offset + slots.start * area.slot_bytes, len(slots) * area.slot_bytes + 2 * GUARD_BYTES)
        for slots in window.slot_ranges(area.slots)
    ]
