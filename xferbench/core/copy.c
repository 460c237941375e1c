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

/* A batch of one is common and short enough for the loop above to show. */
XB_EXPORT int xb_copy_memcpy_single(void *context, uint64_t slot)
{
    const xb_copy *copy = context;
    memcpy(xb_block(&copy->destination, slot, 0), xb_block(&copy->source, slot, 0), copy->source.block_bytes);
    return XB_DONE;
}

/* Streams the whole cache lines of each block past the cache; the ragged ends take ordinary stores. */
#define STREAMING_ENGINE(name, attributes, stream_line, fence)                                  \
    attributes XB_EXPORT int name(void *context, uint64_t slot)                                 \
    {                                                                                           \
        const xb_copy *copy = context;                                                          \
        for (uint64_t i = 0; i < copy->source.batch; i++) {                                     \
            char *to = xb_block(&copy->destination, slot, i);                                   \
            const char *from = xb_block(&copy->source, slot, i);                                \
            size_t left = copy->source.block_bytes, head = -(uintptr_t)to % LINE_BYTES;         \
            if (head && head < left) {                                                          \
                memcpy(to, from, head);                                                         \
                to += head, from += head, left -= head;                                         \
            }                                                                                   \
            for (; left >= LINE_BYTES; to += LINE_BYTES, from += LINE_BYTES, left -= LINE_BYTES) \
                stream_line;                                                                    \
            if (left)                                                                           \
                memcpy(to, from, left);                                                         \
        }                                                                                       \
        fence;                                                                                  \
        return XB_DONE;                                                                         \
    }

#if defined(__x86_64__)

#define STREAM_128(at) _mm_stream_si128((__m128i *)(to + at), _mm_loadu_si128((const __m128i *)(from + at)))
#define STREAM_256(at) _mm256_stream_si256((__m256i *)(to + at), _mm256_loadu_si256((const __m256i *)(from + at)))

STREAMING_ENGINE(xb_copy_nt_sse2, , (STREAM_128(0), STREAM_128(16), STREAM_128(32), STREAM_128(48)), _mm_sfence())
STREAMING_ENGINE(xb_copy_nt_avx2, __attribute__((target("avx2"))), (STREAM_256(0), STREAM_256(32)), _mm_sfence())
STREAMING_ENGINE(xb_copy_nt_avx512, __attribute__((target("avx512f"))),
                 _mm512_stream_si512((void *)to, _mm512_loadu_si512(from)), _mm_sfence())

XB_EXPORT const char *xb_copy_nt_flavour(void)
{
    return __builtin_cpu_supports("avx512f") ? "avx512" : __builtin_cpu_supports("avx2") ? "avx2" : "sse2";
}

#elif defined(__aarch64__)

STREAMING_ENGINE(xb_copy_nt_stnp, ,
                 __asm__ volatile("ldp q0, q1, [%1]; ldp q2, q3, [%1, #32]; stnp q0, q1, [%0]; stnp q2, q3, [%0, #32]"
                                  : : "r"(to), "r"(from) : "v0", "v1", "v2", "v3", "memory"),
                 atomic_thread_fence(memory_order_seq_cst))

XB_EXPORT const char *xb_copy_nt_flavour(void)
{
    return "stnp";
}

#else

XB_EXPORT const char *xb_copy_nt_flavour(void)
{
    return "";
}

#endif
