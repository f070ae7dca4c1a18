#include "gpu.h"

#include <dlfcn.h>
#include <errno.h>
#include <glob.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define UNAVAILABLE "DeviceUnavailableError"

/* Each of these fills in up to MAX_GPUS, and gives their number. */
typedef int Lister(void *library, Gpu *gpus);

/* ---- Metal and Vulkan ------------------------------------------------------------------------ */

#ifdef __APPLE__
#include <sys/sysctl.h>

/* Apple's chips have one GPU, to which Metal gives the chip's name. */
static int list_metal(void *library, Gpu *gpus) {
    (void)library;
    size_t size = sizeof gpus->name - 1;
    strcpy(gpus->driver, "Metal");
    return sysctlbyname("machdep.cpu.brand_string", gpus->name, &size, NULL, 0) == 0;
}
#else

typedef struct {
    int32_t type;
    const void *next;
    const char *name;
    uint32_t version;
    const char *engine;
    uint32_t engine_version, api_version;
} VulkanApplication;

typedef struct {
    int32_t type;
    const void *next;
    uint32_t flags;
    const VulkanApplication *application;
    uint32_t layer_count;
    const char *const *layers;
    uint32_t extension_count;
    const char *const *extensions;
} VulkanInstance;

typedef struct {
    uint32_t api_version, driver_version, vendor, id;
    enum { OTHER, INTEGRATED, DISCRETE, VIRTUAL, ON_CPU } type;
    char name[256];
    uint64_t rest[128];
} VulkanProperties;

enum { VULKAN_1_1 = 1 << 22 | 1 << 12, VULKAN_FEATURES = 55 };

/* Both runtimes reach Vulkan through Dawn, which passes over a device that lacks one of these. */
static const char *webgpu_needs(uint32_t api_version, const uint32_t *features) {
    static const char *const needed[VULKAN_FEATURES] = {
        [0] = "robustBufferAccess",
        [1] = "fullDrawIndexUint32",
        [2] = "imageCubeArray",
        [3] = "independentBlend",
        [6] = "sampleRateShading",
        [12] = "depthBiasClamp",
        [26] = "fragmentStoresAndAtomics",
        [33] = "shaderUniformBufferArrayDynamicIndexing",
        [34] = "shaderSampledImageArrayDynamicIndexing",
        [35] = "shaderStorageBufferArrayDynamicIndexing",
        [36] = "shaderStorageImageArrayDynamicIndexing",
    };
    if (api_version < VULKAN_1_1) return "Vulkan 1.1";
    for (size_t i = 0; i < COUNT(needed); i++)
        if (needed[i] && !features[i]) return needed[i];
    return NULL;
}

static int list_vulkan(void *library, Gpu *gpus) {
    int (*create)(const VulkanInstance *, void *, void **) = dlsym(library, "vkCreateInstance");
    int (*enumerate)(void *, uint32_t *, void **) = dlsym(library, "vkEnumeratePhysicalDevices");
    void (*describe)(void *, VulkanProperties *) = dlsym(library, "vkGetPhysicalDeviceProperties");
    void (*features_of)(void *, uint32_t *) = dlsym(library, "vkGetPhysicalDeviceFeatures");
    void (*destroy)(void *, void *) = dlsym(library, "vkDestroyInstance");
    VulkanApplication application = {.name = "packcall", .api_version = VULKAN_1_1};
    void *instance, *devices[MAX_GPUS];
    uint32_t count = MAX_GPUS;
    /* A Raspberry Pi's driver offers what WebGPU needs only when it is asked to. */
    setenv("V3D_WEBGPU_OVERRIDE", "1", false);
    if (!create || !enumerate || !describe || !features_of || !destroy ||
        create(&(VulkanInstance){.type = 1, .application = &application}, NULL, &instance))
        return 0;
    if (enumerate(instance, &count, devices) < 0) count = 0;
    for (uint32_t i = 0; i < count; i++) {
        VulkanProperties device;
        uint32_t features[VULKAN_FEATURES];
        describe(devices[i], &device);
        features_of(devices[i], features);
        Gpu *gpu = &gpus[i];
        memcpy(gpu->name, device.name, sizeof gpu->name - 1);
        snprintf(gpu->driver, sizeof gpu->driver, "Vulkan %u.%u", device.api_version >> 22 & 0x7F,
                 device.api_version >> 12 & 0x3FF);
        gpu->is_software = device.type == ON_CPU;
        gpu->lacks = webgpu_needs(device.api_version, features);
        gpu->preference = gpu->is_software            ? 4 + !!gpu->lacks
                          : gpu->lacks                ? 3
                          : device.type == DISCRETE   ? 0
                          : device.type == INTEGRATED ? 1
                                                      : 2;
    }
    destroy(instance, NULL);
    return (int)count;
}
#endif

/* ---- OpenCL and CUDA ------------------------------------------------------------------------- */

/* TVM takes the GPUs of every platform or, if there are none, the CPUs. */
static int list_opencl(void *library, Gpu *gpus) {
    enum { CPU_TYPE = 2, GPU_TYPE = 4, NAME = 0x102B, VERSION = 0x102F };
    int (*platforms_of)(uint32_t, void **, uint32_t *) = dlsym(library, "clGetPlatformIDs");
    int (*devices_of)(void *, uint64_t, uint32_t, void **, uint32_t *) =
        dlsym(library, "clGetDeviceIDs");
    int (*describe)(void *, uint32_t, size_t, void *, size_t *) = dlsym(library, "clGetDeviceInfo");
    void *platforms[MAX_GPUS], *devices[MAX_GPUS];
    uint32_t platform_count, found;
    if (!platforms_of || !devices_of || !describe ||
        platforms_of(MAX_GPUS, platforms, &platform_count))
        return 0;
    int count = 0;
    for (uint64_t type = GPU_TYPE; type >= CPU_TYPE && !count; type /= 2) {
        for (uint32_t i = 0; i < platform_count && i < MAX_GPUS; i++) {
            if (devices_of(platforms[i], type, MAX_GPUS, devices, &found)) continue;
            for (uint32_t j = 0; j < found && count < MAX_GPUS; j++) {
                Gpu *gpu = &gpus[count++];
                describe(devices[j], NAME, sizeof gpu->name, gpu->name, NULL);
                describe(devices[j], VERSION, sizeof gpu->driver, gpu->driver, NULL);
                gpu->is_software = type == CPU_TYPE || !strncmp(gpu->name, "llvmpipe", 8);
            }
        }
    }
    return count;
}

static int list_cuda(void *library, Gpu *gpus) {
    int (*start)(unsigned) = dlsym(library, "cuInit");
    int (*version_of)(int *) = dlsym(library, "cuDriverGetVersion");
    int (*device_at)(int *, int) = dlsym(library, "cuDeviceGet");
    int (*name_of)(char *, int, int) = dlsym(library, "cuDeviceGetName");
    int count = 0, version, device;
    if (!start || !version_of || !device_at || !name_of || start(0) || version_of(&version))
        return 0;
    for (; count < MAX_GPUS && device_at(&device, count) == 0; count++) {
        name_of(gpus[count].name, sizeof gpus->name - 1, device);
        snprintf(gpus[count].driver, sizeof gpus->driver, "CUDA %d.%d", version / 1000,
                 version % 1000 / 10);
    }
    return count;
}

/* ---- Choosing one ---------------------------------------------------------------------------- */

static const struct {
    const char *title, *library, *get_library, *get_driver;
    Lister *list;
} apis[] = {
#ifdef __APPLE__
    [WEBGPU] = {"Metal", "/System/Library/Frameworks/Metal.framework/Metal", "Upgrade macOS",
                "Use a Mac with one of Apple's chips", list_metal},
#else
    [WEBGPU] = {"Vulkan", "libvulkan.so.1", "Run `sudo apt install libvulkan1`",
                "Run `sudo apt install mesa-vulkan-drivers`, or install the GPU maker's driver",
                list_vulkan},
#endif
    [OPENCL] = {"OpenCL", "libOpenCL.so.1", "Run `sudo apt install ocl-icd-libopencl1`",
                "Install the GPU maker's driver, which adds a file to /etc/OpenCL/vendors",
                list_opencl},
    [CUDA] = {"CUDA", "libcuda.so.1", "Install NVIDIA's driver",
              "Check the driver with `nvidia-smi`", list_cuda},
};

/* A driver lists no device whose file it cannot open. The tests put a made-up machine at a root. */
static Text forbidden_device(void) {
    static const char *const patterns[] = {"dri/renderD*", "mali*", "kgsl-3d*", "galcore",
                                           "nvidia[0-9]*"};
    const char *root = getenv("PACKCALL_TEST_ROOT");
    Text forbidden = {""};
    for (size_t i = 0; i < COUNT(patterns); i++) {
        Text pattern = {""};
        glob_t files = {0};
        write_text(&pattern, "%s/dev/%s", root ? root : "", patterns[i]);
        glob(pattern.chars, 0, NULL, &files);
        for (size_t j = 0; j < files.gl_pathc && !*forbidden.chars; j++)
            if (access(files.gl_pathv[j], R_OK | W_OK) && errno == EACCES)
                write_text(&forbidden, "%s", files.gl_pathv[j]);
        globfree(&files);
    }
    return forbidden;
}

static void put_in_order(Gpu *gpus, int count) {
    for (int i = 1; i < count; i++) {
        for (int j = i; j && gpus[j].preference < gpus[j - 1].preference; j--) {
            Gpu earlier = gpus[j - 1];
            gpus[j - 1] = gpus[j];
            gpus[j] = earlier;
        }
    }
    for (int i = 0; i < count; i++) {
        gpus[i].index = i;
        for (int j = 0; j < i; j++) gpus[i].has_namesake |= !strcmp(gpus[i].name, gpus[j].name);
    }
}

static _Atomic pid_t opener;

bool gpu_is_inherited(void) { return opener && opener != getpid(); }

int gpu_check_process(void) {
    if (!gpu_is_inherited()) return 0;
    return pc_error_raise(UNAVAILABLE, "a GPU that was opened before a fork cannot be used after "
                                       "it. Start processes with multiprocessing's \"spawn\".");
}

/* `packcall deploy` names such a system in the release's command. */
int gpu_check_system(void) {
    const char *system = getenv("PACKCALL_CPU_ONLY");
    if (!system) return 0;
    return pc_error_raise(
        UNAVAILABLE,
        "packcall uses only the CPU on %s, because it runs the runtimes' builds "
        "for Linux and glibc, which cannot load that system's GPU or NPU drivers. "
        "Use the target cpu.",
        system);
}

int gpu_find(GpuApi api, int32_t index, Gpu *gpu) {
    if (gpu_check_process()) return -1;
    double start = now_ms();
    const char *title = apis[api].title;
    void *library = dlopen(apis[api].library, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return pc_error_raise(UNAVAILABLE, "there is no GPU without %s's library (%s). %s.", title,
                              dlerror(), apis[api].get_library);
    opener = getpid();
    Gpu gpus[MAX_GPUS] = {0};
    int count = apis[api].list(library, gpus);
    put_in_order(gpus, count);

    /* A software driver must not stand in for hardware that only lacks permission. */
    Text forbidden = !count || gpus->is_software || gpus->lacks ? forbidden_device() : (Text){""};
    if (*forbidden.chars)
        return pc_error_raise(UNAVAILABLE,
                              "this user has no permission to open the GPU %s. Run `sudo usermod "
                              "-aG render,video $USER`, and log in again.",
                              forbidden.chars);
    if (!count)
        return pc_error_raise(UNAVAILABLE, "there is no GPU with a driver for %s. %s.", title,
                              apis[api].get_driver);
    if (index >= count) {
        Text listed = {""};
        for (int i = 0; i < count; i++)
            write_text(&listed, "%sgpu:%d (%s)", i ? ", " : "", i, gpus[i].name);
        return pc_error_raise(UNAVAILABLE, "there is no gpu:%d. %s has %s.", index, title,
                              listed.chars);
    }
    *gpu = gpus[index];
    gpu->open_ms = now_ms() - start;
    if (!gpu->lacks) return 0;
    return pc_error_raise(UNAVAILABLE,
                          "the driver of the GPU %s is too old: it lacks %s, which WebGPU needs. "
                          "Install %s.",
                          gpu->name, gpu->lacks,
                          strncmp(gpu->name, "V3D", 3) ? "a newer driver" : "Mesa 26.2 or later");
}

PCValue gpu_placement(const Gpu *gpu, const char *library, const char *version,
                      const char *precision, PCValue options, PCValue on_gpu, PCValue on_cpu) {
    Text target = {""}, versions = {""};
    write_text(&target, "gpu:%d", gpu->index);
    write_text(&versions, "%s, %s", version, gpu->driver);
    return RECORD(FIELD("target", str(target.chars)), FIELD("device_path", str(NULL)),
                  FIELD("library", str(library)), FIELD("library_version", str(versions.chars)),
                  FIELD("options", options), FIELD("delegated_operators", on_gpu),
                  FIELD("cpu_operators", on_cpu), FIELD("open_ms", pc_float(gpu->open_ms)),
                  FIELD("device_name", str(gpu->name)), FIELD("precision", str(precision)),
                  FIELD("software", pc_bool(gpu->is_software)));
}

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

void gpu_lock(void) { pthread_mutex_lock(&mutex); }
void gpu_unlock(void) { pthread_mutex_unlock(&mutex); }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(gpu_lock, gpu_unlock, gpu_unlock);
}
