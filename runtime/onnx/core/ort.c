/* Finding and starting libonnxruntime.so, with its telemetry off. */
#include "ort.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SETTING "PACKCALL_ONNXRUNTIME_LIBRARY"
#ifdef __APPLE__
#define LIBRARY "libonnxruntime.*.dylib"
#else
#define LIBRARY "libonnxruntime.so.*"
#endif

enum { OLDEST = 19, WITH_PROVIDERS = 24 }; /* a table's version is its release's second number */

typedef struct {
    void *const *(*GetApi)(uint32_t version);
    const char *(*GetVersionString)(void);
} OrtApiBase;

Ort ort;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(lock, unlock, unlock); }

static int check_with(const Ort *api, Status status) {
    if (!status) return 0;
    pc_error_raise("ModelError", "%s", api->GetErrorMessage(status));
    api->ReleaseStatus(status);
    return -1;
}

int ort_check(Status status) { return check_with(&ort, status); }

static int locate(Path *path) {
    *path = find_library(SETTING, "onnxruntime", "capi/" LIBRARY);
    if (*path->chars && access(path->chars, F_OK))
        return pc_error_raise("ModelError", "there is no %s, which " SETTING " names.",
                              path->chars);
    if (*path->chars) return 0;
    return refuse_missing_runtime("an ONNX model needs ONNX Runtime", "onnx", "onnxruntime");
}

int ort_find(Text *version) {
    Path path;
    if (locate(&path)) return -1;
    const char *number = strstr(strrchr(path.chars, '/'), ".1.");
    write_text(version, "onnxruntime%s%s", number ? " " : "", number ? number + 1 : "");
    return 0;
}

static int link_functions(Ort *api) {
    /* The library reads this as it starts. Its own switch comes too late for the first event. */
    const char *disabled = getenv("ORT_DISABLE_TELEMETRY");
    if ((!disabled || strcmp(disabled, "1")) && setenv("ORT_DISABLE_TELEMETRY", "1", true))
        return pc_error_raise("MemoryError", "out of memory");
    void *library = dlopen(api->path.chars, RTLD_NOW | RTLD_LOCAL);
    const OrtApiBase *(*get_base)(void) = library ? dlsym(library, "OrtGetApiBase") : NULL;
    if (!get_base)
        return pc_error_raise("ModelError", "ONNX Runtime cannot be loaded: %s", dlerror());
    int major = 0, minor = 0;
    sscanf(api->version = get_base()->GetVersionString(), "%d.%d", &major, &minor);
    api->release = major > 1 ? INT_MAX : minor;
    bool has_providers = api->release >= WITH_PROVIDERS;
    void *const *table =
        api->release >= OLDEST ? get_base()->GetApi(has_providers ? WITH_PROVIDERS : OLDEST) : NULL;
    if (!table)
        return pc_error_raise("ModelError",
                              "packcall needs ONNX Runtime 1.%d or later, and %s is %s.", OLDEST,
                              api->path.chars, api->version);
#define LINK(position, result, name, ...) api->name = table[position];
    ORT_FUNCTIONS(LINK)
    if (has_providers) {
        ORT_PROVIDER_FUNCTIONS(LINK)
    }
#undef LINK
    return 0;
}

static int start(Ort *api) {
    Status status = api->CreateEnv(ORT_LOG_FATAL, "packcall", &api->environment);
    if (!status) status = api->DisableTelemetryEvents(api->environment);
    if (!status) status = api->CreateCpuMemoryInfo(0, 0, &api->cpu_memory);
    if (!status) status = api->GetAllocatorWithDefaultOptions(&api->allocator);
    if (!status) ort = *api;
    return check_with(api, status);
}

int ort_require(Text *version) {
    lock();
    bool is_open = ort.environment;
    unlock();
    if (!is_open) {
        /* Asking Python and the dynamic loader both wait on other threads, so neither has the lock.
         */
        Ort api = {0};
        if (locate(&api.path) || link_functions(&api)) return -1;
        lock();
        int status = ort.environment ? 0 : start(&api);
        unlock();
        if (status) return -1;
    }
    write_text(version, "onnxruntime %s", ort.version);
    return 0;
}
