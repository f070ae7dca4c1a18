/* Native objects in Python's hands. A destructor may wait for a thread that needs the GIL, so it
 * runs without. */
#include "cpython.h"

void pc_py_release_native(void *object) {
    if (pc_release_if_quiet(object)) return;
    PyObject *type, *exception, *traceback;
    PyErr_Fetch(&type, &exception, &traceback);
    void *thread_state = PyEval_SaveThread();
    pc_release(object);
    PyEval_RestoreThread(thread_state);
    PyErr_Restore(type, exception, traceback);
}

static void delete_owner(PyObject *owner) {
    pc_py_release_native(PyCapsule_GetPointer(owner, NULL));
}

PyObject *pc_py_owner(PCObject *object) { return PyCapsule_New(object, NULL, delete_owner); }
