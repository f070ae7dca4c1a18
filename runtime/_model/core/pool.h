/* Whose state a call uses.
 *
 * Either each calling thread has its own, or there is one and a second user is turned away. A lock
 * around each call would not do, since another thread could set its inputs between this one's
 * set_input and invoke. */
#ifndef PACKCALL_MODEL_POOL_H
#define PACKCALL_MODEL_POOL_H

#include "state.h"

typedef struct Pool Pool;

typedef enum {
    PER_THREAD, /* `state` goes to the first thread; each ends with its thread or with the pool */
    ONE_STATE,
} Sharing;

/* Takes over `state`, even on failure. */
int pool_create(State *state, Sharing sharing, Pool **out);
Pool *pool_retain(Pool *pool);
void pool_release(Pool *pool);

Model *pool_model(const Pool *pool);

/* The caller's state, which is its alone until pool_leave. NULL, with an error, if it has none. */
State *pool_enter(Pool *pool);
void pool_leave(State *state);

#endif
