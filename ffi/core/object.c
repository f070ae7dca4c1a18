/* Reference counts, and the ownership of values. */
#include <stdlib.h>

#include "core.h"

_Static_assert(sizeof(PCValue) == 16, "a value must have tvm-ffi's layout");

enum { DESTROY_AND_FREE = 3 };

void *pc_object_allocate(size_t size, int32_t type, PCDeleter deleter) {
    PCObject *object = malloc(size);
    if (!object) {
        pc_error_raise("MemoryError", "cannot allocate %zu bytes for a %s", size,
                       pc_type_name(type));
        return NULL;
    }
    *object = (PCObject){.count = PC_SOLE_REFERENCE, .type = type, .deleter = deleter};
    return object;
}

void pc_object_free(PCObject *self, int flags) {
    (void)flags;
    free(self);
}

PCObject *pc_retain(PCObject *object) {
    if (object) __atomic_fetch_add(&object->count, 1, __ATOMIC_RELAXED);
    return object;
}

void pc_release(PCObject *object) {
    if (object && __atomic_fetch_sub(&object->count, 1, __ATOMIC_ACQ_REL) == PC_SOLE_REFERENCE)
        object->deleter(object, DESTROY_AND_FREE);
}

bool pc_release_if_quiet(PCObject *object) {
    if (object->deleter == pc_object_free) {
        pc_release(object);
        return true;
    }
    uint64_t count = __atomic_load_n(&object->count, __ATOMIC_RELAXED);
    while (count != PC_SOLE_REFERENCE) {
        if (__atomic_compare_exchange_n(&object->count, &count, count - 1, true, __ATOMIC_RELEASE,
                                        __ATOMIC_RELAXED))
            return true;
    }
    return false;
}

static int copy_tensor(const PCDLTensor *view, PCValue *out) {
    PCTensor *copy;
    if (pc_tensor_create(view->shape, view->ndim, view->dtype, &copy)) return -1;
    if (pc_tensor_copy(view, &copy->dl)) {
        pc_release(&copy->header);
        return -1;
    }
    copy->flags |= PC_TENSOR_READ_ONLY;
    *out = pc_object(&copy->header);
    return 0;
}

int pc_value_own(const PCValue *value, PCValue *out) {
    if (value->type == PC_TENSOR_VIEW) return copy_tensor(value->as_pointer, out);
    if (value->type == PC_C_STR || value->type == PC_BYTES_VIEW) {
        PCSpan span = pc_value_span(value);
        return value->type == PC_C_STR ? pc_str_create(span.data, span.size, out)
                                       : pc_bytes_create(span.data, span.size, out);
    }
    if (value->type >= PC_FIRST_OBJECT) pc_retain(value->as_object);
    *out = *value;
    return 0;
}

void pc_value_clear(PCValue *value) {
    PCValue old = *value;
    *value = (PCValue){0};
    if (old.type >= PC_FIRST_OBJECT) pc_release(old.as_object);
}

const char *pc_type_name(int32_t type) {
    static const char *const names[] = {
        [PC_NONE] = "None",
        [PC_INT] = "int",
        [PC_BOOL] = "bool",
        [PC_FLOAT] = "float",
        [PC_POINTER] = "pointer",
        [PC_DATA_TYPE] = "dtype",
        [PC_DEVICE] = "device",
        [PC_TENSOR_VIEW] = "tensor",
        [PC_C_STR] = "str",
        [PC_BYTES_VIEW] = "bytes",
        [PC_SMALL_STR] = "str",
        [PC_SMALL_BYTES] = "bytes",
        [PC_STR] = "str",
        [PC_BYTES] = "bytes",
        [PC_ERROR] = "error",
        [PC_FUNCTION] = "function",
        [PC_TENSOR] = "tensor",
        [PC_ARRAY] = "list",
        [PC_MAP] = "dict",
        [PC_MODULE] = "module",
        [PC_OPAQUE] = "Python object",
    };
    bool known = (uint32_t)type < sizeof names / sizeof *names && names[type];
    return known ? names[type] : "unknown";
}
