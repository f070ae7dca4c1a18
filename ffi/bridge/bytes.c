/* Large `bytes`, such as a model, cross to native code and back without a copy. */
#include <stdlib.h>

#include "cpython.h"

enum { LEAST_SHARED = 1 << 20 }; /* a smaller copy is freed without waiting for the GIL */

typedef struct {
    PCString string;
    PyObject *owner;
} SharedBytes;

static void delete_shared(PCObject *self, int flags) {
    (void)flags;
    pc_py_release(((SharedBytes *)self)->owner);
    free(self);
}

int pc_py_bytes(PyObject *bytes, size_t size, PCValue *out) {
    const char *data = PyBytes_AsString(bytes);
    if (size < LEAST_SHARED) return pc_bytes_create(data, size, out);
    SharedBytes *shared = malloc(sizeof *shared);
    if (!shared) return pc_error_raise("MemoryError", "out of memory");
    PCObject header = {.count = PC_SOLE_REFERENCE, .type = PC_BYTES, .deleter = delete_shared};
    *shared = (SharedBytes){{header, {data, size}}, bytes};
    Py_IncRef(bytes);
    *out = pc_object(&shared->string.header);
    return 0;
}

PyObject *pc_py_bytes_owner(const PCValue *value) {
    bool is_shared = value->type == PC_BYTES && value->as_object->deleter == delete_shared;
    return is_shared ? ((SharedBytes *)value->as_object)->owner : NULL;
}
