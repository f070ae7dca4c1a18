/* Kernels' errors. The loader binds a kernel, and TVM itself, to our functions or to tvm-ffi's,
 * whichever came first. So while tvm-ffi is present its slot is the only one: we raise into it, and
 * collect from it. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tvm.h"

static const char TVM_FFI[] = PC_TVM_LIBRARY("tvm_ffi");

typedef struct {
    PCObject header;
    PCSpan kind, message;
} TheirError;

void *pc_tvm_real(const char *library, const char *name) {
    void *handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    if (!handle) return NULL;
    void *function = dlsym(handle, name);
    dlclose(handle);
    return function;
}

void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *message) {
    void (*theirs)(const char *, const char *) = pc_tvm_real(TVM_FFI, __func__);
    if (theirs) theirs(kind, message);
    else pc_error_raise(kind, "%s", message);
}

void TVMFFIErrorSetRaisedFromCStrParts(const char *kind, const char **parts, int32_t count) {
    size_t size = 1;
    for (int32_t i = 0; i < count; i++) size += parts[i] ? strlen(parts[i]) : 0;
    char *message = calloc(size, 1), *end = message;
    for (int32_t i = 0; message && i < count; i++)
        if (parts[i]) end = stpcpy(end, parts[i]);
    TVMFFIErrorSetRaisedFromCStr(kind, message ? message : "out of memory for the message");
    free(message);
}

int pc_tvm_collect_error(void) {
    void (*take)(TheirError **) = pc_tvm_real(TVM_FFI, "TVMFFIErrorMoveFromRaised");
    int (*release)(TheirError *) = pc_tvm_real(TVM_FFI, "TVMFFIObjectDecRef");
    TheirError *error = NULL;
    if (take && release) take(&error);
    if (!error) return -1;
    char kind[128];
    snprintf(kind, sizeof kind, "%.*s", (int)error->kind.size, error->kind.data);
    pc_error_raise(kind, "%.*s", (int)error->message.size, error->message.data);
    release(error);
    return -1;
}
