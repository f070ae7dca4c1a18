#include "ports.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

/* ---- Shapes ---------------------------------------------------------------------------------- */

Shape initial_shape(const Port *port) {
    Shape shape = port->stored;
    for (int32_t axis = 0; axis < shape.rank; axis++) {
        bool is_batch = axis == 0 && shape.rank > 1;
        if (port->declared.dims[axis] == DYNAMIC && shape.dims[axis] <= 1)
            shape.dims[axis] = is_batch ? 1 : DYNAMIC;
    }
    return shape;
}

Shape held_shape(const Port *port, Shape shape) {
    if (port->type->is_string) shape.dims[shape.rank++] = STRING_HEADER;
    return shape;
}

double port_size(const Port *port) {
    Shape shape = held_shape(port, port->stored);
    double size = port->type->dtype.bits / 8;
    for (int32_t axis = 0; axis < shape.rank; axis++)
        if (shape.dims[axis] != DYNAMIC) size *= (double)shape.dims[axis];
    return size;
}

bool port_has_sound_scale(const Port *port) {
    PCDataType dtype = port->type->dtype;
    bool is_signed = dtype.kind == PC_KIND_INT;
    if (!isfinite(port->scale)) return false;
    if (!(is_signed || dtype.kind == PC_KIND_UINT) || !dtype.bits || dtype.bits > 32) return true;
    int64_t values = (int64_t)1 << dtype.bits, least = is_signed ? -values / 2 : 0;
    return port->zero_point >= least && port->zero_point < least + values;
}

bool has_shape(const PCDLTensor *tensor, const int64_t *dims, int32_t rank) {
    if (tensor->ndim != rank) return false;
    for (int32_t axis = 0; axis < rank; axis++)
        if (tensor->shape[axis] != dims[axis]) return false;
    return true;
}

bool is_known(const Shape *shape) {
    for (int32_t axis = 0; axis < shape->rank; axis++)
        if (shape->dims[axis] == DYNAMIC) return false;
    return true;
}

PCValue shape_value(const Shape *shape) {
    PCValue dims[MAX_RANK];
    for (int32_t axis = 0; axis < shape->rank; axis++) dims[axis] = pc_int(shape->dims[axis]);
    return collect(PC_ARRAY, dims, (size_t)shape->rank);
}

bool parse_shape(const PCValue *value, int64_t least, Shape *shape) {
    if (value->type != PC_ARRAY || container(value)->size > MAX_RANK) return false;
    shape->rank = (int32_t)container(value)->size;
    for (int32_t axis = 0; axis < shape->rank; axis++) {
        const PCValue *size = &container(value)->items[axis];
        if (size->type != PC_INT || size->as_int < least || size->as_int > INT32_MAX) return false;
        shape->dims[axis] = size->as_int;
    }
    return true;
}

static bool fits(const int64_t *declared, int32_t rank, const PCDLTensor *tensor) {
    if (tensor->ndim != rank) return false;
    for (int32_t axis = 0; axis < rank; axis++) {
        int64_t size = tensor->shape[axis];
        if (declared[axis] == DYNAMIC ? size > INT32_MAX : size != declared[axis]) return false;
    }
    return true;
}

/* ---- Text ------------------------------------------------------------------------------------ */

static Text typed_shape(const char *type, const int64_t *dims, int32_t rank) {
    Text text = {""};
    write_text(&text, "%s [", type);
    for (int32_t axis = 0; axis < rank; axis++)
        write_text(&text, "%s%" PRId64, axis ? ", " : "", dims[axis]);
    write_text(&text, "]");
    return text;
}

Text tensor_text(const PCDLTensor *tensor) {
    return typed_shape(pc_data_type_name(tensor->dtype), tensor->shape, tensor->ndim);
}

Text port_text(const Port *port) {
    Text text = {""};
    write_text(&text, "'%s' (%s)", *port->alias ? port->alias : port->name,
               typed_shape(port->type->name, port->declared.dims, port->declared.rank).chars);
    return text;
}

Text ports_text(const Ports *ports) {
    Text text = {""};
    for (int32_t i = 0; i < ports->count; i++)
        write_text(&text, "%s%d: %s", i ? ", " : "", i, port_text(&ports->items[i]).chars);
    return ports->count ? text : (Text){"none"};
}

PCValue port_value(const Port *port, const Shape *shape) {
    List dynamic_axes = {0};
    for (int32_t axis = 0; axis < port->declared.rank; axis++)
        if (port->declared.dims[axis] == DYNAMIC) append(&dynamic_axes, pc_int(axis));
    PCValue axes = finish(&dynamic_axes);
    return TUPLE(str(port->name), shape_value(shape), str(port->type->name), pc_float(port->scale),
                 pc_int(port->zero_point), str(port->alias), axes);
}

/* ---- What fits ------------------------------------------------------------------------------- */

static bool is_called(const char *name, PCSpan wanted) {
    return strlen(name) == wanted.size && !memcmp(name, wanted.data, wanted.size);
}

static int32_t refuse_key(const Ports *ports, const PCValue *key) {
    Text shown = {""};
    if (key->type == PC_INT) write_text(&shown, "%" PRId64, key->as_int);
    else if (pc_is_str(key)) write_text(&shown, "'%s'", pc_value_span(key).data);
    else
        return pc_error_raise("TypeError", "an %s is chosen by its index or name, not by a %s",
                              ports->role, pc_type_name(key->type));
    return pc_error_raise("ValueError", "the model has no %s %s. Its %ss are %s.", ports->role,
                          shown.chars, ports->role, ports_text(ports).chars);
}

int32_t ports_find(const Ports *ports, const PCValue *key) {
    if (key->type == PC_INT && key->as_int >= 0 && key->as_int < ports->count)
        return (int32_t)key->as_int;
    if (pc_is_str(key)) {
        PCSpan name = pc_value_span(key);
        for (int32_t i = 0; i < ports->count && name.size; i++)
            if (is_called(ports->items[i].alias, name)) return i;
        for (int32_t i = 0; i < ports->count; i++)
            if (is_called(ports->items[i].name, name)) return i;
    }
    return refuse_key(ports, key);
}

int ports_check_types(const Ports *ports, const char *model_name) {
    for (int32_t i = 0; i < ports->count; i++) {
        const Port *port = &ports->items[i];
        if (!port->type->dtype.bits)
            return pc_error_raise(
                "ModelError",
                "%s '%s' of %s has type %s. packcall runs only models whose "
                "inputs and outputs are strings, bool or one of NumPy's numeric types.",
                ports->role, port->name, model_name, port->type->name);
    }
    return 0;
}

static bool has_type(const PCDLTensor *tensor, const Port *port) {
    return !memcmp(&tensor->dtype, &port->type->dtype, sizeof tensor->dtype);
}

static bool is_integer(PCDataType type) {
    return type.kind == PC_KIND_INT || type.kind == PC_KIND_UINT;
}

/* A cast is advised only where it cannot wrap, and quantize() only for real numbers. */
static Text type_advice(const Port *input, PCDataType given) {
    PCDataType wanted = input->type->dtype;
    const char *type = input->type->name;
    bool are_pixels = given.kind == PC_KIND_UINT && given.bits == 8;
    Text hint = {" Nothing is cast"};
    if (are_pixels && wanted.kind == PC_KIND_INT && wanted.bits == 8)
        write_text(&hint, ". If these are pixels, use (x.astype('int16') - 128).astype('int8'), "
                          "which maps 0 to 255 onto the type's whole range.");
    else if (are_pixels && (input->scale || wanted.kind == PC_KIND_FLOAT))
        write_text(&hint,
                   ". If these are pixels, scale them as in the model's training, often to x / "
                   "127.5 - 1 or x / 255, and then %s.",
                   input->scale ? "quantize() them" : "use .astype()");
    else if (input->scale && is_integer(wanted)) {
        double steps = (double)(UINT64_C(1) << (wanted.bits - 1)),
               least = wanted.kind == PC_KIND_INT ? -steps : 0;
        least -= (double)input->zero_point;
        write_text(&hint,
                   ": quantize() real values from %g to %g, with scale %g and zero point %" PRId64
                   ". Values that are quantised already need only .astype('%s').",
                   least * input->scale, (least + 2 * steps - 1) * input->scale, input->scale,
                   input->zero_point, type);
    } else if (is_integer(wanted) && given.kind != PC_KIND_BOOL)
        write_text(&hint,
                   ": use .astype('%s'), if the values are whole numbers in that type's range.",
                   type);
    else write_text(&hint, ": use .astype('%s').", type);
    return hint;
}

static const PCDLTensor *accept_strings(const Port *input, const PCDLTensor *tensor) {
    if (!tensor || tensor->device.kind != PC_CPU || !has_type(tensor, input) || !tensor->ndim ||
        tensor->shape[tensor->ndim - 1] < STRING_HEADER) {
        pc_error_raise(
            "TypeError",
            "input %s takes strings. Give an array of str or bytes to a Model, in Python.",
            port_text(input).chars);
        return NULL;
    }
    PCDLTensor strings = {.ndim = tensor->ndim - 1, .shape = tensor->shape};
    if (fits(input->declared.dims, input->declared.rank, &strings)) return tensor;
    pc_error_raise("ValueError", "input %s was given %s.", port_text(input).chars,
                   typed_shape("string", strings.shape, strings.ndim).chars);
    return NULL;
}

static void refuse_tensor(const Port *input, const PCDLTensor *tensor) {
    const Shape *declared = &input->declared;
    bool takes_batch = declared->rank && (declared->dims[0] == 1 || declared->dims[0] == DYNAMIC);
    Text hint = {""};
    if (!has_type(tensor, input)) hint = type_advice(input, tensor->dtype);
    else if (!declared->rank && !input->is_fixed)
        write_text(&hint, " If it was converted with no shape, give one with the option `shapes`.");
    else if (takes_batch && fits(declared->dims + 1, declared->rank - 1, tensor))
        write_text(&hint, " Add the batch dimension with x[None].");
    else if (!is_known(declared)) write_text(&hint, " -1 stands for any size.");
    pc_error_raise(has_type(tensor, input) ? "ValueError" : "TypeError", "input %s was given %s.%s",
                   port_text(input).chars, tensor_text(tensor).chars, hint.chars);
}

static void refuse_other(const Port *input, const PCValue *value) {
    Text advice = {""};
    /* A cast would wrap a Pillow image's pixels, and cut off a quantised input's fractions. */
    if (value->type == PC_OPAQUE || input->scale) write_text(&advice, "numpy.asarray(x)");
    else write_text(&advice, "numpy.array(x, '%s')", input->type->name);
    pc_error_raise("TypeError", "input %s takes a NumPy array or a tensor, not %s. Use %s.",
                   port_text(input).chars, pc_type_name(value->type), advice.chars);
}

const PCDLTensor *port_accept(const Port *input, const PCValue *value) {
    const PCDLTensor *tensor = pc_value_tensor(value);
    if (input->type->is_string) return accept_strings(input, tensor);
    if (!tensor) refuse_other(input, value);
    else if (tensor->device.kind != PC_CPU)
        pc_error_raise("ValueError", "input %s takes a tensor on the CPU", port_text(input).chars);
    else if (!has_type(tensor, input) || !fits(input->declared.dims, input->declared.rank, tensor))
        refuse_tensor(input, tensor);
    else return tensor;
    return NULL;
}

int port_fix_shape(Port *input, const PCValue *value) {
    Shape shape;
    int32_t rank = input->stored.rank; /* A file cannot tell a scalar from an unknown rank. */
    bool valid = parse_shape(value, 0, &shape) && (!rank || shape.rank == rank);
    for (int32_t axis = 0; valid && axis < shape.rank; axis++)
        valid = shape.dims[axis] || (rank && input->declared.dims[axis] == DYNAMIC);
    if (!valid)
        return pc_error_raise("ValueError",
                              "the shape for input %s must be %s%d ints, each from 1 to "
                              "2147483647, or 0 where -1 stands",
                              port_text(input).chars, rank ? "" : "up to ", rank ? rank : MAX_RANK);
    if (input->is_fixed)
        return pc_error_raise("ValueError", "input %s is given two shapes", port_text(input).chars);
    PCDLTensor fixed = {.ndim = shape.rank, .shape = shape.dims};
    input->defies_file = !fits(input->declared.dims, input->declared.rank, &fixed);
    input->initial = input->declared = shape;
    input->is_fixed = true;
    return 0;
}
