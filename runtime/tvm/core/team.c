/* A loop has a task for each member of its team, and the calling thread runs the first. */
#include "team.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

/* These two are TVMParallelGroupEnv and FTVMParallelLambda. */
typedef struct {
    Team *team;
    int32_t size;
} Group;
typedef int Task(int index, Group *group, void *closure);

struct Team {
    Group group;
    Task *task; /* NULL tells the helpers to end */
    void *closure;
    atomic_uint loops_begun, loops_ended, barriers_passed;
    atomic_int running, at_barrier, last_index;
    atomic_bool failed;
    PCObject *error; /* TVM's, of the first task that failed */
    pthread_mutex_t
        mutex; /* A sleeper holds it while it looks at `loops_begun` or `loops_ended`. */
    pthread_cond_t counted;
    pthread_t helpers[];
};

static _Thread_local Team *callers_team;

static void count_up(Team *team, atomic_uint *count) {
    pthread_mutex_lock(&team->mutex);
    ++*count;
    pthread_cond_broadcast(&team->counted);
    pthread_mutex_unlock(&team->mutex);
}

static void await_change(Team *team, atomic_uint *count, unsigned seen) {
    for (double until = now_ms() + SPIN_US / 1e3; *count == seen && now_ms() < until;)
        sched_yield();
    if (*count != seen) return;
    pthread_mutex_lock(&team->mutex);
    while (*count == seen) pthread_cond_wait(&team->counted, &team->mutex);
    pthread_mutex_unlock(&team->mutex);
}

static void run_task(Team *team, int index) {
    if (team->task(index, &team->group, team->closure)) {
        PCObject *error = tvm_take_error();
        if (atomic_exchange(&team->failed, true)) tvm_clear((PCValue[]){pc_object(error)});
        else team->error = error;
    }
    if (--team->running == 0) count_up(team, &team->loops_ended);
}

static void *help(void *self) {
    Team *team = self;
    int index = ++team->last_index;
    for (unsigned seen = 0;; seen++) {
        await_change(team, &team->loops_begun, seen);
        if (!team->task) return NULL;
        run_task(team, index);
    }
}

/* This stands in for TVMBackendParallelLaunch. TVM's compiler leaves the number of tasks to it. */
static int launch(Task *task, void *closure, int wanted) {
    (void)wanted;
    Team *team = callers_team;
    if (!team) return task(0, &(Group){NULL, 1}, closure);
    team->task = task;
    team->closure = closure;
    team->running = team->group.size;
    team->at_barrier = 0;
    team->failed = false;
    unsigned ended = team->loops_ended;
    count_up(team, &team->loops_begun);
    callers_team = NULL; /* A loop within this one runs whole on the thread that meets it. */
    run_task(team, 0);
    callers_team = team;
    await_change(team, &team->loops_ended, ended);
    if (!team->failed) return 0;
    tvm_restore_error(team->error);
    return -1;
}

/* This stands in for TVMBackendParallelBarrier. A task that has failed will never arrive. */
static int barrier(int index, Group *group) {
    (void)index;
    Team *team = group->team;
    if (!team) return 0;
    unsigned passed = team->barriers_passed;
    if (++team->at_barrier == group->size) {
        team->at_barrier = 0;
        team->barriers_passed++;
    }
    while (team->barriers_passed == passed && !team->failed) sched_yield();
    return 0;
}

bool team_serve_library(void *library) {
    void **launcher = dlsym(library, "__TVMBackendParallelLaunch");
    void **waiter = dlsym(library, "__TVMBackendParallelBarrier");
    if (launcher) *launcher = launch;
    if (waiter) *waiter = barrier;
    return launcher;
}

int team_create(int32_t size, Team **out) {
    Team *team = allocate(1, sizeof *team + (size_t)(size - 1) * sizeof(pthread_t));
    if (!team) return -1;
    *team = (Team){
        .group = {team, 1},
        .mutex = PTHREAD_MUTEX_INITIALIZER,
        .counted = PTHREAD_COND_INITIALIZER,
    };
    for (; team->group.size < size; team->group.size++) {
        int error = pthread_create(&team->helpers[team->group.size - 1], NULL, help, team);
        if (!error) continue;
        team_destroy(team);
        return pc_error_raise("ModelError", "cannot start %d threads: %s", size, strerror(error));
    }
    *out = team;
    return 0;
}

void team_destroy(Team *team) {
    if (!team) return;
    team->task = NULL;
    count_up(team, &team->loops_begun);
    for (int32_t i = 0; i < team->group.size - 1; i++) pthread_join(team->helpers[i], NULL);
    pthread_cond_destroy(&team->counted);
    pthread_mutex_destroy(&team->mutex);
    free(team);
}

int team_call(Team *team, const PCValue *function, const PCValue *args, int32_t count,
              PCValue *out) {
    callers_team = team;
    int status = tvm_call(function, args, count, out);
    callers_team = NULL;
    return status;
}
