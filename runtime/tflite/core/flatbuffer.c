#include "flatbuffer.h"

#include "values.h"

#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "FlatBuffers are little-endian");

enum { WORK_PER_BYTE = 16, MAX_SLOTS = 32 /* no table of the schema has more */ };

void fb_fail(Buffer *buffer, const char *fault) {
    if (!buffer->fault) buffer->fault = fault;
}

void fb_exceed(Buffer *buffer, const char *limit) {
    buffer->over_limit |= !buffer->fault;
    fb_fail(buffer, limit);
}

bool fb_check_range(Buffer *buffer, uint64_t start, uint64_t size) {
    if (start > buffer->bytes.size || size > buffer->bytes.size - start)
        fb_fail(buffer, "refers to data beyond its end");
    return !buffer->fault;
}

static void spend(Buffer *buffer, uint64_t work) {
    if ((buffer->work += work) / WORK_PER_BYTE > buffer->bytes.size)
        fb_fail(buffer, "refers to the same data too many times");
}

static uint64_t read_at(Buffer *buffer, uint64_t start, unsigned width) {
    uint64_t number = 0;
    spend(buffer, 1);
    if (fb_check_range(buffer, start, width)) memcpy(&number, buffer->bytes.data + start, width);
    return number;
}

static uint64_t follow(Buffer *buffer, uint64_t start) { return start + read_at(buffer, start, 4); }

static Table table_at(Buffer *buffer, uint64_t start) {
    uint64_t vtable = start - (uint64_t)(int32_t)read_at(buffer, start, 4);
    unsigned entries = (unsigned)read_at(buffer, vtable, 2) / 2;
    fb_check_range(buffer, vtable, 2 * entries);
    uint64_t size = read_at(buffer, vtable + 2, 2);
    fb_check_range(buffer, start, size);
    for (unsigned i = 2; i < entries && i < 2 + MAX_SLOTS && !buffer->fault; i++) {
        uint16_t offset; /* This also covers the fields that only the runtime reads. */
        memcpy(&offset, buffer->bytes.data + vtable + 2 * i, sizeof offset);
        if (offset) fb_check_range(buffer, start + offset, 1);
    }
    return (Table){buffer, start, vtable, entries > 2 ? entries - 2 : 0};
}

/* Where a field starts, or 0 if it is absent. */
static uint64_t field(Table table, unsigned slot) {
    uint64_t offset =
        slot < table.slots ? read_at(table.buffer, table.vtable + 4 + 2 * slot, 2) : 0;
    return offset ? table.start + offset : 0;
}

Table fb_root(Buffer *buffer) { return table_at(buffer, follow(buffer, 0)); }

uint64_t fb_number(Table table, unsigned slot, unsigned width) {
    uint64_t start = field(table, slot);
    return start ? read_at(table.buffer, start, width) : 0;
}

Table fb_table(Table table, unsigned slot) {
    uint64_t start = field(table, slot);
    if (!start) return (Table){.buffer = table.buffer};
    return table_at(table.buffer, follow(table.buffer, start));
}

Vector fb_vector(Table table, unsigned slot, unsigned width) {
    Vector vector = {.buffer = table.buffer, .width = width};
    uint64_t start = field(table, slot);
    if (!start) return vector;
    start = follow(table.buffer, start);
    uint64_t count = read_at(table.buffer, start, 4);
    if (!fb_check_range(table.buffer, start + 4, count * width)) return vector;
    return (Vector){table.buffer, start + 4, (uint32_t)count, width};
}

const char *fb_text(Table table, unsigned slot) {
    Vector vector = fb_vector(table, slot, 1);
    if (!vector.start) return "";
    const char *text = table.buffer->bytes.data + vector.start;
    spend(table.buffer, vector.count);
    if (read_at(table.buffer, vector.start + vector.count, 1) || table.buffer->fault ||
        !is_utf8((PCSpan){text, vector.count}))
        fb_fail(table.buffer, "has a name that is not text");
    return table.buffer->fault ? "" : text;
}

static uint64_t element(Vector vector, int64_t index) {
    if (index < 0 || index >= vector.count)
        fb_fail(vector.buffer, "refers to a tensor, operator or buffer that it does not have");
    return vector.start + (uint64_t)index * vector.width;
}

int64_t fb_int_at(Vector vector, int64_t index) {
    uint64_t bits = read_at(vector.buffer, element(vector, index), vector.width);
    return vector.width == 4 ? (int32_t)bits : (int64_t)bits;
}

float fb_float_at(Vector vector, int64_t index) {
    union {
        int32_t bits;
        float number;
    } value = {(int32_t)fb_int_at(vector, index)};
    return value.number;
}

Table fb_table_at(Vector vector, int64_t index) {
    return table_at(vector.buffer, follow(vector.buffer, element(vector, index)));
}
