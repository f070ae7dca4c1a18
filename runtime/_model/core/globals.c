/* The global functions that loading this library registers. They are the only ways into it.
 *
 *   packcall.FORMAT.create(bytes, device[, options]) -> module   See module.h and options.c.
 *   packcall.FORMAT.inspect(bytes, name) -> dict                 Needs no runtime.
 *   packcall.FORMAT.ENGINE.version() -> str                      Or why that engine cannot work.
 *   packcall.FORMAT.open_runtime() -> str                        If the format has that function.
 *   packcall.FORMAT.gpu(index) -> (name, driver, is software)    Or why it cannot be used.
 *   packcall.model.refuse_other_kind(header, name, expected)     See files.h.
 *   packcall.load_module.FORMAT(path) -> factory                 What pc_module_load calls. The
 *       factory's one function, default(device[, options]), is `create` on the file's bytes. */
#include <string.h>

#include "module.h"

#pragma GCC diagnostic ignored "-Wunused-parameter" /* the signature is not theirs to choose */
#define PACKED(name)                                                                               \
    static int name(void *context, const PCValue *args, int32_t count, PCValue *result)

/* `args` are a device and, perhaps, options. `path` is NULL unless the bytes were read here. */
static int create_from(const PCValue *bytes, const char *path, const PCValue *args, int32_t count,
                       PCValue *result) {
    if (count < 1 || count > 2 || args[0].type != PC_DEVICE)
        return pc_error_raise("TypeError", "a model takes a device, such as cpu(0), and then an "
                                           "optional dict of options");
    if (args[0].as_device.kind != PC_CPU)
        return pc_error_raise("ValueError",
                              "a model in %s format needs a cpu device, whatever its target",
                              format.title);
    if (args[0].as_device.index != 0)
        return pc_error_raise("DeviceUnavailableError", "there is no cpu(%d). Use cpu(0).",
                              args[0].as_device.index);
    Options options;
    if (options_parse(count > 1 ? &args[1] : NULL, path, &options)) return -1;
    PCObject *hook = pc_global_get("packcall.before_loading_a_model"); /* see _machine.py */
    int status = hook ? pc_function_call(hook, NULL, 0, &(PCValue){0}) : 0;
    pc_release(hook);
    return status ? -1 : format.load(bytes, &options, result);
}

PACKED(create) {
    if (count < 1 || !pc_is_bytes(args))
        return pc_error_raise("TypeError", "the first argument must be a model's bytes");
    return create_from(args, NULL, args + 1, count - 1, result);
}

PACKED(inspect) {
    if (count != 2 || !pc_is_bytes(&args[0]) || !pc_is_str(&args[1]))
        return pc_error_raise("TypeError", "inspect takes a model's bytes and its name");
    File file;
    int status = file_read(&args[0], pc_value_span(&args[1]).data, &file);
    if (!status) status = deliver(format.inspect(&file), result);
    file_close(&file);
    return status;
}

/* ---- The factory. The context of its functions is a tuple of the file's bytes and its path. -- */

static void release(void *object) { pc_release(object); }

static int function_over(PCObject *source, PCPackedCall call, PCValue *out) {
    PCObject *function;
    if (pc_function_create(call, pc_retain(source), release, 0, &function)) return -1;
    return deliver(pc_object(function), out);
}

PACKED(create_default) {
    const PCValue *source = ((const PCContainer *)context)->items;
    return create_from(&source[0], pc_value_span(&source[1]).data, args, count, result);
}

PACKED(look_up) {
    if (strcmp(pc_value_span(args).data, "default")) return 0;
    return function_over(context, create_default, result);
}

PACKED(load_factory) {
    if (count != 1 || !pc_is_str(args)) return pc_error_raise("TypeError", "expected a path");
    const char *path = pc_value_span(args).data;
    PCValue bytes = read_file(path, format.check_header);
    File checked = {0};
    if (bytes.type != FAILED.type && file_read(&bytes, path, &checked)) {
        pc_value_clear(&bytes);
        bytes = FAILED;
    }
    file_close(&checked);

    PCValue source = {0}, lookup = {0};
    PCObject *factory;
    bool failed = deliver(TUPLE(bytes, str(path)), &source) ||
                  function_over(source.as_object, look_up, &lookup) ||
                  pc_module_create(path, lookup.as_object, &factory);
    pc_value_clear(&source);
    pc_value_clear(&lookup);
    return failed ? -1 : deliver(pc_object(factory), result);
}

PACKED(describe_gpu) {
    Gpu gpu;
    if (count != 1 || args->type != PC_INT || args->as_int < 0 || args->as_int >= MAX_GPUS)
        return pc_error_raise("ValueError", "a GPU's number is from 0 to %d", MAX_GPUS - 1);
    if (gpu_check_system() || format.find_gpu((int32_t)args->as_int, &gpu)) return -1;
    return deliver(TUPLE(str(gpu.name), str(gpu.driver), pc_bool(gpu.is_software)), result);
}

PACKED(refuse) {
    if (count != 3 || !pc_is_bytes(args) || !pc_is_str(&args[1]) || !pc_is_str(&args[2]))
        return pc_error_raise("TypeError", "expected a file's first bytes, and two strings");
    return refuse_other_kind(pc_value_span(args), pc_value_span(&args[1]).data,
                             pc_value_span(&args[2]).data);
}

/* The context is an Engine. */
PACKED(engine_version) {
    Text version = {""};
    return ((const Engine *)context)->version(&version) ? -1 : deliver(str(version.chars), result);
}

PACKED(open_runtime) {
    Text version = {""};
    return format.open_runtime(&version) ? -1 : deliver(str(version.chars), result);
}

void register_global(const char *scope, const char *name, PCPackedCall call, const void *context) {
    Text global = {""};
    PCObject *function;
    write_text(&global, "packcall.%s.%s", scope, name);
    if (pc_function_create(call, (void *)context, NULL, 0, &function)) return;
    pc_global_set(global.chars, function, true);
    pc_release(function);
}

/* An error that this raises fails the loading of the library. */
__attribute__((constructor)) static void register_globals(void) {
    register_global(format.name, "create", create, NULL);
    register_global(format.name, "inspect", inspect, NULL);
    register_global(format.name, "gpu", describe_gpu, NULL);
    if (format.open_runtime) register_global(format.name, "open_runtime", open_runtime, NULL);
    register_global("model", "refuse_other_kind", refuse, NULL);
    register_global("load_module", format.name, load_factory, NULL);
    for (const Engine *const *engine = format.engines; *engine; engine++) {
        Text name = {""};
        write_text(&name, "%s.version", (*engine)->name);
        if ((*engine)->version) register_global(format.name, name.chars, engine_version, *engine);
    }
}
