/* The timed loop and the clock that every backend is measured with. */
#include <sched.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/resource.h>
#include <time.h>

#include "xferbench.h"

#define EARLY_WAKE_NS 2000000u /* a sleep ends this long before its time, as the scheduler may be late */
#define MAX_SLEEP_NS 20000000u

/* The barrier and the stop flag that the threads of one burst share. */
typedef struct {
    atomic_int stop;
    atomic_int missing; /* starts at `threads`, and falls by one each time that a thread reaches the barrier */
    int threads;
    _Atomic uint64_t opened_ns; /* when the first thread left the barrier */
} xb_thread_barrier;

typedef struct {
    xb_transfer transfer;
    /* If set, a GPU issues the transfers, and times each by its own clock if `total_ns` is set. */
    int (*own_loop)(void *context, uint64_t first_slot, uint64_t count, uint64_t depth, uint64_t *total_ns);
    xb_thread_barrier *barrier;
    uint64_t (*clock_ns)(void);
    uint64_t slots, first_slot, count, depth;
    uint64_t rounds;         /* how often the `count` transfers repeat */
    uint64_t *round_ends_ns; /* receives each round's end time */
    uint64_t *total_ns; /* if set, receives each transfer's latency */
    uint64_t *post_ns;  /* with total_ns, receives the time that each transfer spent in post */
    const uint64_t *due_ns; /* with total_ns, each transfer's scheduled start after opened_ns, from which it is timed */
    uint64_t started_ns, ended_ns, done;
    volatile uint64_t progress;
    uint64_t sleeps, preemptions; /* the thread's voluntary and involuntary context switches on the clock */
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

static inline int stopped(xb_thread_barrier *barrier)
{
    return atomic_load_explicit(&barrier->stop, memory_order_relaxed);
}

XB_EXPORT int xb_stopping(void)
{
    return running && stopped(running->barrier);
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

/* Keeps `depth` transfers in flight until all are done. It reads no clock, so that timing adds no overhead. */
static int run_pipelined(xb_burst *burst)
{
    const xb_transfer transfer = burst->transfer;
    const uint64_t count = burst->done + burst->count, depth = burst->depth, slots = burst->slots;
    xb_thread_barrier *barrier = burst->barrier;
    uint64_t posted = burst->done, done = posted, slot = (burst->first_slot + done) % slots;
    int state = XB_DONE;

    while (done < count && state != XB_FAILED && !stopped(barrier)) {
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

static int time_each_serially(xb_burst *burst)
{
    const xb_transfer transfer = burst->transfer;
    uint64_t slot = burst->first_slot;

    for (uint64_t i = 0; i < burst->count; i++) {
        if (stopped(burst->barrier))
            return XB_FAILED;
        uint64_t started_ns = burst->clock_ns();
        int state = transfer.post(transfer.context, slot);
        uint64_t posted_ns = burst->clock_ns(), ended_ns = posted_ns;
        if (state == XB_PENDING) {
            while ((state = transfer.poll(transfer.context)) == XB_PENDING && !stopped(burst->barrier))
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

/* Returns whether transfer `next` is due. If it is not and none is in flight, sleeps or yields briefly first. */
static int is_due(xb_burst *burst, uint64_t next)
{
    const uint64_t now_ns = burst->clock_ns(), due_ns = burst->started_ns + burst->due_ns[next];
    if (now_ns >= due_ns || next > burst->done)
        return now_ns >= due_ns;
    const uint64_t sleep_ns = due_ns - now_ns > EARLY_WAKE_NS ? due_ns - now_ns - EARLY_WAKE_NS : 0;
    if (sleep_ns)
        nanosleep(&(struct timespec){0, (long)(sleep_ns < MAX_SLEEP_NS ? sleep_ns : MAX_SLEEP_NS)}, NULL);
    else
        sched_yield();
    burst->progress++; /* waiting for an arrival is no stall */
    return 0;
}

/* Times each transfer with `depth` in flight, so that its latency includes its wait behind the others. */
static int time_each_pipelined(xb_burst *burst)
{
    const xb_transfer transfer = burst->transfer;

    for (uint64_t posted = 0; burst->done < burst->count;) {
        const int has_room = posted < burst->count && posted - burst->done < burst->depth;
        const int posts = has_room && (!burst->due_ns || is_due(burst, posted));
        int state = XB_PENDING;
        if (posts) {
            /* total_ns holds the start time until the transfer is done. */
            burst->total_ns[posted] = burst->due_ns ? burst->started_ns + burst->due_ns[posted] : burst->clock_ns();
            state = transfer.post(transfer.context, (burst->first_slot + posted) % burst->slots);
        } else if (posted > burst->done) {
            state = transfer.poll(transfer.context);
        }
        if (state == XB_FAILED || stopped(burst->barrier))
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

static int run_on_gpu(xb_burst *burst)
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
        return run_on_gpu(burst);
    if (!burst->total_ns)
        return run_pipelined(burst);
    return burst->depth == 1 && !burst->due_ns ? time_each_serially(burst) : time_each_pipelined(burst);
}

static void wait_at_barrier(xb_thread_barrier *barrier, uint64_t rounds_ended)
{
    atomic_fetch_sub(&barrier->missing, 1);
    while (atomic_load(&barrier->missing) > -barrier->threads * (int)rounds_ended && !stopped(barrier))
        sched_yield();
}

/* Returns one start time for all threads, so that a request's parts are due at the same moment on every lane. */
static uint64_t shared_start_ns(const xb_burst *burst)
{
    uint64_t opened_ns = 0, now_ns = burst->clock_ns();
    return atomic_compare_exchange_strong(&burst->barrier->opened_ns, &opened_ns, now_ns) ? now_ns : opened_ns;
}

XB_EXPORT int xb_run_burst(xb_burst *burst)
{
    assert(burst->depth > 0 && burst->first_slot < burst->slots);
    running = burst;
    last_error[0] = '\0';
    int state = XB_DONE;
    struct rusage before = {0}, after = {0};
    for (uint64_t round = 0; round < burst->rounds && state == XB_DONE; round++) {
        wait_at_barrier(burst->barrier, round);
        if (round == 0) {
            getrusage(RUSAGE_THREAD, &before);
            burst->started_ns = burst->due_ns ? shared_start_ns(burst) : burst->clock_ns();
        }
        state = run_round(burst);
        burst->round_ends_ns[round] = burst->ended_ns = burst->clock_ns();
    }
    getrusage(RUSAGE_THREAD, &after);
    burst->sleeps = (uint64_t)(after.ru_nvcsw - before.ru_nvcsw);
    burst->preemptions = (uint64_t)(after.ru_nivcsw - before.ru_nivcsw);
    running = NULL;
    return state;
}
