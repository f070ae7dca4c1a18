/* The one door through which native threads enter Python.
 *
 * Once Python starts to finalise, a thread that asks for the GIL is destroyed on the spot, and
 * after that it crashes. So an atexit handler closes this door first, and waits for those inside to
 * leave. From then on only the exiting thread gets in, for as long as the interpreter is whole.
 *
 * Nor does a library's initialiser get in. It holds the dynamic loader's lock, for which Python's
 * import waits with the GIL. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "cpython.h"

/* A callback may be blocked for good, and must not keep the process from exiting. */
enum { GRACE_MILLISECONDS = 2000 };

static const unsigned CLOSED = 1u << 31; /* to threads outside */
static const unsigned BOLTED = 1u << 30; /* to the nested entries of those inside, too */
static atomic_uint door;                 /* those, and the number of threads inside */

typedef struct {
    unsigned depth; /* of entries, of which only the outermost is counted in `door` */
    bool is_exiting_thread;
} Thread;

static _Thread_local Thread this_thread;
static pthread_key_t kept_state;

static void leave(Thread *thread) {
    if (--thread->depth == 0) atomic_fetch_sub(&door, 1);
}

static bool enter(Thread *thread) {
    if (pc_library_being_loaded()) return false;
    bool shut = thread->depth++ ? atomic_load(&door) & BOLTED : atomic_fetch_add(&door, 1) & CLOSED;
    if (!shut || (thread->is_exiting_thread && Py_IsInitialized())) return true;
    leave(thread);
    return false;
}

void pc_py_close(void) {
    this_thread.is_exiting_thread = true;
    atomic_fetch_or(&door, CLOSED);
    unsigned only_us = CLOSED | (this_thread.depth > 0);
    for (int waited = 0; atomic_load(&door) != only_us && waited < GRACE_MILLISECONDS; waited++)
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    atomic_fetch_or(&door, BOLTED);
}

/* Python destroys a thread that outstays the grace by unwinding its stack, which a C++ caller turns
 * into an abort. Stop the unwinding here instead, and leave the thread to the process's end. */
static void park_unless_finished(const bool *finished) {
    while (!*finished && atomic_load(&door) & CLOSED) pause();
}

static void end_thread(void *state) {
    if (!enter(&this_thread)) return;
    __attribute__((cleanup(park_unless_finished))) bool finished = false;
    pc_py_state_free(state);
    finished = true;
    leave(&this_thread);
}

static void forget_other_threads(void) {
    atomic_store(&door, (atomic_load(&door) & (CLOSED | BOLTED)) | (this_thread.depth > 0));
}

__attribute__((constructor)) static void watch_threads(void) {
    if (pthread_key_create(&kept_state, end_thread)) abort();
    pthread_atfork(NULL, NULL, forget_other_threads);
}

static bool keep(void *state) {
    return !pthread_getspecific(kept_state) && !pthread_setspecific(kept_state, state);
}

static inline bool run(void (*body)(void *), void *context, bool keep_state) {
    Thread *thread = &this_thread;
    if (!enter(thread)) return false;
    __attribute__((cleanup(park_unless_finished))) bool finished = false;

    void *new_state = PyGILState_GetThisThreadState() ? NULL : pc_py_state_create();
    int gil = PyGILState_Ensure();
    body(context);
    PyGILState_Release(gil);
    if (new_state && !(keep_state && keep(new_state))) pc_py_state_free(new_state);
    finished = true;
    leave(thread);
    return true;
}

int pc_py_run(void (*body)(void *), void *context) {
    if (run(body, context, true)) return 0;
    const char *library = pc_library_being_loaded();
    if (!library)
        return pc_error_raise("RuntimeError", "cannot call Python: the interpreter is exiting");
    return pc_error_raise("RuntimeError",
                          "cannot call Python from an initialiser of %s, as that can deadlock; "
                          "export a function that does it, and call that after loading",
                          library);
}

typedef struct {
    PCDestructor destructor;
    void *context;
} Destruction;

/* Objects also die while an exception is on its way, which their callbacks must not see. */
static void destroy_quietly(void *context) {
    const Destruction *destruction = context;
    PyObject *type, *exception, *traceback;
    PyErr_Fetch(&type, &exception, &traceback);
    destruction->destructor(destruction->context);
    PyErr_Restore(type, exception, traceback);
}

void pc_py_destroy(PCDestructor destructor, void *context) {
    run(destroy_quietly, &(Destruction){destructor, context}, false);
}
