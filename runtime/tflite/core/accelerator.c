#include "accelerator.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "file.h"
#include "state.h"

#define UNAVAILABLE "DeviceUnavailableError"
#ifdef __APPLE__
#define ACCELERATOR "libLiteRtMetalAccelerator.dylib"
#else
#define ACCELERATOR "libLiteRtWebGpuAccelerator.so"
#endif

/* As in litert.h. No release before 2.4.1 has them all. */
#define GPU_FUNCTIONS(X)                                                                           \
    X(int, EnvironmentSupportsFP16, void *environment, bool *out)                                  \
    X(int, GetCompiledModelInputBufferRequirements, void *compiled, size_t signature,              \
      size_t index, void **out)                                                                    \
    X(int, GetCompiledModelOutputBufferRequirements, void *compiled, size_t signature,             \
      size_t index, void **out)                                                                    \
    X(int, CreateManagedTensorBufferFromRequirements, void *environment,                           \
      const LiteRtTensorType *type, void *requirements, void **out)                                \
    X(int, LockTensorBuffer, void *buffer, void **data, int mode)                                  \
    X(int, UnlockTensorBuffer, void *buffer)                                                       \
    X(int, CompiledModelGetDelegationMetrics, void *compiled, void **out)                          \
    X(int, GetDelegationMetricsTotalNodeCount, void *metrics, int *out)                            \
    X(int, GetNumDelegationMetricsAccelerators, void *metrics, size_t *out)                        \
    X(int, GetDelegationMetricsAccelerator, void *metrics, size_t index, void **out)               \
    X(int, GetAcceleratorDelegationMetricsHardwareType, void *accelerator, int *out)               \
    X(int, GetAcceleratorDelegationMetricsDelegatedNodeCount, void *accelerator, int *out)

/* The GPU's lock guards these. An environment holds one device, and is never destroyed. */
static struct {
#define DECLARE(result, name, ...) result (*name)(__VA_ARGS__);
    GPU_FUNCTIONS(DECLARE)
#undef DECLARE
} api;
static struct {
    void *environment;
    Text adapter; /* what the accelerator said that it chose, or nothing yet */
} devices[MAX_GPUS];

/* A model's `target` is a tensor of these. The counts are written as the model is loaded. */
enum { IS_HALF, ON_GPU, ON_CPU, FACTS };

static int64_t *facts(const Model *model) { return ((PCTensor *)model->target)->dl.data; }

/* ---- Opening --------------------------------------------------------------------------------- */

int accelerator_find(int32_t index, Gpu *gpu) {
    Text version = {""};
    if (litert_require(&version)) return -1;
    bool complete = access(path_beside(litert.path.chars, ACCELERATOR).chars, F_OK) == 0;
    gpu_lock();
#define LINK(result, name, ...)                                                                    \
    complete = complete && (api.name || (api.name = dlsym(litert.library, "LiteRt" #name)));
    GPU_FUNCTIONS(LINK)
#undef LINK
    gpu_unlock();
    if (!complete)
        return pc_error_raise(UNAVAILABLE,
                              "%s lacks the GPU library " ACCELERATOR ", or functions to drive it. "
                              "Run `pip install ai-edge-litert==2.4.1`.",
                              version.chars);
    if (gpu_find(WEBGPU, index, gpu)) return -1;
    if (!gpu->has_namesake) return 0;
    return pc_error_raise(
        UNAVAILABLE, "LiteRT chooses a GPU by its name, and gpu:%d is a second %s. Use the first.",
        index, gpu->name);
}

static int parse_precision(const PCValue *options, int64_t *is_half) {
    for (size_t i = 0; options->type == PC_MAP && i < container(options)->size; i++) {
        const PCValue *pair = &container(options)->items[2 * i];
        const char *key = text_argument("an option's name", pair);
        const char *value = key ? text_argument(key, pair + 1) : NULL;
        if (!value) return -1;
        *is_half = !strcmp(value, "float16");
        if (strcmp(key, "precision") || !(*is_half || !strcmp(value, "float32")))
            return pc_error_raise(
                "ValueError",
                "LiteRT's GPU takes precision=float32 or precision=float16, not %s=%s", key, value);
    }
    return 0;
}

int accelerator_open(Model *model, const Options *options) {
    PCTensor *tensor;
    if (engine_tensor((int64_t[]){FACTS}, 1, (PCDataType){PC_KIND_INT, 64, 1}, &tensor)) return -1;
    model->target = &tensor->header;
    if (parse_precision(&options->delegate_options, &facts(model)[IS_HALF])) return -1;

    Path folder = path_beside(litert.path.chars, "");
    LiteRtEnvironmentOption settings[] = {
        {LITERT_ACCELERATORS, {LITERT_INT, {LITERT_CPU | LITERT_GPU}}},
        {LITERT_LOG_LEVEL, {LITERT_INT, {LITERT_SILENT}}},
        {LITERT_LIBRARY_FOLDER, {LITERT_TEXT, {.text = folder.chars}}},
    };
    void **environment = &devices[model->gpu.index].environment;
    gpu_lock();
    int status =
        *environment ? 0 : litert.CreateEnvironment(COUNT(settings), settings, environment);
    gpu_unlock();
    if (!status) return 0;
    return pc_error_raise(UNAVAILABLE, "LiteRT could not start on a GPU (status %d).", status);
}

void *accelerator_environment(const Model *model) { return devices[model->gpu.index].environment; }

const char *accelerator_obstacle(const Model *model) {
    if (model->file.stateful) return "it keeps state between runs";
    return NULL;
}

int accelerator_check_shapes(const Signature *signature, PCTensor *const *inputs) {
    for (int32_t i = 0; i < signature->inputs.count; i++) {
        const Port *port = &signature->inputs.items[i];
        if (!has_shape(&inputs[i]->dl, port->stored.dims, port->stored.rank))
            return pc_error_raise(
                "ModelError",
                "LiteRT's GPU runs a model only in the shapes stored in its file. "
                "Convert it with this shape for input '%s'.",
                port->name);
    }
    return 0;
}

int accelerator_add_options(const Model *model, void *options) {
    enum { HALF = 1, SINGLE = 2 };
    Text toml = {""};
    write_text(&toml, "precision = %d\npreferred_device_substr = \"%.*s\"\n",
               facts(model)[IS_HALF] ? HALF : SINGLE, (int)strcspn(model->gpu.name, "\"\\"),
               model->gpu.name);
    return litert_add_options(options, "gpu_options", toml.chars);
}

/* ---- What a compilation did ------------------------------------------------------------------ */

void log_begin(Log *log) {
    FILE *file = tmpfile();
    log->file = file ? fcntl(fileno(file), F_DUPFD_CLOEXEC, 3) : -1;
    log->original = file ? fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 3) : -1;
    if (log->file >= 0 && log->original >= 0) dup2(log->file, STDERR_FILENO);
    if (file) fclose(file);
}

/* Other threads may have written too, so all is passed on but LiteRT's own remarks. */
static void log_end(Log *log, Text *adapter, Text *complaints) {
    static const char SELECTED[] = "Selected adapter: ";
    if (log->original >= 0) {
        dup2(log->original, STDERR_FILENO);
        close(log->original);
    }
    FILE *file = log->file < 0 ? NULL : fdopen(log->file, "r");
    if (!file) return;
    rewind(file);
    for (char line[1024]; fgets(line, sizeof line, file);) {
        const char *selected = strstr(line, SELECTED);
        bool is_remark = !strncmp(line, "INFO: ", 6) || !strncmp(line, "I0000 ", 6) ||
                         strstr(line, " written to STDERR");
        if (selected) write_text(adapter, "%s", selected + strlen(SELECTED));
        if (is_remark) continue;
        write_text(complaints, " %s", line);
        fputs(line, stderr);
    }
    fclose(file);
}

static int count_operators(void *compiled, int64_t *counts) {
    void *metrics, *accelerator;
    size_t accelerators = 0;
    int total = 0, on_gpu = 0, type, taken;
    int status = api.CompiledModelGetDelegationMetrics(compiled, &metrics) ||
                 api.GetDelegationMetricsTotalNodeCount(metrics, &total) ||
                 api.GetNumDelegationMetricsAccelerators(metrics, &accelerators);
    for (size_t i = 0; i < accelerators && !status; i++) {
        status = api.GetDelegationMetricsAccelerator(metrics, i, &accelerator) ||
                 api.GetAcceleratorDelegationMetricsHardwareType(accelerator, &type) ||
                 api.GetAcceleratorDelegationMetricsDelegatedNodeCount(accelerator, &taken);
        if (!status && type & LITERT_GPU) on_gpu += taken;
    }
    counts[ON_GPU] = on_gpu;
    counts[ON_CPU] = total - on_gpu;
    return status;
}

int accelerator_check(const Model *model, void *compiled, Log *log) {
    const char *name = model->gpu.name;
    Text *adapter = &devices[model->gpu.index].adapter, complaints = {""};
    log_end(log, adapter, &complaints);
    if (!compiled && !*adapter->chars)
        return pc_error_raise(UNAVAILABLE, "LiteRT could not open the GPU %s:%s", name,
                              complaints.chars);
    if (!compiled)
        return pc_error_raise("ModelError", "it does not compile for the GPU %s:%s", name,
                              complaints.chars);
    if (*adapter->chars && !strstr(adapter->chars, name))
        return pc_error_raise(UNAVAILABLE, "LiteRT passed over the GPU %s, and chose %s", name,
                              adapter->chars);
    if (!facts(model)[ON_GPU] && (count_operators(compiled, facts(model)) || !facts(model)[ON_GPU]))
        return pc_error_raise(
            "ModelError", "the GPU %s took none of its operators, so all would run on the CPU.%s",
            name, complaints.chars);
    bool has_half = false;
    api.EnvironmentSupportsFP16(accelerator_environment(model), &has_half);
    if (has_half || !facts(model)[IS_HALF]) return 0;
    /* The GPU itself may have it: Dawn withholds float16 on NVIDIA's Vulkan driver. */
    return pc_error_raise(
        UNAVAILABLE, "LiteRT cannot use float16 on the GPU %s. Leave out precision=float16.", name);
}

/* LiteRT counts the operators on each side, and does not name them. */
static PCValue unnamed(int64_t count) {
    List pairs = {0};
    if (count) tally(&pairs, "(unnamed)", count);
    return finish_map(&pairs);
}

PCValue accelerator_placement(const Model *model) {
    const char *precision = facts(model)[IS_HALF] ? "float16" : "float32";
    return gpu_placement(&model->gpu, ACCELERATOR, litert.version, precision,
                         RECORD(FIELD("precision", str(precision))), unnamed(facts(model)[ON_GPU]),
                         unnamed(facts(model)[ON_CPU]));
}

/* ---- Buffers --------------------------------------------------------------------------------- */

int accelerator_buffer(const Model *model, void *compiled, size_t signature, bool is_input,
                       size_t index, const LiteRtTensorType *type, void **buffer) {
    void *needs;
    int status =
        is_input ? api.GetCompiledModelInputBufferRequirements(compiled, signature, index, &needs)
                 : api.GetCompiledModelOutputBufferRequirements(compiled, signature, index, &needs);
    if (status) return status;
    return api.CreateManagedTensorBufferFromRequirements(accelerator_environment(model), type,
                                                         needs, buffer);
}

int accelerator_copy(void *buffer, const PCDLTensor *tensor, Direction direction) {
    void *data;
    int status = api.LockTensorBuffer(buffer, &data, (int)direction);
    if (status) return status;
    if (direction == TO_GPU) memcpy(data, tensor->data, byte_size(tensor));
    else memcpy(tensor->data, data, byte_size(tensor));
    return api.UnlockTensorBuffer(buffer);
}
