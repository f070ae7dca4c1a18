/* The core's operations as packed functions. Python reaches them through the one call path that
 * each binding has anyway, so neither binding needs code of its own for any of them. */
#include <stdlib.h>
#include <string.h>

#include "core.h"

#pragma GCC diagnostic ignored "-Wunused-parameter" /* the signature is not theirs to choose */
#define BUILTIN(name) static int name(void *_, const PCValue *args, int32_t count, PCValue *result)

/* Makes a result of the object that a successful call left in its payload. */
static int as_object(int status, PCValue *result) {
    *result = pc_object(status ? NULL : result->as_object);
    return status;
}

static const char *text(const PCValue *value) { return pc_value_span(value).data; }

BUILTIN(get_global) {
    *result = pc_object(pc_global_get(text(&args[0])));
    return 0;
}

BUILTIN(set_global) { return pc_global_set(text(&args[0]), args[1].as_object, args[2].as_int); }

BUILTIN(remove_global) {
    *result = pc_bool(pc_global_remove(text(&args[0])));
    return 0;
}

BUILTIN(global_names) { return as_object(pc_global_names(&result->as_object), result); }

BUILTIN(make_list) {
    return as_object(pc_array_create(args, (size_t)count, 0, &result->as_object), result);
}

BUILTIN(make_tuple) {
    return as_object(pc_array_create(args, (size_t)count, PC_ARRAY_TUPLE, &result->as_object),
                     result);
}

BUILTIN(make_dict) {
    return as_object(pc_map_create(args, (size_t)count / 2, &result->as_object), result);
}

BUILTIN(make_module) {
    return as_object(pc_module_create(text(&args[0]), args[1].as_object, &result->as_object),
                     result);
}

BUILTIN(load_module) {
    return as_object(pc_module_load(text(&args[0]), &result->as_object), result);
}

BUILTIN(module_find) {
    return as_object(pc_module_find(args[0].as_object, text(&args[1]), &result->as_object), result);
}

BUILTIN(module_name) {
    const char *name = pc_module_name(args[0].as_object);
    return pc_bytes_create(name, strlen(name), result);
}

/* (dtype, *shape) */
BUILTIN(empty) {
    int64_t shape[PC_MAX_DIMENSIONS];
    for (int32_t i = 1; i < count && i <= PC_MAX_DIMENSIONS; i++) shape[i - 1] = args[i].as_int;
    PCTensor *tensor;
    if (pc_tensor_create(shape, count - 1, args[0].as_data_type, &tensor)) return -1;
    *result = pc_object(&tensor->header);
    return 0;
}

/* (address, read_only, device, dtype, *shape, *strides) */
BUILTIN(tensor_layout) {
    const PCTensor *tensor = (const PCTensor *)args[0].as_object;
    const PCDLTensor *dl = &tensor->dl;
    PCValue fields[4 + 2 * PC_MAX_DIMENSIONS];
    fields[0] = pc_int((intptr_t)dl->data);
    fields[1] = pc_bool(tensor->flags & PC_TENSOR_READ_ONLY);
    fields[2] = (PCValue){.type = PC_DEVICE, .as_device = dl->device};
    fields[3] = (PCValue){.type = PC_DATA_TYPE};
    fields[3].as_data_type = dl->dtype;
    for (int32_t i = 0; i < dl->ndim; i++) {
        fields[4 + i] = pc_int(dl->shape[i]);
        fields[4 + dl->ndim + i] = pc_int(dl->strides[i]);
    }
    size_t size = 4 + 2 * (size_t)dl->ndim;
    return as_object(pc_array_create(fields, size, PC_ARRAY_TUPLE, &result->as_object), result);
}

/* (function, args, *plan), whose last field is a function or None. */
BUILTIN(time_calls) {
    PCTimingPlan plan = {
        args[2].as_int,   args[3].as_int,   args[4].as_int,   args[5].as_int,     args[6].as_int,
        args[7].as_float, args[8].as_float, args[9].as_float, args[10].as_object, NULL,
    };
    if (count > 11 && args[11].type == PC_FUNCTION) plan.prepare = args[11].as_object;
    const PCContainer *call_args = (const PCContainer *)args[1].as_object;
    return as_object(pc_time(args[0].as_object, call_args, plan, &result->as_object), result);
}

BUILTIN(fill_for_timing) { return pc_fill_for_timing((const PCTensor *)args[0].as_object); }

BUILTIN(flush_from_caches) {
    pc_flush_from_caches(args, count);
    return 0;
}

static const PCBuiltin core_builtins[] = {
    {"get_global", "s", get_global, PC_FUNCTION_LEAF},
    {"set_global", "sfb", set_global, 0},
    {"remove_global", "s", remove_global, 0},
    {"global_names", "", global_names, PC_FUNCTION_LEAF},
    {"make_list", "*", make_list, PC_FUNCTION_LEAF},
    {"make_tuple", "*", make_tuple, PC_FUNCTION_LEAF},
    {"make_dict", "*", make_dict, PC_FUNCTION_LEAF},
    {"make_module", "sf", make_module, 0},
    {"load_module", "s", load_module, 0},
    {"module_find", "ms", module_find, 0},
    {"module_name", "m", module_name, PC_FUNCTION_LEAF},
    {"empty", "d*", empty, PC_FUNCTION_LEAF},
    {"tensor_layout", "t", tensor_layout, PC_FUNCTION_LEAF},
    {"time_calls", "faiiiiirrrf*", time_calls, 0},
    {"fill_for_timing", "t", fill_for_timing, 0},
    {"flush_from_caches", "*", flush_from_caches, 0},
    {0},
};

static bool fits(char parameter, const PCValue *value) {
    static const int32_t types[128] = {
        ['i'] = PC_INT,       ['b'] = PC_BOOL,   ['r'] = PC_FLOAT,
        ['d'] = PC_DATA_TYPE, ['a'] = PC_ARRAY,  ['f'] = PC_FUNCTION,
        ['m'] = PC_MODULE,    ['t'] = PC_TENSOR, ['o'] = PC_OPAQUE,
    };
    if (parameter == 's') return pc_is_str(value) || pc_is_bytes(value);
    return value->type == types[(int)parameter];
}

static int check_and_call(void *context, const PCValue *args, int32_t count, PCValue *result) {
    const PCBuiltin *builtin = context;
    const char *parameters = builtin->parameters;
    for (int32_t i = 0; parameters[i] != '*' && (parameters[i] || i < count); i++) {
        if (i == count || !parameters[i])
            return pc_error_raise("TypeError", "%s cannot take %d arguments", builtin->name, count);
        if (!fits(parameters[i], &args[i]))
            return pc_error_raise("TypeError", "argument %d of %s cannot be of type %s", i + 1,
                                  builtin->name, pc_type_name(args[i].type));
        if (parameters[i] == 's' && strlen(text(&args[i])) != pc_value_span(&args[i]).size)
            return pc_error_raise("ValueError", "a name or path cannot contain a NUL");
    }
    return builtin->call(NULL, args, count, result);
}

int pc_builtins_create(const PCBuiltin *table, PCValue *out) {
    size_t size = 0;
    while (table[size].name) size++;
    PCValue *pairs = calloc(2 * size, sizeof *pairs);
    if (!pairs) return pc_error_no_memory();
    int status = 0;
    for (size_t i = 0; i < size && !status; i++) {
        PCValue *pair = &pairs[2 * i];
        pair[0] = (PCValue){.type = PC_C_STR, .as_pointer = (void *)table[i].name};
        status = as_object(pc_function_create(check_and_call, (void *)&table[i], NULL,
                                              table[i].flags, &pair[1].as_object),
                           &pair[1]);
    }
    if (!status) status = as_object(pc_map_create(pairs, size, &out->as_object), out);
    for (size_t i = 0; i < 2 * size; i++) pc_value_clear(&pairs[i]);
    free(pairs);
    return status;
}

int pc_core_builtins(PCValue *out) { return pc_builtins_create(core_builtins, out); }
