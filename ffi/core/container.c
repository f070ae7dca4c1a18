/* Arrays and maps. They never change, so they hold no cycles, and their depth is capped, so any
 * code may walk them by recursion. */
#include "core.h"

static size_t item_count(const PCContainer *container) {
    return container->header.type == PC_MAP ? 2 * container->size : container->size;
}

static void clear_items(PCContainer *container, size_t count) {
    PCValue *items = (PCValue *)(container + 1);
    for (size_t i = 0; i < count; i++) pc_value_clear(&items[i]);
}

static void delete_container(PCObject *self, int flags) {
    clear_items((PCContainer *)self, item_count((PCContainer *)self));
    pc_object_free(self, flags);
}

static uint32_t deepest(const PCValue *items, size_t count) {
    uint32_t depth = 0;
    for (size_t i = 0; i < count; i++) {
        if (items[i].type != PC_ARRAY && items[i].type != PC_MAP) continue;
        const PCContainer *inner = (const PCContainer *)items[i].as_object;
        if (inner->depth > depth) depth = inner->depth;
    }
    return depth;
}

static int create(int32_t type, const PCValue *items, size_t size, uint32_t flags, PCObject **out) {
    if (size > PTRDIFF_MAX / (2 * sizeof *items)) return pc_error_no_memory();
    size_t count = type == PC_MAP ? 2 * size : size;
    uint32_t depth = deepest(items, count) + 1;
    if (depth > PC_MAX_DEPTH)
        return pc_error_raise("ValueError", "containers are nested more than %d deep",
                              PC_MAX_DEPTH);

    PCContainer *container =
        pc_object_allocate(sizeof *container + count * sizeof *items, type, delete_container);
    if (!container) return -1;
    PCValue *owned = (PCValue *)(container + 1);
    *container = (PCContainer){container->header, owned, size, flags, depth};
    for (size_t i = 0; i < count; i++) {
        if (pc_value_own(&items[i], &owned[i])) {
            clear_items(container, i);
            pc_object_free(&container->header, 0);
            return -1;
        }
    }
    *out = &container->header;
    return 0;
}

int pc_array_create(const PCValue *items, size_t size, uint32_t flags, PCObject **out) {
    return create(PC_ARRAY, items, size, flags, out);
}

int pc_map_create(const PCValue *pairs, size_t size, PCObject **out) {
    return create(PC_MAP, pairs, size, 0, out);
}
