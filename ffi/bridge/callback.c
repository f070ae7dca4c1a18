/* Python objects in native hands: callbacks, opaque handles, and exceptions. */
#include <stdlib.h>

#include "cpython.h"

static PCPyInvoke invoke;
static PyObject *invoke_object;

static int call_invoke_object(PyObject *callable, const PCValue *args, int32_t count,
                              PCValue *result) {
    PyObject *none =
        PyObject_CallFunction(invoke_object, "OKiK", callable, (unsigned long long)(uintptr_t)args,
                              (int)count, (unsigned long long)(uintptr_t)result);
    Py_DecRef(none);
    return none ? 0 : -1;
}

void pc_py_set_invoke(PCPyInvoke function) { invoke = function; }

void pc_py_set_invoke_object(PyObject *object) {
    Py_IncRef(object);
    invoke_object = object;
    invoke = call_invoke_object;
}

static void decref(void *object) { Py_DecRef(object); }

void pc_py_release(void *object) { pc_py_destroy(decref, object); }

static void delete_opaque(PCObject *self, int flags) {
    (void)flags;
    pc_py_release(((PCOpaque *)self)->object);
    free(self);
}

int pc_py_opaque(PyObject *object, PCValue *out) {
    PCOpaque *opaque = pc_object_allocate(sizeof *opaque, PC_OPAQUE, delete_opaque);
    if (!opaque) return -1;
    Py_IncRef(object);
    opaque->object = object;
    *out = pc_object(&opaque->header);
    return 0;
}

/* Consumes a str, or NULL, and gives its UTF-8 as bytes, or NULL. Leaves no exception set. */
static PyObject *encode(PyObject *text) {
    PyObject *bytes = text ? PyUnicode_AsEncodedString(text, "utf-8", "backslashreplace") : NULL;
    PyErr_Clear();
    Py_DecRef(text);
    return bytes;
}

int pc_py_raise(void) {
    PyObject *type, *exception, *traceback;
    PyErr_Fetch(&type, &exception, &traceback);
    PyErr_NormalizeException(&type, &exception, &traceback);
    if (traceback) PyException_SetTraceback(exception, traceback);

    PyObject *kind = encode(PyObject_GetAttrString(type, "__name__"));
    PyObject *message = encode(PyObject_Str(exception));
    PCValue cause;
    if (pc_py_opaque(exception, &cause) == 0)
        pc_error_raise_from(kind ? PyBytes_AsString(kind) : "Exception",
                            message ? PyBytes_AsString(message) : "", cause.as_object);

    PyObject *references[] = {type, exception, traceback, kind, message};
    for (size_t i = 0; i < sizeof references / sizeof *references; i++) Py_DecRef(references[i]);
    return -1;
}

int pc_py_return(PyObject *object, PCValue *result) {
    int status = object ? pc_py_opaque(object, result) : pc_py_raise();
    Py_DecRef(object);
    return status;
}

typedef struct {
    PCPackedCall call;
    void *context;
    const PCValue *args;
    int32_t count;
    PCValue *result;
    int status;
} Call;

static void run_call(void *context) {
    Call *call = context;
    call->status = call->call(call->context, call->args, call->count, call->result);
}

int pc_py_call(PCPackedCall function, void *context, const PCValue *args, int32_t count,
               PCValue *result) {
    Call call = {function, context, args, count, result, 0};
    return pc_py_run(run_call, &call) ? -1 : call.status;
}

static int invoke_callable(void *callable, const PCValue *args, int32_t count, PCValue *result) {
    if (invoke(callable, args, count, result) == 0) return 0;
    pc_py_raise();
    pc_value_clear(result); /* a signal handler may raise after the result is written */
    return -1;
}

static int call_callable(void *callable, const PCValue *args, int32_t count, PCValue *result) {
    return pc_py_call(invoke_callable, callable, args, count, result);
}

int pc_py_function(PyObject *callable, PCValue *out) {
    PCObject *function;
    Py_IncRef(callable);
    if (pc_function_create(call_callable, callable, pc_py_release, 0, &function)) return -1;
    *out = pc_object(function);
    return 0;
}
