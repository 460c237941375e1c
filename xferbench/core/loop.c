/* The one timed loop and the one clock. */
#include <sched.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>

#include "xferbench.h"

#define WAKE_NS 2000000u /* a sleep ends this long before its time, as the scheduler may be late */
#define NAP_NS 20000000u

/* Shared by the threads of one burst. */
typedef struct {
    atomic_int stop;
    atomic_int absent; /* threads that have not reached the start line; below 0, minus the rounds that they have ended */
    int threads;
    _Atomic uint64_t opened_ns; /* when the first thread left the start line */
} xb_gate;

typedef struct {
    xb_transfer transfer;
    /* Given: a GPU issues the transfers, and times each by its own clock if `total_ns` is given. */
    int (*own_loop)(void *context, uint64_t first_slot, uint64_t count, uint64_t depth, uint64_t *total_ns);
    xb_gate *gate;
    uint64_t (*clock_ns)(void);
    uint64_t slots, first_slot, count, depth;
    uint64_t rounds;         /* of `count` transfers each, back to back */
    uint64_t *round_ends_ns; /* one for each */
    uint64_t *total_ns; /* given: time each transfer by itself */
    uint64_t *post_ns;  /* with total_ns: the part of it spent in post */
    const uint64_t *due_ns; /* with total_ns: when each transfer may start, from the gate's opening. Its time runs from then */
    uint64_t started_ns, ended_ns, done;
    volatile uint64_t progress;
} xb_burst;

static _Thread_local char last_error[512];
static _Thread_local xb_burst *running;

XB_EXPORT uint64_t xb_now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000u + (uint64_t)now.tv_nsec;
}

XB_EXPORT int xb_fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_error, sizeof last_error, format, arguments);
    va_end(arguments);
    return XB_FAILED;
}

XB_EXPORT const char *xb_last_error(void)
{
    return last_error;
}

static inline int stopped(xb_gate *gate)
{
    return atomic_load_explicit(&gate->stop, memory_order_relaxed);
}

XB_EXPORT int xb_stopping(void)
{
    return running && stopped(running->gate);
}

XB_EXPORT void xb_progress(void)
{
    if (running)
        running->progress++;
}

XB_EXPORT void xb_relax(uint32_t *spins)
{
    if (++*spins % 4096 == 0)
        sched_yield();
}

/* No clock is read in here. */
static int stream(xb_burst *burst)
{
    const xb_transfer transfer = burst->transfer;
    const uint64_t count = burst->done + burst->count, depth = burst->depth, slots = burst->slots;
    xb_gate *gate = burst->gate;
    uint64_t posted = burst->done, done = posted, slot = (burst->first_slot + done) % slots;
    int state = XB_DONE;

    while (done < count && state != XB_FAILED && !stopped(gate)) {
        if (posted < count && posted - done < depth) {
            state = transfer.post(transfer.context, slot);
            posted++;
            if (++slot == slots)
                slot = 0;
            if (state == XB_DONE)
                burst->progress = done = posted;
        } else if ((state = transfer.poll(transfer.context)) == XB_DONE) {
            burst->progress = ++done;
        }
    }
    burst->done = done;
    return done == count ? XB_DONE : XB_FAILED;
}

static int one_by_one(xb_burst *burst)
{
    const xb_transfer transfer = burst->transfer;
    uint64_t slot = burst->first_slot;

    for (uint64_t i = 0; i < burst->count; i++) {
        if (stopped(burst->gate))
            return XB_FAILED;
        uint64_t started_ns = burst->clock_ns();
        int state = transfer.post(transfer.context, slot);
        uint64_t posted_ns = burst->clock_ns(), ended_ns = posted_ns;
        if (state == XB_PENDING) {
            while ((state = transfer.poll(transfer.context)) == XB_PENDING && !stopped(burst->gate))
                ;
            ended_ns = burst->clock_ns();
        }
        if (state != XB_DONE)
            return XB_FAILED;
        burst->post_ns[i] = posted_ns - started_ns;
        burst->total_ns[i] = ended_ns - started_ns;
        burst->progress = burst->done = i + 1;
        if (++slot == burst->slots)
            slot = 0;
    }
    return XB_DONE;
}

/* Whether the next transfer is due. With none in flight, a moment passes first if it is not. */
static int is_due(xb_burst *burst, uint64_t next)
{
    const uint64_t now_ns = burst->clock_ns(), due_ns = burst->started_ns + burst->due_ns[next];
    if (now_ns >= due_ns || next > burst->done)
        return now_ns >= due_ns;
    const uint64_t sleep_ns = due_ns - now_ns > WAKE_NS ? due_ns - now_ns - WAKE_NS : 0;
    if (sleep_ns)
        nanosleep(&(struct timespec){0, (long)(sleep_ns < NAP_NS ? sleep_ns : NAP_NS)}, NULL);
    else
        sched_yield();
    burst->progress++; /* waiting for an arrival is no stall */
    return 0;
}

/* As one_by_one, but with `depth` in flight, so that a transfer's time includes its wait behind the others. */
static int each_in_the_queue(xb_burst *burst)
{
    const xb_transfer transfer = burst->transfer;

    for (uint64_t posted = 0; burst->done < burst->count;) {
        const int has_room = posted < burst->count && posted - burst->done < burst->depth;
        const int posts = has_room && (!burst->due_ns || is_due(burst, posted));
        int state = XB_PENDING;
        if (posts) {
            /* Its start, until it is done. */
            burst->total_ns[posted] = burst->due_ns ? burst->started_ns + burst->due_ns[posted] : burst->clock_ns();
            state = transfer.post(transfer.context, (burst->first_slot + posted) % burst->slots);
        } else if (posted > burst->done) {
            state = transfer.poll(transfer.context);
        }
        if (state == XB_FAILED || stopped(burst->gate))
            return XB_FAILED;
        if (!posts && state == XB_PENDING)
            continue;
        const uint64_t now_ns = burst->clock_ns();
        if (posts) {
            burst->post_ns[posted] = now_ns - burst->total_ns[posted];
            posted++;
        }
        for (uint64_t end = posts ? posted : burst->done + 1; state == XB_DONE && burst->done < end; burst->done++)
            burst->total_ns[burst->done] = now_ns - burst->total_ns[burst->done];
        burst->progress++;
    }
    return XB_DONE;
}

static int by_own_loop(xb_burst *burst)
{
    uint64_t slot = (burst->first_slot + burst->done) % burst->slots;
    if (burst->own_loop(burst->transfer.context, slot, burst->count, burst->depth, burst->total_ns) != XB_DONE)
        return XB_FAILED;
    for (uint64_t i = 0; burst->total_ns && i < burst->count; i++)
        burst->post_ns[i] = 0;
    burst->done += burst->count;
    return XB_DONE;
}

static int run_round(xb_burst *burst)
{
    if (burst->own_loop)
        return by_own_loop(burst);
    if (!burst->total_ns)
        return stream(burst);
    return burst->depth == 1 && !burst->due_ns ? one_by_one(burst) : each_in_the_queue(burst);
}

static void meet(xb_gate *gate, uint64_t rounds_ended)
{
    atomic_fetch_sub(&gate->absent, 1);
    while (atomic_load(&gate->absent) > -gate->threads * (int)rounds_ended && !stopped(gate))
        sched_yield();
}

/* A request's parts on all lanes are due at the same moment. */
static uint64_t shared_start_ns(const xb_burst *burst)
{
    uint64_t opened_ns = 0, now_ns = burst->clock_ns();
    return atomic_compare_exchange_strong(&burst->gate->opened_ns, &opened_ns, now_ns) ? now_ns : opened_ns;
}

XB_EXPORT int xb_run_burst(xb_burst *burst)
{
    assert(burst->depth > 0 && burst->first_slot < burst->slots);
    running = burst;
    last_error[0] = '\0';
    int state = XB_DONE;
    for (uint64_t round = 0; round < burst->rounds && state == XB_DONE; round++) {
        meet(burst->gate, round);
        if (round == 0)
            burst->started_ns = burst->due_ns ? shared_start_ns(burst) : burst->clock_ns();
        state = run_round(burst);
        burst->round_ends_ns[round] = burst->ended_ns = burst->clock_ns();
    }
    running = NULL;
    return state;
}
