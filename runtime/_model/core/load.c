/* From a model's bytes to its module: loading it into an engine, and the checks made then. */
#include <string.h>

#include "module.h"

/* A runtime may resolve a custom op only when a run reaches it, so run once. */
int check_operators(Model *model, const Signature *signature) {
    static const int64_t guesses[] = {1, 64}; /* few image models can take a single pixel */
    if (!format.may_lack_operators || !format.may_lack_operators(&model->file)) return 0;
    for (size_t i = 0; i < COUNT(guesses); i++) {
        State *scratch;
        if (state_create(model, false, &scratch)) return -1;
        Lane *lane = &scratch->lanes[signature->index];
        PCError *error = lane_try(lane, guesses[i]) ? pc_error_take() : NULL;
        state_destroy(scratch);
        if (!error) break;
        if (is_missing_operator(error) || strcmp(error->kind, "ModelError"))
            return pc_error_restore(error);
        pc_release(&error->header); /* any other failure may be down to the zeros or the guess */
    }
    return 0;
}

static int load(Model *model, PCValue *out) {
    State *first;
    Pool *pool;
    double start = now_ms();
    model_enter(model);
    if (model_leave(model, model->engine->load(model, &model->loaded)))
        return model_explain(model, "cannot be loaded");
    if (state_create(model, false, &first) || pool_create(first, PER_THREAD, &pool)) return -1;
    PCValue outputs = {0};
    bool failed = lane_warm_up(&first->lanes[model->signature->index], &outputs);
    model->load_ms = now_ms() - start;
    failed = failed || check_operators(model, model->signature) ||
             module_create(pool, model->signature, &outputs, out);
    pc_value_clear(&outputs);
    pool_release(pool);
    return failed ? -1 : 0;
}

int module_load(const Engine *engine, const PCValue *bytes, const Options *options,
                const char *note, PCValue *out) {
    Model *model;
    if (model_create(bytes, options, engine, &model)) return -1;
    write_text(&model->engine_note, "%s", note);
    int status = load(model, out);
    model_release(model);
    return status;
}
