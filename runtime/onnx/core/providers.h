/* Execution providers: the one that the target gpu stands for, and any that `delegate` names. */
#ifndef PACKCALL_ONNX_PROVIDERS_H
#define PACKCALL_ONNX_PROVIDERS_H

#include "model.h"

/* A model's `target` is a tuple of these. The provider is None for the CPU. */
enum { WEIGHT_FILES, PROVIDER, PROVIDER_OPTIONS };

static inline const PCValue *target_item(const Model *model, int item) {
    return &((const PCContainer *)model->target)->items[item];
}

/* CUDA if this build of ONNX Runtime has it, and otherwise the WebGPU plug-in. */
int provider_find_gpu(int32_t index, Gpu *gpu);

/* The name or path of the provider that the options ask for, or None. */
PCValue provider_choose(const Options *options);

/* Adds the model's provider, if it has one, to a session's options. */
int provider_append(const Model *model, void *session_options);

/* What the session runs where. It fails if the provider took nothing. */
PCValue provider_placement(const Model *model, void *session);

#endif
