/* The host's part in the resident and device engines, whose kernels are in gpu/persistent_kernels.cu. */
#include <stdatomic.h>

#include "gpu_copy.h"

enum { LINE_WORDS = 8, TAG_SHIFT = 48, EXIT_REQUEST = 1, MAX_GROUPS = 16 };
enum { RESIDENT_LONE_GROUPS = 32, RESIDENT_MIN_GROUPS = 4, RESIDENT_MAX_GROUPS = 32 };

#define IDLE_NS 200000000u      /* an idle kernel exits after this, so a dead host frees the GPU before any --timeout */
#define BARRIER_TIMEOUT_NS 5000000000u /* how long a thread block waits for the rest of its team */
#define START_TIMEOUT_NS 100000000u
#define SPINS_PER_QUERY (1u << 14)
#define LAUNCH_BYTES (1u << 30)

/* A team of `members` thread blocks for each transfer in flight. */
typedef struct {
    uint64_t teams, members, threads;
} grid;

static grid grid_for(const xb_gpu_copy *copy, uint64_t depth)
{
    uint64_t pieces = xb_pieces_of(copy, 0, copy->source.batch).count, teams = xb_min(depth, copy->max_sms);
    return (grid){teams, xb_min((pieces + MAX_GROUPS - 1) / MAX_GROUPS, copy->max_sms / teams),
                  xb_min(pieces, MAX_GROUPS) * XB_THREADS_PER_PIECE};
}

/* One thread block takes a small transfer alone, as a team costs a microsecond. A larger one is spread over all SMs. */
static grid resident_grid(const xb_gpu_copy *copy)
{
    uint64_t pieces = xb_pieces_of(copy, 0, copy->source.batch).count, teams = xb_min(copy->depth, copy->max_sms);
    uint64_t members = xb_min((pieces + RESIDENT_MIN_GROUPS - 1) / RESIDENT_MIN_GROUPS, copy->max_sms / teams);
    members = pieces <= RESIDENT_LONE_GROUPS ? 1 : members;
    return (grid){teams, members, xb_min((pieces + members - 1) / members, RESIDENT_MAX_GROUPS) * XB_THREADS_PER_PIECE};
}

typedef struct {
    xb_gpu_copy copy;
    _Atomic uint64_t *ring, *completions; /* in pinned memory: a cache line per entry, and per team */
    void *lines;                          /* in VRAM: a cache line per team */
    uint64_t ring_mask, spins;
    grid shape;
} xb_resident;

static int launch_resident(xb_resident *resident)
{
    xb_gpu_copy *copy = &resident->copy;
    xb_pieces pieces = xb_pieces_of(copy, 0, copy->source.batch);
    uint64_t idle_ns = IDLE_NS;
    grid shape = resident->shape;
    void *arguments[] = {&pieces, &copy->source.batch, &resident->shape.members, &resident->ring,
                         &resident->ring_mask, &resident->completions, &idle_ns, &resident->lines};
    size_t lines_bytes = shape.teams * LINE_WORDS * sizeof(uint64_t);
    int status = copy->gpu->copy(resident->lines, resident->completions, lines_bytes, copy->stream);
    status = status ? status : xb_gpu_launch(copy, shape.teams * shape.members, shape.threads, arguments, copy->stream);
    return xb_gpu_check(copy->gpu, status, "launching the resident kernel");
}

/* Launches the kernel before timing starts, and waits for it to run, so that no transfer pays for the launch. */
XB_EXPORT int xb_resident_enter(xb_resident *resident)
{
    xb_gpu_copy *copy = &resident->copy;
    resident->shape = resident_grid(copy);
    uint64_t teams = resident->shape.teams;
    for (uint64_t team = 0; team < teams; team++)
        resident->completions[team * LINE_WORDS + 1] = 0;
    if (launch_resident(resident) == XB_FAILED)
        return XB_FAILED;
    for (uint64_t team = 0, since_ns = xb_now_ns(); team < teams && xb_now_ns() - since_ns < START_TIMEOUT_NS;)
        if (resident->completions[team * LINE_WORDS + 1])
            team++;
        else if (copy->gpu->stream_query(copy->stream) != XB_GPU_BUSY)
            break;
    return XB_DONE;
}

XB_EXPORT int xb_resident_leave(xb_resident *resident)
{
    for (uint64_t entry = 0; entry <= resident->ring_mask; entry++)
        resident->ring[entry * LINE_WORDS] = EXIT_REQUEST;
    int status = resident->copy.gpu->stream_wait(resident->copy.stream);
    for (uint64_t entry = 0; entry <= resident->ring_mask; entry++)
        resident->ring[entry * LINE_WORDS] = 0;
    return xb_gpu_check(resident->copy.gpu, status, "ending the resident kernel");
}

XB_EXPORT int xb_resident_post(void *context, uint64_t slot)
{
    xb_resident *resident = context;
    xb_gpu_copy *copy = &resident->copy;
    _Atomic uint64_t *entry = resident->ring + (copy->posted & resident->ring_mask) * LINE_WORDS;
    uint64_t tag = (0x8000 | (copy->posted++ & 0x7fff)) << TAG_SHIFT;
    /* A single block's offsets spare the kernel a dependent load. */
    uint64_t to = copy->source_table ? slot : xb_block_offset(&copy->destination, slot, 0);
    uint64_t from = copy->source_table ? slot : xb_block_offset(&copy->source, slot, 0);
    atomic_store_explicit(entry + 1, tag | from, memory_order_release);
    atomic_store_explicit(entry, tag | to, memory_order_release);
    return XB_PENDING;
}

XB_EXPORT int xb_resident_poll(void *context)
{
    xb_resident *resident = context;
    xb_gpu_copy *copy = &resident->copy;
    uint64_t teams = resident->shape.teams;
    if (teams == 0)
        return xb_fail("the resident kernel was not started");
    _Atomic uint64_t *completed = resident->completions + copy->done % teams * LINE_WORDS;
    if (atomic_load_explicit(completed, memory_order_acquire) > copy->done / teams) {
        copy->done++, resident->spins = 0;
        return XB_DONE;
    }
    if (++resident->spins % SPINS_PER_QUERY)
        return XB_PENDING;
    /* The kernel may have failed, or left while this thread was held up. */
    int status = copy->gpu->stream_query(copy->stream);
    if (status == 0)
        return launch_resident(resident) == XB_FAILED ? XB_FAILED : XB_PENDING;
    return status == XB_GPU_BUSY ? XB_PENDING : xb_gpu_check(copy->gpu, status, "the resident kernel");
}

typedef struct {
    xb_gpu_copy copy;
    uint64_t *lines, *times_ns; /* VRAM: a line for each team, and room for `launch_transfers` times */
    uint64_t launch_transfers;
    _Atomic uint64_t *timed_out; /* pinned */
} xb_issuer;

static int launch_issuer(xb_issuer *issuer, uint64_t first_slot, uint64_t count, uint64_t depth, uint64_t *times_ns)
{
    xb_gpu_copy *copy = &issuer->copy;
    xb_pieces pieces = xb_pieces_of(copy, 0, copy->source.batch);
    grid shape = grid_for(copy, depth);
    uint64_t timeout_ns = BARRIER_TIMEOUT_NS;
    void *arguments[] = {&pieces, &copy->source.batch, &shape.members, &copy->source.slots, &first_slot,
                         &count,  &issuer->lines,      &times_ns,      &issuer->timed_out,    &timeout_ns};
    return xb_gpu_launch(copy, shape.teams * shape.members, shape.threads, arguments, copy->stream);
}

static int check_teams(const xb_issuer *issuer, int state)
{
    return *issuer->timed_out ? xb_fail("the GPU did not run a transfer's thread blocks together") : state;
}

/* A launch is kept short, so that the run can be stopped and a frozen host leaves the GPU free. */
XB_EXPORT int xb_issuer_run(void *context, uint64_t first_slot, uint64_t count, uint64_t depth, uint64_t *times_ns)
{
    xb_issuer *issuer = context;
    const xb_gpu_copy *copy = &issuer->copy;
    uint64_t turns = LAUNCH_BYTES / (copy->source.block_bytes * copy->source.batch * depth) + 1;
    for (uint64_t done = 0, step; done < count; done += step) {
        step = xb_min(count - done, xb_min(turns * depth, issuer->launch_transfers));
        int status = launch_issuer(issuer, (first_slot + done) % copy->source.slots, step, depth,
                                   times_ns ? issuer->times_ns : NULL);
        if (status == 0 && times_ns)
            status = copy->gpu->copy(times_ns + done, issuer->times_ns, step * sizeof *times_ns, copy->stream);
        status = status ? status : copy->gpu->stream_wait(copy->stream);
        if (check_teams(issuer, xb_gpu_check(copy->gpu, status, "the issuing kernel")) == XB_FAILED || xb_stopping())
            return XB_FAILED;
        xb_progress();
    }
    return XB_DONE;
}

/* Launches the kernel for a single transfer, for callers that have work of their own between transfers. */
XB_EXPORT int xb_issuer_post(void *context, uint64_t slot)
{
    xb_issuer *issuer = context;
    return xb_gpu_finish_post(&issuer->copy, launch_issuer(issuer, slot, 1, 1, NULL), "launching the issuing kernel");
}

XB_EXPORT int xb_issuer_poll(void *context)
{
    return check_teams(context, xb_gpu_poll(context));
}
