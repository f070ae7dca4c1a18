/* TVM packs its modules into one array in the library: a tree of imports, then the kind and the
 * bytes of each. The first is the Relax executable, whose tables are read here. */
#include "file.h"

#include <stdlib.h>
#include <string.h>

#include "bytecode.h"

#define EXECUTABLE "\x12\0\0\0\0\0\0\0relax.VMExecutable"

enum { TVM_SHAPE = 69 }; /* TVM's other types have our numbers */

/* ---- Bytes ----------------------------------------------------------------------------------- */

void fail(Reader *reader, const char *fault) {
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

const char *take_text(Reader *reader, PCSpan *from) {
    const char *text = file_text(reader->file, take_array(reader, from, 1));
    if (!text) fail(reader, "has a name that is not text");
    return text ? text : "";
}

int64_t int_at(Reader *reader, PCSpan array, int64_t index) {
    take(reader, &array, (uint64_t)index, 8);
    return (int64_t)take_int(reader, &array, 8);
}

void *room_for(Reader *reader, size_t *count, size_t within, size_t size) {
    void *items = !reader->fault && *count <= within ? calloc(*count + 1, size) : NULL;
    if (!items) fail(reader, "lists more than it holds"), *count = 0;
    return items;
}

/* ---- The executable's tables ----------------------------------------------------------------- */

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

/* ---- The file -------------------------------------------------------------------------------- */

static bool is_elf(PCSpan span) { return span.size >= 64 && !memcmp(span.data, "\177ELF", 4); }
static bool is_mach_o(PCSpan span) {
    return span.size >= 64 && !memcmp(span.data, "\xcf\xfa\xed\xfe", 4);
}
static bool is_library(PCSpan span) { return is_elf(span) || is_mach_o(span); }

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
    if (is_elf(span)) read_elf_header(&reader);
    if (is_mach_o(span)) file->details->processor = "macOS";
#ifdef __APPLE__
    file->details->runs_here = is_mach_o(span);
    if (is_elf(span)) file->details->processor = "Linux";
#endif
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
