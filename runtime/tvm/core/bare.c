/* TVM's own modules and functions as ours, for a stock TVM client, which drives the virtual machine
 * itself. None of the model contract holds for these, so one thread uses them at a time.
 *
 *   packcall.tvm.load_bare(path) -> module */
#include <stdlib.h>
#include <string.h>

#include "module.h"
#include "runtime.h"

static PCValue from_tvm(const PCValue *value);

/* The context of each function is a value of TVM's. */
static void release(void *context) {
    tvm_clear(context);
    free(context);
}

static PCValue function_over(const PCValue *value, PCPackedCall call) {
    PCObject *function;
    PCValue *context = allocate(1, sizeof *context);
    if (!context) return FAILED;
    *context = tvm_share(value);
    return pc_function_create(call, context, release, 0, &function) ? FAILED : pc_object(function);
}

/* Tensors go as views, which is how TVM's own server passes them. */
static int to_tvm(const PCValue *value, PCValue *out) {
    if (value->type == PC_TENSOR)
        *out = (PCValue){.type = PC_TENSOR_VIEW, .as_pointer = (void *)pc_value_tensor(value)};
    else if (pc_is_str(value)) *out = str(pc_value_span(value).data);
    else if (value->type < PC_FIRST_OBJECT) *out = *value;
    else
        return pc_error_raise(
            "TypeError",
            "a Relax model's functions take tensors, numbers and strings here, not a %s",
            pc_type_name(value->type));
    return 0;
}

static int call_function(void *function, const PCValue *args, int32_t count, PCValue *result) {
    PCValue *theirs = allocate((size_t)count, sizeof *theirs), returned = {0};
    int status = theirs ? 0 : -1;
    for (int32_t i = 0; i < count && !status; i++) status = to_tvm(&args[i], &theirs[i]);
    if (!status) status = tvm_call(function, theirs, count, &returned);
    if (!status) status = deliver(from_tvm(&returned), result);
    tvm_clear(&returned);
    free(theirs);
    return status;
}

static int look_up(void *module, const PCValue *args, int32_t count, PCValue *result) {
    (void)count;
    PCValue function;
    int status = tvm_find_function(module, pc_value_span(args).data, &function)
                     ? -1
                     : deliver(from_tvm(&function), result);
    tvm_clear(&function);
    return status;
}

static PCValue module_from(const PCValue *value) {
    PCObject *module;
    PCValue lookup = function_over(value, look_up);
    bool failed = lookup.type == FAILED.type ||
                  pc_module_create("the Relax model", lookup.as_object, &module);
    pc_value_clear(&lookup);
    return failed ? FAILED : pc_object(module);
}

static PCValue tensor_from(const PCValue *value) {
    PCTensor *tensor;
    PCValue *context = allocate(1, sizeof *context);
    if (!context) return FAILED;
    *context = tvm_share(value);
    return pc_tensor_wrap(tvm_tensor(value), 0, context, release, &tensor)
               ? FAILED
               : pc_object(&tensor->header);
}

static PCValue tuple_from(const PCValue *array) {
    List items = {0};
    PCValue size, item;
    items.failed = tvm_call_global("ffi.ArraySize", array, 1, &size);
    for (int64_t i = 0; !items.failed && i < size.as_int; i++) {
        items.failed = tvm_call_global("ffi.ArrayGetItem", ARGS(*array, pc_int(i)), &item);
        append(&items, from_tvm(&item));
        tvm_clear(&item);
    }
    return finish(&items);
}

static PCValue from_tvm(const PCValue *value) {
    PCValue owned;
    const PCSpan *text = (const PCSpan *)(value->as_object + 1);
    switch (value->type) {
    case PC_FUNCTION: return function_over(value, call_function);
    case PC_MODULE: return module_from(value);
    case PC_TENSOR: return tensor_from(value);
    case PC_ARRAY: return tuple_from(value);
    case PC_STR: return pc_str_create(text->data, text->size, &owned) ? FAILED : owned;
    }
    if (value->type < PC_FIRST_OBJECT) return pc_value_own(value, &owned) ? FAILED : owned;
    pc_error_raise(
        "TypeError",
        "the function returned an object of TVM's type %d, which packcall cannot pass on",
        value->type);
    return FAILED;
}

static int load_bare(void *context, const PCValue *args, int32_t count, PCValue *result) {
    (void)context;
    PCValue library;
    if (count != 1 || !pc_is_str(args)) return pc_error_raise("TypeError", "expected a path");
    if (tvm_require(&(Text){""}) ||
        tvm_call_global("ffi.ModuleLoadFromFile", ARGS(str(pc_value_span(args).data)), &library))
        return -1;
    int status = deliver(from_tvm(&library), result);
    tvm_clear(&library);
    return status;
}

__attribute__((constructor)) static void register_loader(void) {
    register_global("tvm", "load_bare", load_bare, NULL);
}
