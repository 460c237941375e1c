// How every copy kernel moves bytes: a crew of threads takes one piece of one block at a time.
// A crew need not be a warp, as its threads never talk to each other. core/gpu_copy.h agrees on both sizes.
constexpr unsigned PIECE_BYTES = 2048, CREW = 32;

// A kernel that outlives a transfer must read its source anew, or a cache would stand in for the link.
template <bool ANEW, typename Word>
__device__ __forceinline__ Word load(const Word *from)
{
#ifdef __CUDA_ARCH__
    if (ANEW)
        return __ldcv(from);
#endif
    return __ldcs(from);
}

// Needs `to` and `from` to be equally misaligned for Word.
template <bool ANEW, typename Word>
__device__ __forceinline__ void copy_words(char *to, const char *from, unsigned size_bytes, unsigned lane)
{
    unsigned head = min((unsigned)(-(u64)to % sizeof(Word)), size_bytes);
    unsigned words = (size_bytes - head) / sizeof(Word), tail = head + words * sizeof(Word);
    if (lane < head)
        to[lane] = load<ANEW>(from + lane);
    for (unsigned i = lane; i < words; i += CREW)
        ((Word *)(to + head))[i] = load<ANEW>((const Word *)(from + head) + i);
    if (tail + lane < size_bytes)
        to[tail + lane] = load<ANEW>(from + tail + lane);
}

// One transfer. A side without a table has its blocks back to back.
struct Pieces {
    char *to;
    const char *from;
    const u64 *to_table, *from_table;
    u64 block_bytes, per_block, count;

    template <bool ANEW>
    __device__ __forceinline__ void copy(u64 piece) const
    {
        u64 block = count == per_block ? 0 : piece / per_block, offset = (piece - block * per_block) * PIECE_BYTES;
        char *target = to + (to_table ? to_table[block] : block * block_bytes) + offset;
        const char *source = from + (from_table ? from_table[block] : block * block_bytes) + offset;
        unsigned size_bytes = (unsigned)min(block_bytes - offset, (u64)PIECE_BYTES), lane = threadIdx.x % CREW;

        if (size_bytes == PIECE_BYTES && ((u64)target | (u64)source) % 16 == 0) {
            // All loads go out before the first store, which is what keeps a PCIe link full. Marking both as
            // streaming gains 2 to 4% in VRAM, while marking only one gains nothing.
            uint4 held[PIECE_BYTES / CREW / 16];
#pragma unroll
            for (unsigned i = 0; i < PIECE_BYTES / CREW / 16; i++)
                held[i] = load<ANEW>((const uint4 *)source + i * CREW + lane);
#pragma unroll
            for (unsigned i = 0; i < PIECE_BYTES / CREW / 16; i++)
                __stcs((uint4 *)target + i * CREW + lane, held[i]);
        } else if (((u64)target ^ (u64)source) % 16 == 0) {
            copy_words<ANEW, uint4>(target, source, size_bytes, lane);
        } else if (((u64)target ^ (u64)source) % 4 == 0) {
            copy_words<ANEW, unsigned>(target, source, size_bytes, lane);
        } else {
            copy_words<ANEW, char>(target, source, size_bytes, lane);
        }
    }

    // The part of this thread block, which is number `member` of `members` that share the transfer.
    template <bool ANEW>
    __device__ __forceinline__ void copy_share(unsigned member, unsigned members) const
    {
#ifdef __HIPCC_RTC__
        if (ANEW)  // drops what the caches hold of others' memory
            __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "");
#endif
        u64 crews = blockDim.x / CREW;
        for (u64 piece = member * crews + threadIdx.x / CREW; piece < count; piece += members * crews)
            copy<ANEW>(piece);
    }
};
