/* ONNX as a Format. */
#include <inttypes.h>
#include <string.h>

#include "engine.h"
#include "file.h"
#include "ort.h"
#include "providers.h"

/* A model must not have us read, and send to a board, a file from outside its folder. */
static int check_location(const char *location, const char *model_name) {
    Text padded = {""};
    write_text(&padded, "/%s/", location);
    if (*location && *location != '/' && strlen(location) < 1000 && !strstr(padded.chars, "/../"))
        return 0;
    return pc_error_raise("ModelError", "%s keeps weights in '%s', which is not inside its folder.",
                          model_name, location);
}

static int read_model(const char *name, File *file) {
    if (onnx_read(name, file)) return -1;
    const PCContainer *files = container(&file->details->weight_files);
    for (size_t i = 0; i < files->size; i++)
        if (check_location(pc_value_span(&files->items[2 * i]).data, name)) return -1;
    return 0;
}

static PCValue inspect(const File *file) {
    const Details *details = file->details;
    return RECORD(FIELD("description", str(details->description)),
                  FIELD("producer", str(details->producer)),
                  FIELD("signatures", file_signatures(file)),
                  FIELD("operators", shared(details->operators.as_object)),
                  FIELD("properties", shared(details->properties.as_object)),
                  FIELD("weight_files", shared(details->weight_files.as_object)),
                  FIELD("dimension_names", shared(details->dimension_names.as_object)),
                  FIELD("sigmoids", shared(details->sigmoids.as_object)));
}

static int load(const PCValue *bytes, const Options *options, PCValue *out) {
    return module_load(&onnxruntime_engine, bytes, options, "", out);
}

/* The bytes of one file of weights, from the options or else from beside the model. */
static PCValue weight_file(const char *location, const Options *options) {
    for (size_t i = 0; options->files && i < options->files->size; i++) {
        const PCValue *pair = &options->files->items[2 * i];
        PCValue owned;
        if (pc_is_str(pair) && pc_is_bytes(pair + 1) && !strcmp(pc_value_span(pair).data, location))
            return pc_value_own(pair + 1, &owned) ? FAILED : owned;
    }
    if (options->path) return read_file(path_beside(options->path, location).chars, NULL);
    pc_error_raise("ModelError", "%s keeps its weights in the file '%s', so load it by its path.",
                   options->name, location);
    return FAILED;
}

static PCValue whole_weight_file(const char *location, int64_t least, const Options *options) {
    PCValue bytes = weight_file(location, options);
    if (bytes.type == FAILED.type) return FAILED;
    size_t size = pc_value_span(&bytes).size;
    if (size >= (uint64_t)least) return bytes;
    pc_value_clear(&bytes);
    pc_error_raise("ModelError",
                   "%s needs %" PRId64 " bytes of weights from '%s', which has %zu. That file is "
                   "truncated, or is another model's. Copy or download it again.",
                   options->name, least, location, size);
    return FAILED;
}

static int open_target(Model *model, const Options *options) {
    bool has_provider = options->on_gpu || options->delegate.type != PC_NONE;
    if (!options->on_gpu && strcmp(options->target, "cpu"))
        return pc_error_raise(
            "ModelError", "%s is an ONNX model, which runs on the targets cpu and gpu, not on %s.",
            options->name, options->target);
    if (options->delegated && !has_provider)
        return pc_error_raise("ValueError",
                              "a provider's options need a delegate, or the target gpu");
    /* ONNX Runtime would look for those in the working folder, and not among the files given. */
    if (model->file.details->has_external_subgraph)
        return pc_error_raise("ModelError",
                              "%s keeps the weights of a branch or a loop in another file, which "
                              "packcall cannot load. Make it one file, with "
                              "onnx.save(onnx.load(PATH), NEW_PATH).",
                              options->name);
    const PCContainer *names = container(&model->file.details->weight_files);
    List files = {0};
    for (size_t i = 0; i < names->size; i++) {
        const char *location = pc_value_span(&names->items[2 * i]).data;
        append(&files, str(location));
        append(&files, whole_weight_file(location, names->items[2 * i + 1].as_int, options));
    }
    const PCValue *given = &options->delegate_options;
    PCValue settings = given->type == PC_MAP ? shared(given->as_object) : finish_map(&(List){0}),
            target;
    if (deliver(TUPLE(finish_map(&files), provider_choose(options), settings), &target)) return -1;
    model->target = target.as_object;
    return 0;
}

const Format format = {
    .name = "onnx",
    .title = "ONNX",
    .engines = (const Engine *const[]){&onnxruntime_engine, NULL},
    .check_header = onnx_check_header,
    .read = read_model,
    .close = onnx_close,
    .inspect = inspect,
    .load = load,
    .find_gpu = provider_find_gpu,
    .open_target = open_target,
    .placement = engine_placement,
    .open_runtime = ort_require,
};
