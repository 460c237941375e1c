/* CPU copy engines between two sets of blocks that this process can address. */
#include <stdatomic.h>
#include <string.h>

#include "xferbench.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define LINE_BYTES 64

typedef struct {
    xb_blocks source, destination;
} xb_copy;

XB_EXPORT int xb_copy_memcpy(void *context, uint64_t slot)
{
    const xb_copy *copy = context;
    for (uint64_t i = 0; i < copy->source.batch; i++)
        memcpy(xb_block(&copy->destination, slot, i), xb_block(&copy->source, slot, i), copy->source.block_bytes);
    return XB_DONE;
}

/* Copies a batch of one block, which is so quick that the overhead of a loop would show in its time. */
XB_EXPORT int xb_copy_memcpy_single(void *context, uint64_t slot)
{
    const xb_copy *copy = context;
    memcpy(xb_block(&copy->destination, slot, 0), xb_block(&copy->source, slot, 0), copy->source.block_bytes);
    return XB_DONE;
}

#define INLINE static inline __attribute__((always_inline))
#define STREAMS 4
#define STREAM_STEP_BYTES 256
#define PREFETCH_BYTES 1024

/* How the loads are issued. One core's rate is bound by its outstanding misses, and CPUs differ in what raises them. */
enum order {
    IN_ORDER,
    INTERLEAVED, /* the block's quarters in turns, which gives the hardware's prefetcher four streams */
    PREFETCHED,  /* with a software prefetch, which also reaches into the batch's next block */
};

typedef void line_copy(char *to, const char *from);

/* Copies whole cache lines with non-temporal stores, and the unaligned ends with ordinary stores. */
INLINE void stream_block(char *to, const char *from, size_t left, const char *next, enum order order, line_copy *line)
{
    size_t head = -(uintptr_t)to % LINE_BYTES;
    if (head && head < left) {
        memcpy(to, from, head);
        to += head, from += head, left -= head;
    }
    if (order == INTERLEAVED) {
        size_t part = left / (STREAMS * STREAM_STEP_BYTES) * STREAM_STEP_BYTES;
        for (size_t step = 0; step < part; step += STREAM_STEP_BYTES)
            for (size_t stream = 0, start = step; stream < STREAMS; stream++, start += part)
                for (size_t at = 0; at < STREAM_STEP_BYTES; at += LINE_BYTES)
                    line(to + start + at, from + start + at);
        to += STREAMS * part, from += STREAMS * part, left -= STREAMS * part;
    }
    size_t ahead = left < PREFETCH_BYTES ? left : PREFETCH_BYTES;
    for (; left >= LINE_BYTES; to += LINE_BYTES, from += LINE_BYTES, left -= LINE_BYTES) {
        if (order == PREFETCHED && (left > ahead || next))
            __builtin_prefetch(left > ahead ? from + ahead : next + (ahead - left), 0, 0);
        line(to, from);
    }
    if (left)
        memcpy(to, from, left);
}

INLINE void stream_slot(const xb_copy *copy, uint64_t slot, enum order order, line_copy *line)
{
    for (uint64_t i = 0, batch = copy->source.batch; i < batch; i++)
        stream_block(xb_block(&copy->destination, slot, i), xb_block(&copy->source, slot, i), copy->source.block_bytes,
                     i + 1 < batch ? xb_block(&copy->source, slot, i + 1) : NULL, order, line);
}

#define ENGINE(name, attributes, order, line, fence)            \
    attributes XB_EXPORT int name(void *context, uint64_t slot) \
    {                                                           \
        stream_slot(context, slot, order, line);                \
        fence;                                                  \
        return XB_DONE;                                         \
    }

/* `statement` copies one cache line at `from` to `to`. */
#define ENGINES(flavour, attributes, statement, fence)                                       \
    attributes static inline void line_##flavour(char *to, const char *from) { statement; } \
    ENGINE(xb_copy_nt_##flavour, attributes, IN_ORDER, line_##flavour, fence)                \
    ENGINE(xb_copy_nt_x4_##flavour, attributes, INTERLEAVED, line_##flavour, fence)          \
    ENGINE(xb_copy_nt_prefetch_##flavour, attributes, PREFETCHED, line_##flavour, fence)

#if defined(__x86_64__)

#define STREAM_128(at) _mm_stream_si128((__m128i *)(to + at), _mm_loadu_si128((const __m128i *)(from + at)))
#define STREAM_256(at) _mm256_stream_si256((__m256i *)(to + at), _mm256_loadu_si256((const __m256i *)(from + at)))

ENGINES(sse2, , (STREAM_128(0), STREAM_128(16), STREAM_128(32), STREAM_128(48)), _mm_sfence())
ENGINES(avx2, __attribute__((target("avx2"))), (STREAM_256(0), STREAM_256(32)), _mm_sfence())
ENGINES(avx512, __attribute__((target("avx512f"))), _mm512_stream_si512((void *)to, _mm512_loadu_si512(from)),
        _mm_sfence())
#define FLAVOUR (__builtin_cpu_supports("avx512f") ? "avx512" : __builtin_cpu_supports("avx2") ? "avx2" : "sse2")

#elif defined(__aarch64__)

ENGINES(stnp, ,
        __asm__ volatile("ldp q0, q1, [%1]; ldp q2, q3, [%1, #32]; stnp q0, q1, [%0]; stnp q2, q3, [%0, #32]"
                         : : "r"(to), "r"(from) : "v0", "v1", "v2", "v3", "memory"),
        atomic_thread_fence(memory_order_seq_cst))
#define FLAVOUR "stnp"

#else
#define FLAVOUR ""
#endif

XB_EXPORT const char *xb_copy_nt_flavour(void)
{
    return FLAVOUR;
}
