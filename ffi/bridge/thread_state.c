/* Python thread states for the threads that Python did not start.
 *
 * PyGILState_Ensure would make one too, but its Release frees it in a way that crashes if a
 * destructor then enters Python again. Those made here are found by Ensure and left by Release. */
#include <pthread.h>

#include "cpython.h"

/* Making a state takes a lock of CPython's without the GIL. Before 3.12, the child of a fork at
 * that moment waits for that lock for ever. */
static pthread_mutex_t making = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local bool is_forking;

void pc_py_before_fork(void) {
    pthread_mutex_lock(&making);
    is_forking = true;
}

void pc_py_after_fork(void) {
    if (is_forking) pthread_mutex_unlock(&making);
    is_forking = false;
}

void *pc_py_state_create(void) {
    pthread_mutex_lock(&making);
    void *state = PyThreadState_New(PyInterpreterState_Main());
    pthread_mutex_unlock(&making);
    return state;
}

/* As a thread ends, Python may already have forgotten its state, and another must stand in. */
void pc_py_state_free(void *state) {
    void *current = PyGILState_GetThisThreadState();
    if (!current) current = pc_py_state_create();
    PyEval_RestoreThread(current);
    PyThreadState_Clear(state);
    if (current != state) {
        PyThreadState_Clear(current);
        PyThreadState_Delete(state);
    }
    PyThreadState_DeleteCurrent();
}
