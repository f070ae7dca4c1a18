/* The few functions of CPython that the bridge calls, all alike in every version. They are declared
 * here so that it builds without Python's headers, and one binary serves them all. The interpreter
 * supplies them when the bridge is loaded, as it does for any extension module. */
#ifndef PACKCALL_CPYTHON_H
#define PACKCALL_CPYTHON_H

#include "bridge.h"

#pragma GCC visibility push(default)

int Py_IsInitialized(void);
void Py_IncRef(PyObject *object);
void Py_DecRef(PyObject *object);

int PyGILState_Ensure(void);
void PyGILState_Release(int state);
void *PyGILState_GetThisThreadState(void);
void *PyInterpreterState_Main(void);
void *PyThreadState_New(void *interpreter);
void PyThreadState_Clear(void *thread_state);
void PyThreadState_Delete(void *thread_state);
void PyThreadState_DeleteCurrent(void);
void *PyEval_SaveThread(void);
void PyEval_RestoreThread(void *thread_state);

void PyErr_Clear(void);
PyObject *PyErr_NoMemory(void);
void PyErr_Fetch(PyObject **type, PyObject **value, PyObject **traceback);
void PyErr_Restore(PyObject *type, PyObject *value, PyObject *traceback);
void PyErr_NormalizeException(PyObject **type, PyObject **value, PyObject **traceback);
int PyException_SetTraceback(PyObject *exception, PyObject *traceback);

PyObject *Py_BuildValue(const char *format, ...);
PyObject *PyObject_Str(PyObject *object);
PyObject *PyObject_GetAttrString(PyObject *object, const char *name);
PyObject *PyObject_CallFunction(PyObject *callable, const char *format, ...);
PyObject *PyObject_CallMethod(PyObject *object, const char *name, const char *format, ...);
int PyObject_GetBuffer(PyObject *object, void *buffer, int flags);
void PyBuffer_Release(void *buffer);
PyObject *PyUnicode_AsEncodedString(PyObject *text, const char *encoding, const char *errors);
char *PyBytes_AsString(PyObject *bytes);

PyObject *PyCapsule_New(void *pointer, const char *name, void (*destructor)(PyObject *));
int PyCapsule_IsValid(PyObject *capsule, const char *name);
void *PyCapsule_GetPointer(PyObject *capsule, const char *name);
int PyCapsule_SetName(PyObject *capsule, const char *name);

enum { PyBUF_ND = 8 };

typedef struct {
    void *buf;
    PyObject *obj;
    intptr_t len, itemsize;
    int readonly, ndim;
    char *format;
    intptr_t *shape, *strides, *suboffsets;
    void *internal;
} Py_buffer;

enum { Py_bf_getbuffer = 1, Py_TPFLAGS_BASETYPE = 1 << 10, Py_TPFLAGS_DEFAULT = 1 << 18 };

typedef struct {
    int slot;
    void *function;
} PyType_Slot;

typedef struct {
    const char *name;
    int basic_size, item_size;
    unsigned flags;
    PyType_Slot *slots;
} PyType_Spec;

PyObject *PyType_FromSpec(PyType_Spec *spec);

#pragma GCC visibility pop

#endif
