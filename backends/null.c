#include "xferbench.h"

XB_EXPORT int xb_null_post(void *context, uint64_t slot)
{
    (void)context, (void)slot;
    return XB_DONE;
}
