/* A loaded model, which every thread shares, and the engines that run one.
 */
#ifndef PACKCALL_MODEL_MODEL_H
#define PACKCALL_MODEL_MODEL_H

#include <stdatomic.h>

#include "format.h"

/* The strings and values are borrowed from the caller of `create`. */
struct Options {
    const char *name; /* what messages call the model */
    const char *engine;
    const char *signature; /* NULL for the default */
    const PCContainer *shapes;
    int32_t num_threads;
    bool plain_kernels; /* XNNPACK was turned off */
    const char *target;
    PCValue delegate, delegate_options; /* Python checks these two, and any target but "cpu" */
    bool delegated;                     /* one of those three was given */
    bool on_gpu;
    int32_t gpu_index;
    const PCContainer *files; /* the bytes of the other files that the model names, by name */
    const char *path;         /* of the model's file, if it was read in this process; or NULL */
};

int options_parse(const PCValue *map, const char *path, Options *options);

struct Model {
    atomic_int references;
    File file;
    const Signature *signature; /* the one that was asked for */
    int32_t num_threads;
    bool plain_kernels; /* they were asked for */
    const Engine *engine;
    void *loaded;
    bool on_gpu;
    Gpu gpu;
    PCObject *target; /* what the format's open_target left, or NULL */
    Text name;
    Text engine_version; /* "ai-edge-litert 2.4.1" */
    Text engine_note;    /* why this engine was not the first choice */
    double load_ms;
    atomic_bool used_plain_kernels; /* by some state. It is all that changes after loading. */
};

/* An engine's idle threads spin for at most this long, and then sleep. That covers the gap between
 * two runs of a model, and leaves the cores to another model that runs in turns with it. */
enum { SPIN_US = 500 };

/* An engine makes three things, each from the one before, which outlives it:
 *   - `loaded`, for a model. Any number of threads use it at once.
 *   - a `runner`, for a state. It holds the model's variables, and one thread uses it at a time.
 *   - a `plan`, for one signature and one set of input tensors, which outlive it too.
 * A failure of the runtime is raised as a ModelError in the runtime's words, for model_explain. */
struct Engine {
    const char *name;
    bool reuses_outputs; /* the next run overwrites the tensors that `read` gives */

    /* Finds the runtime for no model in particular. NULL if Python registers this function. */
    int (*version)(Text *version);

    /* Finds the runtime, and says which it is; or says why it cannot serve this model. */
    int (*find)(const Model *model, Text *version);

    int (*load)(const Model *model, void **loaded);
    void (*unload)(void *loaded);

    int (*start)(const Model *model, bool traced, bool plain_kernels, void **runner);
    void (*stop)(void *runner);

    /* Also gives the shape of each output, as far as it is known before a run. */
    int (*prepare)(void *runner, const Signature *signature, PCTensor *const *inputs,
                   Shape *output_shapes, void **plan);
    void (*discard)(void *plan);

    /* Returns once the outputs are in this machine's memory, whatever device made them. */
    int (*run)(void *plan, bool inputs_changed);
    int (*read)(void *plan, int32_t output, PCTensor **out);

    /* On a traced runner, what the last run did: (name, delegated, microseconds) for each operator.
     * NULL if the engine has no profiler. */
    int (*trace)(void *plan, PCValue *out);
    /* The profiler can be read only once, so `trace` gives the mean of all runs but the first. */
    bool traces_at_end;
};

/* The members that every engine has, for a file that gives its functions these names. */
#define ENGINE_FUNCTIONS                                                                           \
    .find = find, .load = load, .unload = unload, .start = start, .stop = stop,                    \
    .prepare = prepare, .discard = discard, .run = run, .read = read_output

/* Reads the file, applies the options and finds the engine's runtime, but loads nothing into it. */
int model_create(const PCValue *bytes, const Options *options, const Engine *engine, Model **out);
Model *model_retain(Model *model);
void model_release(Model *model);

/* These stand around each call into an engine that may use a GPU. The second returns `status`. */
static inline void model_enter(const Model *model) {
    if (model->on_gpu) gpu_lock();
}
static inline int model_leave(const Model *model, int status) {
    if (model->on_gpu) gpu_unlock();
    return status;
}

/* The signature called `key`, if its types can be served. Otherwise NULL, with an error. */
Signature *model_signature(const Model *model, const char *key);

/* Turns the error that an engine has just raised into "<model> <what> on <runtime>: <cause>", or
 * into advice if the cause is a known one. Returns -1. */
int model_explain(const Model *model, const char *what);

/* Whether an error from model_explain is about an operator that the runtime lacks. */
bool is_missing_operator(const PCError *error);

#endif
