/* A function whose time is all in waiting for memory. */
#include <packcall/packcall.h>

/* chase(next, ...) follows the chain of indices in an int64 tensor, until it is back at 0. */
PC_EXPORT(chase)(void *context, const PCValue *args, int32_t count, PCValue *result) {
    (void)context, (void)count, (void)result;
    const volatile int64_t *next = pc_value_tensor(&args[0])->data;
    for (int64_t at = next[0]; at;) at = next[at];
    return 0;
}
