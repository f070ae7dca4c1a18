/* Strings and bytes: in the value when they fit, and otherwise in one allocation. */
#include <string.h>

#include "core.h"

static int create(int32_t small_type, int32_t type, const void *data, size_t size, PCValue *out) {
    if (size < sizeof out->as_small) {
        PCValue small = {.type = small_type, .small_size = (uint32_t)size};
        if (size) memcpy(small.as_small, data, size);
        *out = small;
        return 0;
    }
    if (size > PTRDIFF_MAX) return pc_error_no_memory();
    PCString *string = pc_object_allocate(sizeof *string + size + 1, type, pc_object_free);
    if (!string) return -1;
    char *contents = memcpy(string + 1, data, size);
    contents[size] = '\0';
    string->span = (PCSpan){contents, size};
    *out = pc_object(&string->header);
    return 0;
}

int pc_str_create(const char *data, size_t size, PCValue *out) {
    return create(PC_SMALL_STR, PC_STR, data, size, out);
}

int pc_bytes_create(const void *data, size_t size, PCValue *out) {
    return create(PC_SMALL_BYTES, PC_BYTES, data, size, out);
}

PCSpan pc_value_span(const PCValue *value) {
    switch (value->type) {
    case PC_SMALL_STR:
    case PC_SMALL_BYTES: return (PCSpan){value->as_small, value->small_size};
    case PC_STR:
    case PC_BYTES: return ((const PCString *)value->as_object)->span;
    case PC_C_STR: return (PCSpan){value->as_pointer, strlen(value->as_pointer)};
    case PC_BYTES_VIEW: return *(const PCSpan *)value->as_pointer;
    default: return (PCSpan){NULL, 0};
    }
}
