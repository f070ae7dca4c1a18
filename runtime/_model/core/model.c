#include "model.h"

#include <stdlib.h>
#include <string.h>

Signature *model_signature(const Model *model, const char *key) {
    Signature *signature = file_signature(&model->file, key);
    if (!signature || ports_check_types(&signature->inputs, model->name.chars) ||
        ports_check_types(&signature->outputs, model->name.chars))
        return NULL;
    return signature;
}

static int apply_options(Model *model, const Options *options) {
    Signature *signature = model_signature(model, options->signature);
    if (!signature) return -1;
    for (size_t i = 0; options->shapes && i < options->shapes->size; i++) {
        const PCValue *pair = &options->shapes->items[2 * i];
        int32_t input = ports_find(&signature->inputs, pair);
        if (input < 0 || port_fix_shape(&signature->inputs.items[input], pair + 1)) return -1;
    }
    model->signature = signature;
    model->num_threads = options->num_threads;
    model->plain_kernels = options->plain_kernels;
    return 0;
}

int model_create(const PCValue *bytes, const Options *options, const Engine *engine, Model **out) {
    Model *model = allocate(1, sizeof *model);
    if (!model) return -1;
    model->references = 1;
    model->engine = engine;
    model->on_gpu = options->on_gpu;
    write_text(&model->name, "%s", options->name);
    if (file_read(bytes, options->name, &model->file) || apply_options(model, options) ||
        (model->on_gpu &&
         (gpu_check_system() || format.find_gpu(options->gpu_index, &model->gpu))) ||
        format.open_target(model, options) || engine->find(model, &model->engine_version)) {
        model_release(model);
        return -1;
    }
    *out = model;
    return 0;
}

Model *model_retain(Model *model) {
    atomic_fetch_add(&model->references, 1);
    return model;
}

void model_release(Model *model) {
    if (atomic_fetch_sub(&model->references, 1) > 1) return;
    if (model->loaded && !(model->on_gpu && gpu_is_inherited())) {
        model_enter(model);
        model->engine->unload(model->loaded);
        model_leave(model, 0);
    }
    pc_release(model->target);
    file_close(&model->file);
    free(model);
}

/* ---- Failures of the runtime ----------------------------------------------------------------- */

#define BUILT_INS_ONLY "Convert the model with built-in operators only."

static Text on_one_line(const char *message) {
    Text text = {""};
    for (const char *blanks = " \t\r\n"; *(message += strspn(message, blanks));) {
        int length = (int)strcspn(message, blanks);
        write_text(&text, "%s%.*s", *text.chars ? " " : "", length, message);
        message += length;
    }
    return text;
}

int model_explain(const Model *model, const char *what) {
    PCError *error = pc_error_take();
    if (strcmp(error->kind, "ModelError")) return pc_error_restore(error);
    Text missing = format.missing_operator ? format.missing_operator(&model->file, error->message)
                                           : (Text){""};
    Text cause = on_one_line(error->message);
    pc_release(&error->header);
    const char *name = model->name.chars, *runtime = model->engine_version.chars;
    if (*missing.chars)
        return pc_error_raise("ModelError", "%s needs %s, which %s does not have. " BUILT_INS_ONLY,
                              name, missing.chars, runtime);
    return pc_error_raise("ModelError", "%s %s on %s: %s", name, what, runtime, cause.chars);
}

bool is_missing_operator(const PCError *error) { return strstr(error->message, BUILT_INS_ONLY); }
