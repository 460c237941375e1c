"""Chooses the sizes of the tiles that the product is computed in."""

from dataclasses import dataclass

from xferbench.errors import UsageError
from xferbench.kinds.gemm_scatter.options import GemmScatter
from xferbench.units import KIB, format_size

_MAX_STAGES = 4
_EPILOGUE_BYTES = 32 * KIB  # shared memory in which a finished tile is rearranged for wide stores
_LARGE_SHARED_BYTES = 160 * KIB


@dataclass(frozen=True)
class Tiling:
    blk_m: int
    blk_n: int
    blk_k: int
    gsize_m: int
    gemm_sms: int
    num_stages: int
    num_warps: int


def gpu_tiling(options: GemmScatter, item_bytes: int, multiprocessors: int, shared_bytes: int) -> Tiling:
    """Returns the tiling that the options ask for, with defaults that fit in `shared_bytes` of shared memory."""
    is_wide = item_bytes == 2 and shared_bytes >= _LARGE_SHARED_BYTES
    blk_m, blk_n = options.blk_m or 128, options.blk_n or (256 if is_wide else 128)
    blk_k = options.blk_k or 128 // item_bytes
    stage_bytes = (blk_m + blk_n) * blk_k * item_bytes
    stages = options.num_stages or max(1, min(_MAX_STAGES, (shared_bytes - _EPILOGUE_BYTES) // stage_bytes))
    if stages * stage_bytes > shared_bytes:
        raise UsageError(
            f"{blk_m} x {blk_n} x {blk_k} tiles in {stages} stages need {format_size(stages * stage_bytes)} of shared "
            f"memory, and the GPU has {format_size(shared_bytes)}; lower --blk-m, --blk-n, --blk-k or --num-stages"
        )
    warps = options.num_warps or (8 if blk_m * blk_n >= 128 * 128 else 4)
    return Tiling(blk_m, blk_n, blk_k, options.gsize_m or 8, options.gemm_sms or multiprocessors, stages, warps)
