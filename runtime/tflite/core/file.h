/* What a .tflite file says of itself, read without LiteRT. */
#ifndef PACKCALL_TFLITE_FILE_H
#define PACKCALL_TFLITE_FILE_H

#include "format.h"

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

/* The `details` of a File. */
struct Details {
    const char *description;
    const char **metadata;
    Operator *operators;
    uint32_t metadata_count, operator_count;
    uint32_t greatest_rank;
    bool variable_tensors;
    bool draws_random_numbers;
    Sizing sizing;
};

/* These are members of the Format. */
int tflite_check_header(PCSpan header, const char *name);
int tflite_read(const char *name, File *file);
void tflite_close(Details *details);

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
