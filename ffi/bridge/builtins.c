/* The bridge's operations as packed functions, in the manner of the core's. */
#include <stdlib.h>

#include "cpython.h"

#pragma GCC diagnostic ignored "-Wunused-parameter" /* the signature is not theirs to choose */
#define BUILTIN(name) static int name(void *_, const PCValue *args, int32_t count, PCValue *result)

static void release_owner(void *owner) { pc_release(owner); }

/* (owner, address, read_only, dtype, *shape, *strides), from a NumPy array that was checked. */
BUILTIN(view) {
    int32_t ndim = (count - 4) / 2;
    int64_t extents[2 * PC_MAX_DIMENSIONS];
    for (int32_t i = 0; i < 2 * ndim && i < 2 * PC_MAX_DIMENSIONS; i++)
        extents[i] = args[4 + i].as_int;
    PCDLTensor dl = {
        .data = (void *)(intptr_t)args[1].as_int,
        .device = {PC_CPU, 0},
        .ndim = ndim,
        .dtype = args[3].as_data_type,
        .shape = extents,
        .strides = extents + ndim,
    };
    uint32_t flags = args[2].as_int ? PC_TENSOR_READ_ONLY : 0;
    PCTensor *tensor;
    if (pc_tensor_wrap(&dl, flags, pc_retain(args[0].as_object), release_owner, &tensor)) return -1;
    *result = pc_object(&tensor->header);
    return 0;
}

typedef struct {
    PCString string;
    PCObject *tensor;
} TensorBytes;

static void delete_tensor_bytes(PCObject *self, int flags) {
    pc_release(((TensorBytes *)self)->tensor);
    free(self);
}

/* (tensor) to bytes that share its memory, which is uint8, never changes, and has a NUL after. */
BUILTIN(as_bytes) {
    const PCDLTensor *dl = &((const PCTensor *)args[0].as_object)->dl;
    TensorBytes *bytes = pc_object_allocate(sizeof *bytes, PC_BYTES, delete_tensor_bytes);
    if (!bytes) return -1;
    bytes->string.span = (PCSpan){dl->data, (size_t)pc_tensor_size(dl)};
    bytes->tensor = pc_retain(args[0].as_object);
    *result = pc_object(&bytes->string.header);
    return 0;
}

BUILTIN(from_dlpack) { return pc_py_call(pc_py_from_dlpack, NULL, args, count, result); }
BUILTIN(to_dlpack) { return pc_py_call(pc_py_to_dlpack, NULL, args, count, result); }

static int get_buffer(PyObject *self, void *buffer, int flags) {
    PyObject *array = PyObject_CallMethod(self, "__array__", NULL);
    int status = array ? PyObject_GetBuffer(array, buffer, flags) : -1;
    Py_DecRef(array);
    return status;
}

BUILTIN(create_buffer_base) {
    static PyType_Slot slots[] = {{Py_bf_getbuffer, (void *)get_buffer}, {0}};
    static PyType_Spec spec = {"packcall.ffi._BufferBase", 0, 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
    return pc_py_return(PyType_FromSpec(&spec), result);
}

/* A base class that serves the buffer protocol from __array__, as no Python class can before 3.12.
 */
BUILTIN(buffer_base) { return pc_py_call(create_buffer_base, NULL, args, count, result); }

BUILTIN(close_python) {
    pc_py_close();
    return 0;
}

BUILTIN(before_fork) {
    pc_py_before_fork();
    return 0;
}

BUILTIN(after_fork) {
    pc_py_after_fork();
    return 0;
}

static const PCBuiltin bridge_builtins[] = {
    {"view", "oibd*", view, PC_FUNCTION_LEAF},
    {"from_dlpack", "o", from_dlpack, 0},
    {"to_dlpack", "tbb", to_dlpack, 0},
    {"buffer_base", "", buffer_base, 0},
    {"close_python", "", close_python, 0},
    {"before_fork", "", before_fork, 0},
    {"after_fork", "", after_fork, 0},
    {"as_bytes", "t", as_bytes, 0},
    {0},
};

int pc_py_builtins(PCValue *out) { return pc_builtins_create(bridge_builtins, out); }
