/* Stands in for libedgetpu. It proves the plumbing, and nothing about a TPU's numbers or speed.
 *
 * Files beside it steer it: `devices` has a line "KIND PATH" for each, and `fault` names what goes
 * wrong. It appends what it does to `events`. It computes split_concat_edgetpu.tflite, and adds 1
 * for any other compiled model. With -DOTHER it is another delegate, which takes NEG. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"

/* ---- As much of TFLite's C interface as is needed -------------------------------------------- */

typedef struct Context Context;

typedef struct {
    int size, data[];
} Ints;

typedef struct {
    int type;
    uint8_t *data;
    Ints *dims;
    float scale;
    int zero_point, allocation_type;
    size_t bytes;
    void *allocation;
    const char *name;
    void *unused[6];
} Tensor;

typedef struct {
    Ints *inputs, *outputs, *intermediates, *temporaries;
    void *user_data;
} Node;

typedef struct {
    void *(*init)(Context *, const char *, size_t);
    void (*free)(Context *, void *);
    int (*prepare)(Context *, Node *), (*invoke)(Context *, Node *);
    void *profiling_string;
    int32_t builtin_code;
    const char *custom_name;
    int version;
    void *external, *later[2]; /* old builds end before these, and leave rubbish in their place */
} Registration;

typedef struct Delegate {
    void *data;
    int (*prepare)(Context *, struct Delegate *);
    void *unused[3];
    int64_t flags;
    void *opaque_builder;
} Delegate;

struct Context {
    size_t tensor_count;
    int (*get_plan)(Context *, Ints **);
    Tensor *tensors;
    void *impl, *resize_tensor;
    void (*report)(Context *, const char *, ...);
    void *add_tensors;
    int (*get_node)(Context *, int, Node **, Registration **);
    int (*replace)(Context *, Registration, const Ints *, Delegate *);
};

enum { NEG = 59, ALLOWS_DYNAMIC_TENSORS = 1 };

/* ---- Steering -------------------------------------------------------------------------------- */

static FILE *beside(const char *name, const char *mode) {
    Dl_info self;
    char path[4096];
    dladdr((void *)beside, &self);
    int folder = (int)(strrchr(self.dli_fname, '/') - self.dli_fname);
    snprintf(path, sizeof path, "%.*s/%s", folder, self.dli_fname, name);
    return fopen(path, mode);
}

static int fault_is(const char *name) {
    char fault[32] = "";
    FILE *file = beside("fault", "r");
    int found = fscanf(file, "%31s", fault) == 1 && !strcmp(fault, name);
    fclose(file);
    return found;
}

static void note(const char *event, const char *detail) {
    FILE *file = beside("events", "a");
    fprintf(file, "%d %s %s\n", getpid(), event, detail);
    fclose(file);
}

/* ---- The kernel ------------------------------------------------------------------------------ */

static Tensor *named(Context *context, const char *name) {
    for (size_t i = 0; i < context->tensor_count; i++)
        if (context->tensors[i].name && !strcmp(context->tensors[i].name, name))
            return &context->tensors[i];
    abort();
}

static void split_concat(Context *context) {
    for (int i = 0; i < 64; i++) {
        const uint8_t *image = named(context, "input1")->data + 3 * i;
        const uint8_t *pair = named(context, "inputs/rnn2")->data + 2 * i;
        named(context, "concat/split0")->data[i] = image[0];
        named(context, "outputs/rnn1")->data[i] = image[1];
        named(context, "concat/split2")->data[i] = image[2];
        named(context, "concat/split4")->data[i] = pair[0];
        named(context, "outputs/rnn2")->data[2 * i] = named(context, "inputs/rnn1")->data[i];
        named(context, "outputs/rnn2")->data[2 * i + 1] = pair[1];
    }
}

static void *init(Context *context, const char *buffer, size_t length) { return context; }
static void release(Context *context, void *data) { note("free", ""); }

static int prepare(Context *context, Node *node) {
    if (fault_is("type")) context->report(context, "Unsupported data type in custom op handler: 0");
    else if (fault_is("newer"))
        context->report(context, "Package requires runtime version (15), which is newer than this "
                                 "runtime version (14).");
    else if (fault_is("garbled")) context->report(context, "Failed to parse the executable.");
    else return 0;
    return 1;
}

static int invoke(Context *context, Node *node) {
    if (fault_is("segfault")) raise(SIGSEGV);
    if (fault_is("hang")) pause();
    if (fault_is("usb")) {
        fputs("F driver/usb/usb_driver.cc:857] transfer on tag 1 failed. Abort.\n", stderr);
        abort();
    }
    Tensor *x = &context->tensors[node->inputs->data[0]];
    Tensor *y = &context->tensors[node->outputs->data[0]];
    if (node->inputs->size == 3) split_concat(context);
    else
#ifdef OTHER
        for (size_t i = 0; i < y->bytes / 4; i++) ((float *)y->data)[i] = -((float *)x->data)[i];
#else
        for (size_t i = 0; i < y->bytes; i++) y->data[i] = x->data[i] + 1;
#endif
    return 0;
}

static int takes(const Registration *op) {
#ifdef OTHER
    return op->builtin_code == NEG;
#else
    return op->custom_name && !strcmp(op->custom_name, "edgetpu-custom-op");
#endif
}

static int claim_node(Context *context, Delegate *delegate) {
    Registration kernel = {init, release, prepare, invoke, .custom_name = "StandIn", .version = 1};
    if (fault_is("old")) kernel.external = (void *)8;
    if (fault_is("idle")) return 0;
    Ints *plan;
    context->get_plan(context, &plan);
    for (int i = 0; i < plan->size; i++) {
        Node *node;
        Registration *op;
        int one[] = {1, plan->data[i]};
        context->get_node(context, one[1], &node, &op);
        if (takes(op)) return context->replace(context, kernel, (Ints *)one, delegate);
    }
    return 0;
}

/* ---- The library's interface ----------------------------------------------------------------- */

static Delegate *create(const char *device, const char **keys, const char **values, size_t count,
                        size_t stride) {
    char detail[2048];
    int at = snprintf(detail, sizeof detail, "%s", device);
    for (size_t i = 0; i < count * stride; i += stride)
        at += snprintf(detail + at, sizeof detail - at, " %s=%s", keys[i], values[i]);
    if (fault_is("open") || fault_is(device)) return NULL;
    note("open", detail);
    Delegate *delegate = calloc(1, sizeof *delegate);
    *delegate = (Delegate){.prepare = claim_node, .flags = ALLOWS_DYNAMIC_TENSORS};
    return delegate;
}

Delegate *tflite_plugin_create_delegate(const char **keys, const char **values, size_t count,
                                        void (*report)(const char *)) {
#ifdef OTHER
    if (fault_is("open")) report("no such backend");
#endif
    return create("plugin", keys, values, count, 1);
}

void tflite_plugin_destroy_delegate(Delegate *delegate) {
    note("close", "");
    free(delegate);
}

#ifndef OTHER
typedef struct {
    int type;
    const char *path;
} Device;

Device *edgetpu_list_devices(size_t *count) {
    enum { MOST = 8, LENGTH = 512 };
    Device *devices = malloc(MOST * (sizeof(Device) + LENGTH));
    char kind[4], *path = (char *)(devices + MOST);
    FILE *file = beside("devices", "r");
    for (*count = 0; *count < MOST && fscanf(file, "%3s %511s", kind, path) == 2; path += LENGTH)
        devices[(*count)++] = (Device){!strcmp(kind, "usb"), path};
    fclose(file);
    if (*count) return devices;
    free(devices);
    return NULL;
}

void edgetpu_free_devices(Device *devices) { free(devices); }
const char *edgetpu_version(void) { return "BuildLabel(stand-in), RuntimeVersion(14)"; }

#ifndef PLUGIN_ONLY
static int verbosity;

void edgetpu_verbosity(int level) { verbosity = level; }
void edgetpu_free_delegate(Delegate *delegate) { tflite_plugin_destroy_delegate(delegate); }

Delegate *edgetpu_create_delegate(int type, const char *path, const char **pairs, size_t count) {
    if (verbosity && fault_is("open")) fputs("Failed to open device: USB error -6\n", stderr);
    return create(strrchr(path, '/') + 1, pairs, pairs + 1, count, 2);
}
#endif
#endif
