/* The parts of the Cython binding that are plainer in C. All need the GIL. Each takes only the
 * common case, and says so if it declines, which leaves the rest to the policy in _convert.py. */
#define NPY_NO_DEPRECATED_API NPY_1_19_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>

#include "bridge/bridge.h"

static int import_numpy(void) { return _import_array(); }

/* Makes calls to instances of `cls` go to the function that each holds in `slot`. */
static void enable_vectorcall(PyTypeObject *cls, PyObject *instance, void *slot) {
    cls->tp_vectorcall_offset = (char *)slot - (char *)instance;
    cls->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
}

static inline bool read_int(PyObject *value, int64_t *out) {
    PyLongObject *number = (PyLongObject *)value;
#if PY_VERSION_HEX >= 0x030C0000
    if (PyUnstable_Long_IsCompact(number)) {
        *out = PyUnstable_Long_CompactValue(number);
        return true;
    }
#else
    if ((size_t)(Py_SIZE(number) + 1) < 3) {
        *out = Py_SIZE(number) ? Py_SIZE(number) * (int64_t)number->ob_digit[0] : 0;
        return true;
    }
#endif
    int overflow;
    *out = PyLong_AsLongLongAndOverflow(value, &overflow);
    return !overflow;
}

static inline bool pack_int(PyObject *value, PCValue *out) {
    int64_t number;
    if (!PyLong_CheckExact(value) || !read_int(value, &number)) return false;
    *out = pc_int(number);
    return true;
}

/* Whether releasing `object` would do no more than release a Python object. */
static inline bool is_python_reference(PCObject *object) {
    return object->type == PC_OPAQUE ||
           (object->type == PC_FUNCTION && ((PCFunction *)object)->destructor == pc_py_release);
}

/* ---- NumPy arrays as tensors ----------------------------------------------------------------- */

#define INTEGER(kind, type) {kind, 8 * sizeof(type), 1}
static const PCDataType dtypes[NPY_HALF + 1] = {
    [NPY_BOOL] = {PC_KIND_BOOL, 8, 1},
    [NPY_BYTE] = INTEGER(PC_KIND_INT, npy_byte),
    [NPY_UBYTE] = INTEGER(PC_KIND_UINT, npy_byte),
    [NPY_SHORT] = INTEGER(PC_KIND_INT, npy_short),
    [NPY_USHORT] = INTEGER(PC_KIND_UINT, npy_short),
    [NPY_INT] = INTEGER(PC_KIND_INT, npy_int),
    [NPY_UINT] = INTEGER(PC_KIND_UINT, npy_int),
    [NPY_LONG] = INTEGER(PC_KIND_INT, npy_long),
    [NPY_ULONG] = INTEGER(PC_KIND_UINT, npy_long),
    [NPY_HALF] = {PC_KIND_FLOAT, 16, 1},
    [NPY_FLOAT] = {PC_KIND_FLOAT, 32, 1},
    [NPY_DOUBLE] = {PC_KIND_FLOAT, 64, 1},
    [NPY_CFLOAT] = {PC_KIND_COMPLEX, 64, 1},
    [NPY_CDOUBLE] = {PC_KIND_COMPLEX, 128, 1},
};

enum { LENT_DIMENSIONS = 8, SPARE_LIMIT = 16 };

/* A real tensor, so a callee may keep it. Few do, and then its memory serves the next call. */
typedef struct {
    PCTensor tensor;
    PyObject *array;
    int64_t shape[LENT_DIMENSIONS], strides[LENT_DIMENSIONS];
} LentArray;

static LentArray *spares[SPARE_LIMIT];
static int spare_count;

static void delete_lent_array(PCObject *self, int flags) {
    (void)flags;
    pc_py_release(((LentArray *)self)->array);
    free(self);
}

static inline bool is_plain_array(PyObject *value) { return PyArray_CheckExact(value); }

static inline bool lend_array(PyObject *value, PCValue *out) {
    PyArrayObject *array = (PyArrayObject *)value;
    int ndim = PyArray_NDIM(array), type = PyArray_TYPE(array);
    if (!PyArray_ISCARRAY_RO(array) || ndim > LENT_DIMENSIONS) return false;
    if (PyArray_FLAGS(array) < 0) return false; /* the private flag by which a write would warn */
    if (type > NPY_HALF || !dtypes[type].bits) return false;
    LentArray *lent = spare_count ? spares[--spare_count] : malloc(sizeof *lent);
    if (!lent) return false;

    lent->tensor = (PCTensor){
        .header = {.count = PC_SOLE_REFERENCE, .type = PC_TENSOR, .deleter = delete_lent_array},
        .dl = {PyArray_DATA(array), {PC_CPU, 0}, ndim, dtypes[type], lent->shape, lent->strides, 0},
        .flags = PyArray_ISWRITEABLE(array) ? 0 : PC_TENSOR_READ_ONLY,
    };
    int64_t stride = 1;
    for (int axis = ndim; axis-- > 0; stride *= lent->shape[axis]) {
        lent->shape[axis] = PyArray_DIM(array, axis);
        lent->strides[axis] = stride;
    }
    Py_INCREF(value);
    lent->array = value;
    *out = pc_object(&lent->tensor.header);
    return true;
}

/* Releases `object` if it is a lent array that nobody else holds. */
static inline bool recycle_lent_array(PCObject *object) {
    if (object->deleter != delete_lent_array) return false;
    if (__atomic_load_n(&object->count, __ATOMIC_ACQUIRE) != PC_SOLE_REFERENCE) return false;
    LentArray *lent = (LentArray *)object;
    PyObject *array = lent->array;
    if (spare_count < SPARE_LIMIT) spares[spare_count++] = lent;
    else free(lent);
    Py_DECREF(array);
    return true;
}

/* ---- Tensors as NumPy arrays ----------------------------------------------------------------- */

/* A view of a tensor that `owner` keeps alive, or None. */
static PyObject *view_tensor(PyObject *owner, PCObject *object) {
    const PCTensor *tensor = (const PCTensor *)object;
    const PCDLTensor *dl = &tensor->dl;
    if (object->type != PC_TENSOR || dl->device.kind != PC_CPU || !dl->data) Py_RETURN_NONE;
    if (sizeof(npy_intp) != sizeof(int64_t) || !pc_tensor_is_contiguous(dl)) Py_RETURN_NONE;

    int type = 0;
    while (type <= NPY_HALF && memcmp(&dtypes[type], &dl->dtype, sizeof dl->dtype)) type++;
    if (type > NPY_HALF) Py_RETURN_NONE;
    int flags = tensor->flags & PC_TENSOR_READ_ONLY ? NPY_ARRAY_CARRAY_RO : NPY_ARRAY_CARRAY;
    PyObject *array = PyArray_New(&PyArray_Type, dl->ndim, (npy_intp *)dl->shape, type, NULL,
                                  dl->data, 0, flags, NULL);
    if (!array) return NULL;
    Py_INCREF(owner);
    if (PyArray_SetBaseObject((PyArrayObject *)array, owner) < 0) Py_CLEAR(array);
    return array;
}
