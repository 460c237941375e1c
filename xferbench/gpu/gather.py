"""The gather engine packs blocks into VRAM buffers with a brief kernel, and lets copy engines cross the link."""

import ctypes
from ctypes import c_uint64, c_void_p

import numpy as np
from numpy.typing import NDArray

from xferbench.core.transfer import NativeTransfer, Offsets
from xferbench.errors import Unavailable
from xferbench.gpu import compiler, driver
from xferbench.gpu.transfer_builder import GpuCopy, GpuTransferBuilder
from xferbench.units import KIB, MIB, format_size, round_up

ENGINES = ("gather", "gather-held")

_BUFFERS = 4
# A kernel may have to wait for a GEMM to end, so the other buffers must keep the link busy for milliseconds.
_MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES = 8 * MIB, 192 * MIB
# On reserved SMs a kernel starts at once but is slow. Chunks are small, since the link idles during one
# kernel of each transfer: an offload's first, or a reload's last.
_HELD_SMS, _HELD_CHUNK_BYTES = 2, 10 * MIB
_MAX_CHUNK_BLOCKS = 1 << 16
_MIN_TRIAL_RUN_BYTES = 128 * KIB


class _GatherState(ctypes.Structure):
    _fields_ = (
        ("copy", GpuCopy),
        *((name, c_uint64) for name in ("is_outward", "has_batch_copy", "chunk_blocks", "chunks_posted")),
        *((name, c_void_p * _BUFFERS) for name in ("buffers", "streams", "filled", "emptied")),
        *((name, c_void_p) for name in ("link_stream", "tables_sent", "holder", "holder_stream", "launches")),
        ("held_sms", c_uint64),
    )


def _has_blocks_to_gather(block_bytes: int, batch: int) -> bool:
    """Returns whether a transfer has several small blocks. A single block or large ones are copied directly."""
    return batch > 1 and block_bytes < _MIN_CHUNK_BYTES


def _run_starts(far_offsets: Offsets, block_bytes: int) -> NDArray[np.intp]:
    """Returns where the first slot's runs of neighbours begin, after the first run. Each run needs one copy.

    Blocks keep the transfer's order. Sorting them would find more neighbours the fuller the pool is.
    """
    return np.flatnonzero(np.diff(far_offsets[0]) != block_bytes) + 1


def is_worth_a_trial(far_offsets: Offsets, block_bytes: int) -> bool:
    batch = far_offsets.shape[1]
    run_bytes = batch * block_bytes / (1 + len(_run_starts(far_offsets, block_bytes)))
    return _has_blocks_to_gather(block_bytes, batch) and run_bytes >= max(_MIN_TRIAL_RUN_BYTES, 2 * block_bytes)


def set_up(builder: GpuTransferBuilder, is_held: bool = False) -> NativeTransfer:
    """Prepares a gather transfer. With `is_held`, a few SMs stay reserved while transfers follow each other closely."""
    device, cleanup = builder.device, builder.cleanup
    block_bytes, batch = builder.copy.source.block_bytes, builder.copy.source.batch
    if not _has_blocks_to_gather(block_bytes, batch):
        return builder.transfer("copy, with nothing to gather", "xb_gpu_post_copy")
    is_outward = builder.far_end != "source"
    starts = _run_starts(builder.destination_offsets if is_outward else builder.source_offsets, block_bytes)
    builder.use_table_copy()
    builder.holds_sms = "briefly" if builder.far_end and not is_held else "throughout"
    most_bytes = _HELD_CHUNK_BYTES if is_held else _MAX_CHUNK_BYTES
    chunk_bytes = min(max(block_bytes * batch // _BUFFERS, _MIN_CHUNK_BYTES), most_bytes)
    chunk_blocks = min(chunk_bytes // block_bytes, batch, _MAX_CHUNK_BLOCKS)
    run_blocks = int(np.diff(starts, prepend=0).min(initial=batch))
    if run_blocks <= chunk_blocks:  # a buffer then holds whole runs, such as the chunks of --chunk-tokens
        chunk_blocks -= chunk_blocks % run_blocks
    copies = 1 + len(np.union1d(starts, np.arange(chunk_blocks, batch, chunk_blocks)))
    builder.merged_blocks = batch - copies
    builder.make_batch_rows(chunk_blocks)
    state = _GatherState(builder.copy, is_outward, driver.has_batch_copy(), chunk_blocks)
    state.link_stream = builder.copy.stream if is_outward else device.create_stream(cleanup)
    state.tables_sent = device.create_event(cleanup)
    buffer_bytes = round_up(chunk_blocks * block_bytes, 4 * KIB)
    if _BUFFERS * buffer_bytes > device.free_bytes():
        raise Unavailable(f"gather needs {format_size(_BUFFERS * buffer_bytes)} more of VRAM", "use --engine kernel")
    staging = device.allocate(_BUFFERS * buffer_bytes, cleanup)
    for index in range(_BUFFERS):
        state.buffers[index] = staging + index * buffer_bytes
        state.filled[index], state.emptied[index] = device.create_event(cleanup), device.create_event(cleanup)
        state.streams[index] = state.streams[0] if index and is_held else device.create_stream(cleanup)
    if is_held:
        state.holder, state.held_sms = compiler.load(device, "table_copy.cu", "hold_sms"), min(_HELD_SMS, builder.sms)
        state.launches = builder.zeroed_pinned(8)
        state.holder_stream = device.create_stream(cleanup)  # made last, so its kernel ends before `launches` is freed
    run = format_size(batch * block_bytes // copies, exact=False)
    return builder.transfer(f"{ENGINES[is_held]}, copies of {run}", "xb_gpu_post_gather", state=state)
