/* A slot ties a state to a thread and to a pool, and is in a list of each. Whichever of the two
 * ends first takes the state, under the lock, and destroys it outside. The slot itself is its
 * thread's to free, so a thread walks its own list without the lock. */
#include "pool.h"

#include <pthread.h>
#include <stdlib.h>

typedef struct Slot {
    _Atomic(Pool *) pool; /* NULL once the state is taken */
    State *state;
    struct Slot *next_of_thread;
    struct Slot *next_of_pool, **link_in_pool;
} Slot;

struct Pool {
    atomic_int references;
    Model *model;
    Sharing sharing;
    _Atomic(State *) state; /* the only one, or one that no thread has claimed yet */
    Slot *slots;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_key_t thread_slots;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

/* Needs the lock. */
static State *take_state(Slot *slot) {
    if (!slot || !slot->pool) return NULL;
    *slot->link_in_pool = slot->next_of_pool;
    if (slot->next_of_pool) slot->next_of_pool->link_in_pool = slot->link_in_pool;
    slot->pool = NULL;
    return slot->state;
}

static void end_thread(void *slots) {
    for (Slot *slot = slots, *next; slot; slot = next) {
        lock();
        State *state = take_state(slot);
        unlock();
        state_destroy(state);
        next = slot->next_of_thread;
        free(slot);
    }
}

__attribute__((constructor)) static void set_up(void) {
    if (pthread_key_create(&thread_slots, end_thread)) abort();
    pthread_atfork(lock, unlock, unlock);
}

int pool_create(State *state, Sharing sharing, Pool **out) {
    Pool *pool = allocate(1, sizeof *pool);
    if (!pool) {
        state_destroy(state);
        return -1;
    }
    *pool = (Pool){1, model_retain(state->model), sharing, state, NULL};
    *out = pool;
    return 0;
}

Pool *pool_retain(Pool *pool) {
    atomic_fetch_add(&pool->references, 1);
    return pool;
}

void pool_release(Pool *pool) {
    if (atomic_fetch_sub(&pool->references, 1) > 1) return;
    state_destroy(pool->state);
    for (bool more = true; more;) {
        lock();
        State *state = take_state(pool->slots);
        unlock();
        more = state;
        state_destroy(state);
    }
    model_release(pool->model);
    free(pool);
}

Model *pool_model(const Pool *pool) { return pool->model; }

/* Puts `slot` in both lists, and frees this thread's slots whose pools have ended. */
static void link_slot(Slot *slot, Pool *pool) {
    lock();
    slot->pool = pool;
    slot->link_in_pool = &pool->slots;
    slot->next_of_pool = pool->slots;
    if (pool->slots) pool->slots->link_in_pool = &slot->next_of_pool;
    pool->slots = slot;

    slot->next_of_thread = pthread_getspecific(thread_slots);
    for (Slot **link = &slot->next_of_thread, *other; (other = *link);) {
        if (other->pool) {
            link = &other->next_of_thread;
        } else {
            *link = other->next_of_thread;
            free(other);
        }
    }
    pthread_setspecific(thread_slots, slot);
    unlock();
}

static int claim_state(Pool *pool, State **out) {
    if ((*out = atomic_exchange(&pool->state, NULL))) return 0;
    if (!pool->model->file.stateful) return state_create(pool->model, false, out);
    return pc_error_raise("ModelError",
                          "%s keeps state between runs, and another thread has used it. Use "
                          "instance(): one for each stream of inputs, which may move between "
                          "threads.",
                          pool->model->name.chars);
}

static State *state_of_this_thread(Pool *pool) {
    Slot *slot = pthread_getspecific(thread_slots);
    for (; slot; slot = slot->next_of_thread)
        if (slot->pool == pool) return slot->state;
    if (!(slot = allocate(1, sizeof *slot)) || claim_state(pool, &slot->state)) {
        free(slot);
        return NULL;
    }
    link_slot(slot, pool);
    return slot->state;
}

State *pool_enter(Pool *pool) {
    State *state = pool->sharing == ONE_STATE ? pool->state : state_of_this_thread(pool);
    if (!state || !atomic_flag_test_and_set_explicit(&state->busy, memory_order_acquire))
        return state;
    pc_error_raise("ModelError", "%s",
                   pool->sharing == ONE_STATE
                       ? "this instance is in use by another thread. Take turns, or give each "
                         "thread its own instance()."
                       : "the model was called from within its own run, perhaps by a signal "
                         "handler. Use an instance() there.");
    return NULL;
}

void pool_leave(State *state) { atomic_flag_clear_explicit(&state->busy, memory_order_release); }
