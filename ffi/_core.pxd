# What the Cython binding uses of the core and the bridge.

from cpython.object cimport PyObject
from libc.stdint cimport int32_t, int64_t, uint32_t


cdef extern from "bridge/bridge.h" nogil:
    enum:
        PC_NONE, PC_INT, PC_BOOL, PC_FLOAT, PC_TENSOR_VIEW, PC_C_STR, PC_BYTES_VIEW, PC_SMALL_STR
        PC_SMALL_BYTES, PC_FIRST_OBJECT, PC_STR, PC_BYTES, PC_FUNCTION, PC_TENSOR, PC_ARRAY, PC_MAP
        PC_MODULE, PC_OPAQUE, PC_FUNCTION_LEAF, PC_ARRAY_TUPLE

    ctypedef struct PCObject:
        int32_t type

    ctypedef struct PCValue:
        int32_t type
        uint32_t small_size
        int64_t as_int
        double as_float
        PCObject *as_object

    ctypedef struct PCSpan:
        const char *data
        size_t size

    ctypedef struct PCError:
        const char *kind
        const char *message
        PCObject *cause

    ctypedef struct PCFunction:
        uint32_t flags

    ctypedef struct PCContainer:
        const PCValue *items
        size_t size
        uint32_t flags

    ctypedef struct PCOpaque:
        PyObject *object

    PCObject *pc_retain(PCObject *object)
    void pc_release(PCObject *object)
    bint pc_release_if_quiet(PCObject *object)
    PCValue pc_int(int64_t number)
    PCValue pc_bool(bint truth)
    PCValue pc_float(double number)
    PCValue pc_object(PCObject *object)
    int pc_value_own(const PCValue *value, PCValue *out)
    PCSpan pc_value_span(const PCValue *value)
    int pc_str_create(const char *data, size_t size, PCValue *out)
    PCError *pc_error_take()
    int pc_dispatch(const PCFunction *function, const PCValue *args, int32_t count, PCValue *out)
    int pc_core_builtins(PCValue *out)


cdef extern from "bridge/bridge.h":
    ctypedef int (*PCPyInvoke)(PyObject *, const PCValue *, int32_t, PCValue *)
    void pc_py_set_invoke(PCPyInvoke invoke)
    int pc_py_opaque(PyObject *object, PCValue *out)
    int pc_py_function(PyObject *callable, PCValue *out)
    int pc_py_bytes(PyObject *bytes, size_t size, PCValue *out)
    PyObject *pc_py_bytes_owner(const PCValue *value)
    int pc_py_builtins(PCValue *out)


cdef extern from "fast_paths.h":
    int import_numpy() except -1
    bint is_plain_array(object value)
    bint lend_array(object array, PCValue *out)
    bint recycle_lent_array(PCObject *object)
    object view_tensor(object owner, PCObject *tensor)
    bint is_python_reference(PCObject *object)
    bint pack_int(PyObject *value, PCValue *out)
    void enable_vectorcall(type cls, object instance, void *slot)
