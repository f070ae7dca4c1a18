/* Tensors. One allocation holds the object, its shape and strides and, when it owns them, its
 * elements. Every PCTensor has strides, and a size in bytes that fits in an int64_t. */
#include <inttypes.h>
#include <string.h>

#include "core.h"

typedef struct {
    PCTensor tensor;
    void *context;
    PCDestructor destructor;
    int64_t extents[]; /* the shape, then the strides */
} Storage;

static int64_t element_size(PCDataType dtype) { return (dtype.bits * dtype.lanes + 7) / 8; }

static void delete_wrapper(PCObject *self, int flags) {
    Storage *storage = (Storage *)self;
    storage->destructor(storage->context);
    pc_object_free(self, flags);
}

/* The size in bytes of a row-major tensor, or -1 with an error raised. */
static int64_t checked_size(const int64_t *shape, int32_t ndim, PCDataType dtype) {
    if (ndim < 0 || ndim > PC_MAX_DIMENSIONS)
        return pc_error_raise("ValueError", "a tensor has 0 to %d dimensions, not %d",
                              PC_MAX_DIMENSIONS, ndim);
    if (element_size(dtype) == 0)
        return pc_error_raise("ValueError", "a tensor's dtype has no bits");
    int64_t size = element_size(dtype);
    bool empty = false;
    for (int32_t i = 0; i < ndim; i++) {
        if (shape[i] < 0)
            return pc_error_raise("ValueError", "dimension %d of a tensor is negative: %" PRId64, i,
                                  shape[i]);
        if (shape[i] == 0) empty = true;
        else if (__builtin_mul_overflow(size, shape[i], &size))
            return pc_error_raise("ValueError", "a tensor of that shape is too large to address");
    }
    return empty ? 0 : size;
}

/* A tensor like `view`, followed by `extra` spare bytes. */
static Storage *allocate(const PCDLTensor *view, size_t extra, PCDeleter deleter) {
    size_t ndim = (size_t)view->ndim;
    Storage *storage = pc_object_allocate(sizeof *storage + 2 * ndim * sizeof(int64_t) + extra,
                                          PC_TENSOR, deleter);
    if (!storage) return NULL;
    PCDLTensor *dl = &storage->tensor.dl;
    *dl = *view;
    dl->shape = storage->extents;
    dl->strides = storage->extents + ndim;
    bool row_major = pc_tensor_is_contiguous(view);
    int64_t stride = 1;
    for (size_t i = ndim; i-- > 0;) {
        dl->shape[i] = view->shape[i];
        dl->strides[i] = row_major ? stride : view->strides[i];
        stride *= view->shape[i];
    }
    storage->tensor.flags = 0;
    return storage;
}

int pc_tensor_create(const int64_t *shape, int32_t ndim, PCDataType dtype, PCTensor **out) {
    int64_t size = checked_size(shape, ndim, dtype);
    if (size < 0) return -1;
    if ((uint64_t)size > PTRDIFF_MAX / 2) return pc_error_no_memory();
    PCDLTensor view = {
        .device = {PC_CPU, 0}, .ndim = ndim, .dtype = dtype, .shape = (int64_t *)shape};
    Storage *storage = allocate(&view, (size_t)size + PC_TENSOR_ALIGNMENT, pc_object_free);
    if (!storage) return -1;
    char *spare = (char *)(storage->extents + 2 * ndim);
    storage->tensor.dl.data = spare + -(uintptr_t)spare % PC_TENSOR_ALIGNMENT;
    *out = &storage->tensor;
    return 0;
}

int pc_tensor_wrap(const PCDLTensor *view, uint32_t flags, void *context, PCDestructor destructor,
                   PCTensor **out) {
    Storage *storage = NULL;
    if (checked_size(view->shape, view->ndim, view->dtype) >= 0)
        storage = allocate(view, 0, destructor ? delete_wrapper : pc_object_free);
    if (!storage) {
        PCError *error = pc_error_take();
        if (destructor) destructor(context);
        return pc_error_restore(error);
    }
    if (view->device.kind == PC_CPU && view->byte_offset) {
        storage->tensor.dl.data = (char *)view->data + view->byte_offset;
        storage->tensor.dl.byte_offset = 0;
    }
    storage->tensor.flags = flags;
    storage->context = context;
    storage->destructor = destructor;
    *out = &storage->tensor;
    return 0;
}

int64_t pc_tensor_size(const PCDLTensor *tensor) {
    int64_t size = 1;
    for (int32_t i = 0; i < tensor->ndim; i++) size *= tensor->shape[i];
    return size;
}

bool pc_tensor_is_contiguous(const PCDLTensor *tensor) {
    if (!tensor->strides) return true;
    bool in_order = true;
    int64_t stride = 1;
    for (int32_t i = tensor->ndim; i-- > 0;) {
        if (tensor->shape[i] != 1 && tensor->strides[i] != stride) in_order = false;
        stride *= tensor->shape[i];
    }
    return in_order || stride == 0;
}

static int64_t byte_stride(const PCDLTensor *tensor, int32_t axis) {
    int64_t stride = element_size(tensor->dtype);
    if (tensor->strides) return stride * tensor->strides[axis];
    for (int32_t i = axis + 1; i < tensor->ndim; i++) stride *= tensor->shape[i];
    return stride;
}

static void copy_strided(const PCDLTensor *from, const char *source, const PCDLTensor *to,
                         char *target, int32_t axis) {
    if (axis == from->ndim) {
        memcpy(target, source, (size_t)element_size(from->dtype));
        return;
    }
    int64_t source_step = byte_stride(from, axis), target_step = byte_stride(to, axis);
    for (int64_t i = 0; i < from->shape[axis]; i++)
        copy_strided(from, source + i * source_step, to, target + i * target_step, axis + 1);
}

int pc_tensor_copy(const PCDLTensor *from, const PCDLTensor *to) {
    if (from->device.kind != PC_CPU || to->device.kind != PC_CPU)
        return pc_error_raise("ValueError", "only tensors on the CPU can be copied");
    if (memcmp(&from->dtype, &to->dtype, sizeof to->dtype))
        return pc_error_raise("TypeError", "cannot copy a %s tensor into a %s one",
                              pc_data_type_name(from->dtype), pc_data_type_name(to->dtype));
    bool same_shape = from->ndim == to->ndim;
    for (int32_t i = 0; same_shape && i < from->ndim; i++)
        same_shape = from->shape[i] == to->shape[i];
    if (!same_shape)
        return pc_error_raise("ValueError", "cannot copy between tensors of different shapes");

    int64_t size = pc_tensor_size(from) * element_size(from->dtype);
    if (size == 0) return 0;
    const char *source = (const char *)from->data + from->byte_offset;
    char *target = (char *)to->data + to->byte_offset;
    if (pc_tensor_is_contiguous(from) && pc_tensor_is_contiguous(to))
        memcpy(target, source, (size_t)size);
    else copy_strided(from, source, to, target, 0);
    return 0;
}

const char *pc_data_type_name(PCDataType dtype) {
    static const char *const names[][5] = {
        [PC_KIND_INT] = {"int8", "int16", "int32", "int64"},
        [PC_KIND_UINT] = {"uint8", "uint16", "uint32", "uint64"},
        [PC_KIND_FLOAT] = {NULL, "float16", "float32", "float64"},
        [PC_KIND_BFLOAT] = {NULL, "bfloat16"},
        [PC_KIND_COMPLEX] = {NULL, NULL, NULL, "complex64", "complex128"},
        [PC_KIND_BOOL] = {"bool"},
    };
    if (dtype.lanes == 1 && dtype.kind <= PC_KIND_BOOL) {
        for (int i = 0; i < 5; i++)
            if (dtype.bits == 8 << i && names[dtype.kind][i]) return names[dtype.kind][i];
    }
    return "unknown";
}
