/* The interface between the timed loop and a native backend. */
#ifndef XFERBENCH_H
#define XFERBENCH_H

#include <assert.h>
#include <stddef.h>
#include <stdint.h>

#define XB_EXPORT __attribute__((visibility("default")))

enum { XB_FAILED = -1, XB_PENDING = 0, XB_DONE = 1 };

/* A prepared transfer. "Done" always means that the bytes are at the destination. */
typedef struct {
    void *context;
    /* Starts moving one slot. Returns XB_DONE if this transfer and all before it are done. */
    int (*post)(void *context, uint64_t slot);
    /* Returns XB_DONE if the oldest transfer in flight is done. Never called if post always returns XB_DONE. */
    int (*poll)(void *context);
} xb_transfer;

/* One side's blocks: `slots` rows of `batch` offsets into a region. */
typedef struct {
    char *base;
    uint64_t region_bytes;
    const uint64_t *offsets;
    uint64_t block_bytes;
    uint64_t batch;
    uint64_t slots;
} xb_blocks;

static inline uint64_t xb_min(uint64_t one, uint64_t other)
{
    return one < other ? one : other;
}

static inline uint64_t xb_block_offset(const xb_blocks *blocks, uint64_t slot, uint64_t index)
{
    assert(slot < blocks->slots && index < blocks->batch);
    uint64_t offset = blocks->offsets[slot * blocks->batch + index];
    assert(offset <= blocks->region_bytes && blocks->block_bytes <= blocks->region_bytes - offset);
    return offset;
}

static inline char *xb_block(const xb_blocks *blocks, uint64_t slot, uint64_t index)
{
    return blocks->base + xb_block_offset(blocks, slot, index);
}

/* Records why the calling thread's transfer failed, and gives XB_FAILED. */
XB_EXPORT int xb_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Returns the message of the calling thread's last xb_fail. */
XB_EXPORT const char *xb_last_error(void);
/* Returns true once the run is stopping. A hook that waits must call it every 100 ms or sooner, and then fail. */
XB_EXPORT int xb_stopping(void);
/* Tells the watchdog that a long transfer is still moving bytes. */
XB_EXPORT void xb_progress(void);
/* Call this in each iteration of a spin wait. It yields the core now and then, as the peer may need it. */
XB_EXPORT void xb_relax(uint32_t *spins);
XB_EXPORT uint64_t xb_now_ns(void);

#endif
