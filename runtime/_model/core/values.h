/* Nested values and the text of messages, each built in one expression. */
#ifndef PACKCALL_MODEL_VALUES_H
#define PACKCALL_MODEL_VALUES_H

#include <packcall/packcall.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

/* Zeroed memory, or NULL with an error raised. */
void *allocate(size_t count, size_t size);

/* A container takes over its items. If one cannot be made, FAILED stands in for it and for every
 * container around it, until `deliver` turns that into a status. */
#define FAILED ((PCValue){.type = -1})

#define TUPLE(...) collect(PC_ARRAY, (PCValue[]){__VA_ARGS__}, COUNT(((PCValue[]){__VA_ARGS__})))
#define RECORD(...) collect(PC_MAP, (PCValue[]){__VA_ARGS__}, COUNT(((PCValue[]){__VA_ARGS__})))
#define FIELD(name, value) str(name), value

PCValue collect(int32_t type, PCValue *items, size_t count);

/* Leaves an owned value in `out`, so it copies the text of a `str`. */
int deliver(PCValue value, PCValue *out);

/* A tuple of as many items as are appended. It starts as {0}. */
typedef struct {
    PCValue *items;
    size_t count;
    bool failed;
} List;

void append(List *list, PCValue item);
PCValue finish(List *list);

/* The same as a map, for a list of keys that are each followed by their value. */
PCValue finish_map(List *pairs);

/* The number of `name` in such a list, which starts at 0. It is NULL if the list has failed, and is
 * valid until the list grows. The name is borrowed until the list is finished. */
int64_t *number_for(List *pairs, const char *name);

/* Adds to that number. */
void tally(List *pairs, const char *name, int64_t count);

/* Borrows `text`, which a container copies. NULL gives None. */
static inline PCValue str(const char *text) {
    return (PCValue){.type = text ? PC_C_STR : PC_NONE, .as_pointer = (void *)text};
}

/* A new reference, for a container to take over. */
static inline PCValue shared(void *object) { return pc_object(pc_retain(object)); }

static inline const PCContainer *container(const PCValue *value) {
    return (const PCContainer *)value->as_object;
}

/* The text of a str argument. NULL, with an error that calls it `what`, for another type or for
 * text that a NUL would cut short. */
const char *text_argument(const char *what, const PCValue *value);

/* Part of a message, passed by value. What does not fit is left off. */
typedef struct {
    char chars[1024];
} Text;

void write_text(Text *text, const char *format, ...) __attribute__((format(printf, 2, 3)));

bool is_utf8(PCSpan span);

/* By a clock that only goes forward. */
double now_ms(void);

#endif
