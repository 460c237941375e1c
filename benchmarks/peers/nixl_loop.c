/* A bare loop over NIXL's C API between two processes: prepared writes, reposted one at a time.
 *
 * nixl_loop dram|vram plain|notify SECONDS CPU BLOCK_BYTES BATCH SLOTS
 * Prints its figures as JSON, and measures again for each line of input.
 * With `notify`, each write carries a notification and the target spins to collect them, as in nixlbench.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

#define MUST(call) ((call) ? (fprintf(stderr, "%s failed\n", #call), _exit(1)) : (void)0)
enum { WRITE = 1, IN_PROGRESS = 1, SAMPLES = 200, HUGE_PAGE = 2 << 20 };

typedef struct {
    bool has_progress_thread, listens;
    int port, locking;
    unsigned workers;
    uint64_t progress_delay_us, spare[16];
} configuration;

int nixl_capi_create_configured_agent(const char *, const configuration *, void **);
int nixl_capi_create_params(void **);
int nixl_capi_create_backend(void *, const char *, void *, void **);
int nixl_capi_create_reg_dlist(int, void **);
int nixl_capi_reg_dlist_add_desc(void *, uintptr_t, size_t, uint64_t, const void *, size_t);
int nixl_capi_register_mem(void *, void *, void *);
int nixl_capi_get_local_md(void *, void **, size_t *);
int nixl_capi_load_remote_md(void *, const void *, size_t, char **);
int nixl_capi_create_xfer_dlist(int, void **);
int nixl_capi_xfer_dlist_add_desc(void *, uintptr_t, size_t, uint64_t);
int nixl_capi_create_xfer_req(void *, int, void *, void *, const char *, void **, void *);
int nixl_capi_post_xfer_req(void *, void *, void *);
int nixl_capi_get_xfer_status(void *, void *);
int nixl_capi_create_opt_args(void **);
int nixl_capi_opt_args_set_notif_msg(void *, const void *, size_t);
int nixl_capi_opt_args_set_has_notif(void *, bool);
int nixl_capi_create_notif_map(void **);
int nixl_capi_get_notifs(void *, void *, void *);
int nixl_capi_notif_map_clear(void *);

typedef struct {
    uint64_t address, device;
} memory;

static int is_vram;
static void *agent;

static double now_s(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static memory allocate(size_t size_bytes, bool is_target)
{
    if (!is_vram) {
        size_bytes += -size_bytes % HUGE_PAGE;
        void *address = aligned_alloc(HUGE_PAGE, size_bytes);
        MUST(!address);
        madvise(address, size_bytes, MADV_HUGEPAGE);
        return (memory){(uintptr_t)memset(address, 1, size_bytes), 0};
    }
    void *cuda = dlopen("libcuda.so.1", RTLD_NOW), *context;
    int count;
    MUST(!cuda);
    MUST(((int (*)(int))dlsym(cuda, "cuInit"))(0));
    MUST(((int (*)(int *))dlsym(cuda, "cuDeviceGetCount"))(&count));
    memory vram = {0, is_target && count > 1};
    MUST(((int (*)(void **, int))dlsym(cuda, "cuDevicePrimaryCtxRetain"))(&context, vram.device));
    MUST(((int (*)(void *))dlsym(cuda, "cuCtxSetCurrent"))(context));
    MUST(((int (*)(uint64_t *, size_t))dlsym(cuda, "cuMemAlloc_v2"))(&vram.address, size_bytes));
    return vram;
}

static memory start(const char *name, size_t size_bytes, bool is_target, bool has_progress_thread)
{
    memory own = allocate(size_bytes, is_target);
    configuration settings = {.has_progress_thread = has_progress_thread, .progress_delay_us = 10000};
    void *parameters, *backend, *list;
    MUST(nixl_capi_create_configured_agent(name, &settings, &agent));
    MUST(nixl_capi_create_params(&parameters));
    MUST(nixl_capi_create_backend(agent, "UCX", parameters, &backend));
    MUST(nixl_capi_create_reg_dlist(is_vram, &list));
    MUST(nixl_capi_reg_dlist_add_desc(list, own.address, size_bytes, own.device, NULL, 0));
    MUST(nixl_capi_register_mem(agent, list, NULL));
    return own;
}

static void serve(FILE *out, size_t size_bytes, bool notifies)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    memory own = start("target", size_bytes, true, !notifies);
    void *metadata, *notifications;
    size_t metadata_bytes;
    MUST(nixl_capi_get_local_md(agent, &metadata, &metadata_bytes));
    fwrite(&own, sizeof own, 1, out);
    fwrite(metadata, metadata_bytes, 1, out);
    fclose(out);
    MUST(nixl_capi_create_notif_map(&notifications));
    while (notifies)
        MUST(nixl_capi_get_notifs(agent, notifications, NULL) || nixl_capi_notif_map_clear(notifications));
    pause();
}

static inline void transfer(void *request)
{
    int status = nixl_capi_post_xfer_req(agent, request, NULL);
    while (status == IN_PROGRESS)
        status = nixl_capi_get_xfer_status(agent, request);
    MUST(status);
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The blocks of a batch lie one block apart. */
static size_t span_bytes(size_t block_bytes, size_t batch)
{
    return block_bytes * (batch > 1 ? 2 * batch : 1);
}

static void **make_requests(const memory ends[2], void *options, size_t block_bytes, size_t batch, size_t slots)
{
    void **requests = calloc(slots, sizeof *requests), *lists[2];
    for (size_t slot = 0; slot < slots; slot++) {
        for (int end = 0; end < 2; end++) {
            uint64_t first = ends[end].address + slot * span_bytes(block_bytes, batch);
            MUST(nixl_capi_create_xfer_dlist(is_vram, &lists[end]));
            for (size_t i = 0; i < batch; i++)
                MUST(nixl_capi_xfer_dlist_add_desc(lists[end], first + 2 * i * block_bytes, block_bytes,
                                                   ends[end].device));
        }
        MUST(nixl_capi_create_xfer_req(agent, WRITE, lists[0], lists[1], "target", &requests[slot], options));
    }
    return requests;
}

static void measure(void **requests, double seconds, size_t transfer_bytes, size_t slots)
{
    static size_t slot;
    size_t count = 1, samples = 0;
    double elapsed_s, samples_s[SAMPLES];
    transfer(requests[slots - 1]);
    do { /* the shorter runs are the warm-up */
        count *= 2;
        elapsed_s = -now_s();
        for (size_t i = 0; i < count; i++, slot = slot + 1 == slots ? 0 : slot + 1)
            transfer(requests[slot]);
        elapsed_s += now_s();
    } while (elapsed_s < 0.7 * seconds);
    for (; samples < count && samples < SAMPLES; samples++) {
        samples_s[samples] = -now_s();
        transfer(requests[(slot + samples) % slots]);
        samples_s[samples] += now_s();
    }
    qsort(samples_s, samples, sizeof *samples_s, ascending);
    printf("{\"gb_s\": %g, \"latency_us\": %g}\n", count * transfer_bytes / elapsed_s / 1e9,
           samples_s[samples / 2] * 1e6);
}

int main(int count, char **words)
{
    MUST(count != 8);
    is_vram = !strcmp(words[1], "vram");
    const bool notifies = !strcmp(words[2], "notify");
    const size_t block_bytes = atol(words[5]), batch = atol(words[6]), slots = atol(words[7]);
    const size_t size_bytes = span_bytes(block_bytes, batch) * slots;
    int channel[2];
    MUST(pipe(channel));
    if (fork() == 0) {
        cpu_set_t others; /* a target that spins must not share the timing core */
        MUST(sched_getaffinity(0, sizeof others, &others));
        CPU_CLR(atoi(words[4]), &others);
        MUST(notifies && sched_setaffinity(0, sizeof others, &others));
        serve(fdopen(channel[1], "w"), size_bytes, notifies);
    }
    close(channel[1]);

    static char metadata[1 << 20];
    memory ends[2] = {start("initiator", size_bytes, false, false)};
    FILE *in = fdopen(channel[0], "r");
    char *peer;
    void *options = NULL;
    MUST(fread(&ends[1], sizeof ends[1], 1, in) != 1);
    MUST(nixl_capi_load_remote_md(agent, metadata, fread(metadata, 1, sizeof metadata, in), &peer));
    if (notifies)
        MUST(nixl_capi_create_opt_args(&options) || nixl_capi_opt_args_set_notif_msg(options, "sent", 4) ||
             nixl_capi_opt_args_set_has_notif(options, true));
    cpu_set_t cpu = {0};
    CPU_SET(atoi(words[4]), &cpu);
    MUST(sched_setaffinity(0, sizeof cpu, &cpu));
    void **requests = make_requests(ends, options, block_bytes, batch, slots);
    do
        measure(requests, atof(words[3]), block_bytes * batch, slots);
    while (fflush(stdout) == 0 && getchar() != EOF);
    _exit(0);
}
