/* The threads that run a model's parallel loops.
 *
 * TVM's own pool would not do. It belongs to the calling thread, outlives that thread, and keeps
 * its first size. After each loop it also spins for 100 ms, on cores that another model may need.
 */
#ifndef PACKCALL_TVM_TEAM_H
#define PACKCALL_TVM_TEAM_H

#include "runtime.h"

typedef struct Team Team;

/* Makes a library from dlopen run its loops on teams. Returns whether it has any loop. */
bool team_serve_library(void *library);

/* `size` counts the thread that will call the model. Can fail. */
int team_create(int32_t size, Team **out);
void team_destroy(Team *team);

/* Calls a function of TVM's, whose loops run on `team`. If that is NULL, the caller runs them. */
int team_call(Team *team, const PCValue *function, const PCValue *args, int32_t count,
              PCValue *out);

#endif
