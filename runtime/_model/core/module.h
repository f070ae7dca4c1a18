/* The module contract: what every engine gives to Python, to C++ and to a remote client.
 *
 * A `key` is an index, a tensor's name, or its name in the signature.
 *
 *   set_input(key, tensor)      Copies in a tensor of the input's type, whose shape fits.
 *                               One that is refused leaves the input unset.
 *   invoke(), run()             Runs the model. The inputs stay set.
 *   get_input(key) -> tensor    A copy.
 *   get_output(key) -> tensor   A copy.
 *   get_output(key, out)        Fills `out`, which has exactly the output's type and shape.
 *   infer(*tensors) -> tuple    Sets every input, runs, and gives a copy of every output.
 *   reset_state()               Makes the next run a first run. The inputs stay set.
 *   new_input(key) -> tensor    Zeros, in the input's type and shape, for the caller to fill.
 *   get_num_inputs(), get_num_outputs()
 *   instance() -> module        These functions over one new state, for any thread, one at a time.
 *   signature(key) -> module    These functions for another signature, over the same states.
 *   _tracer() -> function       Private. Each call of it runs a copy of the present inputs, and
 *                               gives (name, delegated, microseconds) for each operator. If it
 *                               gives None, a last call with one argument gives the mean.
 *   describe() -> dict          See `describe` in module.c.
 *
 * Each function keeps the model alive. A wrong argument is a TypeError or a ValueError. A bad
 * model, a failed run, and a call out of order or from the wrong thread are a ModelError. */
#ifndef PACKCALL_MODEL_MODULE_H
#define PACKCALL_MODEL_MODULE_H

#include "pool.h"

/* `outputs` is the description that lane_warm_up gave. */
int module_create(Pool *pool, const Signature *signature, const PCValue *outputs, PCValue *out);

/* Fails if a run of the signature needs an operator that the runtime lacks. */
int check_operators(Model *model, const Signature *signature);

/* Loads a model on one engine, and gives its module. `note` is why that is not the first choice. */
int module_load(const Engine *engine, const PCValue *bytes, const Options *options,
                const char *note, PCValue *out);

/* Registers packcall.SCOPE.NAME, from a library's constructor. */
void register_global(const char *scope, const char *name, PCPackedCall call, const void *context);

#endif
