/* The one door through which native threads enter Python.
 *
 * Once Python starts to finalise, a thread that asks for the GIL is destroyed on the spot, and
 * after that it crashes. So an atexit handler shuts this door first, and waits for those inside to
 * leave. From then on only the exiting thread gets in, for as long as the interpreter is whole. */
#include <pthread.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

#include "cpython.h"

/* A callback may be blocked for good, and must not keep the process from exiting. */
enum { GRACE_MILLISECONDS = 2000 };

static const unsigned CLOSED = 1u << 31;
static atomic_uint door; /* CLOSED, and the number of threads inside */

typedef struct {
    unsigned depth; /* of entries, of which only the outermost is counted in `door` */
    enum { STATE_UNKNOWN, STATE_SETTLED, STATE_KEPT } state;
    bool is_exiting_thread;
} Thread;

static _Thread_local Thread this_thread;

static void forget_other_threads(void) {
    atomic_store(&door, (atomic_load(&door) & CLOSED) | (this_thread.depth > 0));
}

__attribute__((constructor)) static void watch_fork(void) {
    pthread_atfork(NULL, NULL, forget_other_threads);
}

static void leave(Thread *thread) {
    if (--thread->depth == 0) atomic_fetch_sub(&door, 1);
}

static bool enter(Thread *thread) {
    unsigned seen = thread->depth++ ? atomic_load(&door) : atomic_fetch_add(&door, 1);
    if (!(seen & CLOSED) || (thread->is_exiting_thread && Py_IsInitialized())) return true;
    leave(thread);
    return false;
}

void pc_py_close(void) {
    this_thread.is_exiting_thread = true;
    atomic_fetch_or(&door, CLOSED);
    unsigned only_us = CLOSED | (this_thread.depth > 0);
    for (int waited = 0; atomic_load(&door) != only_us && waited < GRACE_MILLISECONDS; waited++)
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
}

/* Python destroys a thread that outstays the grace by unwinding its stack, which a C++ caller
 * turns into an abort. Stop the unwinding here instead, and leave the thread to the process's end.
 */
static void park_unless_finished(const bool *finished) {
    while (!*finished && atomic_load(&door) & CLOSED) pause();
}

/* A thread state must be freed before the thread's pthread keys are, since Python finds it by one.
 * These are the hooks behind C++'s thread_local, which run early enough. */
#ifdef __APPLE__
void _tlv_atexit(void (*function)(void *), void *context);
#define at_thread_exit(function, context) _tlv_atexit(function, context)
#else
extern void *__dso_handle;
int __cxa_thread_atexit_impl(void (*function)(void *), void *context, void *library);
#define at_thread_exit(function, context) __cxa_thread_atexit_impl(function, context, &__dso_handle)
#endif

/* PyGILState_Release frees the state when it balances the first PyGILState_Ensure. Keeping a state
 * is therefore one extra Ensure, and freeing it one extra Release, both while holding the GIL. */
static void drop_kept_state(void *unused) {
    (void)unused;
    enum { GIL_WAS_HELD = 0 };
    PyGILState_Release(GIL_WAS_HELD);
}

static void end_thread(void *thread) {
    ((Thread *)thread)->state = STATE_SETTLED;
    pc_py_run(drop_kept_state, NULL, false);
}

bool pc_py_run(void (*body)(void *), void *context, bool keep_state) {
    Thread *thread = &this_thread;
    if (!enter(thread)) return false;
    __attribute__((cleanup(park_unless_finished))) bool finished = false;

    bool adopt = keep_state && thread->state == STATE_UNKNOWN && !PyGILState_GetThisThreadState();
    int gil = PyGILState_Ensure();
    if (adopt) {
        PyGILState_Ensure();
        thread->state = STATE_KEPT;
    }
    body(context);
    PyGILState_Release(gil);
    finished = true;
    leave(thread);
    /* This takes the dynamic loader's lock, whose holder may be waiting for the GIL. */
    if (adopt) at_thread_exit(end_thread, thread);
    return true;
}
