/* TFLite as a Format. */
#include <string.h>

#include "accelerator.h"
#include "engines.h"

static PCValue inspect(const File *file) {
    List operators = {0}, metadata = {0};
    for (uint32_t i = 0; i < file->details->operator_count; i++) {
        const Operator *op = &file->details->operators[i];
        if (op->uses)
            append(&operators, TUPLE(pc_int(op->code), str(op->custom_name), pc_int(op->uses)));
    }
    for (uint32_t i = 0; i < file->details->metadata_count; i++)
        append(&metadata, str(file->details->metadata[i]));
    return RECORD(FIELD("description", str(file->details->description)),
                  FIELD("stateful", pc_bool(file->stateful)),
                  FIELD("default_signature", pc_int(file_signature(file, NULL)->index)),
                  FIELD("signatures", file_signatures(file)),
                  FIELD("operators", finish(&operators)), FIELD("metadata", finish(&metadata)));
}

/* ---- Engines and targets --------------------------------------------------------------------- */

static int load(const PCValue *bytes, const Options *options, PCValue *out) {
    if (options->on_gpu && !strcmp(options->engine, interpreter_engine.name))
        return pc_error_raise("ValueError", "a GPU needs the native engine");
    if (options->on_gpu) return module_load(&native_engine, bytes, options, "", out);
    if (options->delegated)
        return module_load(&interpreter_engine, bytes, options,
                           "a delegate runs only on the interpreter engine.", out);
    if (!strcmp(options->engine, interpreter_engine.name))
        return module_load(&interpreter_engine, bytes, options, "", out);
    if (module_load(&native_engine, bytes, options, "", out) == 0) return 0;
    if (!strcmp(options->engine, native_engine.name) || !has_interpreter()) return -1;

    PCError *refusal = pc_error_take();
    if (strcmp(refusal->kind, "ModelError")) return pc_error_restore(refusal);
    int status = module_load(&interpreter_engine, bytes, options, refusal->message, out);
    pc_release(&refusal->header);
    return status;
}

/* The compiler writes x_edgetpu.tflite for x.tflite. Gives ", x.tflite", or nothing. */
static Text uncompiled_name(const char *path) {
    static const char suffix[] = "_edgetpu.tflite";
    const char *slash = strrchr(path, '/'), *file = slash ? slash + 1 : path;
    int stem = (int)strlen(file) - (int)strlen(suffix);
    Text text = {""};
    if (stem > 0 && !strcmp(file + stem, suffix)) write_text(&text, ", %.*s.tflite", stem, file);
    return text;
}

static int check_target(const Model *model) {
    for (uint32_t i = 0; i < model->file.details->operator_count; i++) {
        const Operator *op = &model->file.details->operators[i];
        if (op->uses && op->custom_name && !strcmp(op->custom_name, EDGE_TPU_OP))
            return pc_error_raise("ModelError",
                                  "%s is compiled for the Edge TPU ('" EDGE_TPU_OP "') and cannot "
                                  "run on the %s. Use the model that it was compiled from%s, or "
                                  "the target edge_tpu.",
                                  model->name.chars, model->on_gpu ? "GPU" : "CPU",
                                  uncompiled_name(model->name.chars).chars);
    }
    return 0;
}

static int open_target(Model *model, const Options *options) {
    if (options->on_gpu) return check_target(model) ? -1 : accelerator_open(model, options);
    return options->delegated ? delegation_open(model, options) : check_target(model);
}

static PCValue placement(const Model *model) {
    return model->on_gpu ? accelerator_placement(model) : delegation_placement(model);
}

/* ---- Missing operators ----------------------------------------------------------------------- */

static bool is_bundled(const char *custom_op) {
    static const char *const bundled[] = {"AudioSpectrogram", "Mfcc", "NumericVerify",
                                          "TFLite_Detection_PostProcess"};
    for (size_t i = 0; i < COUNT(bundled); i++)
        if (!strcmp(custom_op, bundled[i])) return true;
    return false;
}

/* The Edge TPU's op is its delegate's. A run at load would also hide the cost of the first run,
 * which sends the model to the device. */
static bool may_lack_operators(const File *file) {
    for (uint32_t i = 0; i < file->details->operator_count; i++) {
        const Operator *op = &file->details->operators[i];
        if (op->uses && op->custom_name && !is_bundled(op->custom_name) &&
            strcmp(op->custom_name, EDGE_TPU_OP))
            return true;
    }
    return false;
}

/* What the runtime says that it lacks, or nothing. */
static Text missing_operator(const File *file, const char *message) {
    if (strstr(message, "Select TensorFlow op")) return (Text){"TensorFlow (Flex) ops"};
    for (uint32_t i = 0; i < file->details->operator_count; i++) {
        const char *name = file->details->operators[i].custom_name;
        Text complaint = {""}, missing = {""};
        if (!name || !strcmp(name, EDGE_TPU_OP)) continue; /* Python has explained that one */
        write_text(&complaint, "unresolved custom op: %s.", name);
        write_text(&missing, "the custom op '%s'", name);
        if (strstr(message, complaint.chars)) return missing;
    }
    return (Text){""};
}

static bool blames_xnnpack(const char *message) { return strcasestr(message, "XNNPack"); }

const Format format = {
    .name = "tflite",
    .title = "TFLite",
    .engines = (const Engine *const[]){&native_engine, &interpreter_engine, NULL},
    .check_header = tflite_check_header,
    .read = tflite_read,
    .close = tflite_close,
    .inspect = inspect,
    .load = load,
    .find_gpu = accelerator_find,
    .open_target = open_target,
    .placement = placement,
    .may_lack_operators = may_lack_operators,
    .missing_operator = missing_operator,
    .blames_fast_kernels = blames_xnnpack,
    .plain_kernels_note = "XNNPACK failed on this model, so it runs without XNNPACK, on TFLite's "
                          "built-in kernels, which are often slower.",
};
