/* A FlatBuffers reader for bytes that may be anything.
 *
 * No read leaves the buffer. The first that would is recorded in `fault`, and from then on numbers
 * are zero and vectors empty, so a caller checks once, at the end. Offsets can be shared, so a
 * small buffer can describe a huge tree: the work done on one is capped in proportion to its size.
 *
 * A field is known by its slot, which is its place in the schema's table. A union takes two. A
 * field that is absent reads as zero or as empty. */
#ifndef PACKCALL_TFLITE_FLATBUFFER_H
#define PACKCALL_TFLITE_FLATBUFFER_H

#include <packcall/packcall.h>

typedef struct {
    PCSpan bytes;
    uint64_t work;
    const char *fault; /* completes "the file ..." */
    bool over_limit;   /* the fault is a limit of packcall's, and the file may be whole */
} Buffer;

typedef struct {
    Buffer *buffer;
    uint64_t start, vtable;
    unsigned slots;
} Table;

typedef struct {
    Buffer *buffer;
    uint64_t start;
    uint32_t count, width;
} Vector;

void fb_fail(Buffer *buffer, const char *fault);
void fb_exceed(Buffer *buffer, const char *limit);
bool fb_check_range(Buffer *buffer, uint64_t start, uint64_t size);

Table fb_root(Buffer *buffer);
uint64_t fb_number(Table table, unsigned slot, unsigned width);
Table fb_table(Table table, unsigned slot);
Vector fb_vector(Table table, unsigned slot, unsigned width);
const char *fb_text(Table table, unsigned slot); /* UTF-8, borrowed from the buffer */

/* An index beyond the vector is a fault. */
int64_t fb_int_at(Vector vector, int64_t index);
float fb_float_at(Vector vector, int64_t index);
Table fb_table_at(Vector vector, int64_t index);

static inline Vector fb_tables(Table table, unsigned slot) { return fb_vector(table, slot, 4); }

#endif
