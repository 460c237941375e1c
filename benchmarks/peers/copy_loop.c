/* The CPU's limit: a plain copy loop on private huge pages.
 * Usage: copy_loop SECONDS BLOCK_BYTES SLOTS. Prints the better of memcpy and non-temporal stores as JSON, and measures
 * again for each line of input. */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

static double now_s(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static char *allocate(size_t size, int byte)
{
    char *memory = aligned_alloc(2 << 20, size);
    madvise(memory, size, MADV_HUGEPAGE);
    return memset(memory, byte, size);
}

static inline void stream(char *to, const char *from, size_t size)
{
#if defined(__AVX512F__)
    for (size_t at = 0; at < size; at += 64)
        _mm512_stream_si512((void *)(to + at), _mm512_load_si512(from + at));
    _mm_sfence();
#elif defined(__AVX2__)
    for (size_t at = 0; at < size; at += 64) {
        _mm256_stream_si256((__m256i *)(to + at), _mm256_load_si256((const __m256i *)(from + at)));
        _mm256_stream_si256((__m256i *)(to + at + 32), _mm256_load_si256((const __m256i *)(from + at + 32)));
    }
    _mm_sfence();
#else
    memcpy(to, from, size);
#endif
}

static double rate_gb_s(char *to, const char *from, size_t size, size_t slots, int streaming, double seconds)
{
    static size_t offset;
    size_t per_clock_read = (4 << 20) / size + 1, copies = 0;
    double started_s = now_s(), elapsed_s;
    offset = offset / size % slots * size;
    do {
        size_t at = offset;
        for (size_t i = 0; i < per_clock_read; i++) {
            if (streaming)
                stream(to + at, from + at, size);
            else
                memcpy(to + at, from + at, size);
            __asm__ volatile("" ::: "memory");
            at = at + size == slots * size ? 0 : at + size;
        }
        offset = at, copies += per_clock_read;
    } while ((elapsed_s = now_s() - started_s) < seconds);
    return copies * size / elapsed_s / 1e9;
}

int main(int count, char **arguments)
{
    if (count != 4)
        return 2;
    const double seconds = atof(arguments[1]);
    size_t size = atol(arguments[2]), slots = atol(arguments[3]), most = 2 << 20;
    while (most < size * slots)
        most *= 2;
    char *from = allocate(most, 1), *to = allocate(most, 2);
    do {
        double best = 0;
        for (int streaming = 0; streaming < 2; streaming++) {
            rate_gb_s(to, from, size, slots, streaming, seconds / 5);
            double rate = rate_gb_s(to, from, size, slots, streaming, seconds);
            best = rate > best ? rate : best;
        }
        printf("{\"gb_s\": %f}\n", best);
    } while (fflush(stdout) == 0 && getchar() != EOF);
}
