# cython: binding=False
"""The fast binding. It has the interface and the behaviour of _ctypes_binding.py."""

from cpython.bytes cimport PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject, PyTypeObject
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_GET_SIZE, PyTuple_New, PyTuple_SET_ITEM
from cpython.type cimport PyType_IsSubtype
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport int32_t, int64_t, uint64_t, uintptr_t

from _core cimport *

from types import FunctionType

from packcall.ffi._abi import Scalar
from packcall.ffi._errors import exception_for, raise_as_it_is
from packcall.ffi._function import call_each


cdef extern from "Python.h":
    object PyType_GenericAlloc(PyTypeObject *cls, Py_ssize_t items)
    Py_ssize_t PyVectorcall_NARGS(size_t count)
    PyObject **PySequence_Fast_ITEMS(object sequence)
    bint PyUnicode_IS_COMPACT_ASCII(object text)
    void *PyUnicode_DATA(object text)
    Py_ssize_t PyUnicode_GET_LENGTH(object text)


cdef enum:
    STACK_ARGUMENTS = 16

cdef object function_type = FunctionType, scalar_type = Scalar
cdef object lower, lift, slow_array, tensor_class, module_class


cdef class Object:
    """Owns one reference to a native object."""

    cdef PCObject *handle
    cdef object __weakref__

    def __cinit__(self):
        raise TypeError(f"only packcall can create a {type(self).__name__}")

    def __dealloc__(self):
        if self.handle:
            release(self.handle)

    def __eq__(self, other):
        return self.handle == (<Object>other).handle if isinstance(other, Object) else NotImplemented

    def __hash__(self):
        return <uintptr_t>self.handle >> 4

    def __reduce__(self):
        raise TypeError(f"a {type(self).__name__} cannot be pickled or copied")


cdef class Function(Object):
    """A packed function in this process."""

    cdef object (*vectorcall)(Function, PyObject **, size_t, PyObject *)

    def __call__(self, *args):
        return vectorcall(self, PySequence_Fast_ITEMS(args), len(args), NULL)

    def map(self, calls):
        return call_each(self, calls)

    def __repr__(self):
        return f"<packcall.Function at {<uintptr_t>self.handle:#x}>"


def configure(policy):
    global lower, lift, slow_array, tensor_class, module_class
    lower, lift, slow_array, tensor_class, module_class = policy
    pc_py_set_invoke(<PCPyInvoke>invoke)


def builtins():
    cdef PCValue core, bridge
    check(pc_core_builtins(&core))
    check(pc_py_builtins(&bridge))
    return {**take(&core), **take(&bridge)}


def construct(Function function not None, *args):
    """Call a function that returns an object, and give that object unconverted."""
    cdef PCValue result
    call(function, PySequence_Fast_ITEMS(args), len(args), &result)
    return adopt(Object, result.as_object)


def opaque(value):
    cdef PCValue result
    check(pc_py_opaque(<PyObject *>value, &result))
    return adopt(Object, result.as_object)


def callback(function):
    cdef PCValue result
    check(pc_py_function(<PyObject *>function, &result))
    return adopt(Function, result.as_object)


def as_array(Object tensor not None):
    array = view_tensor(tensor, tensor.handle)
    return slow_array(tensor) if array is None else array


def call_for_arrays(Function function not None, tuple args not None, type cls not None):
    """Call a function that returns tensors, and give NumPy views of them in a subclass of tuple."""
    cdef PCValue result
    if not PyType_IsSubtype(cls, tuple):
        raise TypeError(f"{cls.__name__} is not a kind of tuple")
    call(function, PySequence_Fast_ITEMS(args), len(args), &result)
    try:
        arrays = view_all(&result, cls)
    except BaseException:
        if result.type >= PC_FIRST_OBJECT:
            release(result.as_object)
        raise
    if arrays is None:
        return cls(map(as_array, take(&result)))
    pc_release(result.as_object)  # The arrays hold every item, so no destructor can run.
    return arrays


# ---- Calls ---------------------------------------------------------------------------------------

cdef object vectorcall(Function function, PyObject **args, size_t count, PyObject *keywords):
    cdef PCValue result
    if keywords and PyTuple_GET_SIZE(<object>keywords):
        raise TypeError("a packed function takes no keyword arguments")
    call(function, args, PyVectorcall_NARGS(count), &result)
    return result.as_int if result.type == PC_INT else take(&result)


cdef inline int call(Function function, PyObject **args, Py_ssize_t count, PCValue *result) except -1:
    cdef PCValue on_stack[STACK_ARGUMENTS]
    cdef PCValue *values = on_stack
    cdef PCFunction *target = <PCFunction *>function.handle
    cdef Py_ssize_t index, packed = 0
    cdef int status
    cdef bint keep_gil = target.flags & PC_FUNCTION_LEAF, has_objects = False
    if count > STACK_ARGUMENTS:
        values = <PCValue *>PyMem_Malloc(count * sizeof(PCValue))
        if not values:
            raise MemoryError
    try:
        while packed < count:
            if not pack_int(args[packed], &values[packed]):
                pack_other(<object>args[packed], &values[packed])
                if values[packed].type >= PC_FIRST_OBJECT:
                    has_objects = True
                    keep_gil = keep_gil and not may_hold_callback(values[packed].type)
            packed += 1
        if keep_gil:
            status = pc_dispatch(target, values, <int32_t>count, result)
        else:
            with nogil:
                status = pc_dispatch(target, values, <int32_t>count, result)
        return status and check(status)
    finally:
        if has_objects:
            for index in range(packed):
                if values[index].type >= PC_FIRST_OBJECT:
                    release(values[index].as_object)
        if values != on_stack:
            PyMem_Free(values)


cdef inline bint may_hold_callback(int32_t kind) noexcept:
    return kind not in (PC_TENSOR, PC_STR, PC_BYTES)


cdef int invoke(object function, const PCValue *args, int32_t count, PCValue *result) except -1:
    """Run a callback. The bridge holds the GIL for this, and catches whatever it raises."""
    if count == 1:
        returned = function(unpack(args))
    else:
        returned = function(*unpack_all(args, count))
    return pack(returned, result)


cdef inline int check(int status) except -1:
    if status:
        raise_as_it_is(take_exception())
    return 0


cdef object take_exception():
    cdef PCError *error = pc_error_take()
    try:
        if error.cause:
            return <object>(<PCOpaque *>error.cause).object
        return exception_for(error.kind, error.message)
    finally:
        release(<PCObject *>error)


cdef void release(PCObject *handle) noexcept:
    """A native destructor may wait for a thread that needs the GIL, so it runs without."""
    if recycle_lent_array(handle) or pc_release_if_quiet(handle):
        return
    if is_python_reference(handle):
        pc_release(handle)
    else:
        with nogil:
            pc_release(handle)


# ---- Python to native. The caller owns what is packed. -------------------------------------------

cdef inline int pack(object value, PCValue *out) except -1:
    return 0 if pack_int(<PyObject *>value, out) else pack_other(value, out)


cdef int pack_other(object value, PCValue *out) except -1:
    if is_plain_array(value) and lend_array(value, out):
        pass
    elif type(value) is float:
        out[0] = pc_float(PyFloat_AS_DOUBLE(value))
    elif value is None:
        out[0] = pc_object(NULL)
    elif value is True or value is False:
        out[0] = pc_bool(value is True)
    elif type(value) is str:
        check(pack_str(value, out))
    elif type(value) is bytes:
        check(pc_py_bytes(<PyObject *>value, PyBytes_GET_SIZE(value), out))
    elif isinstance(value, Object):
        out[0] = pc_object(pc_retain((<Object>value).handle))
    elif type(value) is function_type:
        check(pc_py_function(<PyObject *>value, out))
    elif type(value) is scalar_type:
        out[0] = pc_int(<int64_t><uint64_t>value.bits)
        out.type = value.type
    else:
        pack(lower(value), out)
    return 0


cdef inline int pack_str(str text, PCValue *out) except -2:
    if PyUnicode_IS_COMPACT_ASCII(text):
        return pc_str_create(<char *>PyUnicode_DATA(text), PyUnicode_GET_LENGTH(text), out)
    cdef bytes data = text.encode("utf-8", "surrogatepass")
    return pc_str_create(data, len(data), out)


# ---- Native to Python ----------------------------------------------------------------------------

cdef Object adopt(cls, PCObject *handle):
    """Hand an owned reference over to a new instance of `cls`."""
    cdef Object owner = <Object>PyType_GenericAlloc(<PyTypeObject *>cls, 0)
    owner.handle = handle
    if cls is Function:
        (<Function>owner).vectorcall = vectorcall
    return owner


cdef inline object take(const PCValue *value):
    """Unpack an owned value, and release it."""
    try:
        return unpack(value)
    finally:
        if value.type >= PC_FIRST_OBJECT:
            release(value.as_object)


cdef object unpack(const PCValue *value):
    cdef int32_t kind = value.type
    cdef const PCContainer *container = <const PCContainer *>value.as_object
    cdef PCSpan span
    cdef PCValue owned
    if kind == PC_INT:
        return value.as_int
    elif kind == PC_NONE:
        return None
    elif kind == PC_BOOL:
        return value.as_int != 0
    elif kind == PC_FLOAT:
        return value.as_float
    elif kind in (PC_SMALL_STR, PC_STR, PC_C_STR):
        span = pc_value_span(value)
        return PyUnicode_DecodeUTF8(span.data, span.size, "surrogatepass")
    elif kind in (PC_SMALL_BYTES, PC_BYTES, PC_BYTES_VIEW):
        if pc_py_bytes_owner(value):
            return <object>pc_py_bytes_owner(value)
        span = pc_value_span(value)
        return PyBytes_FromStringAndSize(span.data, span.size)
    elif kind == PC_ARRAY:
        items = unpack_all(container.items, container.size)
        return items if container.flags & PC_ARRAY_TUPLE else list(items)
    elif kind == PC_MAP:
        items = unpack_all(container.items, 2 * container.size)
        return dict(zip(items[::2], items[1::2]))
    elif kind == PC_FUNCTION:
        return adopt(Function, pc_retain(value.as_object))
    elif kind == PC_TENSOR:
        return adopt(tensor_class, pc_retain(value.as_object))
    elif kind == PC_MODULE:
        return adopt(module_class, pc_retain(value.as_object))
    elif kind == PC_TENSOR_VIEW:
        check(pc_value_own(value, &owned))
        return adopt(tensor_class, owned.as_object)
    elif kind == PC_OPAQUE:
        return <object>(<PCOpaque *>value.as_object).object
    return lift(kind, <uint64_t>value.as_int)


cdef tuple unpack_all(const PCValue *values, size_t count):
    cdef tuple items = PyTuple_New(count)
    cdef size_t index
    for index in range(count):
        item = unpack(&values[index])
        Py_INCREF(item)
        PyTuple_SET_ITEM(items, index, item)
    return items


cdef object view_all(const PCValue *value, type cls):
    """Return a `cls` of NumPy views, or None unless `value` holds only tensors that have one."""
    cdef const PCContainer *container = <const PCContainer *>value.as_object
    cdef PCObject *tensor
    cdef size_t index
    if value.type != PC_ARRAY:
        return None
    arrays = PyType_GenericAlloc(<PyTypeObject *>cls, container.size)
    for index in range(container.size):
        if container.items[index].type != PC_TENSOR:
            return None
        tensor = container.items[index].as_object
        array = view_tensor(adopt(Object, pc_retain(tensor)), tensor)
        if array is None:
            return None
        Py_INCREF(array)
        PyTuple_SET_ITEM(arrays, index, array)
    return arrays


import_numpy()
cdef Function prototype = adopt(Function, NULL)
enable_vectorcall(Function, prototype, &prototype.vectorcall)
