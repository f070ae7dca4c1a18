/* TVM packs its modules into one array in the library: a tree of imports, then the kind and the
 * bytes of each. The first is the Relax executable. That records no types, so the inputs' are taken
 * from the checks at the start of each function, and the outputs' from how they are allocated. */
#include "file.h"

#include <stdlib.h>
#include <string.h>

#define EXECUTABLE "\x12\0\0\0\0\0\0\0relax.VMExecutable"
#define BUILTIN "vm.builtin."

enum { MAX_LISTED = 4096, MAX_STEPS = 1 << 19, MAX_NESTING = 8 };
enum { KERNEL, BYTECODE }; /* kinds of function */
enum { CALL = 1, RETURN, GOTO, IF };
enum { REGISTER, IMMEDIATE, CONSTANT }; /* kinds of argument */
enum { TVM_SHAPE = 69 };                /* TVM's other types have our numbers */

/* What is known of a constant or a register, without running anything. */
typedef struct Value {
    enum { UNKNOWN, TENSOR, SHAPE, DATA_TYPE, TUPLE_OF_VALUES } kind;
    PCDataType dtype;
    bool has_shape;
    Shape shape;
    struct Value **items;
    size_t count;
    struct Value *next; /* among all that the reader has made */
} Value;

typedef struct {
    int64_t kind, start, end, arity, registers;
    const char *name;
    PCSpan parameters; /* their names, as strings one after another */
} Function;

typedef struct {
    File *file;
    const char *fault; /* the first, to follow "it" */
    Function *functions;
    Value **constants, *values, unknown;
    size_t function_count, constant_count, steps;
    PCSpan offsets, words; /* arrays of int64 */
    List kernels;
} Reader;

/* ---- Bytes ----------------------------------------------------------------------------------- */

static void fail(Reader *reader, const char *fault) {
    if (!reader->fault) reader->fault = fault;
}

static PCSpan take(Reader *reader, PCSpan *from, uint64_t count, size_t width) {
    if (reader->fault || count > from->size / width) {
        fail(reader, "has a part that runs past its end");
        return (PCSpan){from->data, 0};
    }
    PCSpan part = {from->data, (size_t)count * width};
    from->data += part.size, from->size -= part.size;
    return part;
}

static uint64_t take_int(Reader *reader, PCSpan *from, size_t width) {
    uint64_t value = 0;
    PCSpan bytes = take(reader, from, 1, width);
    memcpy(&value, bytes.data, bytes.size);
    return value;
}

static PCSpan take_array(Reader *reader, PCSpan *from, size_t width) {
    return take(reader, from, take_int(reader, from, 8), width);
}

static const char *take_text(Reader *reader, PCSpan *from) {
    const char *text = file_text(reader->file, take_array(reader, from, 1));
    if (!text) fail(reader, "has a name that is not text");
    return text ? text : "";
}

static int64_t int_at(Reader *reader, PCSpan array, int64_t index) {
    take(reader, &array, (uint64_t)index, 8);
    return (int64_t)take_int(reader, &array, 8);
}

/* Zeroed room for `*count` items, each of which takes a byte of `within` at least. */
static void *room_for(Reader *reader, size_t *count, size_t within, size_t size) {
    void *items = !reader->fault && *count <= within ? calloc(*count + 1, size) : NULL;
    if (!items) fail(reader, "lists more than it holds"), *count = 0;
    return items;
}

/* ---- The executable's tables ----------------------------------------------------------------- */

static Value *new_value(Reader *reader, int kind) {
    Value *value = calloc(1, sizeof *value);
    if (!value) return fail(reader, "is too large"), &reader->unknown;
    *value = (Value){.kind = kind, .next = reader->values};
    return reader->values = value;
}

static void set_rank(Value *value, int64_t rank) {
    value->has_shape = rank >= 0 && rank <= MAX_RANK;
    value->shape.rank = value->has_shape ? (int32_t)rank : 0;
    for (int32_t axis = 0; axis < value->shape.rank; axis++) value->shape.dims[axis] = DYNAMIC;
}

static void set_size(Value *value, int32_t axis, int64_t size) {
    if (size >= 0 && size <= INT32_MAX) value->shape.dims[axis] = size;
}

static void set_shape(Reader *reader, Value *value, PCSpan sizes) {
    set_rank(value, (int64_t)(sizes.size / 8));
    for (int32_t axis = 0; axis < value->shape.rank; axis++)
        set_size(value, axis, int_at(reader, sizes, axis));
}

static void take_dtype(Reader *reader, PCSpan *from, Value *value) {
    memcpy(&value->dtype, &(uint32_t){(uint32_t)take_int(reader, from, 4)}, 4);
}

static Value *take_constant(Reader *reader, PCSpan *from) {
    Value *value = new_value(reader, UNKNOWN);
    switch (take_int(reader, from, 4)) {
    case PC_TENSOR:
        value->kind = TENSOR;
        take(reader, from, 3, 8); /* a mark, a reserved word and a device */
        uint64_t rank = take_int(reader, from, 4);
        take_dtype(reader, from, value);
        set_shape(reader, value, take(reader, from, rank, 8));
        take_array(reader, from, 1);
        break;
    case TVM_SHAPE:
        value->kind = SHAPE;
        set_shape(reader, value, take_array(reader, from, 8));
        break;
    case PC_DATA_TYPE:
        value->kind = DATA_TYPE;
        take_dtype(reader, from, value);
        break;
    case PC_STR: take_array(reader, from, 1); break;
    case PC_INT:
    case PC_FLOAT: take_int(reader, from, 8); break;
    default: fail(reader, "has a constant of a type that TVM 0.27 does not write");
    }
    return value;
}

static void take_function(Reader *reader, PCSpan *from, Function *function) {
    function->kind = (int64_t)take_int(reader, from, 4);
    function->name = take_text(reader, from);
    function->start = (int64_t)take_int(reader, from, 8);
    function->end = (int64_t)take_int(reader, from, 8);
    function->arity = (int64_t)take_int(reader, from, 8);
    function->registers = (int64_t)take_int(reader, from, 8);
    uint64_t names = take_int(reader, from, 8);
    function->parameters = *from;
    for (uint64_t i = 0; i < names && !reader->fault; i++) take_array(reader, from, 1);
    function->parameters.size -= from->size;
}

static void read_executable(Reader *reader, PCSpan from) {
    static const uint64_t FIRST_LAYOUT = 0xD225DE2F4214151D, WITH_SCOPES = 0xD225DE2F4214151E;
    uint64_t mark = take_int(reader, &from, 8);
    if (mark != FIRST_LAYOUT && mark != WITH_SCOPES)
        fail(reader, "has bytecode of an unknown layout");
    take_array(reader, &from, 1); /* a version, which TVM checks */
    reader->function_count = (size_t)take_int(reader, &from, 8);
    reader->functions = room_for(reader, &reader->function_count, from.size, sizeof(Function));
    for (size_t i = 0; i < reader->function_count && !reader->fault; i++)
        take_function(reader, &from, &reader->functions[i]);
    for (uint64_t n = mark == WITH_SCOPES ? take_int(reader, &from, 8) : 0; n && !reader->fault;
         n--) {
        take_int(reader, &from, 8);
        take_array(reader, &from, 1);
    }
    reader->constant_count = (size_t)take_int(reader, &from, 8);
    reader->constants = room_for(reader, &reader->constant_count, from.size, sizeof(Value *));
    for (size_t i = 0; i < reader->constant_count && !reader->fault; i++)
        reader->constants[i] = take_constant(reader, &from);
    reader->offsets = take_array(reader, &from, 8);
    reader->words = take_array(reader, &from, 8);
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
static void read_signatures(Reader *reader) {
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

/* The floating-point type of most of the tensors that the model holds or makes. */
static const char *precision_of(const Reader *reader) {
    size_t uses[3] = {0}, best = 1;
    for (const Value *value = reader->values; value; value = value->next)
        if (type_of(value)->dtype.kind == PC_KIND_FLOAT) uses[value->dtype.bits / 32]++;
    for (size_t i = 0; i < COUNT(uses); i++)
        if (uses[i] > uses[best]) best = i;
    return uses[best] ? (const char *[]){"float16", "float32", "float64"}[best] : "integer";
}

/* ---- The file -------------------------------------------------------------------------------- */

static bool is_library(PCSpan span) { return span.size >= 64 && !memcmp(span.data, "\177ELF", 4); }

static bool holds(PCSpan span, const char *text) {
    return memmem(span.data, span.size, text, strlen(text));
}

int tvm_check_header(PCSpan header, const char *name) {
    bool is_archive = header.size > 262 && !memcmp(header.data + 257, "ustar", 5);
    return is_library(header) || is_archive ? 0 : refuse_other_kind(header, name, "a TVM library");
}

static void read_elf_header(Reader *reader) {
    enum { X86 = 3, ARM = 40, X86_64 = 62, AARCH64 = 183 };
#if defined(__x86_64__)
    enum { HERE = X86_64 };
#elif defined(__aarch64__)
    enum { HERE = AARCH64 };
#elif defined(__arm__)
    enum { HERE = ARM };
#else
    enum { HERE = 0 };
#endif
    PCSpan span = reader->file->span;
    Details *details = reader->file->details;
#define HEADER(offset, width) take_int(reader, &(PCSpan){span.data + (offset), width}, width)
    uint64_t machine = HEADER(18, 2);
    details->runs_here = !HERE || machine == HERE;
    details->processor = machine == X86_64    ? "x86-64"
                         : machine == AARCH64 ? "aarch64"
                         : machine == ARM     ? "32-bit ARM"
                         : machine == X86     ? "32-bit x86"
                                              : "another processor";
    /* The table of sections ends the file. The dynamic loader dies of SIGBUS on a part of one. */
    bool is_64 = span.data[4] == 2;
    take(reader, &(PCSpan){span.data, span.size},
         is_64 ? HEADER(40, 8) + HEADER(58, 2) * HEADER(60, 2)
               : HEADER(32, 4) + HEADER(46, 2) * HEADER(48, 2),
         1);
}

/* The tree of n modules is two arrays, of n + 1 and n - 1 numbers, which end where `first` begins.
 */
static void find_device(Reader *reader, const char *first, PCSpan rest) {
    size_t before = (size_t)(first - reader->file->span.data), modules = 1;
    for (size_t n = 2; modules == 1 && n < 64 && 16 * n + 16 <= before; n++) {
        PCSpan tree = {first - (16 * n + 16), 16 * n + 16};
        if (int_at(reader, tree, 0) == (int64_t)n + 1 &&
            int_at(reader, tree, (int64_t)n + 2) == (int64_t)n - 1)
            modules = n;
    }
    static const char *const devices[] = {"opencl", "cuda", "vulkan", "metal",
                                          "hip",    "rocm", "webgpu", "hexagon"};
    while (--modules && !reader->fault) {
        const char *kind = take_text(reader, &rest);
        if (strcmp(kind, "_lib")) take_array(reader, &rest, 1);
        for (size_t i = 0; i < COUNT(devices); i++)
            if (!strcmp(kind, devices[i])) reader->file->details->device = devices[i];
    }
}

static int refuse_without_model(PCSpan span, const char *name) {
    if (holds(span, "GraphExecutorFactory") || holds(span, "GraphRuntimeFactory") ||
        holds(span, "__tvm_dev_mblob") || holds(span, "tvmgen_default_"))
        return pc_error_raise(
            "ModelError",
            "%s was built by an older TVM, for Relay's graph executor or its runtime. "
            "Today's TVM cannot run it either. Import the source model with "
            "tvm.relax.frontend and compile it with tvm.compile, or run its .onnx or "
            ".tflite file as it is.",
            name);
    if (holds(span, "__tvm_ffi_"))
        return pc_error_raise(
            "ModelError",
            "%s holds TVM's kernels, but no whole Relax model. Call them with "
            "packcall.load_module, or export what tvm.compile gives for a Relax module.",
            name);
    return pc_error_raise(
        "ModelError", "%s is not a model: it is %s, with no Relax executable of TVM's in it.", name,
        is_library(span) ? "a compiled library or program" : "a tar archive");
}

int tvm_read(const char *name, File *file) {
    if (!(file->details = allocate(1, sizeof *file->details))) return -1;
    Reader reader = {.file = file};
    PCSpan span = file->span;
    if (is_library(span)) read_elf_header(&reader);
    if (reader.fault) return refuse_damage(file, name, reader.fault);
    const char *first = memmem(span.data, span.size, EXECUTABLE, sizeof EXECUTABLE - 1);
    if (!first) return refuse_without_model(span, name);

    PCSpan rest = {first, span.size - (size_t)(first - span.data)};
    take_array(&reader, &rest, 1);
    read_executable(&reader, take_array(&reader, &rest, 1));
    find_device(&reader, first, rest);
    if (!reader.fault) read_signatures(&reader);
    file->details->precision = precision_of(&reader);
    int status = deliver(finish_map(&reader.kernels), &file->details->kernels);
    for (Value *value = reader.values, *next; value; value = next) {
        next = value->next;
        free(value->items);
        free(value);
    }
    free(reader.functions);
    free(reader.constants);
    if (reader.fault) return refuse_damage(file, name, reader.fault);
    if (status || file->signature_count) return status;
    return pc_error_raise("ModelError",
                          "%s has no bytecode, from which to learn its inputs. Compile it without "
                          "exec_mode=\"compiled\".",
                          name);
}

void tvm_close(Details *details) {
    pc_value_clear(&details->kernels);
    free(details->functions);
    free(details);
}
