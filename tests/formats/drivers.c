/* Stand-ins for a Raspberry Pi's Vulkan loader, and for an ONNX Runtime that has CUDA. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))

/* ---- Vulkan: llvmpipe, and a V3D whose Mesa is new if NEW_MESA is set ------------------------ */

static char llvmpipe[] = "llvmpipe", v3d[] = "V3D 7.1.7.0";

EXPORT int vkCreateInstance(void) { return 0; }
EXPORT void vkDestroyInstance(void) {}

EXPORT int vkEnumeratePhysicalDevices(void *instance, uint32_t *count, void **devices) {
    (void)instance;
    *count = 2, devices[0] = llvmpipe, devices[1] = v3d;
    return 0;
}

EXPORT void vkGetPhysicalDeviceProperties(char *device, uint32_t *properties) {
    enum { INTEGRATED = 1, CPU = 4 };
    properties[0] = 1 << 22 | 3 << 12;
    properties[4] = device == v3d ? INTEGRATED : CPU;
    strcpy((char *)&properties[5], device);
}

EXPORT void vkGetPhysicalDeviceFeatures(char *device, uint32_t *features) {
    for (int i = 0; i < 55; i++) features[i] = 1;
    features[34] = device != v3d || (getenv("NEW_MESA") && getenv("V3D_WEBGPU_OVERRIDE"));
}

/* ---- The ONNX Runtime in REAL_RUNTIME, but that CUDA's options come back as an error --------- */

/* It claims to be the release in STATED_VERSION, if that is set. */
static const char *stated_version(void) { return getenv("STATED_VERSION"); }

enum { CREATE_STATUS = 0, CREATE_CUDA = 205, UPDATE_CUDA = 206, ENTRIES = 413 };

static void *table[ENTRIES];
static struct Base {
    void **(*get_api)(uint32_t);
    void *get_version;
} real, ours;

static void *create_cuda(void) { return NULL; }

static void *update_cuda(void *cuda, const char **keys, const char **values, size_t count) {
    (void)cuda;
    char text[256] = "";
    for (size_t i = 0; i < count; i++) sprintf(text + strlen(text), "[%s=%s]", keys[i], values[i]);
    return ((void *(*)(int, const char *))table[CREATE_STATUS])(1, text);
}

static void **get_api(uint32_t version) {
    memcpy(table, real.get_api(version), sizeof table);
    table[CREATE_CUDA] = create_cuda, table[UPDATE_CUDA] = update_cuda;
    return table;
}

EXPORT struct Base *OrtGetApiBase(void) {
    struct Base *(*get_base)(void) = dlsym(dlopen(getenv("REAL_RUNTIME"), RTLD_NOW), __func__);
    ours = real = *get_base();
    ours.get_api = get_api;
    if (stated_version()) ours.get_version = stated_version;
    return &ours;
}
