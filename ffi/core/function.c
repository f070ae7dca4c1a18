/* Function objects. */
#include "core.h"

static int call_on_self(void *self, const PCValue *args, int32_t count, PCValue *result) {
    return pc_dispatch(self, args, count, result);
}

static void delete_function(PCObject *self, int flags) {
    PCFunction *function = (PCFunction *)self;
    function->destructor(function->context);
    pc_object_free(self, flags);
}

int pc_function_create(PCPackedCall call, void *context, PCDestructor destructor, uint32_t flags,
                       PCObject **out) {
    PCFunction *function = pc_object_allocate(sizeof *function, PC_FUNCTION,
                                              destructor ? delete_function : pc_object_free);
    if (!function) {
        if (destructor) destructor(context);
        return pc_error_no_memory();
    }
    *function =
        (PCFunction){function->header, call_on_self, NULL, call, context, destructor, flags};
    *out = &function->header;
    return 0;
}

int pc_function_call(PCObject *function, const PCValue *args, int32_t count, PCValue *out) {
    if (function && function->type == PC_FUNCTION)
        return pc_dispatch((PCFunction *)function, args, count, out);
    *out = (PCValue){0};
    return pc_error_raise("TypeError", "expected a function, got %s",
                          pc_type_name(pc_object(function).type));
}
