/* A session is safe under threads, so all states share one, and with it the weights. Only a state
 * that has helper threads or a profiler has a session of its own. */
#include "engine.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "file.h"
#include "ort.h"
#include "providers.h"

typedef struct {
    void *session; /* NULL if each state has its own */
    PCValue placement;
} Loaded;

typedef struct {
    const Model *model;
    void *session;
    bool owns_session;
    Path profile_folder; /* empty unless it is traced */
} Runner;

typedef struct {
    const Runner *runner;
    const Signature *signature;
    PCTensor *const *inputs;
    size_t input_count, output_count;
    const char **names; /* of the inputs, then of the outputs */
    void *values[];     /* likewise. An output is NULL until a run gives it. */
} Plan;

/* ---- Sessions -------------------------------------------------------------------------------- */

static Status add_weight_files(const PCContainer *files, void *options) {
    Status status = NULL;
    for (size_t i = 0; i < files->size && !status; i++) {
        PCSpan name = pc_value_span(&files->items[2 * i]);
        PCSpan content = pc_value_span(&files->items[2 * i + 1]);
        status = ort.AddExternalInitializersFromFilesInMemory(options, &name.data, &content.data,
                                                              &content.size, 1);
    }
    return status;
}

/* By default, idle threads spin for up to 50 ms. Before 1.26, the only limit is a run's end. */
static Status limit_spinning(void *options) {
    if (ort.release < 26)
        return ort.AddSessionConfigEntry(options, "session.force_spinning_stop", "1");
    Text limit = {""};
    write_text(&limit, "%d", SPIN_US);
    return ort.AddSessionConfigEntry(options, "session.intra_op.spin_duration_us", limit.chars);
}

static int open_session(const Model *model, const char *profile_prefix, void **session) {
    void *options;
    PCSpan bytes = model->file.span;
    if (ort_check(ort.CreateSessionOptions(&options))) return -1;
    Status status = ort.SetIntraOpNumThreads(options, model->num_threads);
    if (!status) status = limit_spinning(options);
    if (!status) status = ort.SetSessionLogSeverityLevel(options, ORT_LOG_FATAL);
    if (!status) status = add_weight_files(container(target_item(model, WEIGHT_FILES)), options);
    if (!status && profile_prefix) status = ort.EnableProfiling(options, profile_prefix);
    bool failed = ort_check(status) || provider_append(model, options) ||
                  ort_check(ort.CreateSessionFromArray(ort.environment, bytes.data, bytes.size,
                                                       options, session));
    ort.ReleaseSessionOptions(options);
    return failed ? -1 : 0;
}

static int find(const Model *model, Text *version) {
    (void)model;
    return ort_require(version);
}

static void unload(void *self) {
    Loaded *loaded = self;
    if (loaded->session) ort.ReleaseSession(loaded->session);
    pc_value_clear(&loaded->placement);
    free(loaded);
}

static int load(const Model *model, void **out) {
    Loaded *loaded = *out = allocate(1, sizeof *loaded);
    if (!loaded) return -1;
    if (model->num_threads > 1 && target_item(model, PROVIDER)->type == PC_NONE) return 0;
    if (open_session(model, NULL, &loaded->session)) return -1;
    return deliver(provider_placement(model, loaded->session), &loaded->placement);
}

PCValue engine_placement(const Model *model) {
    const PCValue *placement = &((const Loaded *)model->loaded)->placement;
    return placement->type == PC_NONE ? *placement : shared(placement->as_object);
}

/* Gives the file that the profiler wrote, or NULL if it has been read. */
static char *end_profile(const Runner *runner) {
    char *path = NULL;
    Status status = ort.SessionEndProfiling(runner->session, ort.allocator, &path);
    if (status) ort.ReleaseStatus(status);
    return path;
}

static void remove_profile(char *path) {
    if (!path) return;
    unlink(path);
    ort.AllocatorFree(ort.allocator, path);
}

static void stop(void *self) {
    Runner *runner = self;
    if (runner->session && *runner->profile_folder.chars) remove_profile(end_profile(runner));
    if (runner->session && runner->owns_session) ort.ReleaseSession(runner->session);
    if (*runner->profile_folder.chars) rmdir(runner->profile_folder.chars);
    free(runner);
}

static int start(const Model *model, bool traced, bool plain_kernels, void **out) {
    (void)plain_kernels;
    Runner *runner = allocate(1, sizeof *runner);
    if (!runner) return -1;
    runner->model = model;
    runner->session = traced ? NULL : ((const Loaded *)model->loaded)->session;
    runner->owns_session = !runner->session;
    int status = traced ? make_scratch_folder(&runner->profile_folder) : 0;
    Text prefix = {""};
    write_text(&prefix, "%s/profile", runner->profile_folder.chars);
    if (!status && runner->owns_session)
        status = open_session(model, traced ? prefix.chars : NULL, &runner->session);
    if (status) stop(runner);
    else *out = runner;
    return status;
}

/* ---- Strings, which are copied to and from the layout in ports.h ----------------------------- */

static int write_strings(const PCDLTensor *packed, void *value) {
    size_t width = (size_t)packed->shape[packed->ndim - 1];
    const char *row = packed->data;
    for (size_t i = 0; i < byte_size(packed) / width; i++, row += width) {
        uint32_t size;
        char *text;
        memcpy(&size, row, STRING_HEADER);
        if (size > width - STRING_HEADER)
            return pc_error_raise("ValueError", "a string is longer than its row of the tensor");
        if (ort_check(ort.GetResizedStringTensorElementBuffer(value, i, size, &text))) return -1;
        memcpy(text, row + STRING_HEADER, size);
    }
    return 0;
}

static int read_strings(void *value, Shape shape, PCDataType dtype, PCTensor **out) {
    size_t count = 1, longest = 0, size;
    for (int32_t axis = 0; axis < shape.rank; axis++) count *= (size_t)shape.dims[axis];
    for (size_t i = 0; i < count; i++) {
        if (ort_check(ort.GetStringTensorElementLength(value, i, &size))) return -1;
        if (size > longest) longest = size;
    }
    shape.dims[shape.rank++] = (int64_t)(STRING_HEADER + longest);
    if (engine_tensor(shape.dims, shape.rank, dtype, out)) return -1;
    char *row = (*out)->dl.data;
    Status status = NULL;
    for (size_t i = 0; i < count && !status; i++, row += STRING_HEADER + longest) {
        status = ort.GetStringTensorElementLength(value, i, &size);
        memcpy(row, &(uint32_t){(uint32_t)size}, STRING_HEADER);
        if (!status) status = ort.GetStringTensorElement(value, size, i, row + STRING_HEADER);
    }
    if (status) pc_release(&(*out)->header);
    return ort_check(status);
}

/* ---- Plans ----------------------------------------------------------------------------------- */

static void release_values(void **values, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (values[i]) ort.ReleaseValue(values[i]);
        values[i] = NULL;
    }
}

static void discard(void *self) {
    Plan *plan = self;
    release_values(plan->values, plan->input_count + plan->output_count);
    free(plan);
}

static Status lend(const Port *port, const PCDLTensor *tensor, void **value) {
    int type = onnx_type_code(port->type);
    size_t rank = (size_t)tensor->ndim;
    if (port->type->is_string)
        return ort.CreateTensorAsOrtValue(ort.allocator, tensor->shape, rank - 1, type, value);
    return ort.CreateTensorWithDataAsOrtValue(ort.cpu_memory, tensor->data, byte_size(tensor),
                                              tensor->shape, rank, type, value);
}

static int prepare(void *runner, const Signature *signature, PCTensor *const *inputs,
                   Shape *output_shapes, void **out) {
    size_t input_count = (size_t)signature->inputs.count;
    size_t output_count = (size_t)signature->outputs.count, count = input_count + output_count;
    Plan *plan = allocate(1, sizeof *plan + 2 * count * sizeof(void *));
    if (!plan) return -1;
    *plan = (Plan){runner,      signature,    inputs,
                   input_count, output_count, (const char **)(plan->values + count)};
    Status status = NULL;
    for (size_t i = 0; i < input_count && !status; i++) {
        plan->names[i] = signature->inputs.items[i].name;
        status = lend(&signature->inputs.items[i], &inputs[i]->dl, &plan->values[i]);
    }
    for (size_t i = 0; i < output_count; i++) {
        int32_t input = plan->runner->model->file.details->batch_inputs[i];
        plan->names[input_count + i] = signature->outputs.items[i].name;
        output_shapes[i] = signature->outputs.items[i].declared;
        if (input >= 0) output_shapes[i].dims[0] = inputs[input]->dl.shape[0];
    }
    if (status) discard(plan);
    else *out = plan;
    return ort_check(status);
}

/* Each run makes its own outputs, since their shapes may depend on the inputs' values. */
static int run(void *self, bool inputs_changed) {
    Plan *plan = self;
    size_t inputs = plan->input_count;
    for (size_t i = 0; i < inputs && inputs_changed; i++)
        if (plan->signature->inputs.items[i].type->is_string &&
            write_strings(&plan->inputs[i]->dl, plan->values[i]))
            return -1;
    release_values(plan->values + inputs, plan->output_count);
    return ort_check(ort.Run(plan->runner->session, NULL, plan->names, plan->values, inputs,
                             plan->names + inputs, plan->output_count, plan->values + inputs));
}

static int read_shape(void *value, const Port *port, Shape *shape) {
    void *info;
    size_t rank = 0;
    int type = 0;
    if (ort_check(ort.GetTensorTypeAndShape(value, &info))) return -1;
    Status status = ort.GetTensorElementType(info, &type);
    if (!status) status = ort.GetDimensionsCount(info, &rank);
    if (!status && rank <= MAX_RANK) status = ort.GetDimensions(info, shape->dims, rank);
    ort.ReleaseTensorTypeAndShapeInfo(info);
    shape->rank = (int32_t)rank;
    if (ort_check(status)) return -1;
    if (rank <= MAX_RANK && type == onnx_type_code(port->type)) return 0;
    return pc_error_raise("ModelError", "'%s' is not %s, or has over %d dimensions.", port->name,
                          port->type->name, MAX_RANK);
}

static int read_output(void *self, int32_t output, PCTensor **out) {
    const Plan *plan = self;
    const Port *port = &plan->signature->outputs.items[output];
    void *value = plan->values[plan->input_count + (size_t)output], *data;
    Shape shape;
    if (read_shape(value, port, &shape)) return -1;
    if (port->type->is_string) return read_strings(value, shape, port->type->dtype, out);
    if (ort_check(ort.GetTensorMutableData(value, &data)) ||
        pc_tensor_create(shape.dims, shape.rank, port->type->dtype, out))
        return -1;
    if (data) memcpy((*out)->dl.data, data, byte_size(&(*out)->dl));
    return 0;
}

/* The profile is a JSON file, which Python reads. */
static int trace(void *plan, PCValue *out) {
    char *path = end_profile(((Plan *)plan)->runner);
    PCObject *summarise = pc_global_get("packcall.onnx.read_profile");
    PCValue argument = {.type = PC_BYTES_VIEW,
                        .as_pointer = &(PCSpan){path, path ? strlen(path) : 0}};
    int status = !summarise ? pc_error_raise("ModelError", "an ONNX model's profile needs Python")
                 : path && *path ? pc_function_call(summarise, &argument, 1, out)
                                 : pc_error_raise("ModelError", "ONNX Runtime wrote no profile");
    pc_release(summarise);
    remove_profile(path);
    return status;
}

const Engine onnxruntime_engine = {
    .name = "onnxruntime",
    .version = ort_find,
    ENGINE_FUNCTIONS,
    .trace = trace,
    .traces_at_end = true,
};
