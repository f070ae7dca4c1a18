/* Preparing a kernel's arguments for a timing: filling them, and taking them out of the caches. */
#include <string.h>

#include "core.h"

/* The bit patterns from `first` up to, but not including, `end`. */
typedef struct {
    uint64_t first, end;
} Range;

/* Floats are from 1 to 10, as in TVM, so that none is slow to compute with. A wide integer is often
 * an index or a divisor, and 1 is safe as both. */
static Range range_of(int kind, int bits) {
    if (kind == PC_KIND_BOOL) return (Range){0, 2};
    if (kind == PC_KIND_INT || kind == PC_KIND_UINT) return (Range){1, bits == 8 ? 10 : 2};
    if (kind == PC_KIND_BFLOAT) return (Range){0x3f80, 0x4120};
    if (bits == 16) return (Range){0x3c00, 0x4900};
    if (bits == 32) return (Range){0x3f800000, 0x41200000};
    return (Range){0x3ff0000000000000, 0x4024000000000000};
}

int pc_fill_for_timing(const PCTensor *tensor) {
    const PCDLTensor *dl = &tensor->dl;
    size_t parts = dl->dtype.kind == PC_KIND_COMPLEX ? 2 : 1, width = dl->dtype.bits / 8 / parts;
    if (dl->device.kind != PC_CPU || tensor->flags & PC_TENSOR_READ_ONLY ||
        !pc_tensor_is_contiguous(dl) || !width || width > sizeof(uint64_t))
        return pc_error_raise("ValueError",
                              "only a contiguous, writable tensor on the CPU can be filled");
    Range range = range_of(dl->dtype.kind, 8 * (int)width);
    size_t count = (size_t)pc_tensor_size(dl) * dl->dtype.lanes * parts;
    uint64_t state = 0;
    for (size_t i = 0; i < count; i++) {
        state = state * 6364136223846793005u + 1442695040888963407u; /* Knuth's generator */
        uint64_t value = range.first + (state >> 8) % (range.end - range.first);
        memcpy((char *)dl->data + i * width, &value, width); /* every board is little-endian */
    }
    return 0;
}

#if defined(__x86_64__) || defined(__aarch64__)
#ifdef __x86_64__
#define FLUSH_LINE "clflush (%0)"
#define WAIT_FOR_FLUSHES "mfence"
#else
#define FLUSH_LINE "dc civac, %0"
#define WAIT_FOR_FLUSHES "dsb ish"
#endif

enum { LINE = 64 }; /* some processors have longer lines, which are then flushed twice */

static void flush_tensor(const PCDLTensor *tensor) {
    int64_t item_size = tensor->dtype.bits / 8 * tensor->dtype.lanes;
    uintptr_t start = (uintptr_t)tensor->data, end = start + (uintptr_t)item_size;
    for (int32_t i = 0; i < tensor->ndim; i++) {
        int64_t reach = (tensor->shape[i] - 1) * tensor->strides[i] * item_size;
        if (reach < 0) start -= (uintptr_t)-reach;
        else end += (uintptr_t)reach;
    }
    for (uintptr_t line = start / LINE * LINE; line < end; line += LINE)
        __asm__ volatile(FLUSH_LINE : : "r"(line) : "memory");
}

void pc_flush_from_caches(const PCValue *values, int32_t count) {
    for (int32_t i = 0; i < count; i++) {
        if (values[i].type != PC_TENSOR) continue;
        const PCDLTensor *tensor = pc_value_tensor(&values[i]);
        if (tensor->device.kind == PC_CPU && pc_tensor_size(tensor)) flush_tensor(tensor);
    }
    __asm__ volatile(WAIT_FOR_FLUSHES : : : "memory");
}
#else
/* 32-bit ARM lets no program flush a line, so its caches are filled with other memory. */
void pc_flush_from_caches(const PCValue *values, int32_t count) {
    (void)values, (void)count;
    static volatile uint64_t other[(4 << 20) / sizeof(uint64_t)];
    for (size_t i = 0; i < sizeof other / sizeof *other; i++) other[i]++;
}
#endif
