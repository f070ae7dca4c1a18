/* A Relax executable records no types. So the inputs' are taken from the checks at the start of
 * each function, and the outputs' from how they are allocated. */
#include "bytecode.h"

#include <stdlib.h>
#include <string.h>

#define BUILTIN "vm.builtin."

enum { MAX_LISTED = 4096, MAX_STEPS = 1 << 19, MAX_NESTING = 8 };
enum { KERNEL, BYTECODE }; /* kinds of function */
enum { CALL = 1, RETURN, GOTO, IF };
enum { REGISTER, IMMEDIATE, CONSTANT }; /* kinds of argument */

Value *new_value(Reader *reader, int kind) {
    Value *value = calloc(1, sizeof *value);
    if (!value) return fail(reader, "is too large"), &reader->unknown;
    *value = (Value){.kind = kind, .next = reader->values};
    return reader->values = value;
}

void set_rank(Value *value, int64_t rank) {
    value->has_shape = rank >= 0 && rank <= MAX_RANK;
    value->shape.rank = value->has_shape ? (int32_t)rank : 0;
    for (int32_t axis = 0; axis < value->shape.rank; axis++) value->shape.dims[axis] = DYNAMIC;
}

void set_size(Value *value, int32_t axis, int64_t size) {
    if (size >= 0 && size <= INT32_MAX) value->shape.dims[axis] = size;
}

/* ---- Following the bytecode ------------------------------------------------------------------ */

typedef struct {
    Reader *reader;
    Value **registers;
    size_t register_count;
    int64_t first, count; /* the arguments of the present call, among the words */
} Frame;

static uint64_t argument(const Frame *frame, int64_t index) {
    if (index >= frame->count) return UINT64_MAX;
    return (uint64_t)int_at(frame->reader, frame->reader->words, frame->first + index);
}

/* A number that is written in the bytecode, or -1. */
static int64_t number(const Frame *frame, int64_t index) {
    uint64_t word = argument(frame, index);
    return word >> 56 == IMMEDIATE ? (int64_t)(word << 8) >> 8 : -1;
}

static Value *look_up(const Frame *frame, uint64_t word) {
    Reader *reader = frame->reader;
    uint64_t index = word << 8 >> 8;
    if (word >> 56 == CONSTANT && index < reader->constant_count) return reader->constants[index];
    if (word >> 56 != REGISTER || index >= frame->register_count) return new_value(reader, UNKNOWN);
    if (!frame->registers[index]) frame->registers[index] = new_value(reader, UNKNOWN);
    return frame->registers[index];
}

static Value *value_at(const Frame *frame, int64_t index) {
    return look_up(frame, argument(frame, index));
}

/* A rank, and then a code and a number for each axis. The code 0 says that the number is its size.
 */
static void read_sizes(const Frame *frame, int64_t at, Value *value) {
    if (!value->has_shape || value->shape.rank != number(frame, at))
        set_rank(value, number(frame, at));
    for (int32_t axis = 0; axis < value->shape.rank; axis++)
        if (number(frame, at + 1 + 2 * axis) == 0)
            set_size(value, axis, number(frame, at + 2 + 2 * axis));
}

static Value *new_tensor(Reader *reader, const Value *shape, const Value *type) {
    Value *tensor = new_value(reader, TENSOR);
    tensor->has_shape = shape->has_shape;
    tensor->shape = shape->shape;
    tensor->dtype = type->dtype;
    return tensor;
}

static void make_tuple(Reader *reader, Value *tuple, int64_t count) {
    if (tuple->kind != UNKNOWN) return;
    tuple->kind = TUPLE_OF_VALUES;
    tuple->count = (size_t)count;
    tuple->items = room_for(reader, &tuple->count, MAX_LISTED, sizeof(Value *));
    for (size_t i = 0; i < tuple->count; i++) tuple->items[i] = new_value(reader, UNKNOWN);
    reader->steps += tuple->count;
}

/* Gives what one of the virtual machine's own functions returns, or NULL. */
static Value *call_builtin(const Frame *frame, const char *name) {
    Reader *reader = frame->reader;
    Value *first = value_at(frame, 0), *made = NULL;
    if (!strcmp(name, "check_tensor_info") && first->kind != TUPLE_OF_VALUES) {
        first->kind = TENSOR;
        if (!first->has_shape) set_rank(first, number(frame, 1));
        if (value_at(frame, 2)->kind == DATA_TYPE) first->dtype = value_at(frame, 2)->dtype;
    } else if (!strcmp(name, "check_tuple_info")) make_tuple(reader, first, number(frame, 1));
    else if (!strcmp(name, "match_shape")) read_sizes(frame, 2, first);
    else if (!strcmp(name, "make_shape")) read_sizes(frame, 1, made = new_value(reader, SHAPE));
    else if (!strcmp(name, "alloc_tensor"))
        made = new_tensor(reader, value_at(frame, 2), value_at(frame, 3));
    else if (!strcmp(name, "reshape")) made = new_tensor(reader, value_at(frame, 1), first);
    else if (!strcmp(name, "copy") || !strcmp(name, "to_device")) made = first;
    else if (!strcmp(name, "tuple_getitem") && (uint64_t)number(frame, 1) < first->count)
        made = first->items[number(frame, 1)];
    else if (!strcmp(name, "make_tuple")) {
        make_tuple(reader, made = new_value(reader, UNKNOWN), frame->count);
        for (size_t i = 0; i < made->count; i++) made->items[i] = value_at(frame, (int64_t)i);
    }
    return made;
}

static Value *follow(Reader *reader, const Function *function, Value **parameters, int depth);

static Value *call(const Frame *frame, uint64_t index, int depth) {
    Reader *reader = frame->reader;
    if (index >= reader->function_count)
        return fail(reader, "calls a function that it lacks"), NULL;
    const Function *callee = &reader->functions[index];
    if (!strncmp(callee->name, BUILTIN, strlen(BUILTIN)))
        return call_builtin(frame, callee->name + strlen(BUILTIN));
    if (callee->kind == BYTECODE && depth < MAX_NESTING)
        return follow(reader, callee, NULL, depth + 1);
    if (callee->kind == KERNEL && !depth && strncmp(callee->name, "shape_func", 10))
        tally(&reader->kernels, callee->name, 1);
    return NULL;
}

/* The two branches of a condition leave their results in one register, and may differ in shape. */
static Value *either(Reader *reader, const Value *one, Value *other, int depth) {
    if (!one || !other || one->kind != other->kind || one->count != other->count) return other;
    if (other->kind == TUPLE_OF_VALUES && depth < MAX_NESTING && reader->steps < MAX_STEPS) {
        Value *tuple = new_value(reader, UNKNOWN);
        make_tuple(reader, tuple, (int64_t)other->count);
        for (size_t i = 0; i < tuple->count && !reader->fault; i++)
            tuple->items[i] = either(reader, one->items[i], other->items[i], depth + 1);
        return tuple;
    }
    if (other->kind != TENSOR) return other;
    Value *both = new_tensor(reader, other, other);
    if (one->shape.rank != other->shape.rank) set_rank(both, -1);
    for (int32_t axis = 0; axis < both->shape.rank; axis++)
        if (one->shape.dims[axis] != other->shape.dims[axis]) both->shape.dims[axis] = DYNAMIC;
    return both;
}

/* Goes through a function once, from top to bottom, and gives what it returns. */
static Value *follow(Reader *reader, const Function *function, Value **parameters, int depth) {
    Frame frame = {.reader = reader, .register_count = (size_t)function->registers};
    frame.registers =
        room_for(reader, &frame.register_count, reader->words.size + MAX_LISTED, sizeof(Value *));
    for (int64_t i = 0; parameters && i < function->arity; i++)
        parameters[i] = look_up(&frame, (uint64_t)i);
    Value *result = NULL;
    for (int64_t step = function->start; step < function->end && !reader->fault; step++) {
        if (++reader->steps > MAX_STEPS) fail(reader, "has over half a million instructions");
        int64_t at = int_at(reader, reader->offsets, step),
                code = int_at(reader, reader->words, at);
        if (reader->fault) break;
        uint64_t target = (uint64_t)int_at(reader, reader->words, at + 1);
        if (code == RETURN) result = look_up(&frame, target);
        if (code != CALL) continue;
        frame.first = at + 4;
        frame.count = int_at(reader, reader->words, at + 3);
        Value *made = call(&frame, (uint64_t)int_at(reader, reader->words, at + 2), depth);
        if (target < frame.register_count)
            frame.registers[target] = either(reader, frame.registers[target], made, 0);
    }
    free(frame.registers);
    return result ? result : new_value(reader, UNKNOWN);
}

/* ---- Signatures ------------------------------------------------------------------------------ */

static const TensorType *type_of(const Value *value) {
#define TYPE(name, kind, bits)                                                                     \
    { name #bits, {PC_KIND_##kind, bits, 1}, false }
    static const TensorType unknown = {.name = "unknown"},
                            types[] = {
                                TYPE("float", FLOAT, 16), TYPE("float", FLOAT, 32),
                                TYPE("float", FLOAT, 64), TYPE("int", INT, 8),
                                TYPE("int", INT, 16),     TYPE("int", INT, 32),
                                TYPE("int", INT, 64),     TYPE("uint", UINT, 8),
                                TYPE("uint", UINT, 16),   TYPE("uint", UINT, 32),
                                TYPE("uint", UINT, 64),   {"bool", {PC_KIND_BOOL, 8, 1}, false},
                            };
    for (size_t i = 0; value->kind == TENSOR && i < COUNT(types); i++)
        if (!memcmp(&types[i].dtype, &value->dtype, sizeof value->dtype)) return &types[i];
    return &unknown;
}

static void add_port(Reader *reader, Ports *ports, const char *name, const Value *value) {
    Port *items = ports->count < MAX_LISTED
                      ? realloc(ports->items, (size_t)(ports->count + 1) * sizeof(Port))
                      : NULL;
    if (!items || !name) fail(reader, "has more than 4096 inputs or outputs");
    if (!items) return;
    Port *port = &(ports->items = items)[ports->count++];
    *port = (Port){.name = name,
                   .alias = "",
                   .type = type_of(value),
                   .stored = value->shape,
                   .declared = value->shape};
    for (int32_t axis = 0; axis < port->stored.rank; axis++)
        if (port->stored.dims[axis] == DYNAMIC) port->stored.dims[axis] = 1;
    port->initial = initial_shape(port);
}

/* The tensors in nested tuples are listed in order. Relax gives them no names. */
static void add_outputs(Reader *reader, Ports *outputs, const Value *value, int depth) {
    if (value->kind == TUPLE_OF_VALUES && depth < MAX_NESTING) {
        for (size_t i = 0; i < value->count && !reader->fault && ++reader->steps < MAX_STEPS; i++)
            add_outputs(reader, outputs, value->items[i], depth + 1);
        return;
    }
    Text name = {""};
    write_text(&name, "output_%d", outputs->count);
    add_port(reader, outputs, file_text(reader->file, (PCSpan){name.chars, strlen(name.chars)}),
             value);
}

static void add_signature(Reader *reader, const Function *function) {
    File *file = reader->file;
    int32_t index = (int32_t)file->signature_count++;
    Signature *signature = &file->signatures[index];
    *signature = (Signature){.key = function->name,
                             .index = index,
                             .subgraph = index,
                             .inputs.role = "input",
                             .outputs.role = "output"};
    file->details->functions[index] = function->name;
    size_t count = (size_t)function->arity;
    Value **parameters = room_for(reader, &count, MAX_LISTED, sizeof *parameters);
    if (!parameters) return;
    const Value *result = follow(reader, function, parameters, 0);
    PCSpan names = function->parameters;
    for (size_t i = 0; i < count && !reader->fault; i++)
        add_port(reader, &signature->inputs, names.size ? take_text(reader, &names) : "",
                 parameters[i]);
    add_outputs(reader, &signature->outputs, result, 0);
    free(parameters);
}

/* `main` comes first, which makes it the default. */
void read_signatures(Reader *reader) {
    File *file = reader->file;
    size_t count = 0;
    for (size_t i = 0; i < reader->function_count; i++)
        count += reader->functions[i].kind == BYTECODE;
    file->signatures = room_for(reader, &count, MAX_LISTED, sizeof(Signature));
    file->details->functions = room_for(reader, &count, MAX_LISTED, sizeof(char *));
    for (int others = 0; others < 2; others++) {
        for (size_t i = 0; i < reader->function_count && !reader->fault; i++) {
            const Function *function = &reader->functions[i];
            if (function->kind == BYTECODE && !!strcmp(function->name, "main") == others)
                add_signature(reader, function);
        }
    }
    if (file->signature_count == 1) file->signatures->key = NULL;
}

const char *precision_of(const Reader *reader) {
    size_t uses[3] = {0}, best = 1;
    for (const Value *value = reader->values; value; value = value->next)
        if (type_of(value)->dtype.kind == PC_KIND_FLOAT) uses[value->dtype.bits / 32]++;
    for (size_t i = 0; i < COUNT(uses); i++)
        if (uses[i] > uses[best]) best = i;
    return uses[best] ? (const char *[]){"float16", "float32", "float64"}[best] : "integer";
}
