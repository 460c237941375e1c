/* Ping-pong over a one-sided transfer: each side delivers its bytes, then rings the other through shared memory. */
#include <stdatomic.h>

#include "xferbench.h"

typedef struct {
    xb_transfer send;
    _Atomic uint64_t *ring, *listen;
    uint64_t turn;
} xb_doorbell;

static int send_and_ring(xb_doorbell *bell, uint64_t slot)
{
    int state = bell->send.post(bell->send.context, slot);
    while (state == XB_PENDING)
        state = xb_stopping() ? XB_FAILED : bell->send.poll(bell->send.context);
    if (state == XB_DONE)
        atomic_store_explicit(bell->ring, bell->turn, memory_order_release);
    return state;
}

static int await_ring(xb_doorbell *bell)
{
    for (uint32_t spins = 0; atomic_load_explicit(bell->listen, memory_order_acquire) != bell->turn;) {
        xb_relax(&spins);
        if (spins % 1024 == 0 && xb_stopping())
            return XB_FAILED;
    }
    return XB_DONE;
}

XB_EXPORT int xb_doorbell_ask(void *context, uint64_t slot)
{
    xb_doorbell *bell = context;
    bell->turn++;
    return send_and_ring(bell, slot) == XB_DONE ? await_ring(bell) : XB_FAILED;
}

XB_EXPORT int xb_doorbell_answer(void *context, uint64_t slot)
{
    xb_doorbell *bell = context;
    bell->turn++;
    return await_ring(bell) == XB_DONE ? send_and_ring(bell, slot) : XB_FAILED;
}
