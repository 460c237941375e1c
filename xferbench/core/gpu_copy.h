/* What the GPU engines share. */
#ifndef XFERBENCH_GPU_COPY_H
#define XFERBENCH_GPU_COPY_H

#include "gpu.h"

enum { XB_PIECE_BYTES = 2048, XB_THREADS_PER_PIECE = 32 }; /* must match gpu/pieces.cuh */

typedef struct {
    const xb_gpu *gpu;
    void *context, *stream;
    xb_blocks source, destination;
    void **events; /* a ring of `depth`; unused at depth 1 */
    uint64_t depth, posted, done;
    /* batch and gather engines: scratch rows of `batch` entries */
    void **batch_to, **batch_from;
    size_t *batch_sizes;
    /* graph engine: a graph for each slot, or a ring of `depth` graphs with their nodes, to re-point */
    void **graphs, **nodes;
    /* engines with a kernel: the offset tables in device memory, and the SMs that it may take, or 0 for any */
    void *kernel;
    const uint64_t *source_table, *destination_table;
    uint64_t max_sms;
    /* engines that take page tables: the shape of a page (see Blocks in transfer.py), and two rings of `depth` pairs
     * of tables with room for `max_pages` entries each, in pinned memory and on the device */
    uint64_t layers, rows, max_pages;
    uint64_t *host_pages, *device_pages;
    double pace_gb_s; /* the most that a kernel with `max_sms` sends, or 0 for no limit */
} xb_gpu_copy;

typedef struct {
    uint64_t layer_bytes, row_bytes;
} xb_strides;

/* A kernel's view of a transfer: Pieces in gpu/pieces.cuh. */
typedef struct {
    char *to;
    const char *from;
    const uint64_t *to_table, *from_table;
    uint64_t block_bytes, per_block, count;
    uint32_t page_blocks, rows, first, piece_ps;
    xb_strides to_strides, from_strides;
} xb_pieces;

/* Returns the kernel argument for `blocks` blocks, starting at entry `first` of the offset tables. */
static inline xb_pieces xb_pieces_of(const xb_gpu_copy *copy, uint64_t first, uint64_t blocks)
{
    uint64_t block_bytes = copy->source.block_bytes, per_block = (block_bytes + XB_PIECE_BYTES - 1) / XB_PIECE_BYTES;
    return (xb_pieces){.to = copy->destination.base,
                       .from = copy->source.base,
                       .to_table = copy->destination_table ? copy->destination_table + first : NULL,
                       .from_table = copy->source_table ? copy->source_table + first : NULL,
                       .block_bytes = block_bytes,
                       .per_block = per_block,
                       .count = per_block * blocks};
}

/* Sets `pieces` to the whole slot, after sending its page tables on `stream` if the engine takes such.
 * Returns the driver's status. */
int xb_gpu_send_slot(const xb_gpu_copy *copy, uint64_t slot, xb_pieces *pieces, void *stream);

/* These launch the engine's kernel, which for the second is one of gpu/table_copy.cu, and give the driver's status. */
int xb_gpu_launch(const xb_gpu_copy *copy, uint64_t grid, uint64_t threads, void **arguments, void *stream);
int xb_gpu_launch_copy(const xb_gpu_copy *copy, xb_pieces pieces, void *stream);
XB_EXPORT int xb_gpu_poll(void *context);
/* Records the completion event of the work just put on `copy->stream`. Returns XB_PENDING, or XB_FAILED. */
int xb_gpu_finish_post(xb_gpu_copy *copy, int status, const char *doing);

#endif
