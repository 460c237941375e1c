/* Posts RDMA writes and reads, and reaps their completions. Python connects the queue pairs (QPs).
 *
 * Work requests go out in lists, to a lane's QPs in turn. Only the last request of a list is signalled.
 */
#include <stdlib.h>
#include <string.h>

#include "xferbench.h"

enum { MAX_QPS = 64, MAX_LIST_LENGTH = 32, MAX_LISTS = 1024, REAPED_AT_ONCE = 16 };

/* These mirror <infiniband/verbs.h>, so that building needs no RDMA headers. */
enum { SEND_SIGNALED = 2 };

typedef struct {
    uint64_t addr;
    uint32_t length, lkey;
} verbs_sge;

typedef struct verbs_send_wr {
    uint64_t wr_id;
    struct verbs_send_wr *next;
    verbs_sge *sg_list;
    uint32_t num_sge, opcode, send_flags;
    uint64_t remote_addr;
    uint32_t rkey;
    uint64_t unused[9];
} verbs_send_wr;

typedef struct {
    uint64_t wr_id;
    uint32_t status, opcode, vendor_err, unused[7];
} verbs_wc;

/* One thread's QPs and completion queue, as Python made them. */
typedef struct {
    int (*post_send)(void *qp, verbs_send_wr *first, verbs_send_wr **refused);
    int (*poll_cq)(void *cq, int most, verbs_wc *completions);
    const char *name;
    void *cq, *qps[MAX_QPS];
    uint32_t qp_count, queue_depth;
    uint32_t failed_status, vendor_error; /* from the completion that failed, for Python to explain */
} verbs_queues;

/* The state that all transfers of one thread share. Python allocates it zeroed, and fills in `queues`. */
typedef struct {
    verbs_queues queues;
    uint64_t queued, completed; /* counts of requests; `completed` stops at the oldest list that is not done */
    uint64_t posted_lists, completed_lists;
    uint32_t unposted, next_qp, in_flight[MAX_QPS];
    verbs_send_wr requests[MAX_LIST_LENGTH];
    verbs_sge pieces[MAX_LIST_LENGTH];
    struct {
        uint8_t qp, length, is_done;
    } lists[MAX_LISTS];
} verbs_lane;

typedef struct {
    verbs_lane *lane;
    xb_blocks near, far;
    uint64_t piece_bytes, requests_per_transfer;
    uint32_t opcode, lkey, rkey, list_length;
    uint32_t may_wait;              /* a short list may wait for the next post, or else for the next poll */
    uint64_t in_flight, oldest_end; /* the oldest transfer is done once `completed` reaches `oldest_end` */
} verbs_transfer;

XB_EXPORT const size_t xb_verbs_lane_bytes = sizeof(verbs_lane);

static int reap(verbs_lane *lane)
{
    verbs_wc completions[REAPED_AT_ONCE];
    const int count = lane->queues.poll_cq(lane->queues.cq, REAPED_AT_ONCE, completions);
    if (count <= 0)
        return count ? xb_fail("RDMA %s: the completion queue failed; see dmesg", lane->queues.name) : XB_PENDING;
    for (const verbs_wc *completion = completions; completion < completions + count; completion++) {
        if (completion->status) {
            lane->queues.failed_status = completion->status;
            lane->queues.vendor_error = completion->vendor_err;
            return XB_FAILED;
        }
        lane->lists[completion->wr_id].is_done = 1;
    }
    for (uint64_t oldest; lane->lists[oldest = lane->completed_lists % MAX_LISTS].is_done; lane->completed_lists++) {
        lane->lists[oldest].is_done = 0;
        lane->in_flight[lane->lists[oldest].qp] -= lane->lists[oldest].length;
        lane->completed += lane->lists[oldest].length;
    }
    xb_progress();
    return XB_PENDING;
}

/* Posts the unposted requests as one list, after waiting for room in the next QP's send queue. */
static int post_list(verbs_lane *lane)
{
    const uint32_t qp = lane->next_qp, length = lane->unposted;
    while (lane->in_flight[qp] + length > lane->queues.queue_depth ||
           lane->posted_lists - lane->completed_lists == MAX_LISTS)
        if (reap(lane) == XB_FAILED || xb_stopping())
            return XB_FAILED;
    verbs_send_wr *last = &lane->requests[length - 1], *refused;
    last->wr_id = lane->posted_lists++ % MAX_LISTS;
    last->next = NULL;
    last->send_flags = SEND_SIGNALED;
    lane->lists[last->wr_id].qp = (uint8_t)qp;
    lane->lists[last->wr_id].length = (uint8_t)length;
    lane->in_flight[qp] += length;
    lane->unposted = 0;
    lane->next_qp = qp + 1 == lane->queues.qp_count ? 0 : qp + 1;
    const int error = lane->queues.post_send(lane->queues.qps[qp], lane->requests, &refused);
    if (!error)
        return XB_PENDING;
    /* Some providers refuse requests once a QP has failed, and then its completion holds the cause. */
    if (reap(lane) == XB_FAILED)
        return XB_FAILED;
    return xb_fail("RDMA %s: the NIC refused a request: %s", lane->queues.name, strerror(abs(error)));
}

XB_EXPORT int xb_verbs_post(void *context, uint64_t slot)
{
    verbs_transfer *self = context;
    verbs_lane *lane = self->lane;
    const uint64_t block_bytes = self->near.block_bytes;
    const int was_idle = lane->queued == lane->completed;
    for (uint64_t index = 0; index < self->near.batch; index++) {
        const uint64_t near = (uintptr_t)xb_block(&self->near, slot, index);
        const uint64_t far = (uintptr_t)xb_block(&self->far, slot, index);
        for (uint64_t offset = 0; offset < block_bytes; offset += self->piece_bytes) {
            const uint64_t size_bytes = xb_min(block_bytes - offset, self->piece_bytes);
            verbs_send_wr *request = &lane->requests[lane->unposted];
            request->sg_list = &lane->pieces[lane->unposted];
            *request->sg_list = (verbs_sge){near + offset, (uint32_t)size_bytes, self->lkey};
            request->next = request + 1;
            request->num_sge = 1;
            request->opcode = self->opcode;
            request->send_flags = 0;
            request->remote_addr = far + offset;
            request->rkey = self->rkey;
            if (++lane->unposted >= self->list_length && post_list(lane) == XB_FAILED)
                return XB_FAILED;
        }
    }
    lane->queued += self->requests_per_transfer;
    if (self->in_flight++ == 0)
        self->oldest_end = lane->queued;
    return lane->unposted && (was_idle || !self->may_wait) ? post_list(lane) : XB_PENDING;
}

XB_EXPORT int xb_verbs_poll(void *context)
{
    verbs_transfer *self = context;
    verbs_lane *lane = self->lane;
    if (lane->completed < self->oldest_end) {
        if ((lane->unposted && post_list(lane) == XB_FAILED) || reap(lane) == XB_FAILED)
            return XB_FAILED;
        if (lane->completed < self->oldest_end)
            return XB_PENDING;
    }
    self->in_flight--;
    self->oldest_end += self->requests_per_transfer;
    return XB_DONE;
}
