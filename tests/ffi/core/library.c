/* A module in plain C. */
#include <packcall/packcall.h>

PC_EXPORT_LEAF(add)(void *context, const PCValue *args, int32_t count, PCValue *result) {
    (void)context;
    if (count != 2 || args[0].type != PC_INT || args[1].type != PC_INT)
        return pc_error_raise("TypeError", "add takes two ints");
    *result = pc_int(args[0].as_int + args[1].as_int);
    return 0;
}
