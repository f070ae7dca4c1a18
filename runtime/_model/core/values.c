#include "values.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

PCValue finish(List *list) {
    PCValue tuple = collect(PC_ARRAY, list->items, list->count);
    free(list->items);
    if (list->failed) pc_value_clear(&tuple);
    return list->failed ? FAILED : tuple;
}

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
