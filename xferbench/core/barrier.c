/* A barrier in shared memory for the ranks of one host. It stamps each release, so all ranks read the same times. */
#include <limits.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "xferbench.h"

/* Starts as zeros. */
typedef struct {
    _Alignas(128) _Atomic uint32_t arrived;
    _Alignas(128) _Atomic uint32_t turn;
    _Atomic uint32_t sleepers;
    uint64_t released_ns;
} xb_barrier;

/* One rank's own state. */
typedef struct {
    xb_barrier *shared;
    uint64_t spin_ns, sleep_ns;
    uint32_t ranks, turn, has_arrived;
} xb_barrier_seat;

static void release(xb_barrier *barrier)
{
    barrier->arrived = 0;
    barrier->released_ns = xb_now_ns();
    barrier->turn++;
    if (barrier->sleepers)
        syscall(SYS_futex, &barrier->turn, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

static void await_release(const xb_barrier_seat *seat)
{
    xb_barrier *barrier = seat->shared;
    const uint64_t spin_end_ns = xb_now_ns() + seat->spin_ns;
    for (uint32_t spins = 0; spins % 256 || xb_now_ns() < spin_end_ns; xb_relax(&spins))
        if (barrier->turn != seat->turn)
            return;
    const struct timespec limit = {.tv_nsec = (long)seat->sleep_ns};
    barrier->sleepers++;
    syscall(SYS_futex, &barrier->turn, FUTEX_WAIT, seat->turn, &limit, NULL, 0);
    barrier->sleepers--;
}

/* The time at which the last rank arrived, or 0 if one is still missing: then call again. */
XB_EXPORT uint64_t xb_barrier_wait(xb_barrier_seat *seat)
{
    xb_barrier *barrier = seat->shared;
    if (!seat->has_arrived && ++barrier->arrived == seat->ranks)
        release(barrier);
    else
        await_release(seat);
    seat->has_arrived = barrier->turn == seat->turn;
    if (seat->has_arrived)
        return 0;
    seat->turn++;
    return barrier->released_ns;
}
