/* TVM's virtual machine keeps its frames, inputs and outputs in itself, and crashes if two threads
 * use it. So each state has its own, made from the one library that holds the code and weights. */
#include "engine.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "file.h"
#include "team.h"

typedef struct {
    PCValue library;
    bool has_parallel_loops;
} Loaded;

typedef struct {
    const Model *model;
    PCValue machine;
    Team *team; /* NULL if the caller runs every loop */
} Runner;

typedef struct {
    const Runner *runner;
    const Signature *signature;
    PCTensor *const *inputs;
    PCValue function;
    PCTensor **outputs; /* copies on the CPU, from the last run */
    int32_t output_count;
    PCValue arguments[];
} Plan;

static PCValue device_of(const Model *model) {
    PCDevice device =
        model->on_gpu ? (PCDevice){TVM_OPENCL, model->gpu.index} : (PCDevice){PC_CPU, 0};
    return (PCValue){.type = PC_DEVICE, .as_device = device};
}

/* ---- Libraries and machines ------------------------------------------------------------------ */

static int find(const Model *model, Text *version) {
    (void)model;
    return tvm_require(version);
}

static int write_file(const char *path, PCSpan content) {
    FILE *file = fopen(path, "wbe");
    bool written = file && fwrite(content.data, 1, content.size, file) == content.size;
    if (file && fclose(file)) written = false;
    if (written) return 0;
    return pc_error_raise("OSError", "cannot write %s: %s. Set TMPDIR to another folder.", path,
                          strerror(errno));
}

/* The dynamic loader takes only a file. Each model has a copy, whose launcher is its own to set. */
static int load(const Model *model, void **out) {
    Loaded *loaded = *out = allocate(1, sizeof *loaded);
    Path folder;
    if (!loaded || make_scratch_folder(&folder)) return -1;
    Text path = {""};
    write_text(&path, "%s/model.so", folder.chars);
    bool failed =
        write_file(path.chars, model->file.span) ||
        tvm_call_global("ffi.ModuleLoadFromFile", ARGS(str(path.chars)), &loaded->library);
    void *handle = failed ? NULL : dlopen(path.chars, RTLD_LAZY | RTLD_NOLOAD);
    loaded->has_parallel_loops = handle && team_serve_library(handle);
    if (handle) dlclose(handle);
    unlink(path.chars);
    rmdir(folder.chars);
    if (!loaded->has_parallel_loops && model->num_threads > 1)
        write_text((Text *)&model->engine_note,
                   "It was compiled with no parallel loop, so it runs on one thread.");
    return failed ? -1 : 0;
}

static void unload(void *loaded) {
    tvm_clear(&((Loaded *)loaded)->library);
    free(loaded);
}

static void stop(void *runner) {
    team_destroy(((Runner *)runner)->team);
    tvm_clear(&((Runner *)runner)->machine);
    free(runner);
}

static int start(const Model *model, bool traced, bool plain_kernels, void **out) {
    (void)traced, (void)plain_kernels;
    enum { POOLED = 2 };
    Runner *runner = allocate(1, sizeof *runner);
    if (!runner) return -1;
    runner->model = model;
    PCDevice device = device_of(model).as_device;
    PCValue devices[] = {pc_int(device.kind), pc_int(device.index), pc_int(POOLED), pc_int(PC_CPU),
                         pc_int(0),           pc_int(POOLED)};
    const Loaded *loaded = model->loaded;
    bool needs_team = loaded->has_parallel_loops && model->num_threads > 1;
    bool failed =
        tvm_call_member(&loaded->library, "vm_load_executable", NULL, 0, &runner->machine) ||
        tvm_call_member(&runner->machine, "vm_initialization", devices, model->on_gpu ? 6 : 3,
                        NULL) ||
        (needs_team && team_create(model->num_threads, &runner->team));
    if (failed) stop(runner);
    else *out = runner;
    return failed ? -1 : 0;
}

/* ---- Plans ----------------------------------------------------------------------------------- */

static void drop_outputs(Plan *plan) {
    while (plan->output_count) pc_release(&plan->outputs[--plan->output_count]->header);
}

static void discard(void *self) {
    Plan *plan = self;
    drop_outputs(plan);
    for (int32_t i = 0; i < plan->signature->inputs.count; i++) tvm_clear(&plan->arguments[i]);
    tvm_clear(&plan->function);
    free(plan);
}

static int allocate_on_gpu(const Model *model, const PCDLTensor *like, PCValue *out) {
    PCValue sizes[MAX_RANK], shape, dtype = {.type = PC_DATA_TYPE};
    dtype.as_data_type = like->dtype;
    for (int32_t axis = 0; axis < like->ndim; axis++) sizes[axis] = pc_int(like->shape[axis]);
    if (tvm_call_global("ffi.Shape", sizes, like->ndim, &shape)) return -1;
    int status = tvm_call_global("runtime.TVMTensorAllocWithScope",
                                 ARGS(shape, dtype, device_of(model), str(NULL)), out);
    tvm_clear(&shape);
    return status;
}

static int prepare(void *self, const Signature *signature, PCTensor *const *inputs,
                   Shape *output_shapes, void **out) {
    const Runner *runner = self;
    const Model *model = runner->model;
    size_t count = (size_t)signature->inputs.count;
    Plan *plan = allocate(1, sizeof *plan + count * sizeof(PCValue) +
                                 (size_t)signature->outputs.count * sizeof(void *));
    if (!plan) return -1;
    *plan = (Plan){runner, signature, inputs, .outputs = (PCTensor **)(plan->arguments + count)};
    int status = tvm_find_function(
        &runner->machine, model->file.details->functions[signature->index], &plan->function);
    for (size_t i = 0; i < count && !status; i++)
        status = model->on_gpu ? allocate_on_gpu(model, &inputs[i]->dl, &plan->arguments[i])
                               : tvm_borrow_tensor(&inputs[i]->dl, &plan->arguments[i]);
    for (int32_t i = 0; i < signature->outputs.count; i++)
        output_shapes[i] = signature->outputs.items[i].declared;
    if (status) discard(plan);
    else *out = plan;
    return status;
}

/* Copies out each tensor of a result, in the order in which file.c lists them. */
static int collect_outputs(Plan *plan, const PCValue *result) {
    if (result->type == PC_ARRAY) {
        PCValue size, item;
        int status = tvm_call_global("ffi.ArraySize", result, 1, &size);
        for (int64_t i = 0; !status && i < size.as_int; i++) {
            status = tvm_call_global("ffi.ArrayGetItem", ARGS(*result, pc_int(i)), &item)
                         ? -1
                         : collect_outputs(plan, &item);
            tvm_clear(&item);
        }
        return status;
    }
    if (result->type != PC_TENSOR || plan->output_count == plan->signature->outputs.count)
        return pc_error_raise("ModelError", "it returned something other than its tensors.");
    if (tvm_copy_tensor(result, &plan->outputs[plan->output_count])) return -1;
    plan->output_count++;
    return 0;
}

static int upload(const PCDLTensor *tensor, const PCValue *target) {
    PCValue memory = {.type = PC_POINTER, .as_pointer = tensor->data};
    return tvm_call_global("runtime.TVMTensorCopyFromBytes",
                           ARGS(*target, memory, pc_int((int64_t)byte_size(tensor))), NULL);
}

static int run(void *self, bool inputs_changed) {
    (void)inputs_changed;
    Plan *plan = self;
    const Model *model = plan->runner->model;
    int32_t count = plan->signature->inputs.count;
    drop_outputs(plan);
    for (int32_t i = 0; model->on_gpu && i < count; i++)
        if (upload(&plan->inputs[i]->dl, &plan->arguments[i])) return -1;
    PCValue result;
    int status = team_call(plan->runner->team, &plan->function, plan->arguments, count, &result)
                     ? -1
                     : collect_outputs(plan, &result);
    tvm_clear(&result);
    if (status || plan->output_count == plan->signature->outputs.count) return status;
    return pc_error_raise("ModelError", "it returned too few tensors.");
}

static int read_output(void *plan, int32_t output, PCTensor **out) {
    *out = (PCTensor *)pc_retain(&((Plan *)plan)->outputs[output]->header);
    return 0;
}

const Engine relax_engine = {
    .name = "relax",
    .reuses_outputs = true,
    .version = tvm_find,
    ENGINE_FUNCTIONS,
};
