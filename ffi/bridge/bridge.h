/* The bridge is every way in which native code enters Python, written once for both bindings. It
 * is a library of its own so that libpackcall knows nothing of Python. */
#ifndef PACKCALL_BRIDGE_H
#define PACKCALL_BRIDGE_H

#include "../core/core.h"

typedef struct _object PyObject;

typedef struct {
    PCObject header;
    PyObject *object;
} PCOpaque;

/* ---- For the bindings ------------------------------------------------------------------------ */

/* Converts the arguments, calls, and converts the result. It runs with the GIL, and fails by
 * returning -1 with a Python exception set. */
typedef int (*PCPyInvoke)(PyObject *callable, const PCValue *args, int32_t count, PCValue *result);

/* A binding says once how it calls Python: with a C function, or with a Python one that takes the
 * same arguments, the pointers as integers. */
PC_API void pc_py_set_invoke(PCPyInvoke invoke);
PC_API void pc_py_set_invoke_object(PyObject *invoke);

/* These two need the GIL, and take their own reference to the Python object. */
PC_API int pc_py_opaque(PyObject *object, PCValue *out);
PC_API int pc_py_function(PyObject *callable, PCValue *out);

/* A copy of a `bytes` object of this size or, if it is large, a view of it. Needs the GIL. */
PC_API int pc_py_bytes(PyObject *bytes, size_t size, PCValue *out);

/* The object that such a view shows, borrowed; or NULL for any other value. */
PC_API PyObject *pc_py_bytes_owner(const PCValue *value);

/* Drops a reference to a PyObject, from any thread at any time; after exit, by leaking it. */
PC_API void pc_py_release(void *object);

/* A Python object that takes over a reference, and releases it on being deallocated. A __del__
 * would be too early, as the collector may run others after it that use the object. Needs the GIL.
 */
PC_API PyObject *pc_py_owner(PCObject *object);

/* A tensor over a row-major NumPy array whose elements are of this DLPack kind, as a pair of its
 * address and its pc_py_owner. Needs the GIL, and fails as CPython's functions do. */
PC_API PyObject *pc_py_array(PyObject *array, uint8_t kind);

/* A map of the bridge's packed functions. */
PC_API int pc_py_builtins(PCValue *out);

/* ---- Within the bridge ----------------------------------------------------------------------- */

/* Runs `body` with the GIL, or raises an error if it is not safe to enter Python. A thread that
 * Python did not start keeps its thread state from then until it ends. */
int pc_py_run(void (*body)(void *), void *context);

/* Runs a destructor with the GIL or, if it is not safe to enter Python, never. */
void pc_py_destroy(PCDestructor destructor, void *context);

/* Releases a PCObject. Needs the GIL. */
void pc_py_release_native(void *object);

/* Make and free this thread's Python state. Call all four without the GIL. */
void *pc_py_state_create(void);
void pc_py_state_free(void *state);
void pc_py_before_fork(void);
void pc_py_after_fork(void);

/* Admits no more threads to Python, and gives those inside a moment to leave. Call without the GIL.
 */
void pc_py_close(void);

/* Runs a packed function as pc_py_run would. */
int pc_py_call(PCPackedCall call, void *context, const PCValue *args, int32_t count,
               PCValue *result);

/* Moves the current Python exception to the core's error slot, and returns -1. Needs the GIL. */
int pc_py_raise(void);

/* Makes a result of a new reference, or an error of NULL. Needs the GIL. */
int pc_py_return(PyObject *object, PCValue *result);

/* Packed functions that need the GIL: (capsule) to a tensor, and (tensor, versioned, copied) back.
 */
int pc_py_from_dlpack(void *unused, const PCValue *args, int32_t count, PCValue *result);
int pc_py_to_dlpack(void *unused, const PCValue *args, int32_t count, PCValue *result);

#endif
