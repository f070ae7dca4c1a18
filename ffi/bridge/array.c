/* A NumPy array as a tensor, for a binding that cannot use NumPy's own C interface. */
#include "cpython.h"

PyObject *pc_py_array(PyObject *array, uint8_t kind) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(array, &buffer, PyBUF_ND)) return NULL;
    int64_t shape[PC_MAX_DIMENSIONS];
    for (int axis = 0; axis < buffer.ndim; axis++) shape[axis] = buffer.shape[axis];
    PCDataType dtype = {kind, (uint8_t)(8 * buffer.itemsize), 1};
    PCDLTensor dl = {buffer.buf, {PC_CPU, 0}, buffer.ndim, dtype, shape, NULL, 0};
    uint32_t flags = buffer.readonly ? PC_TENSOR_READ_ONLY : 0;
    PyBuffer_Release(&buffer);

    PCTensor *tensor;
    Py_IncRef(array);
    if (pc_tensor_wrap(&dl, flags, array, pc_py_release, &tensor)) {
        pc_release(&pc_error_take()->header);
        return PyErr_NoMemory();
    }
    return Py_BuildValue("KN", (unsigned long long)(uintptr_t)tensor, pc_py_owner(&tensor->header));
}
