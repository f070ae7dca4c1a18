/* The options of `create`. None is ignored, and none is guessed at. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

enum { MAX_THREADS = 256 };

static int wrong_type(const char *option, const char *expected, const PCValue *value) {
    return pc_error_raise("TypeError", "%s must be %s, not %s", option, expected,
                          pc_type_name(value->type));
}

static int parse_text(const char *option, const PCValue *value, const char **out) {
    *out = text_argument(option, value);
    return *out ? 0 : -1;
}

static int parse_engine(const PCValue *value, const char **out) {
    if (parse_text("engine", value, out)) return -1;
    if (!strcmp(*out, "auto")) return 0;
    Text listed = {"'auto'"};
    for (const Engine *const *engine = format.engines; *engine; engine++) {
        if (!strcmp(*out, (*engine)->name)) return 0;
        write_text(&listed, "%s'%s'", engine[1] ? ", " : " or ", (*engine)->name);
    }
    return pc_error_raise("ValueError", "engine must be %s, not '%s'", listed.chars, *out);
}

static int parse_threads(const PCValue *value, int32_t *out) {
    if (value->type != PC_INT) return wrong_type("num_threads", "an int", value);
    if (value->as_int < 1 || value->as_int > MAX_THREADS)
        return pc_error_raise("ValueError", "num_threads must be from 1 to %d, not %" PRId64,
                              MAX_THREADS, value->as_int);
    *out = (int32_t)value->as_int;
    return 0;
}

static int parse_map(const char *option, const PCValue *value, const PCContainer **out) {
    if (value->type == PC_MAP) *out = container(value);
    else if (value->type != PC_NONE) return wrong_type(option, "a dict", value);
    return 0;
}

static int parse_gpu(Options *options) {
    const char *target = options->target;
    options->on_gpu = !strcmp(target, "gpu") || !strncmp(target, "gpu:", 4);
    if (!options->on_gpu) return 0;
    if (options->delegate.type != PC_NONE)
        return pc_error_raise("ValueError", "give the target gpu or a delegate, not both");
    if (!target[3]) return 0;
    size_t digits = strspn(target + 4, "0123456789");
    if (!digits || digits > 9 || target[4 + digits])
        return pc_error_raise("ValueError", "a GPU is named gpu or gpu:N, not '%s'", target);
    options->gpu_index = atoi(target + 4);
    return 0;
}

static int parse_option(const char *option, const PCValue *value, Options *options) {
    if (!strcmp(option, "name")) return parse_text(option, value, &options->name);
    if (!strcmp(option, "engine")) return parse_engine(value, &options->engine);
    if (!strcmp(option, "runtime_target")) return parse_text(option, value, &options->target);
    if (!strcmp(option, "delegate")) return options->delegate = *value, 0;
    if (!strcmp(option, "delegate_options")) return options->delegate_options = *value, 0;
    if (!strcmp(option, "num_threads")) return parse_threads(value, &options->num_threads);
    if (!strcmp(option, "xnnpack")) {
        options->plain_kernels = !value->as_int;
        return value->type == PC_BOOL ? 0 : wrong_type(option, "a bool", value);
    }
    if (!strcmp(option, "signature"))
        return value->type == PC_NONE ? 0 : parse_text(option, value, &options->signature);
    if (!strcmp(option, "shapes")) return parse_map(option, value, &options->shapes);
    if (!strcmp(option, "files")) return parse_map(option, value, &options->files);
    return pc_error_raise(
        "ValueError",
        "unknown option '%s'. The options are runtime_target, num_threads, "
        "engine, signature, shapes, delegate, delegate_options, xnnpack, files and "
        "name.",
        option);
}

int options_parse(const PCValue *map, const char *path, Options *options) {
    *options = (Options){.name = path ? path : "the model",
                         .engine = "auto",
                         .num_threads = 1,
                         .target = "cpu",
                         .path = path};
    if (!map) return 0;
    if (map->type != PC_MAP) return wrong_type("the options", "a dict", map);
    for (size_t i = 0; i < container(map)->size; i++) {
        const PCValue *pair = &container(map)->items[2 * i];
        const char *option = NULL;
        if (parse_text("an option's name", pair, &option)) return -1;
        if (parse_option(option, pair + 1, options)) return -1;
    }
    const PCValue *extras = &options->delegate_options;
    bool no_extras =
        extras->type == PC_NONE || (extras->type == PC_MAP && !container(extras)->size);
    options->delegated =
        strcmp(options->target, "cpu") || options->delegate.type != PC_NONE || !no_extras;
    if (options->plain_kernels && !format.plain_kernels_note)
        return pc_error_raise("ValueError", "a model in %s format has no XNNPACK to turn off",
                              format.title);
    return parse_gpu(options);
}
