/* A Relax model that TVM compiled, as a Format. */
#include <string.h>

#include "engine.h"
#include "file.h"
#include "runtime.h"

static PCValue inspect(const File *file) {
    const Details *details = file->details;
    return RECORD(FIELD("signatures", file_signatures(file)),
                  FIELD("kernels", shared(details->kernels.as_object)),
                  FIELD("processor", str(details->processor)),
                  FIELD("runs_here", pc_bool(details->runs_here)),
                  FIELD("device", str(details->device)));
}

static int load(const PCValue *bytes, const Options *options, PCValue *out) {
    return module_load(&relax_engine, bytes, options, "", out);
}

static int find_gpu(int32_t index, Gpu *gpu) {
    if (tvm_require(&(Text){""}) || gpu_find(OPENCL, index, gpu)) return -1;
    return tvm_require_opencl();
}

/* Where a model runs was decided when it was compiled. */
static int open_target(Model *model, const Options *options) {
    const Details *details = model->file.details;
    const char *name = options->name;
    const PCValue *settings = &options->delegate_options;
    if (!details->processor)
        return pc_error_raise(
            "ModelError",
            "%s is an archive of objects, which only packcall's Python links. Export a .so.", name);
    if (!details->runs_here)
        return pc_error_raise(
            "ModelError",
            "%s was built for %s, which this machine is not. Run it on a board with --on, or "
            "compile it for this one.",
            name, details->processor);
    if ((options->delegated && !options->on_gpu) ||
        (settings->type == PC_MAP && container(settings)->size))
        return pc_error_raise(
            "ModelError",
            "%s is compiled by TVM, so it takes the target cpu or gpu, and no delegate or option.",
            name);
    if (details->device && strcmp(details->device, "opencl"))
        return pc_error_raise(
            "ModelError", "%s is compiled for %s. packcall runs TVM's models for llvm and opencl.",
            name, details->device);
    if (details->device && !options->on_gpu)
        return pc_error_raise(
            "ModelError",
            "%s is compiled for OpenCL, and cannot run on the CPU. Use the target gpu.", name);
    if (!details->device && options->on_gpu)
        return pc_error_raise("ModelError",
                              "%s is compiled for the CPU, so none of it would run on a GPU. "
                              "Compile it for the target opencl.",
                              name);
    return 0;
}

static PCValue placement(const Model *model) {
    if (!model->on_gpu) return str(NULL);
    const Details *details = model->file.details;
    return gpu_placement(&model->gpu, "libtvm_runtime_opencl.so", model->engine_version.chars,
                         details->precision, finish_map(&(List){0}),
                         shared(details->kernels.as_object), finish_map(&(List){0}));
}

const Format format = {
    .name = "tvm",
    .title = "TVM",
    .engines = (const Engine *const[]){&relax_engine, NULL},
    .check_header = tvm_check_header,
    .read = tvm_read,
    .close = tvm_close,
    .inspect = inspect,
    .load = load,
    .find_gpu = find_gpu,
    .open_target = open_target,
    .placement = placement,
    .open_runtime = tvm_require,
};
