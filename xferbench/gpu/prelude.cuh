// Goes before every kernel, and hides where NVRTC and hiprtc differ.
typedef unsigned long long u64;

#ifdef __HIPCC_RTC__
#if defined(__gfx908__) || defined(__gfx90a__)
constexpr u64 CLOCK_TICK_NS = 40;
#else
constexpr u64 CLOCK_TICK_NS = 10;
#endif
__device__ __forceinline__ u64 clock_ns() { return wall_clock64() * CLOCK_TICK_NS; }
#define __ldcs(from) (*(from))
#define __stcs(to, value) (*(to) = (value))
#else
__device__ __forceinline__ u64 clock_ns()
{
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}
#endif
