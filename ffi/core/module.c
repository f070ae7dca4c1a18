/* Modules: a name, and a function that looks other functions up. */
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "core.h"

typedef struct {
    PCObject header;
    PCObject *lookup;
    char name[];
} Module;

static void delete_module(PCObject *self, int flags) {
    pc_release(((Module *)self)->lookup);
    pc_object_free(self, flags);
}

/* Calls `function` on one string, for an object of `type` or, if `optional`, None. */
static int call_for(int32_t type, bool optional, PCObject *function, const char *text,
                    PCObject **out) {
    PCValue argument = {.type = PC_C_STR, .as_pointer = (void *)text}, result;
    if (pc_function_call(function, &argument, 1, &result)) return -1;
    if (result.type == type || (optional && result.type == PC_NONE)) {
        *out = result.type == type ? result.as_object : NULL;
        return 0;
    }
    const char *found = pc_type_name(result.type);
    pc_value_clear(&result);
    return pc_error_raise("TypeError", "expected a %s for \"%s\", got %s", pc_type_name(type), text,
                          found);
}

int pc_module_create(const char *name, PCObject *lookup, PCObject **out) {
    Module *module =
        pc_object_allocate(sizeof *module + strlen(name) + 1, PC_MODULE, delete_module);
    if (!module) return -1;
    module->lookup = pc_retain(lookup);
    strcpy(module->name, name);
    *out = &module->header;
    return 0;
}

static PCObject *find_loader(const char *extension) {
    if (!extension) return NULL;
    char name[64];
    int length = snprintf(name, sizeof name, "packcall.load_module%s", extension);
    return (size_t)length < sizeof name ? pc_global_get(name) : NULL;
}

void pc_path_beside_core(const char *name, char *path) {
    Dl_info self;
    const char *file = dladdr((void *)find_loader, &self) ? self.dli_fname : "";
    const char *slash = strrchr(file, '/');
    snprintf(path, PATH_MAX, "%.*s%s", slash ? (int)(slash + 1 - file) : 0, file, name);
}

/* The loader of each model format is in a library beside this one, which registers it on being
 * loaded. A whole TVM model has the extension of any other library, so its content tells it. */
static const struct {
    const char *extension, *library;
} formats[] = {
    {".tflite", "libpackcall_tflite.so"},
    {".onnx", "libpackcall_onnx.so"},
    {".tvm", "libpackcall_relax.so"},
};

static int load_model_support(const char *extension) {
    for (size_t i = 0; i < sizeof formats / sizeof *formats; i++) {
        if (strcmp(extension, formats[i].extension)) continue;
        char path[PATH_MAX];
        pc_path_beside_core(formats[i].library, path);
        PCObject *lookup;
        if (pc_library_open(path, &lookup)) return -1;
        pc_release(lookup);
    }
    return 0;
}

int pc_module_load(const char *path, PCObject **out) {
    const char *extension = strrchr(path, '.');
    PCObject *function = find_loader(extension);
    if (!function && pc_library_is_relax_model(path)) function = find_loader(extension = ".tvm");
    if (!function && extension) {
        if (load_model_support(extension)) return -1;
        function = find_loader(extension);
    }
    int status;
    if (function) {
        status = call_for(PC_MODULE, false, function, path, out);
    } else {
        if (pc_library_open(path, &function)) return -1;
        status = pc_module_create(path, function, out);
    }
    pc_release(function);
    return status;
}

int pc_module_find(PCObject *module, const char *name, PCObject **out) {
    if (!module || module->type != PC_MODULE)
        return pc_error_raise("TypeError", "expected a module, got %s",
                              pc_type_name(pc_object(module).type));
    return call_for(PC_FUNCTION, true, ((Module *)module)->lookup, name, out);
}

const char *pc_module_name(const PCObject *module) { return ((const Module *)module)->name; }
