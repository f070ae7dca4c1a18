/* The whole C interface of packcall: one calling convention, and the values that cross it.
 *
 * Unless a function says otherwise:
 *   - it may be called from any thread;
 *   - it borrows its pointer and value arguments, and retains what it needs to keep;
 *   - the caller owns what it writes to `out`, and must release that;
 *   - if it returns int, 0 is success and -1 is failure: `out` then holds nothing to release, and
 *     the cause waits in this thread's error slot for pc_error_take;
 *   - it runs no callback. Those that may release an object can run its destructor, and say so.
 *
 * Values, object headers and the call signature have the layout of tvm-ffi, and PCDLTensor that of
 * DLPack's DLTensor. Objects are made only by this library; read their fields, never write them. */
#ifndef PACKCALL_PACKCALL_H
#define PACKCALL_PACKCALL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define PC_DETAIL_C_LINKAGE extern "C"
extern "C" {
#else
#define PC_DETAIL_C_LINKAGE
#endif

#define PC_API __attribute__((visibility("default")))

/* ---- Values ---------------------------------------------------------------------------------- */

enum {
    PC_NONE = 0,
    PC_INT = 1,
    PC_BOOL = 2, /* as_int is 0 or 1 */
    PC_FLOAT = 3,
    PC_POINTER = 4,
    PC_DATA_TYPE = 5,
    PC_DEVICE = 6,
    /* Views of the caller's memory: good as arguments, never as results. */
    PC_TENSOR_VIEW = 7, /* as_pointer is a const PCDLTensor * */
    PC_C_STR = 8,       /* as_pointer is NUL-terminated UTF-8 */
    PC_BYTES_VIEW = 9,  /* as_pointer is a const PCSpan * */
    /* Up to 7 bytes, held in the value. */
    PC_SMALL_STR = 11,
    PC_SMALL_BYTES = 12,
    /* From here on, as_object is a counted reference. */
    PC_FIRST_OBJECT = 64,
    PC_STR = 65,
    PC_BYTES = 66,
    PC_ERROR = 67,
    PC_FUNCTION = 68,
    PC_TENSOR = 70,
    PC_ARRAY = 71,
    PC_MAP = 72,
    PC_MODULE = 73,
    PC_OPAQUE = 74 /* a Python object, which native code can only hold and pass on */
};

enum {
    PC_KIND_INT,
    PC_KIND_UINT,
    PC_KIND_FLOAT,
    PC_KIND_BFLOAT = 4,
    PC_KIND_COMPLEX,
    PC_KIND_BOOL
};
typedef struct PCDataType {
    uint8_t kind, bits;
    uint16_t lanes;
} PCDataType;

enum { PC_CPU = 1 }; /* the other kinds are DLPack's */
typedef struct PCDevice {
    int32_t kind, index;
} PCDevice;

typedef struct PCSpan {
    const char *data;
    size_t size;
} PCSpan;

typedef struct PCObject {
    uint64_t count;
    int32_t type;
    uint32_t reserved;
    void (*deleter)(struct PCObject *self, int flags);
} PCObject;

/* All zeroes is None. */
typedef struct PCValue {
    int32_t type;
    uint32_t small_size;
    union {
        int64_t as_int;
        double as_float;
        void *as_pointer;
        PCDataType as_data_type;
        PCDevice as_device;
        char as_small[8];
        PCObject *as_object;
    };
} PCValue;

/* Frees the context of a function or the memory of a tensor, on whichever thread lets go last. */
typedef void (*PCDestructor)(void *context);

/* Adds a reference, which the caller owns, and returns `object`. NULL is ignored. */
PC_API PCObject *pc_retain(PCObject *object);

/* Gives up a reference; the last one runs the destructor. NULL is ignored. */
PC_API void pc_release(PCObject *object);

/* Makes a value that may outlive the call in which `value` was an argument. Objects are shared.
 * Views are copied, and the copy of a tensor is read-only, as a write to it would be lost. */
PC_API int pc_value_own(const PCValue *value, PCValue *out);

/* Releases an owned value and leaves None in its place. Can run a destructor. */
PC_API void pc_value_clear(PCValue *value);

/* The name of a value's type as a Python user knows it: "int", "str", "tensor". Static. */
PC_API const char *pc_type_name(int32_t type);

static inline PCValue pc_int(int64_t number) {
    PCValue value = {PC_INT, 0, {number}};
    return value;
}

static inline PCValue pc_bool(bool truth) {
    PCValue value = {PC_BOOL, 0, {truth}};
    return value;
}

static inline PCValue pc_float(double number) {
    PCValue value = {PC_FLOAT, 0, {0}};
    value.as_float = number;
    return value;
}

/* Takes no reference: the value is owned or borrowed as `object` was. NULL gives None. */
static inline PCValue pc_object(PCObject *object) {
    PCValue value = {object ? object->type : (int32_t)PC_NONE, 0, {0}};
    value.as_object = object;
    return value;
}

/* ---- Strings and bytes ----------------------------------------------------------------------- */

/* Copy `size` bytes, NULs included. A string is UTF-8. */
PC_API int pc_str_create(const char *data, size_t size, PCValue *out);
PC_API int pc_bytes_create(const void *data, size_t size, PCValue *out);

static inline bool pc_is_str(const PCValue *value) {
    return value->type == PC_STR || value->type == PC_SMALL_STR || value->type == PC_C_STR;
}

static inline bool pc_is_bytes(const PCValue *value) {
    return value->type == PC_BYTES || value->type == PC_SMALL_BYTES || value->type == PC_BYTES_VIEW;
}

/* The contents of a string or of bytes, borrowed from `*value` itself; {NULL, 0} for other types.
 * A NUL follows them, except in a PC_BYTES_VIEW. */
PC_API PCSpan pc_value_span(const PCValue *value);

/* ---- Errors ---------------------------------------------------------------------------------- */

typedef struct PCError {
    PCObject header;
    const char *kind; /* the Python exception that it becomes: "ValueError", "ModelError" */
    const char *message;
    PCObject *cause; /* the Python exception that it was, or NULL */
} PCError;

/* Puts an error in this thread's slot and returns -1. An error already there is released, after
 * the message is formatted. */
PC_API int pc_error_raise(const char *kind, const char *format, ...)
    __attribute__((format(printf, 2, 3), cold));

/* Empties this thread's slot; the caller owns the error. Call it after a failure. Never NULL: if
 * the function that failed raised nothing, the error says so. */
PC_API PCError *pc_error_take(void);

/* Puts `error` in this thread's slot, taking over the caller's reference, and returns -1. This is
 * how an error moves between threads. An error already there is released. */
PC_API int pc_error_restore(PCError *error);

/* ---- Functions ------------------------------------------------------------------------------- */

/* A packed function borrows `args`. `*result` starts as None, and the caller owns what is left
 * there on success. On failure the function raises an error, leaves None, and returns -1. */
typedef int (*PCPackedCall)(void *context, const PCValue *args, int32_t count, PCValue *result);

/* A leaf promises to return promptly, without waiting for another thread or calling a function
 * that it was not passed. Python may then keep the GIL while it runs. */
enum { PC_FUNCTION_LEAF = 1 };

/* Begin the definition of a function that pc_module_load finds in a shared library:
 *     PC_EXPORT(add)(void *context, const PCValue *args, int32_t count, PCValue *result) {...} */
#define PC_EXPORT(name) PC_DETAIL_C_LINKAGE PC_API int packcall_export_##name
#define PC_EXPORT_LEAF(name) PC_DETAIL_C_LINKAGE PC_API int packcall_leaf_##name

/* Takes over `context` even on failure: `destructor`, unless NULL, is run on it exactly once. */
PC_API int pc_function_create(PCPackedCall call, void *context, PCDestructor destructor,
                              uint32_t flags, PCObject **out);

/* Calls a function, which may run anything. `*out` need not be initialised. */
PC_API int pc_function_call(PCObject *function, const PCValue *args, int32_t count, PCValue *out);

/* ---- The global registry --------------------------------------------------------------------- */

/* Fails if the name is taken, unless `replace`, or unless a rebuilt library's initialiser is
 * registering what an earlier build's did. The function that is replaced is released. */
PC_API int pc_global_set(const char *name, PCObject *function, bool replace);

/* The function of that name, which the caller owns, or NULL. Raises nothing. */
PC_API PCObject *pc_global_get(const char *name);

/* Releases the function of that name. Returns whether there was one. */
PC_API bool pc_global_remove(const char *name);

/* An array of all the names, sorted. */
PC_API int pc_global_names(PCObject **out);

/* ---- Tensors --------------------------------------------------------------------------------- */

enum { PC_MAX_DIMENSIONS = 64, PC_TENSOR_ALIGNMENT = 64 };

typedef struct PCDLTensor {
    void *data;
    PCDevice device;
    int32_t ndim;
    PCDataType dtype;
    int64_t *shape;
    int64_t *strides;     /* in elements; NULL, which means row-major, only outside a PCTensor */
    uint64_t byte_offset; /* 0 in a PCTensor on the CPU */
} PCDLTensor;

enum { PC_TENSOR_READ_ONLY = 1 };

typedef struct PCTensor {
    PCObject header;
    PCDLTensor dl;
    uint32_t flags;
} PCTensor;

/* A row-major tensor on the CPU, aligned to PC_TENSOR_ALIGNMENT and not initialised. */
PC_API int pc_tensor_create(const int64_t *shape, int32_t ndim, PCDataType dtype, PCTensor **out);

/* A tensor over memory that `context` keeps alive. The shape and strides are copied. Takes over
 * `context` even on failure: `destructor`, unless NULL, is run on it exactly once. */
PC_API int pc_tensor_wrap(const PCDLTensor *view, uint32_t flags, void *context,
                          PCDestructor destructor, PCTensor **out);

/* The tensor in a PC_TENSOR or PC_TENSOR_VIEW, borrowed from it; NULL for other types. */
static inline const PCDLTensor *pc_value_tensor(const PCValue *value) {
    if (value->type == PC_TENSOR) return &((const PCTensor *)value->as_object)->dl;
    return value->type == PC_TENSOR_VIEW ? (const PCDLTensor *)value->as_pointer : NULL;
}

/* The number of elements. */
PC_API int64_t pc_tensor_size(const PCDLTensor *tensor);

/* Whether the elements lie in row-major order, without gaps. */
PC_API bool pc_tensor_is_contiguous(const PCDLTensor *tensor);

/* Copies between CPU tensors of one shape and type, whatever their strides. They must not overlap,
 * and it is for the caller to honour PC_TENSOR_READ_ONLY. */
PC_API int pc_tensor_copy(const PCDLTensor *from, const PCDLTensor *to);

/* "uint8", "float32"; "unknown" for a type that NumPy has no name for. Static. */
PC_API const char *pc_data_type_name(PCDataType dtype);

/* ---- Arrays and maps ------------------------------------------------------------------------- */

enum { PC_MAX_DEPTH = 64 };
enum { PC_ARRAY_TUPLE = 1 }; /* Python sees a tuple, not a list */

/* An array has `size` items. A map has `size` pairs: items[2 * i] is a key, and the next item its
 * value. Neither ever changes. */
typedef struct PCContainer {
    PCObject header;
    const PCValue *items;
    size_t size;
    uint32_t flags;
    uint32_t depth;
} PCContainer;

/* Keep each item as pc_value_own would. Fail on containers nested more than PC_MAX_DEPTH deep. */
PC_API int pc_array_create(const PCValue *items, size_t size, uint32_t flags, PCObject **out);
PC_API int pc_map_create(const PCValue *pairs, size_t size, PCObject **out);

/* ---- Modules --------------------------------------------------------------------------------- */

/* A module whose functions come from `lookup`, a function from a name to a function or None. */
PC_API int pc_module_create(const char *name, PCObject *lookup, PCObject **out);

/* Loads a shared library, running its constructors. A library is never unloaded, so whatever came
 * from it stays valid. A file called NAME.EXT goes instead to the global function
 * "packcall.load_module.EXT", if there is one. */
PC_API int pc_module_load(const char *path, PCObject **out);

/* Runs the module's lookup. `*out` is NULL, and the call succeeds, if there is no such function.
 * The function remains good after the module is released. */
PC_API int pc_module_find(PCObject *module, const char *name, PCObject **out);

/* The module's name, borrowed from it. */
PC_API const char *pc_module_name(const PCObject *module);

#ifdef __cplusplus
}
#endif

#endif
