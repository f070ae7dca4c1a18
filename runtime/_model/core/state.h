/* The state of a model: its inputs, outputs and variables. One thread uses it at a time.
 *
 * Outputs exist from a successful run until the next change of an input, run or reset. */
#ifndef PACKCALL_MODEL_STATE_H
#define PACKCALL_MODEL_STATE_H

#include "model.h"

/* The part of a state that belongs to one signature. */
typedef struct {
    struct State *state;
    const Signature *signature;
    PCTensor **inputs; /* NULL until one is set or prepared for */
    bool *is_set;
    Shape *output_shapes;
    void *plan; /* NULL until it is prepared for the present inputs */
    bool inputs_changed, has_outputs;
} Lane;

typedef struct State {
    Model *model;
    atomic_flag busy;
    bool traced;
    bool plain_kernels; /* the fast ones have failed */
    bool has_run;       /* since the runner was started */
    unsigned forks;     /* that the process had been through when the runner was started */
    void *runner;       /* NULL until it is needed */
    Lane lanes[];
} State;

/* Keeps the model alive. Starting the engine is left to the first use. */
int state_create(Model *model, bool traced, State **out);
void state_destroy(State *state);

/* Makes the next run a first run. The inputs stay set. */
void state_reset(State *state);

/* Starts the engine and, if every input has an initial shape, prepares it for those. Then gives the
 * shapes that a description of the outputs should have. */
int lane_warm_up(Lane *lane, PCValue *outputs);

/* Runs on zeros, without setting anything, to find out whether that can be done. `guess` stands for
 * each size that nothing has told. */
int lane_try(Lane *lane, int64_t guess);

/* Called before a new value is checked, so that no run takes the old one for it. */
void lane_unset(Lane *lane, int32_t input);

/* Copies in a tensor that port_accept has passed. */
int lane_set(Lane *lane, int32_t input, const PCDLTensor *tensor);

/* The input's tensor, borrowed; or NULL, with an error, if it was never set. */
const PCDLTensor *lane_input(const Lane *lane, int32_t input);

int lane_run(Lane *lane);

/* A copy of an output, or that output written to `target`. */
int lane_output(const Lane *lane, int32_t output, PCValue *out);
int lane_output_to(const Lane *lane, int32_t output, const PCDLTensor *target);

int copy_tensor(const PCDLTensor *tensor, PCValue *out);

/* Zeroed, and aligned and padded as the engines' kernels require. */
int engine_tensor(const int64_t *dims, int32_t rank, PCDataType dtype, PCTensor **out);
size_t byte_size(const PCDLTensor *tensor);

#endif
