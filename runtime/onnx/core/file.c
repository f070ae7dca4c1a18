/* ONNX Runtime checks a model itself, so this reads only what packcall reports. It refuses a file
 * whose structure is broken, or whose names are not UTF-8. Field numbers are those of onnx.proto.
 */
#include "file.h"

#include <stdlib.h>
#include <string.h>

enum { MODEL_PRODUCER = 2, MODEL_DOC = 6, MODEL_GRAPH, MODEL_OPSET, MODEL_PROPERTY = 14 };
enum { GRAPH_NODE = 1, GRAPH_INITIALIZER = 5, GRAPH_INPUT = 11, GRAPH_OUTPUT, GRAPH_VALUE };
enum { NODE_INPUT = 1, NODE_OUTPUT, NODE_NAME, NODE_TYPE, NODE_ATTRIBUTE, NODE_DOMAIN = 7 };
enum { ATTRIBUTE_NAME = 1, ATTRIBUTE_TENSOR = 5, ATTRIBUTE_GRAPH };
enum { TENSOR_TYPE = 2, TENSOR_NAME = 8, TENSOR_EXTERNAL = 13, TENSOR_IS_EXTERNAL };
enum { VALUE_NAME = 1, VALUE_TYPE };
enum { TYPE_TENSOR = 1, TYPE_SEQUENCE = 4, TYPE_MAP };
enum { TENSOR_TYPE_ELEMENT = 1, TENSOR_TYPE_SHAPE };
enum { SHAPE_DIMENSION = 1, DIMENSION_VALUE = 1, DIMENSION_NAME };
enum { ENTRY_KEY = 1, ENTRY_VALUE };
enum { MAX_LISTED = 4096, MAX_NESTING = 32 };

static const TensorType types[] = {
    {.name = "unknown"},
    {"float32", {PC_KIND_FLOAT, 32, 1}, false},
    {"uint8", {PC_KIND_UINT, 8, 1}, false},
    {"int8", {PC_KIND_INT, 8, 1}, false},
    {"uint16", {PC_KIND_UINT, 16, 1}, false},
    {"int16", {PC_KIND_INT, 16, 1}, false},
    {"int32", {PC_KIND_INT, 32, 1}, false},
    {"int64", {PC_KIND_INT, 64, 1}, false},
    {"string", {PC_KIND_UINT, 8, 1}, true},
    {"bool", {PC_KIND_BOOL, 8, 1}, false},
    {"float16", {PC_KIND_FLOAT, 16, 1}, false},
    {"float64", {PC_KIND_FLOAT, 64, 1}, false},
    {"uint32", {PC_KIND_UINT, 32, 1}, false},
    {"uint64", {PC_KIND_UINT, 64, 1}, false},
    {"complex64", {PC_KIND_COMPLEX, 64, 1}, false},
    {"complex128", {PC_KIND_COMPLEX, 128, 1}, false},
    {.name = "bfloat16"},
};
static const TensorType sequence_type = {.name = "sequence"}, map_type = {.name = "map"};

int onnx_type_code(const TensorType *type) { return (int)(type - types); }

typedef struct {
    File *file;
    const char *fault, *limit; /* the first of each, to follow "it" */
    List operators, weight_files, sigmoids;
    size_t weights[COUNT(types)]; /* how many tensors there are of each type */
} Reader;

/* ---- Protocol buffers ------------------------------------------------------------------------ */

typedef struct {
    PCSpan rest; /* of the message */
    uint64_t number, value;
    PCSpan bytes; /* empty unless the field has a length */
} Field;

static bool take_varint(PCSpan *span, uint64_t *value) {
    *value = 0;
    for (int shift = 0; shift < 64 && span->size; shift += 7) {
        uint8_t byte = (uint8_t)*span->data;
        span->data++, span->size--;
        *value |= (uint64_t)(byte & 0x7F) << shift;
        if (byte < 0x80) return true;
    }
    return false;
}

static bool next_field(Reader *reader, Field *field) {
    enum { VARINT, FIXED64, LENGTH, FIXED32 = 5 };
    PCSpan *rest = &field->rest;
    if (!rest->size || reader->fault || reader->limit) return false;
    uint64_t tag, size = 0;
    bool valid = take_varint(rest, &tag) && tag >> 3;
    field->value = 0;
    switch (tag & 7) {
    case VARINT: valid = valid && take_varint(rest, &field->value); break;
    case LENGTH: valid = valid && take_varint(rest, &size); break;
    case FIXED64: size = 8; break;
    case FIXED32: size = 4; break;
    default: valid = false;
    }
    if (!valid || size > rest->size) {
        reader->fault = valid ? "has a part that runs past its end" : "has a malformed field";
        return false;
    }
    field->number = tag >> 3;
    field->bytes = (PCSpan){rest->data, (tag & 7) == LENGTH ? (size_t)size : 0};
    rest->data += size, rest->size -= (size_t)size;
    return true;
}

/* Walks the fields of one number in a message, until the first fault. */
#define EACH(field, message, wanted)                                                               \
    for (Field field = {.rest = message}; next_field(reader, &field);)                             \
        if (field.number == (wanted))

/* The last field of that number. Its own number is 0 if there is none. */
static Field field_of(Reader *reader, PCSpan message, uint64_t number) {
    Field found = {0};
    EACH(field, message, number) found = field;
    return found;
}

static bool same(PCSpan a, PCSpan b) {
    return a.size == b.size && (!a.size || !memcmp(a.data, b.data, a.size));
}

static bool is(PCSpan span, const char *text) { return same(span, (PCSpan){text, strlen(text)}); }

static bool check_name(Reader *reader, PCSpan span) {
    if (is_utf8(span) && !(span.size && memchr(span.data, 0, span.size))) return true;
    reader->fault = "has a name that is not UTF-8 text";
    return false;
}

/* Checks each field whose number is from `first` to `last`. */
static void check_names(Reader *reader, PCSpan message, uint64_t first, uint64_t last) {
    for (Field field = {.rest = message}; next_field(reader, &field);)
        if (field.number >= first && field.number <= last) check_name(reader, field.bytes);
}

static const char *name_of(Reader *reader, PCSpan span) {
    const char *text = check_name(reader, span) ? file_text(reader->file, span) : "";
    if (!text) reader->fault = "is too large";
    return text ? text : "";
}

/* A description is an extra, so one that is not text is left out. */
static const char *remark_of(Reader *reader, PCSpan message, uint64_t number) {
    const char *text = file_text(reader->file, field_of(reader, message, number).bytes);
    return text ? text : "";
}

/* ---- Graphs ---------------------------------------------------------------------------------- */

static void limit_listed(Reader *reader, const List *pairs) {
    if (pairs->count > 2 * MAX_LISTED)
        reader->limit = "has more than 4096 types of operator, or files of weights";
}

static PCSpan external_entry(Reader *reader, PCSpan tensor, const char *key) {
    PCSpan value = {0};
    EACH(entry, tensor, TENSOR_EXTERNAL) {
        if (is(field_of(reader, entry.bytes, ENTRY_KEY).bytes, key))
            value = field_of(reader, entry.bytes, ENTRY_VALUE).bytes;
    }
    return value;
}

/* It is 0 if it is absent or absurd, which is for ONNX Runtime to judge. */
static int64_t external_number(Reader *reader, PCSpan tensor, const char *key) {
    int64_t number = strtoll(name_of(reader, external_entry(reader, tensor, key)), NULL, 10);
    return number > 0 && number < INT64_MAX / 2 ? number : 0;
}

static void read_tensor(Reader *reader, PCSpan tensor, int depth) {
    uint64_t type = field_of(reader, tensor, TENSOR_TYPE).value;
    check_names(reader, tensor, TENSOR_NAME, TENSOR_NAME);
    if (type < COUNT(types)) reader->weights[type]++;
    if (!field_of(reader, tensor, TENSOR_IS_EXTERNAL).value) return;
    reader->file->details->has_external_subgraph |= depth > 0;
    PCSpan location = external_entry(reader, tensor, "location");
    int64_t end =
        external_number(reader, tensor, "offset") + external_number(reader, tensor, "length");
    int64_t *least = number_for(&reader->weight_files, name_of(reader, location));
    if (least && *least < end) *least = end;
    limit_listed(reader, &reader->weight_files);
}

static void read_graph(Reader *reader, PCSpan graph, int depth) {
    if (depth > MAX_NESTING) reader->limit = "has subgraphs nested more than 32 deep";
    EACH(tensor, graph, GRAPH_INITIALIZER) read_tensor(reader, tensor.bytes, depth);
    for (uint64_t number = GRAPH_INPUT; number <= GRAPH_VALUE; number++)
        EACH(value, graph, number) check_names(reader, value.bytes, VALUE_NAME, VALUE_NAME);
    EACH(node, graph, GRAPH_NODE) {
        check_names(reader, node.bytes, NODE_INPUT, NODE_NAME);
        PCSpan type = field_of(reader, node.bytes, NODE_TYPE).bytes;
        const char *domain = name_of(reader, field_of(reader, node.bytes, NODE_DOMAIN).bytes);
        Text full = {""};
        if (*domain && strcmp(domain, "ai.onnx")) write_text(&full, "%s.", domain);
        write_text(&full, "%s", name_of(reader, type));
        tally(&reader->operators, name_of(reader, (PCSpan){full.chars, strlen(full.chars)}), 1);
        limit_listed(reader, &reader->operators);
        if (!depth && is(type, "Sigmoid"))
            append(&reader->sigmoids,
                   str(name_of(reader, field_of(reader, node.bytes, NODE_OUTPUT).bytes)));
        EACH(attribute, node.bytes, NODE_ATTRIBUTE) {
            check_names(reader, attribute.bytes, ATTRIBUTE_NAME, ATTRIBUTE_NAME);
            EACH(inner, attribute.bytes, ATTRIBUTE_TENSOR) read_tensor(reader, inner.bytes, depth);
            EACH(inner, attribute.bytes, ATTRIBUTE_GRAPH)
            read_graph(reader, inner.bytes, depth + 1);
        }
    }
}

/* ---- Inputs and outputs ---------------------------------------------------------------------- */

/* Returns a tuple with the name of each axis, or "" for one that has none. */
static PCValue read_port(Reader *reader, PCSpan value, Port *port) {
    List axis_names = {0};
    PCSpan type = field_of(reader, value, VALUE_TYPE).bytes;
    PCSpan tensor = field_of(reader, type, TYPE_TENSOR).bytes;
    uint64_t code = field_of(reader, tensor, TENSOR_TYPE_ELEMENT).value;
    port->name = name_of(reader, field_of(reader, value, VALUE_NAME).bytes);
    port->alias = "";
    port->type = field_of(reader, type, TYPE_SEQUENCE).number ? &sequence_type
                 : field_of(reader, type, TYPE_MAP).number ? &map_type
                                                           : &types[code < COUNT(types) ? code : 0];
    EACH(dimension, field_of(reader, tensor, TENSOR_TYPE_SHAPE).bytes, SHAPE_DIMENSION) {
        if (port->declared.rank == MAX_RANK) {
            reader->limit = "has an input or output of over 32 dimensions";
            break;
        }
        Field size = field_of(reader, dimension.bytes, DIMENSION_VALUE);
        bool is_dynamic = !size.number || size.value > INT32_MAX; /* some exporters write -1 */
        int32_t axis = port->declared.rank++;
        port->declared.dims[axis] = is_dynamic ? DYNAMIC : (int64_t)size.value;
        port->stored.dims[port->stored.rank++] = is_dynamic ? 1 : (int64_t)size.value;
        const char *name = is_dynamic ? remark_of(reader, dimension.bytes, DIMENSION_NAME) : "";
        append(&axis_names, str(strcmp(name, "?") ? name : ""));
    }
    port->initial = initial_shape(port);
    return finish(&axis_names);
}

/* The name of the first axis in such a tuple. It is empty if there is none. */
static PCSpan batch_name(const PCValue *axis_names) {
    bool has_axes = axis_names->type != FAILED.type && container(axis_names)->size;
    return has_axes ? pc_value_span(container(axis_names)->items) : (PCSpan){0};
}

/* The last of the inputs whose first axis has the name of an output's, or -1. */
static int32_t batch_input(const List *inputs, const PCValue *output) {
    PCSpan batch = batch_name(output);
    int32_t input = batch.size ? (int32_t)inputs->count - 1 : -1;
    while (input >= 0 && !same(batch, batch_name(&inputs->items[input]))) input--;
    return input;
}

static int compare_names(const void *one, const void *other) {
    const PCSpan *a = one, *b = other;
    if (a->size != b->size) return a->size < b->size ? -1 : 1;
    return a->size ? memcmp(a->data, b->data, a->size) : 0;
}

/* A graph may come in several parts, which protobuf joins. */
#define EACH_IN_GRAPH(field, wanted)                                                               \
    EACH(graph, reader->file->span, MODEL_GRAPH) EACH(field, graph.bytes, wanted)

/* The names of the weights, sorted. Older exporters list those among the inputs too. */
static PCSpan *weight_names(Reader *reader, size_t *count) {
    size_t room = 0;
    EACH_IN_GRAPH(tensor, GRAPH_INITIALIZER) room++;
    PCSpan *names = allocate(room, sizeof *names);
    if (!names) return NULL;
    EACH_IN_GRAPH(tensor, GRAPH_INITIALIZER)
    names[(*count)++] = field_of(reader, tensor.bytes, TENSOR_NAME).bytes;
    qsort(names, *count, sizeof *names, compare_names);
    return names;
}

static int read_ports(Reader *reader, Signature *signature) {
    Ports *inputs = &signature->inputs, *outputs = &signature->outputs;
    size_t weight_count = 0, input_count = 0, output_count = 0;
    PCSpan *weights = weight_names(reader, &weight_count);
    if (!weights) return -1;
#define IS_INPUT(value)                                                                            \
    !bsearch((PCSpan[]){field_of(reader, value.bytes, VALUE_NAME).bytes}, weights, weight_count,   \
             sizeof *weights, compare_names)
    EACH_IN_GRAPH(value, GRAPH_INPUT) input_count += IS_INPUT(value);
    EACH_IN_GRAPH(value, GRAPH_OUTPUT) output_count++;
    if (input_count > MAX_LISTED || output_count > MAX_OUTPUTS) {
        reader->limit = "has more than 4096 inputs, or 16384 outputs";
        input_count = output_count = 0;
    }
    *inputs = (Ports){"input", allocate(input_count, sizeof(Port)), 0};
    *outputs = (Ports){"output", allocate(output_count, sizeof(Port)), 0};
    Details *details = reader->file->details;
    details->batch_inputs = allocate(output_count, sizeof(int32_t));
    List input_axes = {0};
    bool has_memory = inputs->items && outputs->items && details->batch_inputs;
    if (has_memory) {
        EACH_IN_GRAPH(value, GRAPH_INPUT) {
            if (IS_INPUT(value))
                append(&input_axes,
                       read_port(reader, value.bytes, &inputs->items[inputs->count++]));
        }
        EACH_IN_GRAPH(value, GRAPH_OUTPUT) {
            PCValue axes = read_port(reader, value.bytes, &outputs->items[outputs->count]);
            details->batch_inputs[outputs->count++] = batch_input(&input_axes, &axes);
            has_memory &= axes.type != FAILED.type;
            pc_value_clear(&axes);
        }
    }
    free(weights);
    return deliver(finish(&input_axes), &details->dimension_names) || !has_memory ? -1 : 0;
}

/* ---- The file -------------------------------------------------------------------------------- */

/* A model has no mark. It begins with its IR version, from 3 on, and then another of its fields. */
int onnx_check_header(PCSpan header, const char *name) {
    const uint8_t *bytes = (const uint8_t *)header.data;
    if (header.size >= 8 && bytes[0] == 8 && bytes[1] >= 3 && bytes[1] < 64 &&
        memchr("\x12\x1a\x22\x28\x32\x3a\x42\x72", bytes[2], 8))
        return 0;
    return refuse_other_kind(header, name, "an ONNX model");
}

static PCValue read_properties(Reader *reader) {
    List pairs = {0};
    EACH(entry, reader->file->span, MODEL_PROPERTY) {
        append(&pairs, str(remark_of(reader, entry.bytes, ENTRY_KEY)));
        append(&pairs, str(remark_of(reader, entry.bytes, ENTRY_VALUE)));
    }
    return finish_map(&pairs);
}

static const char *precision_of(const Reader *reader, const Ports *inputs) {
    size_t best = 0;
    for (size_t i = 1; i < COUNT(types); i++)
        if (types[i].dtype.kind == PC_KIND_FLOAT &&
            reader->weights[i] > (best ? reader->weights[best] : 0))
            best = i;
    return best || !inputs->count ? types[best].name : inputs->items->type->name;
}

int onnx_read(const char *name, File *file) {
    Details *details = file->details = allocate(1, sizeof *details);
    if (!details || !(file->signatures = allocate(1, sizeof(Signature)))) return -1;
    file->signature_count = 1;
    file->sized_before_run = true; /* as far as the engine's `prepare` says */
    Reader *reader = &(Reader){.file = file};
    if (file->span.size > INT32_MAX) reader->limit = "has over 2 GiB without its external weights";
    details->description = remark_of(reader, file->span, MODEL_DOC);
    details->producer = remark_of(reader, file->span, MODEL_PRODUCER);
    EACH(graph, file->span, MODEL_GRAPH) read_graph(reader, graph.bytes, 0);
    int status = read_ports(reader, file->signatures);
    details->precision = precision_of(reader, &file->signatures->inputs);
    status |= deliver(read_properties(reader), &details->properties);
    status |= deliver(finish_map(&reader->operators), &details->operators);
    status |= deliver(finish_map(&reader->weight_files), &details->weight_files);
    status |= deliver(finish(&reader->sigmoids), &details->sigmoids);
    bool is_whole =
        file->signatures->outputs.count && field_of(reader, file->span, MODEL_OPSET).number;
    if (status) return -1;
    if (reader->limit)
        return pc_error_raise("ModelError", "%s %s, which is past packcall's limit.", name,
                              reader->limit);
    if (reader->fault) return refuse_damage(file, name, reader->fault);
    return is_whole ? 0 : refuse_damage(file, name, "has no outputs, or no operator set");
}

void onnx_close(Details *details) {
    pc_value_clear(&details->operators);
    pc_value_clear(&details->properties);
    pc_value_clear(&details->weight_files);
    pc_value_clear(&details->sigmoids);
    pc_value_clear(&details->dimension_names);
    free(details->batch_inputs);
    free(details);
}
