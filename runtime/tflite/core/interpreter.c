/* The `interpreter` engine is written in Python, in _interpreter.py. This passes each step on to
 * it. The loaded model and the runner are functions there, and a plan is (shapes, run, read).
 * A delegation is (the runtime's version, load, placement), where the last two are functions. */
#include "engines.h"

#define VERSION "packcall.tflite.interpreter.version"
#define LOAD "packcall.tflite.interpreter.load"
#define DELEGATE "packcall.tflite.interpreter.delegate"

enum { ITS_VERSION, ITS_LOAD, ITS_PLACEMENT };

/* Calls `function` on the items of `arguments`, which it takes over, for a result of `type`. */
static int call(void *function, PCValue arguments, int32_t type, void **out) {
    PCValue result;
    if (arguments.type == FAILED.type) return -1;
    const PCContainer *items = container(&arguments);
    int status = pc_function_call(function, items->items, (int32_t)items->size, &result);
    pc_value_clear(&arguments);
    if (status) return -1;
    if (result.type != type) {
        pc_value_clear(&result);
        return pc_error_raise("TypeError", "the interpreter engine gave no %s", pc_type_name(type));
    }
    *out = result.as_object;
    return 0;
}

static void unload(void *loaded) { pc_release(loaded); }
static void stop(void *runner) { pc_release(runner); }
static void discard(void *plan) { pc_release(plan); }

bool has_interpreter(void) {
    PCObject *function = pc_global_get(LOAD);
    pc_release(function);
    return function;
}

static int needs_python(const Model *model) {
    return pc_error_raise("ModelError",
                          "%s cannot use the interpreter engine, which needs a Python process "
                          "that has imported packcall.runtime",
                          model->name.chars);
}

static const PCValue *of_delegation(const Model *model, int item) {
    return &((const PCContainer *)model->target)->items[item];
}

int delegation_open(Model *model, const Options *options) {
    PCObject *function = pc_global_get(DELEGATE);
    if (!function) return needs_python(model);
    PCValue result,
        args[] = {pc_object(model->file.bytes), str(options->name), str(options->engine),
                  str(options->target),         options->delegate,  options->delegate_options};
    int status = pc_function_call(function, args, COUNT(args), &result);
    if (!status) model->target = result.as_object;
    pc_release(function);
    return status;
}

PCValue delegation_placement(const Model *model) {
    PCValue placement = {0};
    if (!model->target) return placement;
    PCObject *function = of_delegation(model, ITS_PLACEMENT)->as_object;
    return pc_function_call(function, NULL, 0, &placement) ? FAILED : placement;
}

static int find(const Model *model, Text *version) {
    if (model->target) {
        write_text(version, "%s", pc_value_span(of_delegation(model, ITS_VERSION)).data);
        return 0;
    }
    PCObject *function = pc_global_get(VERSION);
    if (!function) return needs_python(model);
    PCValue result;
    int status = pc_function_call(function, NULL, 0, &result);
    if (pc_is_str(&result)) write_text(version, "%s", pc_value_span(&result).data);
    pc_value_clear(&result);
    pc_release(function);
    return status;
}

static int load(const Model *model, void **loaded) {
    if (model->target)
        return call(of_delegation(model, ITS_LOAD)->as_object, TUPLE(pc_int(model->num_threads)),
                    PC_FUNCTION, loaded);
    PCObject *function = pc_global_get(LOAD);
    PCValue arguments = TUPLE(shared(model->file.bytes), pc_int(model->num_threads));
    int status = call(function, arguments, PC_FUNCTION, loaded);
    pc_release(function);
    return status;
}

static int start(const Model *model, bool traced, bool plain_kernels, void **runner) {
    (void)traced;
    return call(model->loaded, TUPLE(pc_bool(plain_kernels)), PC_FUNCTION, runner);
}

static int prepare(void *runner, const Signature *signature, PCTensor *const *tensors,
                   Shape *output_shapes, void **plan) {
    List inputs = {0}, outputs = {0};
    for (int32_t i = 0; i < signature->inputs.count; i++) {
        const Port *port = &signature->inputs.items[i];
        append(&inputs, TUPLE(pc_int(port->id), str(port->type->name), shared(tensors[i])));
    }
    for (int32_t i = 0; i < signature->outputs.count; i++) {
        const Port *port = &signature->outputs.items[i];
        append(&outputs, TUPLE(pc_int(port->id), str(port->type->name)));
    }
    PCValue arguments = TUPLE(pc_int(signature->subgraph), finish(&inputs), finish(&outputs),
                              shared(signature->variables.as_object));
    if (call(runner, arguments, PC_ARRAY, plan)) return -1;

    const PCValue *shapes = container(((const PCContainer *)*plan)->items)->items;
    for (int32_t i = 0; i < signature->outputs.count; i++)
        if (!parse_shape(&shapes[i], 0, &output_shapes[i]))
            output_shapes[i] = signature->outputs.items[i].declared;
    return 0;
}

static int call_plan(void *plan, int step, PCValue argument, PCValue *result) {
    return pc_function_call(((const PCContainer *)plan)->items[step].as_object, &argument, 1,
                            result);
}

static int run(void *plan, bool inputs_changed) {
    PCValue none;
    return call_plan(plan, 1, pc_bool(inputs_changed), &none);
}

static int read_output(void *plan, int32_t output, PCTensor **out) {
    PCValue tensor;
    if (call_plan(plan, 2, pc_int(output), &tensor)) return -1;
    *out = (PCTensor *)tensor.as_object;
    return 0;
}

const Engine interpreter_engine = {
    .name = "interpreter",
    ENGINE_FUNCTIONS,
};
