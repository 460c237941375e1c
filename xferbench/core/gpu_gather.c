/* The gather engine: a kernel packs or unpacks blocks in the GPU's own memory, and copy engines cross the link. */
#include "gpu_copy.h"

enum { BUFFERS = 4 }; /* must match gpu/gather.py */

/* All copies share one stream, so that the link never idles between them. Each buffer's kernels have their own,
 * so that all those that wait for a GEMM's SMs run when it ends. */
typedef struct {
    xb_gpu_copy copy;
    uint64_t is_outward, has_batch_copy, chunk_blocks, chunks_posted;
    char *buffers[BUFFERS];
    void *streams[BUFFERS], *filled[BUFFERS], *emptied[BUFFERS], *link_stream, *tables_sent;
    /* for gather-held: the kernel hold_sms of gpu/table_copy.cu, and the count in pinned memory that it watches */
    void *holder, *holder_stream;
    volatile uint64_t *launches;
    uint64_t held_sms;
} xb_gather;

/* Makes one copy per contiguous run on the far side, as a batch if possible so that the link does not idle between. */
static int copy_runs(const xb_gather *gather, uint64_t slot, uint64_t first, uint64_t end, char *buffer, void *stream)
{
    const xb_gpu_copy *copy = &gather->copy;
    const xb_blocks *far = gather->is_outward ? &copy->destination : &copy->source;
    size_t runs = 0;
    for (uint64_t index = first; index < end; runs++) {
        char *run = xb_block(far, slot, index++);
        uint64_t run_bytes = far->block_bytes;
        for (; index < end && xb_block(far, slot, index) == run + run_bytes; index++)
            run_bytes += far->block_bytes;
        copy->batch_to[runs] = gather->is_outward ? run : buffer;
        copy->batch_from[runs] = gather->is_outward ? buffer : run;
        copy->batch_sizes[runs] = run_bytes;
        buffer += run_bytes;
    }
    if (gather->has_batch_copy && runs > 1)
        return copy->gpu->copy_batch(copy->batch_to, copy->batch_from, copy->batch_sizes, runs, 1, stream);
    int status = 0;
    for (size_t i = 0; i < runs && status == 0; i++)
        status = copy->gpu->copy(copy->batch_to[i], copy->batch_from[i], copy->batch_sizes[i], stream);
    return status;
}

static int hold_sms(xb_gather *gather)
{
    const xb_gpu *gpu = gather->copy.gpu;
    void *arguments[] = {&gather->launches};
    *gather->launches += 1;
    if (gpu->stream_query(gather->holder_stream) == XB_GPU_BUSY)
        return 0;
    return gpu->launch(gather->holder, (unsigned)gather->held_sms, 1, 1, 1, 1, 1, 0, gather->holder_stream, arguments,
                       NULL);
}

/* Packs or unpacks the blocks from `first` to `end` of the slot that `pieces` describes. */
static int launch_chunk(xb_gather *gather, xb_pieces pieces, uint64_t first, uint64_t end, uint64_t turn)
{
    pieces.count = pieces.per_block * (end - first);
    if (pieces.page_blocks)
        pieces.first = (uint32_t)first;
    else
        pieces.to_table += first, pieces.from_table += first;
    if (gather->is_outward)
        pieces.to = gather->buffers[turn], pieces.to_table = NULL;
    else
        pieces.from = gather->buffers[turn], pieces.from_table = NULL;
    int status = gather->held_sms ? hold_sms(gather) : 0;
    status = status ? status : gather->copy.gpu->stream_follow(gather->streams[turn], gather->tables_sent, 0);
    return status ? status : xb_gpu_launch_copy(&gather->copy, pieces, gather->streams[turn]);
}

/* Fills a chunk's buffer once it is empty, or empties it once it is full. A kernel does one step, and the copy engine
 * the other. */
static int post_step(xb_gather *gather, uint64_t slot, xb_pieces pieces, uint64_t chunk, uint64_t is_emptying)
{
    const xb_gpu *gpu = gather->copy.gpu;
    uint64_t turn = (gather->chunks_posted + chunk) % BUFFERS, first = chunk * gather->chunk_blocks;
    uint64_t left = gather->copy.source.batch - first;
    uint64_t end = first + xb_min(left, gather->chunk_blocks);
    void *after = (is_emptying ? gather->filled : gather->emptied)[turn];
    void *done = (is_emptying ? gather->emptied : gather->filled)[turn];
    int crosses = is_emptying == gather->is_outward;
    void *stream = crosses ? gather->link_stream : gather->streams[turn];
    /* The CPU waits before it launches a kernel, as kernels that wait on the GPU slow the link beside a GEMM. */
    int status = crosses ? gpu->stream_follow(stream, after, 0) : gpu->event_wait(after);
    if (status == 0)
        status = crosses ? copy_runs(gather, slot, first, end, gather->buffers[turn], stream)
                         : launch_chunk(gather, pieces, first, end, turn);
    status = status ? status : gpu->event_record(done, stream);
    int is_buffers_last = is_emptying && left <= BUFFERS * gather->chunk_blocks;
    return status == 0 && is_buffers_last ? gpu->stream_follow(gather->copy.stream, done, 0) : status;
}

XB_EXPORT int xb_gpu_post_gather(void *context, uint64_t slot)
{
    xb_gather *gather = context;
    uint64_t chunks = (gather->copy.source.batch + gather->chunk_blocks - 1) / gather->chunk_blocks;
    uint64_t lead = gather->is_outward ? 0 : BUFFERS - 1; /* the link has these copies to make while the host waits */
    void *first_stream = gather->streams[gather->chunks_posted % BUFFERS];
    xb_pieces pieces;
    int status = xb_gpu_send_slot(&gather->copy, slot, &pieces, first_stream);
    status = status ? status : gather->copy.gpu->event_record(gather->tables_sent, first_stream);
    for (uint64_t chunk = 0; chunk < chunks + lead && status == 0; chunk++) {
        if (chunk < chunks)
            status = post_step(gather, slot, pieces, chunk, 0);
        if (chunk >= lead && status == 0)
            status = post_step(gather, slot, pieces, chunk - lead, 1);
        xb_progress();
        if (xb_stopping())
            return XB_FAILED;
    }
    gather->chunks_posted += chunks;
    return xb_gpu_finish_post(&gather->copy, status, "gathering and copying");
}
