/* The global functions, in an array sorted by name.
 *
 * Nothing that could run a destructor happens under the lock, which includes raising an error. So
 * the lock is never held while waiting for the GIL, and fork can always take it. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "core.h"

typedef struct {
    char *name;
    PCObject *function;
    const char *library; /* whose initialiser registered it, or NULL */
} Entry;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static Entry *entries;
static size_t size;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

__attribute__((constructor)) static void hold_across_fork(void) {
    pthread_atfork(lock, unlock, unlock);
}

/* Returns whether `name` is present, and sets `*index` to where it is or belongs. */
static bool find(const char *name, size_t *index) {
    size_t low = 0, high = size;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (strcmp(entries[middle].name, name) < 0) low = middle + 1;
        else high = middle;
    }
    *index = low;
    return low < size && strcmp(entries[low].name, name) == 0;
}

static bool insert(size_t index, const char *name, PCObject *function) {
    Entry *grown = realloc(entries, (size + 1) * sizeof *entries);
    if (!grown) return false;
    entries = grown;
    char *copy = strdup(name);
    if (!copy) return false;
    memmove(entries + index + 1, entries + index, (size++ - index) * sizeof *entries);
    entries[index] = (Entry){copy, pc_retain(function), pc_library_being_loaded()};
    return true;
}

static bool is_from_an_earlier_build(const Entry *entry) {
    const char *library = pc_library_being_loaded();
    return library && entry->library && library != entry->library &&
           !strcmp(library, entry->library);
}

int pc_global_set(const char *name, PCObject *function, bool replace) {
    if (!function || function->type != PC_FUNCTION)
        return pc_error_raise("TypeError", "the global \"%s\" must be a function, not %s", name,
                              pc_type_name(pc_object(function).type));
    size_t index;
    PCObject *replaced = NULL;
    lock();
    bool taken = find(name, &index);
    replace = replace || (taken && is_from_an_earlier_build(&entries[index]));
    bool stored = taken ? replace : insert(index, name, function);
    if (taken && replace) {
        replaced = entries[index].function;
        entries[index].function = pc_retain(function);
        entries[index].library = pc_library_being_loaded();
    }
    unlock();
    pc_release(replaced);
    if (stored) return 0;
    if (!taken) return pc_error_no_memory();
    return pc_error_raise("ValueError",
                          "the global function \"%s\" is already registered; choose another name, "
                          "or ask to override it",
                          name);
}

PCObject *pc_global_get(const char *name) {
    size_t index;
    lock();
    PCObject *function = find(name, &index) ? pc_retain(entries[index].function) : NULL;
    unlock();
    return function;
}

bool pc_global_remove(const char *name) {
    size_t index;
    Entry removed = {0};
    lock();
    bool found = find(name, &index);
    if (found) {
        removed = entries[index];
        memmove(entries + index, entries + index + 1, (--size - index) * sizeof *entries);
    }
    unlock();
    free(removed.name);
    pc_release(removed.function);
    return found;
}

/* Views of all the names, followed by the text that they point at, in one allocation. */
static PCValue *snapshot(void) {
    size_t text_size = 1;
    for (size_t i = 0; i < size; i++) text_size += strlen(entries[i].name) + 1;
    PCValue *names = malloc(size * sizeof *names + text_size);
    if (!names) return NULL;
    char *text = (char *)(names + size);
    for (size_t i = 0; i < size; i++) {
        names[i] = (PCValue){.type = PC_C_STR, .as_pointer = text};
        text = stpcpy(text, entries[i].name) + 1;
    }
    return names;
}

int pc_global_names(PCObject **out) {
    lock();
    size_t count = size;
    PCValue *names = snapshot();
    unlock();
    if (!names) return pc_error_no_memory();
    int status = pc_array_create(names, count, 0, out);
    free(names);
    return status;
}
