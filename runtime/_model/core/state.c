#include "state.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/* ---- Tensors --------------------------------------------------------------------------------- */

enum { PADDING = 64 }; /* XNNPACK reads past the end of a tensor */

size_t byte_size(const PCDLTensor *tensor) {
    return (size_t)pc_tensor_size(tensor) * (tensor->dtype.bits / 8);
}

int engine_tensor(const int64_t *dims, int32_t rank, PCDataType dtype, PCTensor **out) {
    PCDLTensor view = {
        .device = {PC_CPU, 0}, .ndim = rank, .dtype = dtype, .shape = (int64_t *)dims};
    int64_t size = dtype.bits / 8;
    for (int32_t axis = 0; axis < rank; axis++) {
        if (__builtin_mul_overflow(size, dims[axis], &size) || size < 0 || size > INT32_MAX)
            return pc_error_raise("ModelError", "%s is over the limit of 2 GiB for one tensor",
                                  tensor_text(&view).chars);
    }
    char *memory = allocate(PC_TENSOR_ALIGNMENT + (size_t)size + PADDING, 1);
    if (!memory) return -1;
    view.data = memory + -(uintptr_t)memory % PC_TENSOR_ALIGNMENT;
    return pc_tensor_wrap(&view, 0, memory, free, out);
}

int copy_tensor(const PCDLTensor *tensor, PCValue *out) {
    PCTensor *copy;
    if (pc_tensor_create(tensor->shape, tensor->ndim, tensor->dtype, &copy)) return -1;
    memcpy(copy->dl.data, tensor->data, byte_size(tensor));
    *out = pc_object(&copy->header);
    return 0;
}

/* ---- The runner ------------------------------------------------------------------------------ */

static unsigned forks;

static void count_fork(void) { forks++; }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, count_fork);
}

/* A runner's helper threads stay behind in the parent, and the child would wait for them for ever.
 */
static bool lost_its_threads(const State *state) {
    return state->forks != forks && state->runner &&
           (state->model->num_threads > 1 || state->model->on_gpu);
}

static void discard_plan(Lane *lane) {
    const Model *model = lane->state->model;
    if (lane->plan && !lost_its_threads(lane->state)) {
        model_enter(model);
        model->engine->discard(lane->plan);
        model_leave(model, 0);
    }
    lane->plan = NULL;
    lane->has_outputs = false;
}

static void stop(State *state) {
    for (uint32_t i = 0; i < state->model->file.signature_count; i++)
        discard_plan(&state->lanes[i]);
    if (state->runner && !lost_its_threads(state)) {
        model_enter(state->model);
        state->model->engine->stop(state->runner);
        model_leave(state->model, 0);
    }
    state->runner = NULL;
    state->has_run = false;
}

static int start(State *state) {
    const Model *model = state->model;
    if (model->on_gpu && gpu_check_process()) return -1;
    if (state->runner) return 0;
    state->forks = forks;
    bool plain_kernels = model->plain_kernels || state->plain_kernels;
    model_enter(model);
    int status = model->engine->start(model, state->traced, plain_kernels, &state->runner);
    return model_leave(model, status) ? model_explain(model, "cannot be loaded") : 0;
}

/* After an engine's failure, stops the runner if plain kernels are worth a try, and drops the
 * error. A runner that holds what earlier runs left is never given up. */
static bool fall_back(State *state) {
    PCError *error = pc_error_take();
    if (state->plain_kernels || (state->model->file.stateful && state->has_run) ||
        !format.blames_fast_kernels || !format.blames_fast_kernels(error->message)) {
        pc_error_restore(error);
        return false;
    }
    pc_release(&error->header);
    stop(state);
    return state->plain_kernels = true;
}

/* The fast kernels get another chance once the plain ones have failed too: the input was at fault.
 */
static int settle_fallback(State *state, int status) {
    if (!status) state->model->used_plain_kernels = true;
    else {
        PCError *error = pc_error_take();
        stop(state);
        state->plain_kernels = false;
        pc_error_restore(error);
    }
    return status;
}

static int restart_after_fork(State *state) {
    if (state->model->file.stateful)
        return pc_error_raise("ModelError",
                              "%s keeps state and runs on several threads, which a fork leaves "
                              "behind. Call reset_state(), or load the model after the fork.",
                              state->model->name.chars);
    stop(state);
    return 0;
}

int state_create(Model *model, bool traced, State **out) {
    const File *file = &model->file;
    State *state = allocate(1, sizeof *state + file->signature_count * sizeof(Lane));
    if (!state) return -1;
    state->model = model_retain(model);
    state->traced = traced;
    bool complete = true;
    for (uint32_t i = 0; i < file->signature_count; i++) {
        const Signature *signature = &file->signatures[i];
        Lane *lane = &state->lanes[i];
        *lane = (Lane){
            .state = state,
            .signature = signature,
            .inputs = allocate((size_t)signature->inputs.count, sizeof *lane->inputs),
            .is_set = allocate((size_t)signature->inputs.count, sizeof *lane->is_set),
            .output_shapes = allocate((size_t)signature->outputs.count, sizeof(Shape)),
        };
        complete = complete && lane->inputs && lane->is_set && lane->output_shapes;
    }
    if (complete) *out = state;
    else state_destroy(state);
    return complete ? 0 : -1;
}

void state_destroy(State *state) {
    if (!state) return;
    stop(state);
    for (uint32_t i = 0; i < state->model->file.signature_count; i++) {
        Lane *lane = &state->lanes[i];
        for (int32_t j = 0; lane->inputs && j < lane->signature->inputs.count; j++)
            pc_release((PCObject *)lane->inputs[j]);
        free(lane->inputs);
        free(lane->is_set);
        free(lane->output_shapes);
    }
    model_release(state->model);
    free(state);
}

void state_reset(State *state) {
    /* A runtime's own reset leaves resource variables as they are, so start afresh. */
    if (state->model->file.stateful) stop(state);
    for (uint32_t i = 0; i < state->model->file.signature_count; i++)
        state->lanes[i].has_outputs = false;
}

/* ---- Lanes ----------------------------------------------------------------------------------- */

static int reshape(Lane *lane, int32_t input, const int64_t *dims, int32_t rank) {
    PCTensor *old = lane->inputs[input];
    if (old && has_shape(&old->dl, dims, rank)) return 0;
    PCDataType dtype = lane->signature->inputs.items[input].type->dtype;
    if (engine_tensor(dims, rank, dtype, &lane->inputs[input])) return -1;
    discard_plan(lane);
    State *state = lane->state;
    /* An input with no rows often defeats the fast kernels, which the next one need not pay for. */
    if (state->plain_kernels && old && !byte_size(&old->dl) && !state->model->file.stateful) {
        stop(state);
        state->plain_kernels = false;
    }
    pc_release((PCObject *)old);
    return 0;
}

static int prepare(Lane *lane) {
    const Model *model = lane->state->model;
    const Signature *signature = lane->signature;
    if (start(lane->state)) return -1;
    /* Signatures of one subgraph share its tensors, so only one of them can be prepared. */
    for (uint32_t i = 0; i < model->file.signature_count; i++)
        if (model->file.signatures[i].subgraph == signature->subgraph)
            discard_plan(&lane->state->lanes[i]);
    lane->inputs_changed = true;
    model_enter(model);
    int status = model->engine->prepare(lane->state->runner, signature, lane->inputs,
                                        lane->output_shapes, &lane->plan);
    if (model_leave(model, status) == 0) return 0;
    if (fall_back(lane->state)) return settle_fallback(lane->state, prepare(lane));
    if (!model->file.stateful) { /* the runtime may be left half resized */
        PCError *error = pc_error_take();
        stop(lane->state);
        pc_error_restore(error);
    }
    Text what = {"cannot be prepared"};
    for (int32_t i = 0; i < signature->inputs.count; i++)
        write_text(&what, "%s %s", i ? "," : " for", tensor_text(&lane->inputs[i]->dl).chars);
    return model_explain(model, what.chars);
}

/* Prepares for the initial shapes, with `guess` for any size that they leave open. */
static int prepare_as_described(Lane *lane, int64_t guess) {
    const Ports *inputs = &lane->signature->inputs;
    for (int32_t i = 0; i < inputs->count; i++) {
        Shape shape = inputs->items[i].initial;
        for (int32_t axis = 0; axis < shape.rank; axis++)
            if (shape.dims[axis] == DYNAMIC) shape.dims[axis] = guess;
        shape = held_shape(&inputs->items[i], shape);
        if (reshape(lane, i, shape.dims, shape.rank)) return -1;
    }
    return prepare(lane);
}

int lane_warm_up(Lane *lane, PCValue *outputs) {
    const Signature *signature = lane->signature;
    bool known = true, defied = false;
    for (int32_t i = 0; i < signature->inputs.count; i++) {
        known = known && is_known(&signature->inputs.items[i].initial);
        defied = defied || signature->inputs.items[i].defies_file;
    }
    if (known ? prepare_as_described(lane, 1) : start(lane->state)) return -1;

    List list = {0};
    for (int32_t i = 0; i < signature->outputs.count; i++) {
        const Port *port = &signature->outputs.items[i];
        Shape declared = port->declared; /* which holds only for the inputs that the file expects */
        for (int32_t axis = 0; defied && axis < declared.rank; axis++)
            declared.dims[axis] = DYNAMIC;
        bool awaits_run = !lane->state->model->file.sized_before_run && !is_known(&declared);
        const Shape *shape = known && !awaits_run ? &lane->output_shapes[i] : &declared;
        append(&list, port_value(port, shape));
    }
    return deliver(finish(&list), outputs);
}

static int run(Lane *lane) {
    const Model *model = lane->state->model;
    model_enter(model);
    if (model_leave(model, model->engine->run(lane->plan, lane->inputs_changed)))
        return fall_back(lane->state) ? settle_fallback(lane->state, prepare(lane) ? -1 : run(lane))
                                      : model_explain(model, "failed to run");
    lane->state->has_run = true;
    lane->inputs_changed = false;
    return 0;
}

int lane_try(Lane *lane, int64_t guess) {
    return prepare_as_described(lane, guess) ? -1 : run(lane);
}

void lane_unset(Lane *lane, int32_t input) { lane->has_outputs = lane->is_set[input] = false; }

int lane_set(Lane *lane, int32_t input, const PCDLTensor *tensor) {
    if (reshape(lane, input, tensor->shape, tensor->ndim)) return -1;
    lane->has_outputs = false;
    lane->inputs_changed = lane->is_set[input] = true;
    return pc_tensor_copy(tensor, &lane->inputs[input]->dl);
}

const PCDLTensor *lane_input(const Lane *lane, int32_t input) {
    if (lane->is_set[input]) return &lane->inputs[input]->dl;
    pc_error_raise("ModelError",
                   "input %s has not been set: call set_input() first, from the same thread. Use "
                   "instance() for a state that moves between threads.",
                   port_text(&lane->signature->inputs.items[input]).chars);
    return NULL;
}

int lane_run(Lane *lane) {
    lane->has_outputs = false;
    for (int32_t i = 0; i < lane->signature->inputs.count; i++)
        if (!lane_input(lane, i)) return -1;
    if (lost_its_threads(lane->state) && restart_after_fork(lane->state)) return -1;
    if ((!lane->plan && prepare(lane)) || run(lane)) return -1;
    lane->has_outputs = true;
    return 0;
}

static int read_output(const Lane *lane, int32_t output, PCTensor **out) {
    const Model *model = lane->state->model;
    if (!lane->has_outputs)
        return pc_error_raise("ModelError",
                              "there is no output yet: call invoke() after set_input(), from the "
                              "same thread. A run that fails leaves none.");
    if (model->engine->read(lane->plan, output, out))
        return model_explain(model, "left an output unwritten");
    return 0;
}

int lane_output(const Lane *lane, int32_t output, PCValue *out) {
    PCTensor *tensor;
    if (read_output(lane, output, &tensor)) return -1;
    if (!lane->state->model->engine->reuses_outputs)
        return deliver(pc_object(&tensor->header), out);
    int status = copy_tensor(&tensor->dl, out);
    pc_release(&tensor->header);
    return status;
}

int lane_output_to(const Lane *lane, int32_t output, const PCDLTensor *target) {
    PCTensor *tensor;
    if (read_output(lane, output, &tensor)) return -1;
    const PCDLTensor *source = &tensor->dl;
    bool same_type = !memcmp(&source->dtype, &target->dtype, sizeof source->dtype);
    int status = same_type && has_shape(target, source->shape, source->ndim)
                     ? pc_tensor_copy(source, target)
                     : pc_error_raise(same_type ? "ValueError" : "TypeError",
                                      "output %d is %s, but out is %s", output,
                                      tensor_text(source).chars, tensor_text(target).chars);
    pc_release(&tensor->header);
    return status;
}
