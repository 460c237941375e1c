/* GPU copy engines between two sets of blocks that one GPU can address. */
#include "gpu.h"

#define KERNEL_THREADS 128
#define KERNEL_PIECE_BYTES 2048 /* one warp's share; table_copy.cu agrees */
#define MAX_GRID 0x7fffffffu

typedef struct {
    const xb_gpu *gpu;
    void *context, *stream;
    xb_blocks source, destination;
    void **events; /* a ring of `depth`; unused at depth 1 */
    uint64_t depth, posted, done;
    /* batch engine: scratch rows of `batch` entries */
    void **batch_to, **batch_from;
    size_t *batch_sizes;
    /* graph engine: a graph for each slot, or a ring of `depth` graphs with their nodes, to re-point */
    void **graphs, **nodes;
    /* kernel engine: the offset tables in device memory */
    void *kernel;
    const uint64_t *source_table, *destination_table;
} xb_gpu_copy;

static xb_gpu_span span_of(const xb_gpu_copy *copy, uint64_t slot, uint64_t index)
{
    return (xb_gpu_span){xb_block(&copy->destination, slot, index), xb_block(&copy->source, slot, index),
                         copy->source.block_bytes};
}

static int finish_post(xb_gpu_copy *copy, int status, const char *doing)
{
    if (status == 0 && copy->depth > 1)
        status = copy->gpu->event_record(copy->events[copy->posted % copy->depth], copy->stream);
    copy->posted++;
    return status ? xb_gpu_check(copy->gpu, status, doing) : XB_PENDING;
}

XB_EXPORT int xb_gpu_poll(void *context)
{
    xb_gpu_copy *copy = context;
    int status = copy->depth > 1 ? copy->gpu->event_wait(copy->events[copy->done++ % copy->depth])
                                 : copy->gpu->stream_wait(copy->stream);
    return xb_gpu_check(copy->gpu, status, "waiting for the copy");
}

XB_EXPORT int xb_gpu_post_copy(void *context, uint64_t slot)
{
    xb_gpu_copy *copy = context;
    int status = 0;
    for (uint64_t i = 0; i < copy->source.batch && status == 0; i++) {
        status = copy->gpu->copy(xb_block(&copy->destination, slot, i), xb_block(&copy->source, slot, i),
                                 copy->source.block_bytes, copy->stream);
        if (i % 4096 == 4095) {
            xb_progress();
            if (xb_stopping())
                return XB_FAILED;
        }
    }
    return finish_post(copy, status, "the driver's copy");
}

XB_EXPORT int xb_gpu_post_batch(void *context, uint64_t slot)
{
    xb_gpu_copy *copy = context;
    size_t count = copy->source.batch;
    for (uint64_t i = 0; i < count; i++) {
        copy->batch_to[i] = xb_block(&copy->destination, slot, i);
        copy->batch_from[i] = xb_block(&copy->source, slot, i);
    }
    int status = copy->gpu->copy_batch(copy->batch_to, copy->batch_from, copy->batch_sizes, count, copy->stream);
    return finish_post(copy, status, "the driver's batch copy");
}

/* Adds one slot's copies to an empty graph, as a chain, and gives the driver's status. */
XB_EXPORT int xb_gpu_fill_graph(const xb_gpu_copy *copy, uint64_t slot, void *graph, void **nodes)
{
    int status = 0;
    for (uint64_t i = 0; i < copy->source.batch && status == 0; i++) {
        xb_gpu_span span = span_of(copy, slot, i);
        status = copy->gpu->graph_add_copy(&nodes[i], graph, i ? &nodes[i - 1] : NULL, i > 0, span, copy->context);
    }
    return status;
}

XB_EXPORT int xb_gpu_post_graph(void *context, uint64_t slot)
{
    xb_gpu_copy *copy = context;
    assert(slot < copy->source.slots);
    return finish_post(copy, copy->gpu->graph_launch(copy->graphs[slot], copy->stream), "launching the graph");
}

XB_EXPORT int xb_gpu_post_repointed_graph(void *context, uint64_t slot)
{
    xb_gpu_copy *copy = context;
    uint64_t turn = copy->posted % copy->depth, batch = copy->source.batch;
    int status = 0;
    for (uint64_t i = 0; i < batch && status == 0; i++) {
        xb_gpu_span span = span_of(copy, slot, i);
        status = copy->gpu->graph_set_copy(copy->graphs[turn], copy->nodes[turn * batch + i], span, copy->context);
    }
    if (status == 0)
        status = copy->gpu->graph_launch(copy->graphs[turn], copy->stream);
    return finish_post(copy, status, "re-pointing and launching the graph");
}

XB_EXPORT int xb_gpu_post_kernel(void *context, uint64_t slot)
{
    xb_gpu_copy *copy = context;
    uint64_t batch = copy->source.batch, block_bytes = copy->source.block_bytes;
    char *from = copy->source.base, *to = copy->destination.base;
    const uint64_t *from_table = NULL, *to_table = NULL;
    if (batch == 1) { /* spares the kernel a dependent load */
        from = xb_block(&copy->source, slot, 0);
        to = xb_block(&copy->destination, slot, 0);
    } else {
        from_table = copy->source_table + slot * batch;
        to_table = copy->destination_table + slot * batch;
#ifndef NDEBUG
        for (uint64_t i = 0; i < batch; i++)
            xb_block(&copy->source, slot, i), xb_block(&copy->destination, slot, i);
#endif
    }
    uint64_t pieces_per_block = (block_bytes + KERNEL_PIECE_BYTES - 1) / KERNEL_PIECE_BYTES;
    uint64_t pieces = pieces_per_block * batch, warps = KERNEL_THREADS / 32;
    uint64_t grid = (pieces + warps - 1) / warps;
    if (grid > MAX_GRID)
        return xb_fail("the transfer is too large for one kernel launch");
    void *arguments[] = {&to, &from, &to_table, &from_table, &block_bytes, &pieces_per_block, &pieces};
    int status =
        copy->gpu->launch(copy->kernel, (unsigned)grid, 1, 1, KERNEL_THREADS, 1, 1, 0, copy->stream, arguments, NULL);
    return finish_post(copy, status, "launching the copy kernel");
}
