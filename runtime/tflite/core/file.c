/* No engine sees bytes that tflite_read has not accepted, because the runtimes trust much of a
 * model. The check covers the file's structure, the indices in it, and what holds for every tensor
 * and operator; the rest is for each kernel to check. Slots and codes are those of LiteRT's schema.
 */
#include "file.h"

#include <stdlib.h>
#include <string.h>

#include "flatbuffer.h"

enum { MODEL_CODES = 1, MODEL_GRAPHS, MODEL_DESCRIPTION, MODEL_BUFFERS };
enum { MODEL_METADATA = 6, MODEL_SIGNATURES };
enum { BUFFER_DATA, BUFFER_OFFSET, BUFFER_SIZE };
enum { CODE_OLD, CODE_CUSTOM_NAME, CODE_BUILTIN = 3 };
enum { GRAPH_TENSORS, GRAPH_INPUTS, GRAPH_OUTPUTS, GRAPH_OPERATORS, GRAPH_NAME };
enum { TENSOR_SHAPE, TENSOR_TYPE, TENSOR_BUFFER, TENSOR_NAME, TENSOR_QUANTIZATION };
enum { TENSOR_IS_VARIABLE = 5, TENSOR_SPARSITY, TENSOR_DECLARED_SHAPE };
enum { QUANTIZATION_MIN, QUANTIZATION_MAX, QUANTIZATION_SCALE, QUANTIZATION_ZERO_POINT };
enum { QUANTIZATION_AXIS = 6 };
enum { SPARSITY_ORDER, SPARSITY_BLOCKS, SPARSITY_AXES };
enum { AXIS_SEGMENTS = 3, AXIS_INDICES = 5 }; /* unions, whose type is in the slot before */
enum { OP_CODE, OP_INPUTS, OP_OUTPUTS, OP_OPTIONS = 4, OP_CUSTOM_OPTIONS, OP_INTERMEDIATES = 8 };
enum { OP_CUSTOM_OFFSET = 9, OP_CUSTOM_SIZE, OP_LATER_OPTIONS = 12 };
enum { SIGNATURE_INPUTS, SIGNATURE_OUTPUTS, SIGNATURE_KEY, SIGNATURE_GRAPH = 4 };
enum { ENTRY_NAME, ENTRY_INDEX }; /* of metadata, and of a signature's inputs and outputs */

enum { TOPK_V2 = 48, SLICE = 65, SHAPE = 77, RANK = 110 };
enum { CALL = 31, IF = 118, WHILE = 119, CALL_ONCE = 129, FIRST_STABLEHLO = 162 };
enum { HASHTABLE = 136, HASHTABLE_IMPORT = 138, VAR_HANDLE = 142 };
enum { READ_VARIABLE = 143, ASSIGN_VARIABLE = 144 };
enum { OMITTED = -1 };
enum { MAX_LISTED = 4096 }; /* signatures, inputs, operator codes or metadata */

typedef struct {
    Buffer buffer;
    File *file;
    Vector buffers, codes, graphs;
    bool out_of_memory;
} Reader;

/* Room for an item for each element of `*vector`, which is emptied if there is none. */
static void *room_for(Reader *reader, Vector *vector, uint32_t most, size_t size) {
    if (vector->count > most)
        fb_exceed(&reader->buffer, "has more than 4096 signatures or inputs, or 16384 outputs");
    void *items = reader->buffer.fault ? NULL : allocate(vector->count, size);
    if (items) return items;
    reader->out_of_memory |= !reader->buffer.fault;
    fb_fail(&reader->buffer, "is too large");
    vector->count = 0;
    return NULL;
}

/* Walks a vector until the first fault. */
#define EACH(i, vector) for (uint32_t i = 0; i < (vector).count && !(vector).buffer->fault; i++)

/* ---- Graphs ---------------------------------------------------------------------------------- */

static const TensorType *tensor_type(unsigned code) {
    static const TensorType unknown = {.name = "unknown"};
    static const TensorType types[] = {
        {"float32", {PC_KIND_FLOAT, 32, 1}, false},
        {"float16", {PC_KIND_FLOAT, 16, 1}, false},
        {"int32", {PC_KIND_INT, 32, 1}, false},
        {"uint8", {PC_KIND_UINT, 8, 1}, false},
        {"int64", {PC_KIND_INT, 64, 1}, false},
        {"string", {PC_KIND_UINT, 8, 1}, true},
        {"bool", {PC_KIND_BOOL, 8, 1}, false},
        {"int16", {PC_KIND_INT, 16, 1}, false},
        {"complex64", {PC_KIND_COMPLEX, 64, 1}, false},
        {"int8", {PC_KIND_INT, 8, 1}, false},
        {"float64", {PC_KIND_FLOAT, 64, 1}, false},
        {"complex128", {PC_KIND_COMPLEX, 128, 1}, false},
        {"uint64", {PC_KIND_UINT, 64, 1}, false},
        {.name = "resource"},
        {.name = "variant"},
        {"uint32", {PC_KIND_UINT, 32, 1}, false},
        {"uint16", {PC_KIND_UINT, 16, 1}, false},
        {.name = "int4"},
        {.name = "bfloat16"},
        {.name = "int2"},
        {.name = "uint4"},
        {.name = "float8_e4m3fn"},
        {.name = "float8_e5m2"},
    };
    return code < COUNT(types) ? &types[code] : &unknown;
}

/* In bytes. */
static uint64_t data_size(Reader *reader, Table buffer) {
    uint64_t size = fb_number(buffer, BUFFER_SIZE, 8); /* of data kept after the FlatBuffer */
    fb_check_range(&reader->buffer, fb_number(buffer, BUFFER_OFFSET, 8), size);
    uint32_t within = fb_vector(buffer, BUFFER_DATA, 1).count;
    return within ? within : size;
}

static bool is_constant(Reader *reader, Table tensor) {
    int64_t buffer = (int64_t)fb_number(tensor, TENSOR_BUFFER, 4);
    return buffer && data_size(reader, fb_table_at(reader->buffers, buffer));
}

/* A kernel goes by the shape, and would read past data that is shorter. */
static void check_size(Reader *reader, Table tensor) {
    const TensorType *type = tensor_type((unsigned)fb_number(tensor, TENSOR_TYPE, 1));
    if (!is_constant(reader, tensor) || !type->dtype.bits || type->is_string) return;
    if (fb_table(tensor, TENSOR_SPARSITY).start) return;
    Vector dims = fb_vector(tensor, TENSOR_SHAPE, 4);
    double wanted = type->dtype.bits / 8;
    EACH(i, dims) wanted *= (double)fb_int_at(dims, i);
    Table buffer = fb_table_at(reader->buffers, (int64_t)fb_number(tensor, TENSOR_BUFFER, 4));
    if (wanted <= 0 || wanted > (double)data_size(reader, buffer))
        fb_fail(&reader->buffer, "has weights that do not fit their shape");
}

static void check_sparsity(Table sparsity) {
    static const unsigned widths[] = {0, 4, 2, 1}; /* by the union's type */
    fb_vector(sparsity, SPARSITY_ORDER, 4);
    fb_vector(sparsity, SPARSITY_BLOCKS, 4);
    Vector axes = fb_tables(sparsity, SPARSITY_AXES);
    EACH(i, axes) {
        Table axis = fb_table_at(axes, i);
        for (unsigned slot = AXIS_SEGMENTS; slot <= AXIS_INDICES; slot += 2)
            fb_vector(fb_table(axis, slot), 0,
                      widths[fb_number(axis, slot - 1, 1) % COUNT(widths)]);
    }
}

static void read_tensor(Reader *reader, Table tensor) {
    File *file = reader->file;
    uint32_t rank = fb_vector(tensor, TENSOR_SHAPE, 4).count;
    if (rank > file->details->greatest_rank) file->details->greatest_rank = rank;
    if (fb_number(tensor, TENSOR_IS_VARIABLE, 1))
        file->stateful = file->details->variable_tensors = true;
    check_size(reader, tensor);
    fb_vector(tensor, TENSOR_NAME, 1);
    fb_vector(tensor, TENSOR_DECLARED_SHAPE, 4);
    check_sparsity(fb_table(tensor, TENSOR_SPARSITY));
    Table quantization = fb_table(tensor, TENSOR_QUANTIZATION);
    for (unsigned slot = QUANTIZATION_MIN; slot <= QUANTIZATION_ZERO_POINT; slot++)
        fb_vector(quantization, slot, slot == QUANTIZATION_ZERO_POINT ? 8 : 4);
    /* Old converters gave a bias the axis of its weights, which the runtime puts up with. */
    if (fb_vector(quantization, QUANTIZATION_SCALE, 4).count > 1 && rank > 1 &&
        fb_number(quantization, QUANTIZATION_AXIS, 4) >= rank)
        fb_fail(&reader->buffer, "has scales for an axis that their tensor lacks");
}

static void check_tensor_ids(Vector ids, Vector tensors, bool may_omit) {
    EACH(i, ids) {
        int64_t id = fb_int_at(ids, i);
        if (id != OMITTED || !may_omit) fb_int_at(tensors, id);
    }
}

/* These are the tables of BuiltinOptions that hold more than numbers. */
static void check_options(Table op) {
    enum { CONCAT_EMBEDDINGS = 3, RESHAPE = 17, SQUEEZE = 30, HANDLE = 111, BUCKETIZE = 115 };
    Table options = fb_table(op, OP_OPTIONS);
    uint64_t type = fb_number(op, OP_OPTIONS - 1, 1);
    if (type == RESHAPE || type == SQUEEZE || type == BUCKETIZE) fb_vector(options, 0, 4);
    for (unsigned slot = 0; slot < 2; slot++) {
        if (type == HANDLE) fb_text(options, slot);
        if (type == CONCAT_EMBEDDINGS) fb_vector(options, slot + 1, 4);
    }
}

static bool lacks_first(Vector ids) { return !ids.count || fb_int_at(ids, 0) == OMITTED; }

/* Kernels take their first input and output without looking, and write to every output. */
static void check_operands(Reader *reader, Table op, int32_t code, Vector tensors) {
    if (code == CUSTOM_OP || code == CALL || code == IF || code == WHILE || code == CALL_ONCE ||
        code >= FIRST_STABLEHLO)
        return;
    Vector inputs = fb_vector(op, OP_INPUTS, 4), outputs = fb_vector(op, OP_OUTPUTS, 4);
    if ((lacks_first(inputs) && code != VAR_HANDLE && code != HASHTABLE) ||
        (lacks_first(outputs) && code != ASSIGN_VARIABLE && code != HASHTABLE_IMPORT))
        fb_fail(&reader->buffer, "has an operator that lacks an input or an output");
    EACH(i, outputs) {
        int64_t id = fb_int_at(outputs, i);
        if (id != OMITTED && is_constant(reader, fb_table_at(tensors, id)))
            fb_fail(&reader->buffer, "has an operator that writes to its weights");
    }
}

static void read_operator(Reader *reader, Table op, Vector tensors) {
    check_tensor_ids(fb_vector(op, OP_INPUTS, 4), tensors, true);
    check_tensor_ids(fb_vector(op, OP_OUTPUTS, 4), tensors, true);
    check_tensor_ids(fb_vector(op, OP_INTERMEDIATES, 4), tensors, true);
    check_options(op);
    fb_table(op, OP_LATER_OPTIONS);
    fb_vector(op, OP_CUSTOM_OPTIONS, 1);
    uint64_t custom_offset = fb_number(op, OP_CUSTOM_OFFSET, 8);
    fb_check_range(&reader->buffer, custom_offset, fb_number(op, OP_CUSTOM_SIZE, 8));

    int64_t index = (int64_t)fb_number(op, OP_CODE, 4);
    fb_int_at(reader->codes, index);
    if (reader->buffer.fault) return;
    File *file = reader->file;
    Operator *kind = &file->details->operators[index];
    kind->uses++;
    check_operands(reader, op, kind->code, tensors);
    file->stateful |= kind->code == ASSIGN_VARIABLE;
    file->details->draws_random_numbers |= is_random(kind->code);
}

static void read_graph(Reader *reader, Table graph) {
    Vector tensors = fb_tables(graph, GRAPH_TENSORS), ops = fb_tables(graph, GRAPH_OPERATORS);
    EACH(i, tensors) read_tensor(reader, fb_table_at(tensors, i));
    EACH(i, ops) read_operator(reader, fb_table_at(ops, i), tensors);
    check_tensor_ids(fb_vector(graph, GRAPH_INPUTS, 4), tensors, false);
    check_tensor_ids(fb_vector(graph, GRAPH_OUTPUTS, 4), tensors, false);
    fb_vector(graph, GRAPH_NAME, 1);
}

static Operator read_code(Table code) {
    /* The code outgrew its byte and moved to a new field. Writers fill in either or both. */
    int32_t old = (int8_t)fb_number(code, CODE_OLD, 1);
    int32_t builtin = (int32_t)fb_number(code, CODE_BUILTIN, 4);
    const char *name = fb_text(code, CODE_CUSTOM_NAME);
    if (old > builtin) builtin = old;
    return (Operator){builtin, builtin == CUSTOM_OP ? name : NULL, 0};
}

/* ---- Sizing. `marks` has a byte for each tensor of the graph. ---------------------------------
 */

enum { FROM_SHAPES = 1, GRAPH_OUTPUT = 2 }; /* FROM_SHAPES: no input's values go into it */

static bool has_dynamic_axis(Table tensor) {
    Vector dims = fb_vector(tensor, TENSOR_DECLARED_SHAPE, 4);
    EACH(i, dims) {
        if (fb_int_at(dims, i) == DYNAMIC) return true;
    }
    return false;
}

static Sizing later(Sizing a, Sizing b) { return a > b ? a : b; }

/* When an operator's own kernel sizes its outputs. Also marks those. */
static Sizing follow_operator(Reader *reader, Table op, int32_t code, Vector tensors,
                              uint8_t *marks) {
    Vector inputs = fb_vector(op, OP_INPUTS, 4), outputs = fb_vector(op, OP_OUTPUTS, 4);
    int operands = shape_operands(code);
    Sizing sizing = operands == ALWAYS_SHAPED_BY_RUN ? SIZED_BY_EACH_RUN : SIZED_BEFORE_RUN;
    bool from_shapes = inputs.count && is_pure(code);
    EACH(i, inputs) {
        int64_t id = fb_int_at(inputs, i);
        if (id == OMITTED) continue;
        Table tensor = fb_table_at(tensors, id);
        if (is_constant(reader, tensor)) continue;
        from_shapes &= marks[id] & FROM_SHAPES || code == SHAPE || code == RANK;
        if (i < 8 && operands >> i & 1)
            sizing =
                later(sizing, marks[id] & FROM_SHAPES ? SIZED_BY_FIRST_RUN : SIZED_BY_EACH_RUN);
        /* These kernels wait for a run whenever the file leaves a size open. */
        if (i == 0 && (code == SLICE || code == TOPK_V2) && has_dynamic_axis(tensor))
            sizing = later(sizing, SIZED_BY_FIRST_RUN);
    }
    EACH(i, outputs) {
        int64_t id = fb_int_at(outputs, i);
        if (id == OMITTED) continue;
        if (from_shapes) marks[id] |= FROM_SHAPES;
        /* READ_VARIABLE cannot tell a scalar from an unknown shape. */
        bool is_scalar = !fb_vector(fb_table_at(tensors, id), TENSOR_SHAPE, 4).count;
        if ((code == READ_VARIABLE && is_scalar) || (sizing && marks[id] & GRAPH_OUTPUT))
            sizing = SIZED_BY_EACH_RUN;
    }
    return sizing;
}

/* For a graph whose indices have all been checked. */
static void find_sizing(Reader *reader, Table graph) {
    Vector tensors = fb_tables(graph, GRAPH_TENSORS), ops = fb_tables(graph, GRAPH_OPERATORS);
    Vector outputs = fb_vector(graph, GRAPH_OUTPUTS, 4);
    uint8_t *marks = allocate(tensors.count, 1);
    reader->out_of_memory |= !marks;
    if (!marks) return;
    EACH(i, outputs) marks[fb_int_at(outputs, i)] = GRAPH_OUTPUT;
    File *file = reader->file;
    EACH(i, ops) {
        Table op = fb_table_at(ops, i);
        int32_t code = file->details->operators[fb_number(op, OP_CODE, 4)].code;
        file->details->sizing =
            later(file->details->sizing, follow_operator(reader, op, code, tensors, marks));
    }
    free(marks);
}

/* ---- Signatures ------------------------------------------------------------------------------ */

static Shape read_shape(Vector dims, int64_t least) {
    Shape shape = {0};
    if (dims.count > MAX_RANK)
        fb_exceed(dims.buffer, "has an input or output of over 32 dimensions");
    EACH(i, dims) {
        shape.dims[shape.rank] = fb_int_at(dims, i);
        if (shape.dims[shape.rank++] < least) fb_fail(dims.buffer, "has a negative dimension");
    }
    return shape;
}

static Port read_port(Vector tensors, int64_t id) {
    Table tensor = fb_table_at(tensors, id), quantization = fb_table(tensor, TENSOR_QUANTIZATION);
    Port port = {
        .name = fb_text(tensor, TENSOR_NAME),
        .alias = "",
        .id = (int32_t)id,
        .type = tensor_type((unsigned)fb_number(tensor, TENSOR_TYPE, 1)),
        .stored = read_shape(fb_vector(tensor, TENSOR_SHAPE, 4), DYNAMIC),
        .declared = read_shape(fb_vector(tensor, TENSOR_DECLARED_SHAPE, 4), DYNAMIC),
    };
    /* A tool that edits the stored shape may leave the other behind. The runtime goes by this one.
     */
    if (port.declared.rank != port.stored.rank) port.declared = port.stored;
    for (int32_t axis = 0; axis < port.stored.rank; axis++)
        if (port.declared.dims[axis] != DYNAMIC) port.declared.dims[axis] = port.stored.dims[axis];
    Vector scales = fb_vector(quantization, QUANTIZATION_SCALE, 4);
    Vector zero_points = fb_vector(quantization, QUANTIZATION_ZERO_POINT, 8);
    if (scales.count == 1) {
        port.scale = fb_float_at(scales, 0);
        port.zero_point = zero_points.count ? fb_int_at(zero_points, 0) : 0;
    }
    port.initial = initial_shape(&port);
    return port;
}

static Ports read_ports(Reader *reader, const char *role, Table graph, unsigned slot,
                        Vector aliases) {
    Vector ids = fb_vector(graph, slot, 4), tensors = fb_tables(graph, GRAPH_TENSORS);
    Port *ports =
        room_for(reader, &ids, slot == GRAPH_OUTPUTS ? MAX_OUTPUTS : MAX_LISTED, sizeof *ports);
    EACH(i, ids) ports[i] = read_port(tensors, fb_int_at(ids, i));
    EACH(i, aliases) {
        Table entry = fb_table_at(aliases, i);
        const char *alias = fb_text(entry, ENTRY_NAME);
        int64_t id = (int64_t)fb_number(entry, ENTRY_INDEX, 4);
        fb_int_at(tensors, id);
        EACH(j, ids) { /* One tensor can be several outputs, under a name for each. */
            if (ports[j].id != id || *ports[j].alias) continue;
            ports[j].alias = alias;
            break;
        }
    }
    return (Ports){role, ports, (int32_t)ids.count};
}

static bool names_each_once(const Ports *ports, Vector aliases) {
    for (int32_t i = 0; i < ports->count; i++) {
        if (!*ports->items[i].alias) return false;
        for (int32_t j = 0; j < i; j++)
            if (!strcmp(ports->items[i].alias, ports->items[j].alias)) return false;
    }
    return aliases.count == (uint32_t)ports->count;
}

static PCValue read_variables(Reader *reader, Table graph) {
    List ids = {0};
    PCValue tuple = {0};
    Vector tensors = fb_tables(graph, GRAPH_TENSORS);
    if (!reader->file->details->variable_tensors) tensors.count = 0;
    EACH(i, tensors) {
        if (fb_number(fb_table_at(tensors, i), TENSOR_IS_VARIABLE, 1)) append(&ids, pc_int(i));
    }
    if (deliver(finish(&ids), &tuple)) reader->out_of_memory = true;
    return tuple;
}

static Signature read_signature(Reader *reader, Table table, uint32_t index) {
    Signature signature = {.index = (int32_t)index};
    signature.key = table.start ? fb_text(table, SIGNATURE_KEY) : NULL;
    signature.subgraph = (int32_t)fb_number(table, SIGNATURE_GRAPH, 4);
    Table graph = fb_table_at(reader->graphs, signature.subgraph);
    Vector inputs = fb_tables(table, SIGNATURE_INPUTS);
    Vector outputs = fb_tables(table, SIGNATURE_OUTPUTS);
    signature.inputs = read_ports(reader, "input", graph, GRAPH_INPUTS, inputs);
    signature.outputs = read_ports(reader, "output", graph, GRAPH_OUTPUTS, outputs);
    if (reader->buffer.fault) return signature;
    signature.is_one_to_one = !signature.key || (names_each_once(&signature.inputs, inputs) &&
                                                 names_each_once(&signature.outputs, outputs));
    signature.variables = read_variables(reader, graph);
    return signature;
}

static void read_signatures(Reader *reader, Vector named) {
    File *file = reader->file;
    Vector all = named;
    if (!all.count) all.count = 1;
    file->signatures = room_for(reader, &all, MAX_LISTED, sizeof *file->signatures);
    file->signature_count = all.count;
    EACH(i, all) {
        Table table = named.count ? fb_table_at(named, i) : (Table){.buffer = &reader->buffer};
        file->signatures[i] = read_signature(reader, table, i);
    }
}

/* ---- The file -------------------------------------------------------------------------------- */

static void read_model(Reader *reader, Table model) {
    File *file = reader->file;
    file->details->description = fb_text(model, MODEL_DESCRIPTION);

    reader->buffers = fb_tables(model, MODEL_BUFFERS);
    EACH(i, reader->buffers) data_size(reader, fb_table_at(reader->buffers, i));

    reader->codes = fb_tables(model, MODEL_CODES);
    file->details->operators =
        room_for(reader, &reader->codes, MAX_LISTED, sizeof *file->details->operators);
    file->details->operator_count = reader->codes.count;
    EACH(i, reader->codes) file->details->operators[i] = read_code(fb_table_at(reader->codes, i));

    reader->graphs = fb_tables(model, MODEL_GRAPHS);
    if (!reader->graphs.count) fb_fail(&reader->buffer, "has no graph");
    EACH(i, reader->graphs) read_graph(reader, fb_table_at(reader->graphs, i));
    EACH(i, reader->graphs) find_sizing(reader, fb_table_at(reader->graphs, i));

    Vector metadata = fb_tables(model, MODEL_METADATA);
    file->details->metadata =
        room_for(reader, &metadata, MAX_LISTED, sizeof *file->details->metadata);
    file->details->metadata_count = metadata.count;
    EACH(i, metadata) {
        Table entry = fb_table_at(metadata, i);
        file->details->metadata[i] = fb_text(entry, ENTRY_NAME);
        fb_int_at(reader->buffers, (int64_t)fb_number(entry, ENTRY_INDEX, 4));
    }
    read_signatures(reader, fb_tables(model, MODEL_SIGNATURES));
}

int tflite_check_header(PCSpan span, const char *name) {
    if (span.size >= 8 && !memcmp(span.data + 4, "TFL3", 4)) return 0;
    return refuse_other_kind(span, name, "a TFLite model");
}

int tflite_read(const char *name, File *file) {
    if (!(file->details = allocate(1, sizeof *file->details))) return -1;
    Reader reader = {.buffer.bytes = file->span, .file = file};
    read_model(&reader, fb_root(&reader.buffer));
    file->sized_before_run = file->details->sizing == SIZED_BEFORE_RUN;
    if (reader.out_of_memory) return -1;
    if (!reader.buffer.fault) return 0;
    if (reader.buffer.over_limit)
        return pc_error_raise("ModelError", "%s %s, which is past packcall's limit.", name,
                              reader.buffer.fault);
    return refuse_damage(file, name, reader.buffer.fault);
}

void tflite_close(Details *details) {
    free(details->operators);
    free(details->metadata);
    free(details);
}
