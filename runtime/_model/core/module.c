#include "module.h"

#include <stdlib.h>
#include <string.h>

typedef struct Method Method;

/* The context of a module's lookup and of each of its functions. */
typedef struct {
    Pool *pool;
    const Signature *signature;
    PCValue outputs;
    const Method *method;
} Binding;

/* `lane` is NULL for a method that needs no state. */
typedef int Call(const Binding *self, Lane *lane, const PCValue *args, int32_t count,
                 PCValue *result);

struct Method {
    const char *name, *parameters;
    int32_t least, most; /* arguments */
    Call *call;
    enum { STATELESS, STATEFUL } kind;
};

#pragma GCC diagnostic ignored "-Wunused-parameter" /* the signature is not theirs to choose */
#define METHOD(name)                                                                               \
    static int name(const Binding *self, Lane *lane, const PCValue *args, int32_t count,           \
                    PCValue *result)

/* ---- Functions from bindings ----------------------------------------------------------------- */

static int call_method(void *context, const PCValue *args, int32_t count, PCValue *result) {
    const Binding *self = context;
    const Method *method = self->method;
    if (count < method->least || count > method->most)
        return pc_error_raise("TypeError", "%s(%s) cannot take %d argument%s", method->name,
                              method->parameters, count, count == 1 ? "" : "s");
    if (method->kind == STATELESS) return method->call(self, NULL, args, count, result);
    State *state = pool_enter(self->pool);
    if (!state) return -1;
    int status = method->call(self, &state->lanes[self->signature->index], args, count, result);
    pool_leave(state);
    return status;
}

static void unbind(void *context) {
    Binding *self = context;
    pool_release(self->pool);
    pc_value_clear(&self->outputs);
    free(self);
}

/* A function whose context is a copy of `binding`, with references of its own. */
static int bind(PCPackedCall call, Binding binding, PCValue *out) {
    PCObject *function;
    Binding *self = allocate(1, sizeof *self);
    if (!self) return -1;
    *self = binding;
    pool_retain(self->pool);
    pc_retain(self->outputs.as_object);
    if (pc_function_create(call, self, unbind, 0, &function)) return -1;
    return deliver(pc_object(function), out);
}

/* ---- Inputs and outputs ---------------------------------------------------------------------- */

METHOD(set_input) {
    const Ports *inputs = &self->signature->inputs;
    int32_t input = ports_find(inputs, &args[0]);
    if (input < 0) return -1;
    lane_unset(lane, input);
    const PCDLTensor *tensor = port_accept(&inputs->items[input], &args[1]);
    return tensor ? lane_set(lane, input, tensor) : -1;
}

METHOD(get_input) {
    int32_t input = ports_find(&self->signature->inputs, &args[0]);
    const PCDLTensor *tensor = input < 0 ? NULL : lane_input(lane, input);
    return tensor ? copy_tensor(tensor, result) : -1;
}

METHOD(invoke) { return lane_run(lane); }

METHOD(get_output) {
    int32_t output = ports_find(&self->signature->outputs, &args[0]);
    if (output < 0) return -1;
    if (count == 1 || args[1].type == PC_NONE) return lane_output(lane, output, result);
    const PCDLTensor *target = pc_value_tensor(&args[1]);
    if (!target)
        return pc_error_raise("TypeError", "out must be a NumPy array or a tensor, not a %s",
                              pc_type_name(args[1].type));
    if (args[1].type == PC_TENSOR && ((PCTensor *)args[1].as_object)->flags & PC_TENSOR_READ_ONLY)
        return pc_error_raise("ValueError", "out is read-only");
    return lane_output_to(lane, output, target);
}

METHOD(infer) {
    const Ports *inputs = &self->signature->inputs;
    for (int32_t i = 0; i < inputs->count; i++) lane_unset(lane, i);
    if (count != inputs->count)
        return pc_error_raise(
            "TypeError", "the model takes %d input%s and was given %d. Its inputs are %s.",
            inputs->count, inputs->count == 1 ? "" : "s", count, ports_text(inputs).chars);
    for (int32_t i = 0; i < count; i++) {
        const PCDLTensor *tensor = port_accept(&inputs->items[i], &args[i]);
        if (!tensor || lane_set(lane, i, tensor)) return -1;
    }
    if (lane_run(lane)) return -1;

    List outputs = {0};
    for (int32_t i = 0; i < self->signature->outputs.count && !outputs.failed; i++) {
        PCValue output = {0};
        outputs.failed = lane_output(lane, i, &output);
        append(&outputs, output);
    }
    return deliver(finish(&outputs), result);
}

METHOD(reset_state) {
    state_reset(lane->state);
    return 0;
}

/* ---- Other views of the model ---------------------------------------------------------------- */

METHOD(instance) {
    State *state;
    Pool *pool;
    if (state_create(pool_model(self->pool), false, &state) || pool_create(state, ONE_STATE, &pool))
        return -1;
    int status = module_create(pool, self->signature, &self->outputs, result);
    pool_release(pool);
    return status;
}

METHOD(signature) {
    const char *key = text_argument("a signature's key", args);
    Model *model = pool_model(self->pool);
    const Signature *chosen = key ? model_signature(model, key) : NULL;
    State *scratch;
    if (!chosen || check_operators(model, chosen) || state_create(model, false, &scratch))
        return -1;
    PCValue outputs = {0};
    bool failed = lane_warm_up(&scratch->lanes[chosen->index], &outputs) ||
                  module_create(self->pool, chosen, &outputs, result);
    pc_value_clear(&outputs);
    state_destroy(scratch);
    return failed ? -1 : 0;
}

METHOD(trace) {
    const Engine *engine = lane->state->model->engine;
    if (lane_run(lane)) return -1;
    if (engine->traces_at_end && !count) return 0;
    if (engine->trace(lane->plan, result) == 0) return 0;
    return model_explain(lane->state->model, "cannot be profiled");
}

static int copy_inputs(const Lane *from, Lane *to) {
    for (int32_t i = 0; i < from->signature->inputs.count; i++) {
        const PCDLTensor *tensor = lane_input(from, i);
        if (!tensor || lane_set(to, i, tensor)) return -1;
    }
    return 0;
}

METHOD(tracer) {
    static const Method method = {"trace", "[is_last]", 0, 1, trace, STATEFUL};
    Model *model = pool_model(self->pool);
    if (model->on_gpu) return pc_error_raise("ModelError", "a profile cannot see inside a GPU");
    if (!model->engine->trace && !format.engines[1])
        return pc_error_raise("ModelError", "%s's runtime has no profiler", format.title);
    if (!model->engine->trace)
        return pc_error_raise("ModelError", "profiling needs the native engine, but %s",
                              *model->engine_note.chars ? model->engine_note.chars
                                                        : "the interpreter engine was asked for.");
    State *state;
    Pool *pool;
    if (state_create(model, true, &state) || pool_create(state, ONE_STATE, &pool)) return -1;
    bool failed = copy_inputs(lane, &state->lanes[self->signature->index]) ||
                  bind(call_method, (Binding){pool, self->signature, {0}, &method}, result);
    pool_release(pool);
    return failed ? -1 : 0;
}

/* ---- Facts ----------------------------------------------------------------------------------- */

METHOD(get_num_inputs) { return deliver(pc_int(self->signature->inputs.count), result); }
METHOD(get_num_outputs) { return deliver(pc_int(self->signature->outputs.count), result); }

METHOD(new_input) {
    int32_t input = ports_find(&self->signature->inputs, args);
    if (input < 0) return -1;
    const Port *port = &self->signature->inputs.items[input];
    if (!is_known(&port->initial))
        return pc_error_raise("ValueError",
                              "input %s has no size of its own where -1 stands. Choose one with "
                              "the option `shapes`.",
                              port_text(port).chars);
    PCTensor *tensor;
    Shape shape = held_shape(port, port->initial);
    if (engine_tensor(shape.dims, shape.rank, port->type->dtype, &tensor)) return -1;
    return deliver(pc_object(&tensor->header), result);
}

METHOD(describe) {
    const Model *model = pool_model(self->pool);
    List inputs = {0}, keys = {0};
    for (int32_t i = 0; i < self->signature->inputs.count; i++) {
        const Port *port = &self->signature->inputs.items[i];
        append(&inputs, port_value(port, &port->initial));
    }
    for (uint32_t i = 0; i < model->file.signature_count && model->file.signatures[i].key; i++)
        append(&keys, str(model->file.signatures[i].key));
    Text note = model->engine_note;
    if (model->used_plain_kernels)
        write_text(&note, "%s%s", *note.chars ? " " : "", format.plain_kernels_note);
    PCValue description =
        RECORD(FIELD("engine", str(model->engine->name)),
               FIELD("engine_version", str(model->engine_version.chars)),
               FIELD("engine_note", str(note.chars)), FIELD("placement", format.placement(model)),
               FIELD("load_ms", pc_float(model->load_ms)),
               FIELD("stateful", pc_bool(model->file.stateful)),
               FIELD("signature", str(self->signature->key)), FIELD("signatures", finish(&keys)),
               FIELD("inputs", finish(&inputs)), FIELD("outputs", shared(self->outputs.as_object)));
    return deliver(description, result);
}

/* ---- The module ------------------------------------------------------------------------------ */

static const Method methods[] = {
    {"set_input", "key, tensor", 2, 2, set_input, STATEFUL},
    {"invoke", "", 0, 0, invoke, STATEFUL},
    {"run", "", 0, 0, invoke, STATEFUL},
    {"get_input", "key", 1, 1, get_input, STATEFUL},
    {"get_output", "key[, out]", 1, 2, get_output, STATEFUL},
    {"infer", "*tensors", 0, INT32_MAX, infer, STATEFUL},
    {"reset_state", "", 0, 0, reset_state, STATEFUL},
    {"_tracer", "", 0, 0, tracer, STATEFUL},
    {"instance", "", 0, 0, instance, STATELESS},
    {"signature", "key", 1, 1, signature, STATELESS},
    {"get_num_inputs", "", 0, 0, get_num_inputs, STATELESS},
    {"get_num_outputs", "", 0, 0, get_num_outputs, STATELESS},
    {"new_input", "key", 1, 1, new_input, STATELESS},
    {"describe", "", 0, 0, describe, STATELESS},
};

static int look_up(void *context, const PCValue *args, int32_t count, PCValue *result) {
    Binding binding = *(const Binding *)context;
    for (binding.method = methods; binding.method < methods + COUNT(methods); binding.method++)
        if (!strcmp(binding.method->name, pc_value_span(args).data))
            return bind(call_method, binding, result);
    return 0;
}

int module_create(Pool *pool, const Signature *signature, const PCValue *outputs, PCValue *out) {
    PCValue lookup;
    PCObject *module;
    if (bind(look_up, (Binding){pool, signature, *outputs, NULL}, &lookup)) return -1;
    int status = pc_module_create(pool_model(pool)->name.chars, lookup.as_object, &module);
    pc_value_clear(&lookup);
    return status ? -1 : deliver(pc_object(module), out);
}
