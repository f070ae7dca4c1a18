/* The `native` engine: LiteRT's compiled model, one for each state, driven with no Python.
 *
 * LiteRT runs in place on tensors that we allocate, so it must know every shape before a run. */
#include <stdlib.h>
#include <string.h>

#include "litert.h"
#include "state.h"

typedef struct {
    void *compiled;
    void *profiler; /* NULL unless it is traced */
} Runner;

typedef struct {
    const Runner *runner;
    size_t signature, input_count, output_count;
    void **buffers;    /* LiteRT's handles on the inputs, then on the outputs */
    void **no_buffers; /* NULLs, which tell LiteRT to keep the inputs that it has */
    PCTensor **outputs;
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

static const char *obstacle(const File *file) {
    if (file->variable_tensors) return "it keeps state in variable tensors";
    if (file->shaped_by_run) return "some of its shapes are known only during a run";
    if (file->greatest_rank > LITERT_MAX_RANK) return "it has a tensor of more than 8 dimensions";
    for (uint32_t i = 0; i < file->signature_count; i++) {
        const Ports *inputs = &file->signatures[i].inputs, *outputs = &file->signatures[i].outputs;
        if (!are_distinct(inputs, inputs) || !are_distinct(outputs, outputs) ||
            !are_distinct(inputs, outputs))
            return "two of its inputs or outputs share a tensor or a name";
    }
    return NULL;
}

static int find(const Model *model, Text *version) {
    Text reason = {""};
    const char *cause = obstacle(&model->file);
    if (cause)
        return pc_error_raise("ModelError",
                              "the native engine cannot run %s: %s. It needs the interpreter "
                              "engine, in Python.",
                              model->name.chars, cause);
    if (!litert_open(&reason))
        return pc_error_raise("ModelError", "the native engine is unavailable: %s.", reason.chars);
    write_text(version, "ai-edge-litert %s", litert.version);
    return 0;
}

/* ---- Models and runners ---------------------------------------------------------------------- */

static int load(const Model *model, void **loaded) {
    PCSpan bytes = model->file.span;
    litert_lock();
    int status = litert.CreateModelFromBuffer(litert.environment, bytes.data, bytes.size, loaded);
    litert_unlock();
    return check(status, NULL, "read it");
}

static void unload(void *loaded) {
    litert_lock();
    litert.DestroyModel(loaded);
    litert_unlock();
}

static int add_options(void *options, const char *id, const char *toml) {
    void *opaque;
    char *owned = strdup(toml);
    int status = litert.CreateOpaqueOptions(id, owned, free, &opaque);
    if (status) free(owned);
    return status ? status : litert.AddOpaqueOptions(options, opaque);
}

static int compile(const Model *model, bool traced, void **compiled) {
    Text cpu = {""}, runtime = {"error_reporter_mode = 2\n"}; /* which keeps messages for us */
    write_text(&cpu, "num_threads = %d\n", model->num_threads);
    if (traced) write_text(&runtime, "enable_profiling = true\n");

    void *options;
    int status = litert.CreateOptions(&options);
    if (status) return status;
    status = litert.SetOptionsHardwareAccelerators(options, LITERT_CPU);
    /* The CPU's options changed their name in 2.4.1, and the wrong one is ignored. */
    if (!status) status = add_options(options, "xnnpack", cpu.chars);
    if (!status) status = add_options(options, "cpu_options", cpu.chars);
    if (!status) status = add_options(options, "runtime_options_string", runtime.chars);
    litert_lock();
    if (!status)
        status = litert.CreateCompiledModel(litert.environment, model->loaded, options, compiled);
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

static int start(const Model *model, bool traced, void **out) {
    Runner *runner = allocate(1, sizeof *runner);
    if (!runner) return -1;
    int status = compile(model, traced, &runner->compiled);
    if (!status && traced)
        status = litert.CompiledModelGetProfiler(runner->compiled, &runner->profiler);
    if (status) stop(runner);
    else *out = runner;
    return check(status, NULL, "compile it");
}

/* ---- Plans ----------------------------------------------------------------------------------- */

static LiteRtTensorType type_of(const PCDLTensor *tensor) {
    static const int32_t codes[][5] = {
        /* by the number of bytes: 1, 2, 4, 8 and 16 */
        [PC_KIND_INT] = {9, 7, 2, 4},
        [PC_KIND_UINT] = {3, 17, 16, 13},
        [PC_KIND_FLOAT] = {0, 10, 1, 11},
        [PC_KIND_COMPLEX] = {0, 0, 0, 8,
                             8}, /* LiteRT cannot size a complex128, and goes by bytes */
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

static int lend(const PCDLTensor *tensor, void **buffer) {
    LiteRtTensorType type = type_of(tensor);
    int status = litert.CreateTensorBufferFromHostMemory(&type, tensor->data, byte_size(tensor),
                                                         NULL, buffer);
    return check(status, NULL, "share a tensor");
}

static int attach_inputs(Plan *plan, PCTensor *const *inputs) {
    void *compiled = plan->runner->compiled;
    for (size_t i = 0; i < plan->input_count; i++) {
        const PCDLTensor *tensor = &inputs[i]->dl;
        LiteRtLayout layout = type_of(tensor).layout;
        int status = layout.rank == 0 ? 0
                                      : litert.CompiledModelResizeInputTensorNonStrict(
                                            compiled, plan->signature, i, layout.dims, layout.rank);
        if (check(status, compiled, "resize an input") || lend(tensor, &plan->buffers[i]))
            return -1;
    }
    return 0;
}

static int attach_outputs(Plan *plan, const Ports *ports, Shape *shapes) {
    void *compiled = plan->runner->compiled;
    LiteRtLayout *layouts = allocate(plan->output_count, sizeof *layouts);
    if (!layouts) return -1;
    bool failed = check(litert.GetCompiledModelOutputTensorLayouts(
                            compiled, plan->signature, plan->output_count, layouts, true),
                        compiled, "work out the shapes");
    for (size_t i = 0; i < plan->output_count && !failed; i++) {
        Shape *shape = &shapes[i];
        shape->rank = layouts[i].rank;
        for (int32_t axis = 0; axis < shape->rank; axis++)
            shape->dims[axis] = layouts[i].dims[axis];
        PCDataType dtype = ports->items[i].type->dtype;
        failed = engine_tensor(shape->dims, shape->rank, dtype, &plan->outputs[i]) ||
                 lend(&plan->outputs[i]->dl, &plan->buffers[plan->input_count + i]);
    }
    free(layouts);
    return failed ? -1 : 0;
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
        .outputs = (PCTensor **)(buffers + count + input_count),
    };
    if (attach_inputs(plan, inputs) || attach_outputs(plan, &signature->outputs, output_shapes)) {
        discard(plan);
        return -1;
    }
    *out = plan;
    return 0;
}

static int run(void *self, bool inputs_changed) {
    (void)inputs_changed;
    Plan *plan = self;
    void *compiled = plan->runner->compiled;
    if (plan->runner->profiler) litert.StartProfiler(plan->runner->profiler); /* afresh */
    int status = litert.RunCompiledModel(compiled, plan->signature, plan->input_count,
                                         plan->has_run ? plan->no_buffers : plan->buffers,
                                         plan->output_count, plan->buffers + plan->input_count);
    plan->has_run = status == 0;
    return check(status, compiled, "run it");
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
    .find = find,
    .load = load,
    .unload = unload,
    .start = start,
    .stop = stop,
    .prepare = prepare,
    .discard = discard,
    .run = run,
    .read = read_output,
    .trace = trace,
};
