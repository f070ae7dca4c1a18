/* The global functions that loading this library registers. They are the only ways into it.
 *
 *   packcall.FORMAT.create(bytes, device[, options]) -> module   See module.h and options.c.
 *   packcall.FORMAT.inspect(bytes, name) -> dict                 Needs no runtime.
 *   packcall.FORMAT.ENGINE.version() -> str                      Or why that engine cannot work.
 *   packcall.load_module.FORMAT(path) -> factory                 What pc_module_load calls. The
 *       factory's one function, default(device[, options]), is `create` on the file's bytes. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "module.h"

#pragma GCC diagnostic ignored "-Wunused-parameter" /* the signature is not theirs to choose */
#define PACKED(name)                                                                               \
    static int name(void *context, const PCValue *args, int32_t count, PCValue *result)

/* `args` are a device and, perhaps, options. */
static int create_from(const PCValue *bytes, const char *name, const PCValue *args, int32_t count,
                       PCValue *result) {
    if (count < 1 || count > 2 || args[0].type != PC_DEVICE)
        return pc_error_raise("TypeError", "a model takes a device, such as cpu(0), and then an "
                                           "optional dict of options");
    if (args[0].as_device.kind != PC_CPU)
        return pc_error_raise("ValueError", "a %s model needs a cpu device", format.title);
    if (args[0].as_device.index != 0)
        return pc_error_raise("DeviceUnavailableError", "there is no cpu(%d). Use cpu(0).",
                              args[0].as_device.index);
    Options options;
    if (options_parse(count > 1 ? &args[1] : NULL, name, &options)) return -1;
    PCObject *hook = pc_global_get("packcall.before_loading_a_model"); /* see _machine.py */
    int status = hook ? pc_function_call(hook, NULL, 0, &(PCValue){0}) : 0;
    pc_release(hook);
    return status ? -1 : format.load(bytes, &options, result);
}

PACKED(create) {
    if (count < 1 || !pc_is_bytes(args))
        return pc_error_raise("TypeError", "the first argument must be a model's bytes");
    return create_from(args, "the model", args + 1, count - 1, result);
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

static PCValue refuse_path(const char *path, int error) {
    const char *kind = error == ENOENT   ? "FileNotFoundError"
                       : error == EACCES ? "PermissionError"
                       : error == EISDIR ? "IsADirectoryError"
                                         : "OSError";
    pc_error_raise(kind, "cannot load %s: %s", path, strerror(error));
    return FAILED;
}

/* A copy, so that the model outlives whatever is done to its file. */
static PCValue read_all(const char *path, int descriptor) {
    struct stat file;
    if (fstat(descriptor, &file)) return refuse_path(path, errno);
    if (S_ISDIR(file.st_mode)) return refuse_path(path, EISDIR);
    size_t size = (size_t)file.st_size;
    void *data = size ? mmap(NULL, size, PROT_READ, MAP_PRIVATE, descriptor, 0) : NULL;
    if (data == MAP_FAILED) return refuse_path(path, errno);

    PCValue bytes;
    File checked = {0};
    PCValue view = {.type = PC_BYTES_VIEW, .as_pointer = &(PCSpan){data, size}};
    bytes = file_read(&view, path, &checked) ? FAILED : shared(checked.bytes);
    file_close(&checked);
    if (data) munmap(data, size);
    return bytes;
}

PACKED(load_factory) {
    if (count != 1 || !pc_is_str(args)) return pc_error_raise("TypeError", "expected a path");
    const char *path = pc_value_span(args).data;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    PCValue bytes = descriptor < 0 ? refuse_path(path, errno) : read_all(path, descriptor);
    if (descriptor >= 0) close(descriptor);

    PCValue source = {0}, lookup = {0};
    PCObject *factory;
    bool failed = deliver(TUPLE(bytes, str(path)), &source) ||
                  function_over(source.as_object, look_up, &lookup) ||
                  pc_module_create(path, lookup.as_object, &factory);
    pc_value_clear(&source);
    pc_value_clear(&lookup);
    return failed ? -1 : deliver(pc_object(factory), result);
}

/* The context is an Engine. */
PACKED(engine_version) {
    Text version = {""};
    return ((const Engine *)context)->version(&version) ? -1 : deliver(str(version.chars), result);
}

static void register_global(const char *scope, const char *name, PCPackedCall call,
                            const void *context) {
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
    register_global("load_module", format.name, load_factory, NULL);
    for (const Engine *const *engine = format.engines; *engine; engine++) {
        Text name = {""};
        write_text(&name, "%s.version", (*engine)->name);
        if ((*engine)->version) register_global(format.name, name.chars, engine_version, *engine);
    }
}
