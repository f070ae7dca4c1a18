/* What a .tflite file says of itself, read without LiteRT. */
#ifndef PACKCALL_TFLITE_FILE_H
#define PACKCALL_TFLITE_FILE_H

#include "ports.h"

/* A way into the model. A file that names none has one, for its first subgraph. */
typedef struct {
    const char *key; /* NULL if the file names none */
    int32_t index, subgraph;
    Ports inputs, outputs;
    bool is_one_to_one; /* it gives each of those one name of its own, or has no key */
    PCValue variables;  /* a tuple of the ids of its subgraph's variable tensors */
} Signature;

enum { CUSTOM_OP = 32 };

typedef struct {
    int32_t code;            /* a BuiltinOperator of the schema */
    const char *custom_name; /* NULL unless the code is CUSTOM_OP */
    int64_t uses;
} Operator;

/* When every tensor has its shape, for inputs of given shapes. */
typedef enum {
    SIZED_BEFORE_RUN,
    SIZED_BY_FIRST_RUN, /* the graph computes shapes from other shapes, as Keras's Flatten does */
    SIZED_BY_EACH_RUN,  /* or from values; or the runtime keeps an output in memory of its own */
} Sizing;

typedef struct {
    PCObject *bytes; /* which every string here points into */
    PCSpan span;
    const char *description;
    const char **metadata;
    Operator *operators;
    Signature *signatures;
    uint32_t metadata_count, operator_count, signature_count;
    uint32_t greatest_rank;
    bool variable_tensors;
    bool draws_random_numbers;
    bool stateful; /* a run may depend on the runs before it */
    Sizing sizing;
} File;

/* Checks a model from end to end, and raises a ModelError that calls it `name` if it is not whole.
 * Either way, the file is to be closed. */
int file_read(const PCValue *bytes, const char *name, File *file);
void file_close(File *file);

/* The signature called `key`, or the default one for NULL. NULL, with an error, if there is none.
 */
Signature *file_signature(const File *file, const char *key);

/* The custom op that the Edge TPU compiler leaves in place of what it mapped. */
#define EDGE_TPU_OP "edgetpu-custom-op"

/* Which inputs of a built-in operator decide the shape of its output, as a bit for each. Unless
 * those are constants, the shape is known only once the operator runs. */
enum { ALWAYS_SHAPED_BY_RUN = -1 };
int shape_operands(int32_t code);

bool is_random(int32_t code);

/* Whether an operator always gives the same outputs for the same inputs. */
bool is_pure(int32_t code);

#endif
