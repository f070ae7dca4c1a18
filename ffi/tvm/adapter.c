/* Which of TVM's libraries can run here, and their kernels as functions. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tvm.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

#define CALLS_BY_NAME                                                                              \
    "calls functions that are registered with TVM's own runtime, such as those of tvm.contrib. "   \
    "Compile it without call_packed"

static int refuse_call(void) {
    TVMFFIErrorSetRaisedFromCStr("NotImplementedError", "the kernel " CALLS_BY_NAME);
    return -1;
}

/* A `c` library imports these names. An `llvm` one has a pointer called __NAME for most. */
static const struct {
    const char *name;
    void *function;
} services[] = {
    {"TVMFFIErrorSetRaisedFromCStr", TVMFFIErrorSetRaisedFromCStr},
    {"TVMFFIErrorSetRaisedFromCStrParts", TVMFFIErrorSetRaisedFromCStrParts},
    {"TVMBackendAllocWorkspace", pc_tvm_allocate},
    {"TVMBackendFreeWorkspace", pc_tvm_free},
    {"TVMBackendParallelLaunch", pc_tvm_launch},
    {"TVMBackendParallelBarrier", pc_tvm_barrier},
    {"TVMFFIEnvModLookupFromImports", refuse_call},
    {"TVMFFIHandleInitOnce", refuse_call},
    {"TVMFFIFunctionCall", refuse_call},
};

static bool starts_with(const char *text, const char *prefix) {
    return !strncmp(text, prefix, strlen(prefix));
}

static void *service(const char *name) {
    for (size_t i = 0; i < COUNT(services); i++)
        if (!strcmp(name, services[i].name)) return services[i].function;
    return NULL;
}

static bool is_tvms(const char *name) {
    return starts_with(name, "TVMFFI") || starts_with(name, "TVMBackend") ||
           starts_with(name, "libtvm_");
}

/* The verdict rests on the file alone, so it is the same whether or not TVM is in the process. */
static int admit(const char *path, PCSpan names) {
    const char *missing = NULL;
    bool calls_by_name = false, unoptimised = false;
    for (const char *name = names.data; name < names.data + names.size; name += strlen(name) + 1) {
        if (!strcmp(name, "__tvm_ffi__library_bin"))
            return pc_error_raise("OSError",
                                  "cannot load %s: it holds code for a GPU but no Relax model, "
                                  "and only CPU kernels run alone. Export those, as "
                                  "tvm.tirx.build makes them",
                                  path);
        const char *bare = name + strspn(name, "_");
        if (is_tvms(bare) && !service(bare)) missing = bare;
        calls_by_name |= service(bare) == refuse_call;
        unoptimised |= !strcmp(name, "__TVMFFIErrorSetRaisedFromCStr");
    }
    if (missing)
        return pc_error_raise("OSError",
                              "cannot load %s: it needs %s, which is part of TVM's own runtime. "
                              "For C++ of your own, use PACKCALL_EXPORT in place of tvm-ffi",
                              path, missing);
    /* At opt-level 0 every pointer is there, used or not, so only a call can tell. */
    if (calls_by_name && !unoptimised)
        return pc_error_raise("OSError", "cannot load %s: it " CALLS_BY_NAME, path);
    return 0;
}

/* A pointer that is already set is TVM's, which has loaded the same file and may be using it. */
static void connect(void *handle) {
    for (size_t i = 0; i < COUNT(services); i++) {
        char symbol[64];
        snprintf(symbol, sizeof symbol, "__%s", services[i].name);
        void **slot = dlsym(handle, symbol);
        if (slot && !*slot) *slot = services[i].function;
    }
}

static int run(void *kernel, const PCValue *args, int32_t count, PCValue *result) {
    return ((PCPackedCall)kernel)(NULL, args, count, result) ? pc_tvm_collect_error() : 0;
}

static int run_aligned(void *kernel, const PCValue *args, int32_t count, PCValue *result) {
    if (pc_all_aligned(args, count)) return run(kernel, args, count, result);
    return pc_call_aligned(run, kernel, args, count, result);
}

static int wrap(PCPackedCall kernel, PCObject **out) {
    return pc_function_create(run_aligned, (void *)kernel, NULL, PC_FUNCTION_ALIGNS, out);
}

PC_API const PCAdapter pc_adapter = {admit, connect, wrap};
