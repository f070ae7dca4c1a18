#include "values.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

void *allocate(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory) pc_error_raise("MemoryError", "out of memory");
    return memory;
}

PCValue collect(int32_t type, PCValue *items, size_t count) {
    PCObject *object = NULL;
    bool failed = false;
    for (size_t i = 0; i < count; i++) failed |= items[i].type == FAILED.type;
    failed = failed || (type == PC_MAP ? pc_map_create(items, count / 2, &object)
                                       : pc_array_create(items, count, PC_ARRAY_TUPLE, &object));
    for (size_t i = 0; i < count; i++) pc_value_clear(&items[i]);
    return failed ? FAILED : pc_object(object);
}

int deliver(PCValue value, PCValue *out) {
    if (value.type == FAILED.type) return -1;
    if (value.type == PC_C_STR) return pc_value_own(&value, out);
    *out = value;
    return 0;
}

void append(List *list, PCValue item) {
    enum { FIRST_CAPACITY = 16 };
    size_t count = list->count;
    bool full = count == 0 || (count >= FIRST_CAPACITY && (count & (count - 1)) == 0);
    if (full) {
        PCValue *items = realloc(list->items, (count ? 2 * count : FIRST_CAPACITY) * sizeof item);
        if (!items) {
            pc_value_clear(&item);
            list->failed = pc_error_raise("MemoryError", "out of memory");
            return;
        }
        list->items = items;
    }
    list->items[list->count++] = item;
}

static PCValue finish_as(int32_t type, List *list) {
    PCValue whole = collect(type, list->items, list->count);
    free(list->items);
    if (list->failed) pc_value_clear(&whole);
    return list->failed ? FAILED : whole;
}

PCValue finish(List *list) { return finish_as(PC_ARRAY, list); }
PCValue finish_map(List *pairs) { return finish_as(PC_MAP, pairs); }

const char *text_argument(const char *what, const PCValue *value) {
    PCSpan text = pc_value_span(value);
    if (!pc_is_str(value))
        pc_error_raise("TypeError", "%s must be a str, not %s", what, pc_type_name(value->type));
    else if (strlen(text.data) != text.size)
        pc_error_raise("ValueError", "%s cannot hold a NUL", what);
    else return text.data;
    return NULL;
}

void write_text(Text *text, const char *format, ...) {
    size_t used = strlen(text->chars), room = sizeof text->chars - used;
    va_list arguments;
    va_start(arguments, format);
    int wanted = vsnprintf(text->chars + used, room, format, arguments);
    va_end(arguments);
    if ((size_t)wanted < room) return;
    char *cut = text->chars + sizeof text->chars - sizeof "...";
    while ((*cut & 0xC0) == 0x80 && cut > text->chars) cut--; /* not within a character */
    memset(cut, '.', (size_t)(text->chars + sizeof text->chars - 1 - cut));
}

bool is_utf8(PCSpan span) {
    const unsigned char *text = (const unsigned char *)span.data;
    static const uint32_t least[] = {0, 0x80, 0x800, 0x10000};
    for (size_t at = 0; at < span.size;) {
        uint32_t point = text[at++];
        if (point < 0x80) continue;
        if (point < 0xC0 || point >= 0xF8) return false;
        int more = point >= 0xF0 ? 3 : point >= 0xE0 ? 2 : 1;
        point &= 0x3F >> more;
        for (int i = 0; i < more; i++) {
            if (at == span.size || text[at] >> 6 != 2) return false;
            point = point << 6 | (text[at++] & 0x3F);
        }
        bool is_surrogate = point >> 11 == 0xD800 >> 11;
        if (point < least[more] || point > 0x10FFFF || is_surrogate) return false;
    }
    return true;
}

double now_ms(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec * 1e3 + (double)time.tv_nsec * 1e-6;
}

int64_t *number_for(List *pairs, const char *name) {
    for (size_t i = 0; i < pairs->count && !pairs->failed; i += 2)
        if (!strcmp(pairs->items[i].as_pointer, name)) return &pairs->items[i + 1].as_int;
    append(pairs, str(name));
    append(pairs, pc_int(0));
    return pairs->failed ? NULL : &pairs->items[pairs->count - 1].as_int;
}

void tally(List *pairs, const char *name, int64_t count) {
    int64_t *number = number_for(pairs, name);
    if (number) *number += count;
}
