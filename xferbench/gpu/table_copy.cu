// Moves every block of a descriptor table in one launch. Each warp takes one piece of one block.

constexpr unsigned PIECE_BYTES = 2048;  // core/gpu_copy.c agrees

// Needs `to` and `from` to be equally misaligned for Word.
template <typename Word>
__device__ __forceinline__ void copy_piece(char *to, const char *from, unsigned size_bytes, unsigned lane)
{
    unsigned head = min((unsigned)(-(u64)to % sizeof(Word)), size_bytes);
    unsigned words = (size_bytes - head) / sizeof(Word), tail = head + words * sizeof(Word);
    if (lane < head)
        to[lane] = from[lane];
    for (unsigned i = lane; i < words; i += 32)
        ((Word *)(to + head))[i] = ((const Word *)(from + head))[i];
    if (tail + lane < size_bytes)
        to[tail + lane] = from[tail + lane];
}

// Null tables mean one block, at `to` and `from`.
extern "C" __global__ void __launch_bounds__(128)
table_copy(char *to, const char *from, const u64 *__restrict__ to_table, const u64 *__restrict__ from_table,
           u64 block_bytes, u64 pieces_per_block, u64 pieces)
{
    u64 piece = (u64)blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
    unsigned lane = threadIdx.x % 32;
    if (piece >= pieces)
        return;
    if (to_table) {
        u64 block = piece / pieces_per_block;
        piece -= block * pieces_per_block;
        to += to_table[block];
        from += from_table[block];
    }
    to += piece * PIECE_BYTES;
    from += piece * PIECE_BYTES;
    unsigned size_bytes = (unsigned)min(block_bytes - piece * PIECE_BYTES, (u64)PIECE_BYTES);

    if (size_bytes == PIECE_BYTES && ((u64)to | (u64)from) % 16 == 0) {
        // All loads go out before the first store, which is what keeps a PCIe link full. Marking both as
        // streaming gains 2 to 4% in VRAM, while marking only one gains nothing.
        uint4 held[PIECE_BYTES / 512];
#pragma unroll
        for (unsigned i = 0; i < PIECE_BYTES / 512; i++)
            held[i] = __ldcs((const uint4 *)from + i * 32 + lane);
#pragma unroll
        for (unsigned i = 0; i < PIECE_BYTES / 512; i++)
            __stcs((uint4 *)to + i * 32 + lane, held[i]);
    } else if (((u64)to ^ (u64)from) % 16 == 0) {
        copy_piece<uint4>(to, from, size_bytes, lane);
    } else if (((u64)to ^ (u64)from) % 4 == 0) {
        copy_piece<unsigned>(to, from, size_bytes, lane);
    } else {
        copy_piece<char>(to, from, size_bytes, lane);
    }
}
