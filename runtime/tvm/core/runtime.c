#include "runtime.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "state.h"

#define SETTING "PACKCALL_TVM_LIBRARY"
#define OPENCL_SETTING "PACKCALL_TVM_OPENCL_LIBRARY"
#ifdef __APPLE__
#define SUFFIX ".dylib"
#else
#define SUFFIX ".so"
#endif
#define FFI_LIBRARY "libtvm_ffi" SUFFIX
#define RUNTIME_LIBRARY "libtvm_runtime" SUFFIX
#define OPENCL_LIBRARY "libtvm_runtime_opencl" SUFFIX

typedef struct {
    PCObject header;
    PCSpan kind, message;
} TvmError;

typedef struct ManagedTensor {
    PCDLTensor dl;
    void *context;
    void (*deleter)(struct ManagedTensor *self);
} ManagedTensor;

/* Each is X(result, name without "TVMFFI", parameters...). An int result is 0 for success. */
#define TVM_FUNCTIONS(X)                                                                           \
    X(int, FunctionGetGlobal, const PCSpan *name, PCObject **out)                                  \
    X(int, FunctionCall, PCObject *function, const PCValue *args, int32_t count, PCValue *out)     \
    X(int, ObjectIncRef, PCObject *object)                                                         \
    X(int, ObjectDecRef, PCObject *object)                                                         \
    X(void, ErrorMoveFromRaised, TvmError **out)                                                   \
    X(void, ErrorSetRaised, PCObject *error)                                                       \
    X(int, TensorFromDLPack, ManagedTensor *tensor, int32_t alignment, int32_t contiguous,         \
      PCObject **out)

typedef struct {
#define DECLARE(result, name, ...) result (*name)(__VA_ARGS__);
    TVM_FUNCTIONS(DECLARE)
#undef DECLARE
    Path path;
    Text version;
} Tvm;

static Tvm tvm;
static atomic_bool is_open;

/* ---- Loading --------------------------------------------------------------------------------- */

static int locate(Tvm *api) {
    api->path = find_library(SETTING, "tvm", "lib/" RUNTIME_LIBRARY);
    const char *path = api->path.chars;
    if (!*path)
        return refuse_missing_runtime("a TVM model needs TVM's runtime", "tvm", "apache-tvm");
    if (access(path, F_OK))
        return pc_error_raise("ModelError", "there is no %s, which " SETTING " names.", path);
    /* The library does not know its version. The wheel around it does. */
    Path wheel = match_beside(path, "../../apache_tvm-*.dist-info");
    const char *number = *wheel.chars ? strrchr(wheel.chars, '/') + strlen("/apache_tvm-") : "";
    if (*number)
        write_text(&api->version, "apache-tvm %.*s", (int)(strlen(number) - strlen(".dist-info")),
                   number);
    else write_text(&api->version, "TVM at %s", path);
    return 0;
}

int tvm_find(Text *version) {
    Tvm api = {0};
    if (locate(&api)) return -1;
    *version = api.version;
    return 0;
}

/* Both go in the global scope, where a model's kernels look for them. */
static int link_functions(Tvm *api) {
    Path ffi = match_beside(api->path.chars, FFI_LIBRARY);
    if (!*ffi.chars) ffi = match_beside(api->path.chars, "../../tvm_ffi/lib/" FFI_LIBRARY);
    if (!*ffi.chars) ffi = find_library(NULL, "tvm_ffi", "lib/" FFI_LIBRARY);
    void *library = dlopen(FFI_LIBRARY, RTLD_NOW | RTLD_GLOBAL | RTLD_NOLOAD);
    if (!library) library = dlopen(*ffi.chars ? ffi.chars : FFI_LIBRARY, RTLD_NOW | RTLD_GLOBAL);
    bool linked = library && dlopen(api->path.chars, RTLD_NOW | RTLD_GLOBAL);
#define LINK(result, name, ...) linked = linked && (api->name = dlsym(library, "TVMFFI" #name));
    TVM_FUNCTIONS(LINK)
#undef LINK
    return linked ? 0
                  : pc_error_raise("ModelError", "TVM's runtime cannot be loaded: %s", dlerror());
}

int tvm_require(Text *version) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    if (!is_open) {
        Tvm api = {0};
        if (locate(&api) || link_functions(&api)) return -1;
        pthread_mutex_lock(&mutex);
        if (!is_open) tvm = api;
        is_open = true;
        pthread_mutex_unlock(&mutex);
    }
    *version = tvm.version;
    return 0;
}

static PCValue find_global(const char *name) {
    PCObject *function = NULL;
    tvm.FunctionGetGlobal(&(PCSpan){name, strlen(name)}, &function);
    return pc_object(function);
}

int tvm_require_opencl(void) {
    PCValue device = find_global("device_api.opencl");
    bool is_built_in = device.type != PC_NONE;
    tvm_clear(&device);
    const char *setting = getenv(OPENCL_SETTING);
    Path beside = path_beside(tvm.path.chars, OPENCL_LIBRARY);
    if (is_built_in || dlopen(setting && *setting ? setting : beside.chars, RTLD_NOW | RTLD_GLOBAL))
        return 0;
    return pc_error_raise(
        "DeviceUnavailableError",
        "TVM's OpenCL library, which its wheel leaves out, cannot be loaded (%s). "
        "Build the same release of TVM with USE_OPENCL=ON, and set " OPENCL_SETTING
        " to its " OPENCL_LIBRARY ", or copy that beside " RUNTIME_LIBRARY ".",
        dlerror());
}

/* ---- Calls ----------------------------------------------------------------------------------- */

PCObject *tvm_take_error(void) {
    TvmError *error = NULL;
    tvm.ErrorMoveFromRaised(&error);
    return (PCObject *)error;
}

void tvm_restore_error(PCObject *error) {
    if (!error) return;
    tvm.ErrorSetRaised(error);
    tvm.ObjectDecRef(error);
}

static int check(int status) {
    if (!status) return 0;
    TvmError *error = (TvmError *)tvm_take_error();
    if (!error) return pc_error_raise("ModelError", "TVM failed, and gave no cause");
    pc_error_raise("ModelError", "%.*s", (int)error->message.size, error->message.data);
    tvm.ObjectDecRef(&error->header);
    return -1;
}

PCValue tvm_share(const PCValue *value) {
    if (value->type >= PC_FIRST_OBJECT) tvm.ObjectIncRef(value->as_object);
    return *value;
}

void tvm_clear(PCValue *value) {
    if (value->type >= PC_FIRST_OBJECT) tvm.ObjectDecRef(value->as_object);
    *value = (PCValue){0};
}

int tvm_call(const PCValue *function, const PCValue *args, int32_t count, PCValue *out) {
    PCValue result = {0};
    int status = check(tvm.FunctionCall(function->as_object, args, count, &result));
    if (out) *out = result;
    else tvm_clear(&result);
    return status;
}

static int call_owned(PCValue function, const char *name, const PCValue *args, int32_t count,
                      PCValue *out) {
    if (function.type != PC_FUNCTION)
        return pc_error_raise("ModelError", "TVM has no function %s", name);
    int status = tvm_call(&function, args, count, out);
    tvm_clear(&function);
    return status;
}

int tvm_call_global(const char *name, const PCValue *args, int32_t count, PCValue *out) {
    return call_owned(find_global(name), name, args, count, out);
}

int tvm_find_function(const PCValue *module, const char *name, PCValue *out) {
    return tvm_call_global("ffi.ModuleGetFunction", ARGS(*module, str(name), pc_bool(true)), out);
}

int tvm_call_member(const PCValue *module, const char *name, const PCValue *args, int32_t count,
                    PCValue *out) {
    PCValue function;
    return tvm_find_function(module, name, &function)
               ? -1
               : call_owned(function, name, args, count, out);
}

/* ---- Tensors --------------------------------------------------------------------------------- */

static void free_managed(ManagedTensor *self) { free(self); }

int tvm_borrow_tensor(const PCDLTensor *tensor, PCValue *out) {
    PCObject *object;
    ManagedTensor *managed = allocate(1, sizeof *managed);
    if (!managed) return -1;
    *managed = (ManagedTensor){*tensor, NULL, free_managed};
    if (check(tvm.TensorFromDLPack(managed, 0, 0, &object))) return free(managed), -1;
    *out = pc_object(object);
    return 0;
}

int tvm_copy_tensor(const PCValue *tensor, PCTensor **out) {
    const PCDLTensor *source = tvm_tensor(tensor);
    if (pc_tensor_create(source->shape, source->ndim, source->dtype, out)) return -1;
    size_t size = byte_size(&(*out)->dl);
    if (!size) return 0;
    if (source->device.kind == PC_CPU) {
        memcpy((*out)->dl.data, (const char *)source->data + source->byte_offset, size);
        return 0;
    }
    PCValue memory = {.type = PC_POINTER, .as_pointer = (*out)->dl.data};
    int status = tvm_call_global("runtime.TVMTensorCopyToBytes",
                                 ARGS(*tensor, memory, pc_int((int64_t)size)), NULL);
    if (status) pc_release(&(*out)->header);
    return status;
}
