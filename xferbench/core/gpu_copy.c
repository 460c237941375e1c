/* GPU copy engines between two sets of blocks that one GPU can address. */
#include "gpu_copy.h"

#define KERNEL_THREADS 128
#define FEW_SMS_THREADS 1024
#define BULK_TILE_BYTES 8192 /* must match gpu/bulk_copy.cu */
#define MAX_GRID 0x7fffffffu

static xb_gpu_span span_of(const xb_gpu_copy *copy, uint64_t slot, uint64_t index)
{
    return (xb_gpu_span){xb_block(&copy->destination, slot, index), xb_block(&copy->source, slot, index),
                         copy->source.block_bytes};
}

int xb_gpu_finish_post(xb_gpu_copy *copy, int status, const char *doing)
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
    return xb_gpu_finish_post(copy, status, "the driver's copy");
}

XB_EXPORT int xb_gpu_post_batch(void *context, uint64_t slot)
{
    xb_gpu_copy *copy = context;
    size_t count = copy->source.batch;
    for (uint64_t i = 0; i < count; i++) {
        copy->batch_to[i] = xb_block(&copy->destination, slot, i);
        copy->batch_from[i] = xb_block(&copy->source, slot, i);
    }
    int status = copy->gpu->copy_batch(copy->batch_to, copy->batch_from, copy->batch_sizes, count, 0, copy->stream);
    return xb_gpu_finish_post(copy, status, "the driver's batch copy");
}

/* Adds one slot's copies to an empty graph, as a chain, and gives the driver's status. */
XB_EXPORT int xb_gpu_fill_graph(const xb_gpu_copy *copy, uint64_t slot, void **nodes, void *graph)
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
    return xb_gpu_finish_post(copy, copy->gpu->graph_launch(copy->graphs[slot], copy->stream), "launching the graph");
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
    return xb_gpu_finish_post(copy, status, "re-pointing and launching the graph");
}

static xb_strides strides_of(const xb_gpu_copy *copy, const xb_blocks *side)
{
    return (xb_strides){copy->layers > 1 ? side->offsets[copy->rows] - side->offsets[0] : 0,
                        copy->rows > 1 ? side->offsets[1] - side->offsets[0] : 0};
}

static int send_page_tables(const xb_gpu_copy *copy, uint64_t slot, xb_pieces *pieces, void *stream)
{
    uint64_t page_blocks = copy->layers * copy->rows, pages = copy->source.batch / page_blocks;
    uint64_t turn = copy->posted % copy->depth * 2 * copy->max_pages;
    uint64_t *host = copy->host_pages + turn, *device = copy->device_pages + turn;
    assert(pages <= copy->max_pages && copy->source.batch % page_blocks == 0);
    for (uint64_t page = 0; page < pages; page++) {
        host[page] = xb_block_offset(&copy->destination, slot, page * page_blocks);
        host[pages + page] = xb_block_offset(&copy->source, slot, page * page_blocks);
    }
    pieces->to_table = device, pieces->from_table = device + pages;
    pieces->page_blocks = (uint32_t)page_blocks, pieces->rows = (uint32_t)copy->rows;
    pieces->to_strides = strides_of(copy, &copy->destination);
    pieces->from_strides = strides_of(copy, &copy->source);
    return copy->gpu->copy(device, host, 2 * pages * sizeof *host, stream);
}

int xb_gpu_send_slot(const xb_gpu_copy *copy, uint64_t slot, xb_pieces *pieces, void *stream)
{
    uint64_t batch = copy->source.batch;
#ifndef NDEBUG
    for (uint64_t i = 0; i < batch; i++)
        span_of(copy, slot, i);
#endif
    *pieces = xb_pieces_of(copy, slot * batch, batch);
    if (copy->layers)
        return send_page_tables(copy, slot, pieces, stream);
    if (batch == 1) { /* spares the kernel a dependent load */
        pieces->from = xb_block(&copy->source, slot, 0);
        pieces->to = xb_block(&copy->destination, slot, 0);
    }
    return 0;
}

int xb_gpu_launch(const xb_gpu_copy *copy, uint64_t grid, uint64_t threads, void **arguments, void *stream)
{
    /* A grid that is too large is passed as 0, so that the driver refuses it rather than truncating it. */
    return copy->gpu->launch(copy->kernel, grid > MAX_GRID ? 0 : (unsigned)grid, 1, 1, (unsigned)threads, 1, 1, 0,
                             stream, arguments, NULL);
}

int xb_gpu_launch_copy(const xb_gpu_copy *copy, xb_pieces pieces, void *stream)
{
    unsigned threads = copy->max_sms ? FEW_SMS_THREADS : KERNEL_THREADS, groups = threads / XB_THREADS_PER_PIECE;
    if (copy->pace_gb_s > 0)
        pieces.piece_ps = (uint32_t)(1e3 * (double)pieces.block_bytes / (double)pieces.per_block / copy->pace_gb_s);
    uint64_t grid = (pieces.count + groups - 1) / groups;
    grid = copy->max_sms ? xb_min(copy->max_sms, grid) : grid;
    return xb_gpu_launch(copy, grid, threads, (void *[]){&pieces}, stream);
}

XB_EXPORT int xb_gpu_post_kernel(void *context, uint64_t slot)
{
    xb_gpu_copy *copy = context;
    xb_pieces pieces;
    int status = xb_gpu_send_slot(copy, slot, &pieces, copy->stream);
    status = status ? status : xb_gpu_launch_copy(copy, pieces, copy->stream);
    return xb_gpu_finish_post(copy, status, "launching the copy kernel");
}

XB_EXPORT int xb_gpu_post_bulk(void *context, uint64_t slot)
{
    xb_gpu_copy *copy = context;
    xb_pieces tiles;
    int status = xb_gpu_send_slot(copy, slot, &tiles, copy->stream);
    tiles.per_block = (tiles.block_bytes + BULK_TILE_BYTES - 1) / BULK_TILE_BYTES;
    tiles.count = tiles.per_block * copy->source.batch;
    status = status ? status : xb_gpu_launch(copy, tiles.count, 1, (void *[]){&tiles}, copy->stream);
    return xb_gpu_finish_post(copy, status, "launching the bulk copy");
}
