/* Cross-memory attach: the kernel copies between this process's blocks and another's. */
#include <errno.h>
#include <string.h>

#include "vectors.h"

#define MAX_CALL_BYTES (64u << 20) /* keeps a long transfer quick to stop */

typedef struct {
    xb_blocks local, remote;
    int pid, is_write;
} xb_cma;

XB_EXPORT int xb_cma_post(void *context, uint64_t slot)
{
    const xb_cma *cma = context;
    struct iovec local[XB_MAX_VECTORS], remote[XB_MAX_VECTORS];
    for (uint64_t position = 0, end = xb_transfer_bytes(&cma->local);;) {
        uint64_t limit = xb_min(end, position + MAX_CALL_BYTES);
        size_t count = xb_fill_vectors(local, &cma->local, slot, position, limit);
        xb_fill_vectors(remote, &cma->remote, slot, position, limit);
        ssize_t moved = cma->is_write ? process_vm_writev(cma->pid, local, count, remote, count, 0)
                                      : process_vm_readv(cma->pid, local, count, remote, count, 0);
        if (moved <= 0)
            return xb_fail("cannot %s the memory of the peer, process %d: %s", cma->is_write ? "write" : "read",
                           cma->pid, errno == ESRCH ? "it has died" : strerror(errno));
        if ((position += (uint64_t)moved) == end)
            return XB_DONE;
        xb_progress();
        if (xb_stopping())
            return XB_FAILED;
    }
}
