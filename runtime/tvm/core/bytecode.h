/* A Relax executable, which file.c finds in a library and bytecode.c follows. */
#ifndef PACKCALL_TVM_BYTECODE_H
#define PACKCALL_TVM_BYTECODE_H

#include "file.h"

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

/* ---- In file.c. Once the reader has a fault, these give zeros and empty text. ---------------- */

void fail(Reader *reader, const char *fault);
const char *take_text(Reader *reader, PCSpan *from);
int64_t int_at(Reader *reader, PCSpan array, int64_t index);

/* Zeroed room for `*count` items, each of which takes a byte of `within` at least. */
void *room_for(Reader *reader, size_t *count, size_t within, size_t size);

/* ---- In bytecode.c --------------------------------------------------------------------------- */

Value *new_value(Reader *reader, int kind);
void set_rank(Value *value, int64_t rank);
void set_size(Value *value, int32_t axis, int64_t size);

/* Fills in the file's signatures, and the reader's list of kernels. */
void read_signatures(Reader *reader);

/* The floating-point type of most of the tensors that the model holds or makes. */
const char *precision_of(const Reader *reader);

#endif
