#include "providers.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "file.h"
#include "ort.h"

#define UNAVAILABLE "DeviceUnavailableError"
#define CUDA_PROVIDER "CUDA"

enum { MAX_OPTIONS = 64, MAX_PLUG_INS = 16 };

/* Earlier releases leave out of their record the operators of a provider that puts channels last.
 */
enum { WITH_WEBGPU_RECORD = 31 };

static bool has_cuda(void) {
    return !access(path_beside(ort.path.chars, "libonnxruntime_providers_cuda.so").chars, F_OK);
}

static Path webgpu_plug_in(void) {
    return find_library(NULL, "onnxruntime_ep_webgpu", "libonnxruntime_providers_webgpu.*");
}

static int require_providers(void) {
    if (ort_require(&(Text){""})) return -1;
    if (ort.GetEpDevices) return 0;
    return pc_error_raise(
        UNAVAILABLE,
        "a GPU or another provider needs ONNX Runtime 1.24 or later, which can say "
        "what ran where. This is %s.",
        ort.version);
}

int provider_find_gpu(int32_t index, Gpu *gpu) {
    if (require_providers()) return -1;
    if (has_cuda()) return gpu_find(CUDA, index, gpu);
    if (!*webgpu_plug_in().chars)
        return pc_error_raise(UNAVAILABLE,
                              "ONNX Runtime has no library for a GPU. Run `pip install "
                              "onnxruntime-ep-webgpu`, or for NVIDIA's install onnxruntime-gpu.");
    if (ort.release < WITH_WEBGPU_RECORD)
        return pc_error_raise(UNAVAILABLE,
                              "ONNX Runtime %s misreports which operators run on WebGPU. Run `pip "
                              "install 'onnxruntime>=1.%d'`.",
                              ort.version, WITH_WEBGPU_RECORD);
    if (gpu_find(WEBGPU, index, gpu)) return -1;
    if (index)
        return pc_error_raise(
            UNAVAILABLE,
            "ONNX Runtime's WebGPU provider takes the first GPU, and cannot be given "
            "gpu:%d. Name only the driver of %s in VK_ICD_FILENAMES.",
            index, gpu->name);
    /* The plug-in lists no device otherwise. The result says that this one is software. */
    if (gpu->is_software) setenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1", false);
    return 0;
}

PCValue provider_choose(const Options *options) {
    if (!options->on_gpu && options->delegate.type == PC_NONE) return str(NULL);
    if (require_providers()) return FAILED;
    Path plug_in = options->on_gpu ? webgpu_plug_in() : (Path){""};
    const char *name = !options->on_gpu ? text_argument("delegate", &options->delegate)
                       : has_cuda()     ? CUDA_PROVIDER
                                        : plug_in.chars;
    PCValue copy;
    return !name || pc_str_create(name, strlen(name), &copy) ? FAILED : copy;
}

/* ---- Adding one to a session ----------------------------------------------------------------- */

typedef struct {
    const char *keys[MAX_OPTIONS + 2], *values[MAX_OPTIONS + 2];
    size_t count;
} Settings;

static int read_settings(const PCContainer *map, Settings *settings) {
    if (map->size > MAX_OPTIONS)
        return pc_error_raise("ValueError", "a provider takes up to %d options", MAX_OPTIONS);
    for (size_t i = 0; i < map->size; i++) {
        const char *key = settings->keys[i] = text_argument("an option's name", &map->items[2 * i]);
        if (!key || !(settings->values[i] = text_argument(key, &map->items[2 * i + 1]))) return -1;
    }
    settings->count = map->size;
    return 0;
}

/* The value of CUDA's option that rounds float32 to TF32, or NULL if it was not given. */
static const char *tf32_option(const Model *model) {
    const PCContainer *map = container(target_item(model, PROVIDER_OPTIONS));
    for (size_t i = 0; i < map->size; i++)
        if (!strcmp(pc_value_span(&map->items[2 * i]).data, "use_tf32"))
            return pc_value_span(&map->items[2 * i + 1]).data;
    return NULL;
}

/* A library is registered once in a process. Its device is the first that this adds to the list. */
static int register_plug_in(const char *path, void **device) {
    static struct {
        char *path;
        void *device;
    } known[MAX_PLUG_INS];
    size_t slot = 0, before, count;
    while (slot < MAX_PLUG_INS && known[slot].path && strcmp(known[slot].path, path)) slot++;
    if (slot == MAX_PLUG_INS)
        return pc_error_raise(UNAVAILABLE, "a process may load %d providers", MAX_PLUG_INS);
    if (!known[slot].path) {
        void *const *devices;
        char name[32];
        snprintf(name, sizeof name, "packcall%zu", slot);
        if (ort_check(ort.GetEpDevices(ort.environment, &devices, &before)) ||
            ort_check(ort.RegisterExecutionProviderLibrary(ort.environment, name, path)) ||
            ort_check(ort.GetEpDevices(ort.environment, &devices, &count)))
            return -1;
        known[slot].path = strdup(path);
        known[slot].device = count > before ? devices[before] : NULL;
    }
    *device = known[slot].device;
    return *device ? 0 : pc_error_raise(UNAVAILABLE, "it finds no device");
}

static int append_plug_in(const char *library, const Settings *settings, void *options) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    Path path;
    void *device = NULL;
    if (!realpath(library, path.chars)) return pc_error_raise(UNAVAILABLE, "there is no such file");
    pthread_mutex_lock(&mutex);
    int status = register_plug_in(path.chars, &device);
    pthread_mutex_unlock(&mutex);
    return status ? -1
                  : ort_check(ort.SessionOptionsAppendExecutionProvider_V2(
                        options, ort.environment, &device, 1, settings->keys, settings->values,
                        settings->count));
}

static int append_cuda(const Model *model, Settings *settings, void *options) {
    char index[16];
    snprintf(index, sizeof index, "%d", model->gpu.index);
    if (model->on_gpu) {
        settings->keys[settings->count] = "device_id";
        settings->values[settings->count++] = index;
    }
    if (!tf32_option(model)) { /* It is on by default, and a float32 model must stay that. */
        settings->keys[settings->count] = "use_tf32";
        settings->values[settings->count++] = "0";
    }
    void *cuda = NULL;
    Status status = ort.CreateCUDAProviderOptions(&cuda);
    if (!status)
        status =
            ort.UpdateCUDAProviderOptions(cuda, settings->keys, settings->values, settings->count);
    if (!status) status = ort.SessionOptionsAppendExecutionProvider_CUDA_V2(options, cuda);
    if (cuda) ort.ReleaseCUDAProviderOptions(cuda);
    return ort_check(status);
}

int provider_append(const Model *model, void *options) {
    const char *name = pc_value_span(target_item(model, PROVIDER)).data;
    Settings settings = {0};
    if (!name) return 0;
    if (read_settings(container(target_item(model, PROVIDER_OPTIONS)), &settings) ||
        ort_check(
            ort.AddSessionConfigEntry(options, "session.record_ep_graph_assignment_info", "1")))
        return -1;
    int status = strpbrk(name, "/.") ? append_plug_in(name, &settings, options)
                 : !strcmp(name, CUDA_PROVIDER)
                     ? append_cuda(model, &settings, options)
                     : ort_check(ort.SessionOptionsAppendExecutionProvider(
                           options, name, settings.keys, settings.values, settings.count));
    if (!status) return 0;
    PCError *cause = pc_error_take();
    pc_error_raise(UNAVAILABLE, "onnxruntime %s cannot use the provider %s: %s", ort.version, name,
                   cause->message);
    pc_release(&cause->header);
    return -1;
}

/* ---- What runs where ------------------------------------------------------------------------- */

static Status count_operators(void *session, List *taken, List *left) {
    void *const *parts, *const *nodes;
    size_t part_count = 0, node_count = 0;
    Status status = ort.Session_GetEpGraphAssignmentInfo(session, &parts, &part_count);
    for (size_t i = 0; i < part_count && !status; i++) {
        const char *provider, *type;
        status = ort.EpAssignedSubgraph_GetEpName(parts[i], &provider);
        if (!status) status = ort.EpAssignedSubgraph_GetNodes(parts[i], &nodes, &node_count);
        for (size_t j = 0; j < node_count && !status; j++) {
            status = ort.EpAssignedNode_GetOperatorType(nodes[j], &type);
            if (!status) tally(strcmp(provider, "CPUExecutionProvider") ? taken : left, type, 1);
        }
    }
    return status;
}

PCValue provider_placement(const Model *model, void *session) {
    const char *name = pc_value_span(target_item(model, PROVIDER)).data;
    if (!name) return str(NULL);
    List taken = {0}, left = {0};
    if (ort_check(count_operators(session, &taken, &left))) taken.failed = true;
    else if (!taken.count)
        taken.failed = pc_error_raise(
            "ModelError",
            "the provider %s took none of its operators, so all would run on the CPU.", name);
    PCValue options = shared(target_item(model, PROVIDER_OPTIONS)->as_object);
    const char *slash = strrchr(name, '/'), *tf32 = tf32_option(model);
    const char *precision = model->file.details->precision;
    bool is_rounded = !strcmp(name, CUDA_PROVIDER) && tf32 && strchr("1tT", *tf32);
    if (is_rounded && precision && !strcmp(precision, "float32")) precision = "tf32";
    if (model->on_gpu)
        return gpu_placement(&model->gpu, slash ? slash + 1 : name, ort.version, precision, options,
                             finish_map(&taken), finish_map(&left));
    return RECORD(FIELD("target", str("delegate")), FIELD("device_path", str(NULL)),
                  FIELD("library", str(name)), FIELD("library_version", str(ort.version)),
                  FIELD("options", options), FIELD("delegated_operators", finish_map(&taken)),
                  FIELD("cpu_operators", finish_map(&left)), FIELD("open_ms", pc_float(0)));
}
