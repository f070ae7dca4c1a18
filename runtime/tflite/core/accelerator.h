/* The native engine on a GPU, through the WebGPU accelerator in LiteRT's wheel. */
#ifndef PACKCALL_TFLITE_ACCELERATOR_H
#define PACKCALL_TFLITE_ACCELERATOR_H

#include "litert.h"
#include "model.h"

/* These are members of the Format. */
int accelerator_find(int32_t index, Gpu *gpu);
int accelerator_open(Model *model, const Options *options);
PCValue accelerator_placement(const Model *model);

/* Why the GPU cannot run a model that the native engine could, or NULL. */
const char *accelerator_obstacle(const Model *model);

/* The accelerator compiles a model for the shapes in its file. Raises an error for any others. */
int accelerator_check_shapes(const Signature *signature, PCTensor *const *inputs);

void *accelerator_environment(const Model *model);

/* The accelerator names its device, and the cause of a failure, only on standard error. */
typedef struct {
    int original, file; /* descriptors, or -1 */
} Log;

void log_begin(Log *log);

/* Ends the log of a compilation, which gave NULL if it failed. Raises an error unless the GPU that
 * was asked for took some of the model. */
int accelerator_check(const Model *model, void *compiled, Log *log);

/* These return LiteRT's status. */
typedef enum { FROM_GPU, TO_GPU } Direction; /* LiteRT's modes of locking a buffer */
int accelerator_add_options(const Model *model, void *options);
int accelerator_buffer(const Model *model, void *compiled, size_t signature, bool is_input,
                       size_t index, const LiteRtTensorType *type, void **buffer);
int accelerator_copy(void *buffer, const PCDLTensor *tensor, Direction direction);

#endif
