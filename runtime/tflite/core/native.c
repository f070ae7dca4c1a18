/* The `native` engine: LiteRT's compiled model, one for each state, driven with no Python.
 *
 * LiteRT runs in place on tensors that we allocate, so the outputs must keep their shapes from
 * one run to the next. A GPU has buffers of its own, which each run copies to and from. */
#include <stdlib.h>
#include <string.h>

#include "accelerator.h"
#include "engines.h"
#include "litert.h"

typedef struct {
    const Model *model;
    void *compiled;
    void *profiler; /* NULL unless it is traced */
} Runner;

typedef struct {
    const Runner *runner;
    size_t signature, input_count, output_count;
    void **buffers;    /* LiteRT's handles on the inputs, then on the outputs */
    void **no_buffers; /* NULLs, which tell LiteRT to keep the inputs that it has */
    PCTensor *const *inputs;
    PCTensor **outputs;
    const Port *output_ports;
    bool has_run;
} Plan;

/* Raises what LiteRT has to say about a status other than 0. `compiled` may be NULL. */
static int check(int status, void *compiled, const char *step) {
    if (status == 0) return 0;
    char *messages = NULL;
    if (compiled && litert.CompiledModelGetErrorMessages(compiled, &messages) == 0)
        litert.CompiledModelClearErrors(compiled);
    if (messages && *messages) pc_error_raise("ModelError", "%s", messages);
    else pc_error_raise("ModelError", "the native engine could not %s (status %d).", step, status);
    free(messages);
    return -1;
}

/* ---- What it can serve ----------------------------------------------------------------------- */

/* LiteRT finds a port by its name, and gives each tensor one buffer. */
static bool are_distinct(const Ports *ports, const Ports *others) {
    for (const Port *a = ports->items; a < ports->items + ports->count; a++) {
        for (const Port *b = others->items; b < others->items + others->count; b++) {
            bool same_name = ports == others && !*a->alias && !strcmp(a->name, b->name);
            if (a != b && (a->id == b->id || same_name)) return false;
        }
    }
    return true;
}

static bool has_strings(const Ports *ports) {
    for (int32_t i = 0; i < ports->count; i++)
        if (ports->items[i].type->is_string) return true;
    return false;
}

static bool has_complex128(const Ports *ports) {
    for (int32_t i = 0; i < ports->count; i++)
        if (ports->items[i].type->dtype.bits > 64) return true;
    return false;
}

/* If so, nothing says that the model's tensors stay within LITERT_MAX_RANK. */
static bool has_new_rank(const Ports *inputs) {
    for (int32_t i = 0; i < inputs->count; i++)
        if (inputs->items[i].declared.rank != inputs->items[i].stored.rank) return true;
    return false;
}

static const char *obstacle(const File *file) {
    if (file->details->variable_tensors) return "it keeps state in variable tensors";
    bool can_rerun =
        !file->stateful && !file->details->draws_random_numbers; /* as run_first does */
    if (file->details->sizing == SIZED_BY_EACH_RUN ||
        (file->details->sizing == SIZED_BY_FIRST_RUN && !can_rerun))
        return "some of its shapes are known only during a run";
    if (file->details->greatest_rank > LITERT_MAX_RANK)
        return "it has a tensor of more than 8 dimensions";
    for (uint32_t i = 0; i < file->signature_count; i++) {
        const Ports *inputs = &file->signatures[i].inputs, *outputs = &file->signatures[i].outputs;
        if (has_new_rank(inputs)) return "the file does not give an input's rank";
        if (has_strings(inputs) || has_strings(outputs)) return "it takes or gives strings";
        if (has_complex128(inputs) || has_complex128(outputs))
            return "it takes or gives complex128";
        if (!are_distinct(inputs, inputs) || !are_distinct(outputs, outputs) ||
            !are_distinct(inputs, outputs))
            return "two of its inputs or outputs share a tensor or a name";
        if (!file->signatures[i].is_one_to_one) /* LiteRT would abort */
            return "a signature does not give each input and output one name of its own";
    }
    return NULL;
}

static int find(const Model *model, Text *version) {
    const char *cause = obstacle(&model->file);
    if (model->on_gpu && !cause) cause = accelerator_obstacle(model);
    if (model->on_gpu && cause)
        return pc_error_raise("ModelError", "LiteRT cannot run %s on a GPU: %s.", model->name.chars,
                              cause);
    if (cause)
        return pc_error_raise("ModelError",
                              "the native engine cannot run %s: %s. It needs the interpreter "
                              "engine, in Python.",
                              model->name.chars, cause);
    return litert_require(version);
}

/* ---- Models and runners ---------------------------------------------------------------------- */

static void *environment_of(const Model *model) {
    return model->on_gpu ? accelerator_environment(model) : litert.environment;
}

static int load(const Model *model, void **loaded) {
    PCSpan bytes = model->file.span;
    litert_lock();
    int status =
        litert.CreateModelFromBuffer(environment_of(model), bytes.data, bytes.size, loaded);
    litert_unlock();
    return check(status, NULL, "read it");
}

static void unload(void *loaded) {
    litert_lock();
    litert.DestroyModel(loaded);
    litert_unlock();
}

static int compile(const Model *model, bool traced, bool plain_kernels, void **compiled) {
    Text cpu = {""}, runtime = {"error_reporter_mode = 2\n"}; /* which keeps messages for us */
    write_text(&cpu, "num_threads = %d\n", model->num_threads);
    if (plain_kernels) write_text(&cpu, "kernel_mode = \"builtin\"\n");
    if (traced) write_text(&runtime, "enable_profiling = true\n");

    void *options;
    int status = litert.CreateOptions(&options);
    if (status) return status;
    status = litert.SetOptionsHardwareAccelerators(options,
                                                   LITERT_CPU | (model->on_gpu ? LITERT_GPU : 0));
    if (!status && model->on_gpu) status = accelerator_add_options(model, options);
    /* The CPU's options changed their name in 2.4.1, and the wrong one is ignored. */
    if (!status) status = litert_add_options(options, "xnnpack", cpu.chars);
    if (!status) status = litert_add_options(options, "cpu_options", cpu.chars);
    if (!status) status = litert_add_options(options, "runtime_options_string", runtime.chars);
    litert_lock();
    if (!status)
        status =
            litert.CreateCompiledModel(environment_of(model), model->loaded, options, compiled);
    litert_unlock();
    litert.DestroyOptions(options);
    return status;
}

static void stop(void *self) {
    Runner *runner = self;
    litert_lock();
    if (runner->compiled) litert.DestroyCompiledModel(runner->compiled);
    litert_unlock();
    free(runner);
}

static int start(const Model *model, bool traced, bool plain_kernels, void **out) {
    Runner *runner = allocate(1, sizeof *runner);
    if (!runner) return -1;
    runner->model = model;
    Log log;
    if (model->on_gpu) log_begin(&log);
    int status = compile(model, traced, plain_kernels, &runner->compiled);
    if (model->on_gpu && accelerator_check(model, status ? NULL : runner->compiled, &log)) {
        stop(runner);
        return -1;
    }
    if (!status && traced)
        status = litert.CompiledModelGetProfiler(runner->compiled, &runner->profiler);
    if (status) stop(runner);
    else *out = runner;
    return check(status, NULL, "compile it");
}

/* ---- Plans ----------------------------------------------------------------------------------- */

static LiteRtTensorType type_of(const PCDLTensor *tensor) {
    static const int32_t codes[][4] = {
        /* by the number of bytes: 1, 2, 4 and 8 */
        [PC_KIND_INT] = {9, 7, 2, 4},
        [PC_KIND_UINT] = {3, 17, 16, 13},
        [PC_KIND_FLOAT] = {0, 10, 1, 11},
        [PC_KIND_COMPLEX] = {0, 0, 0, 8},
        [PC_KIND_BOOL] = {6},
    };
    LiteRtTensorType type = {
        .element_type = codes[tensor->dtype.kind][__builtin_ctz(tensor->dtype.bits / 8)],
        .layout.rank = (unsigned)tensor->ndim & 0x7F,
    };
    for (int32_t axis = 0; axis < tensor->ndim; axis++)
        type.layout.dims[axis] = (int32_t)tensor->shape[axis];
    return type;
}

/* Makes the buffer at `position` among the inputs and then the outputs. */
static int lend(const Plan *plan, size_t position, const PCDLTensor *tensor, void **buffer) {
    LiteRtTensorType type = type_of(tensor);
    const Runner *runner = plan->runner;
    bool is_input = position < plan->input_count;
    if (runner->model->on_gpu)
        return check(accelerator_buffer(runner->model, runner->compiled, plan->signature, is_input,
                                        is_input ? position : position - plan->input_count, &type,
                                        buffer),
                     runner->compiled, "make a buffer on the GPU");
    int status = litert.CreateTensorBufferFromHostMemory(&type, tensor->data, byte_size(tensor),
                                                         NULL, buffer);
    return check(status, NULL, "share a tensor");
}

static int attach_inputs(Plan *plan, PCTensor *const *inputs) {
    void *compiled = plan->runner->compiled;
    for (size_t i = 0; i < plan->input_count; i++) {
        const PCDLTensor *tensor = &inputs[i]->dl;
        LiteRtLayout layout = type_of(tensor).layout;
        int status = layout.rank == 0 || plan->runner->model->on_gpu
                         ? 0
                         : litert.CompiledModelResizeInputTensorNonStrict(
                               compiled, plan->signature, i, layout.dims, layout.rank);
        if (check(status, compiled, "resize an input") || lend(plan, i, tensor, &plan->buffers[i]))
            return -1;
    }
    return 0;
}

/* Leaves an output alone if it has this shape already. */
static int attach_output(Plan *plan, size_t output, const LiteRtLayout *layout, bool *changed) {
    Shape shape = {.rank = layout->rank};
    for (int32_t axis = 0; axis < shape.rank; axis++) shape.dims[axis] = layout->dims[axis];
    PCTensor *old = plan->outputs[output], *tensor;
    if (old && has_shape(&old->dl, shape.dims, shape.rank)) return 0;

    void *buffer, **slot = &plan->buffers[plan->input_count + output];
    if (engine_tensor(shape.dims, shape.rank, plan->output_ports[output].type->dtype, &tensor))
        return -1;
    if (lend(plan, plan->input_count + output, &tensor->dl, &buffer)) {
        pc_release(&tensor->header);
        return -1;
    }
    if (old) litert.DestroyTensorBuffer(*slot);
    pc_release((PCObject *)old);
    plan->outputs[output] = tensor;
    *slot = buffer;
    *changed = true;
    return 0;
}

/* Gives each output the shape that LiteRT has for it now. */
static int attach_outputs(Plan *plan, bool allocating, bool *changed) {
    void *compiled = plan->runner->compiled;
    LiteRtLayout *layouts = allocate(plan->output_count, sizeof *layouts);
    if (!layouts) return -1;
    int status = check(litert.GetCompiledModelOutputTensorLayouts(
                           compiled, plan->signature, plan->output_count, layouts, allocating),
                       compiled, "work out the shapes");
    for (size_t i = 0; i < plan->output_count && !status; i++)
        status = attach_output(plan, i, &layouts[i], changed);
    free(layouts);
    return status;
}

static void discard(void *self) {
    Plan *plan = self;
    for (size_t i = 0; i < plan->input_count + plan->output_count; i++)
        if (plan->buffers[i]) litert.DestroyTensorBuffer(plan->buffers[i]);
    for (size_t i = 0; i < plan->output_count; i++) pc_release((PCObject *)plan->outputs[i]);
    free(plan);
}

static int prepare(void *runner, const Signature *signature, PCTensor *const *inputs,
                   Shape *output_shapes, void **out) {
    size_t input_count = (size_t)signature->inputs.count;
    size_t output_count = (size_t)signature->outputs.count, count = input_count + output_count;
    if (((Runner *)runner)->model->on_gpu && accelerator_check_shapes(signature, inputs)) return -1;
    Plan *plan = allocate(1, sizeof *plan + 2 * count * sizeof(void *));
    if (!plan) return -1;
    void **buffers = (void **)(plan + 1);
    *plan = (Plan){
        .runner = runner,
        .signature = (size_t)signature->index,
        .input_count = input_count,
        .output_count = output_count,
        .buffers = buffers,
        .no_buffers = buffers + count,
        .inputs = inputs,
        .outputs = (PCTensor **)(buffers + count + input_count),
        .output_ports = signature->outputs.items,
    };
    bool changed;
    if (attach_inputs(plan, inputs) || attach_outputs(plan, true, &changed)) {
        discard(plan);
        return -1;
    }
    for (size_t i = 0; i < output_count; i++) {
        const PCDLTensor *tensor = &plan->outputs[i]->dl;
        output_shapes[i].rank = tensor->ndim;
        for (int32_t axis = 0; axis < tensor->ndim; axis++)
            output_shapes[i].dims[axis] = tensor->shape[axis];
    }
    *out = plan;
    return 0;
}

static int run_on(Plan *plan, void **inputs) {
    if (plan->runner->profiler) litert.StartProfiler(plan->runner->profiler); /* afresh */
    return litert.RunCompiledModel(plan->runner->compiled, plan->signature, plan->input_count,
                                   inputs, plan->output_count, plan->buffers + plan->input_count);
}

/* In a model that is SIZED_BY_FIRST_RUN, this is when the outputs get their true shapes. A run
 * stops at the first whose buffer is too small, so it may take a try for each. */
static int run_first(Plan *plan) {
    void *compiled = plan->runner->compiled;
    for (size_t tries = 0; tries <= plan->output_count; tries++) {
        bool changed = false;
        int status = run_on(plan, plan->buffers);
        if (attach_outputs(plan, false, &changed)) return -1;
        if (!changed) return check(status, compiled, "run it");
        litert.CompiledModelClearErrors(compiled);
    }
    return pc_error_raise("ModelError", "the shapes of its outputs change with every run.");
}

/* LiteRT's Run only queues the work. Reading an output waits for it. */
static int run_on_gpu(Plan *plan) {
    int status = 0;
    for (size_t i = 0; i < plan->input_count && !status; i++)
        status = accelerator_copy(plan->buffers[i], &plan->inputs[i]->dl, TO_GPU);
    if (!status) status = run_on(plan, plan->buffers);
    for (size_t i = 0; i < plan->output_count && !status; i++)
        status =
            accelerator_copy(plan->buffers[plan->input_count + i], &plan->outputs[i]->dl, FROM_GPU);
    return check(status, plan->runner->compiled, "run it on the GPU");
}

static int run(void *self, bool inputs_changed) {
    (void)inputs_changed;
    Plan *plan = self;
    if (plan->runner->model->on_gpu) return run_on_gpu(plan);
    int status = plan->has_run
                     ? check(run_on(plan, plan->no_buffers), plan->runner->compiled, "run it")
                     : run_first(plan);
    plan->has_run = status == 0;
    return status;
}

static int read_output(void *plan, int32_t output, PCTensor **out) {
    *out = (PCTensor *)pc_retain(&((Plan *)plan)->outputs[output]->header);
    return 0;
}

static int trace(void *plan, PCValue *out) {
    void *profiler = ((Plan *)plan)->runner->profiler;
    int count;
    if (check(litert.GetNumProfilerEvents(profiler, &count), NULL, "read the profile")) return -1;
    LiteRtEvent *events = allocate((size_t)count, sizeof *events);
    if (!events) return -1;
    List list = {0};
    list.failed =
        check(litert.GetProfilerEvents(profiler, count, events), NULL, "read the profile");
    for (const LiteRtEvent *event = events; event < events + count && !list.failed; event++) {
        if (event->type != LITERT_OPERATOR && event->type != LITERT_DELEGATED_OPERATOR) continue;
        append(&list, TUPLE(str(event->tag), pc_bool(event->type == LITERT_DELEGATED_OPERATOR),
                            pc_int((int64_t)event->elapsed_us)));
    }
    free(events);
    return deliver(finish(&list), out);
}

const Engine native_engine = {
    .name = "native",
    .reuses_outputs = true,
    .version = litert_require,
    ENGINE_FUNCTIONS,
    .trace = trace,
};
