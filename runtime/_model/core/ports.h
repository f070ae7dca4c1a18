/* A model's inputs and outputs: what they are, and whether an index, a name or a tensor fits. */
#ifndef PACKCALL_MODEL_PORTS_H
#define PACKCALL_MODEL_PORTS_H

#include "values.h"

enum { MAX_RANK = 32, DYNAMIC = -1 }; /* NumPy 1 has no more dimensions */
enum { MAX_OUTPUTS = 16384 };         /* Comparing layers makes an output of each inner tensor. */

/* A tensor of strings is held as uint8, with one more axis. Along it lie a string's size, as a
 * little-endian uint32, its bytes, and padding. _tensors.py packs and unpacks it. */
enum { STRING_HEADER = 4 };

typedef struct {
    int32_t rank;
    int64_t dims[MAX_RANK + 1]; /* with room for the last axis of strings */
} Shape;

typedef struct {
    const char *name;
    PCDataType dtype; /* with no bits if a tensor cannot hold it */
    bool is_string;
} TensorType;

typedef struct {
    const char *name;
    const char *alias; /* its name in the signature, or "" */
    int32_t id;        /* among the tensors of its subgraph */
    const TensorType *type;
    Shape stored;     /* what an engine starts from */
    Shape declared;   /* what fits: any size where it is DYNAMIC */
    Shape initial;    /* what it is described as, and prepared for: DYNAMIC where nothing says */
    bool is_fixed;    /* by the `shapes` option */
    bool defies_file; /* it is fixed to a shape that the file does not declare */
    double scale;
    int64_t zero_point;
} Port;

typedef struct {
    const char *role; /* "input" or "output" */
    Port *items;
    int32_t count;
} Ports;

/* The stored shape, less the 1 that a converter leaves for a dynamic size. A batch of 1 is kept. */
Shape initial_shape(const Port *port);

/* The shape of the tensor that holds a port's zeros, or empty strings, in `shape`. */
Shape held_shape(const Port *port, Shape shape);

/* The bytes in the tensor that holds a port's stored shape. It is a double, so it cannot overflow.
 */
double port_size(const Port *port);

/* Whether its scale is finite, and its zero point is a value of its type. */
bool port_has_sound_scale(const Port *port);

bool has_shape(const PCDLTensor *tensor, const int64_t *dims, int32_t rank);
bool is_known(const Shape *shape);
PCValue shape_value(const Shape *shape);

/* Reads a list of ints, each from `least` up. Returns whether the value is one; raises nothing. */
bool parse_shape(const PCValue *value, int64_t least, Shape *shape);

/* The position that an index, a name or an alias stands for, or -1 with an error. */
int32_t ports_find(const Ports *ports, const PCValue *key);

/* Raises a ModelError if a tensor cannot hold one of them. */
int ports_check_types(const Ports *ports, const char *model_name);

/* The tensor in `value`, if this input takes it. Otherwise NULL, with an error. */
const PCDLTensor *port_accept(const Port *input, const PCValue *value);

/* Makes `value` the one shape that the input takes, whatever the file says. */
int port_fix_shape(Port *input, const PCValue *value);

Text tensor_text(const PCDLTensor *tensor); /* float32 [1, 4] */
Text port_text(const Port *port);           /* 'x' (float32 [1, 4]) */
Text ports_text(const Ports *ports);        /* 0: 'x' (float32 [1, 4]), 1: ... */

/* The fields of a TensorInfo in Python, in order, for a port that has `shape`. */
PCValue port_value(const Port *port, const Shape *shape);

#endif
