/* One transfer's blocks as a run of bytes, for calls that take I/O vectors and may stop at any byte. */
#ifndef XFERBENCH_VECTORS_H
#define XFERBENCH_VECTORS_H

#include <sys/uio.h>

#include "xferbench.h"

#define XB_MAX_VECTORS 1024 /* the kernel's IOV_MAX */

static inline uint64_t xb_transfer_bytes(const xb_blocks *blocks)
{
    return blocks->block_bytes * blocks->batch;
}

/* The slot's bytes from `position` to the end of their block, but not past `end`. */
static inline struct iovec xb_piece(const xb_blocks *blocks, uint64_t slot, uint64_t position, uint64_t end)
{
    uint64_t index = position / blocks->block_bytes, skipped = position % blocks->block_bytes;
    return (struct iovec){xb_block(blocks, slot, index) + skipped, xb_min(blocks->block_bytes - skipped, end - position)};
}

/* Describes the slot's bytes from `position` towards `end` in at most XB_MAX_VECTORS pieces, and gives their number.
 * Neighbouring blocks stay apart, so that a batch costs what its number of descriptors costs. */
static inline size_t xb_fill_vectors(struct iovec *vectors, const xb_blocks *blocks, uint64_t slot, uint64_t position,
                                     uint64_t end)
{
    size_t count = 0;
    for (; position < end && count < XB_MAX_VECTORS; position += vectors[count++].iov_len)
        vectors[count] = xb_piece(blocks, slot, position, end);
    return count;
}

#endif
