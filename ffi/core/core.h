/* What the core shares with itself and with the Python bindings. Not installed, and free to change.
 */
#ifndef PACKCALL_CORE_H
#define PACKCALL_CORE_H

#include <packcall/packcall.h>

/* The low half of an object's count holds its references. The high half is tvm-ffi's weak count,
 * which we never change. */
#define PC_SOLE_REFERENCE UINT64_C(0x100000001)

typedef void (*PCDeleter)(PCObject *self, int flags);

typedef struct {
    PCObject header;
    PCSpan span;
} PCString;

typedef struct {
    PCObject header;
    PCPackedCall call_on_self; /* with the next field, what a kernel compiled by TVM expects */
    void *reserved;
    PCPackedCall call;
    void *context;
    PCDestructor destructor;
    uint32_t flags;
} PCFunction;

/* A function that only the Python package calls. Tables of these end with a NULL name. */
typedef struct {
    const char *name;
    const char *parameters; /* see pc_builtins_create */
    PCPackedCall call;
    uint32_t flags;
} PCBuiltin;

/* A new object of `size` bytes with its header filled, or NULL with an error raised. */
PC_API void *pc_object_allocate(size_t size, int32_t type, PCDeleter deleter);

/* The deleter of an object that holds nothing. */
void pc_object_free(PCObject *self, int flags);

/* Gives up a reference only if that cannot run a destructor. Returns whether it did. */
PC_API bool pc_release_if_quiet(PCObject *object);

/* Raises an error that stands for `cause`, taking over the caller's reference to it. */
PC_API int pc_error_raise_from(const char *kind, const char *message, PCObject *cause);

int pc_error_no_memory(void);

/* Like pc_error_take, but NULL if nothing was raised. */
PCError *pc_error_take_if_any(void);

/* A map from name to function. Each function checks its arguments against `parameters`, a letter
 * for each: int, bool, real, string, dtype, array, function, module, tensor, opaque. A star accepts
 * whatever follows. */
PC_API int pc_builtins_create(const PCBuiltin *table, PCValue *out);

/* The core's own table, as such a map. */
PC_API int pc_core_builtins(PCValue *out);

/* The lookup function of a shared library. */
int pc_library_open(const char *path, PCObject **out);

/* The path of the library whose initialisers this thread is running, or NULL. Never freed. */
PC_API const char *pc_library_being_loaded(void);

/* Refuses a file that the dynamic loader would crash on, or explain wrongly. */
int pc_library_check(const char *path, int descriptor, int64_t size);

/* The names of all that a library exports, imports and links to, each followed by a NUL. The caller
 * frees the data. Empty if they cannot be read. */
PCSpan pc_library_names(int descriptor, int64_t size);

/* Whether a file is a library that holds a whole model, compiled by TVM. Raises nothing. */
bool pc_library_is_relax_model(const char *path);

/* Writes the path of a file that is installed beside the core, in at most PATH_MAX bytes. */
void pc_path_beside_core(const char *name, char *path);

/* Serves libraries that were built for another host. Its library exports one as `pc_adapter`. */
typedef struct {
    int (*admit)(const char *path, PCSpan names); /* before any of the library's code runs */
    void (*connect)(void *handle);                /* once it is loaded */
    int (*wrap)(PCPackedCall call, PCObject **out);
} PCAdapter;

/* Marks a function that goes through pc_call_aligned, so that pc_time can do so off the clock. */
enum { PC_FUNCTION_ALIGNS = 1 << 16 };

static inline bool pc_all_aligned(const PCValue *args, int32_t count) {
    for (int32_t i = 0; i < count; i++) {
        const PCDLTensor *tensor = pc_value_tensor(&args[i]);
        if (tensor && (uintptr_t)tensor->data % PC_TENSOR_ALIGNMENT) return false;
    }
    return true;
}

/* Calls with aligned copies of the tensors that are not, and copies back those that changed. */
PC_API int pc_call_aligned(PCPackedCall call, void *context, const PCValue *args, int32_t count,
                           PCValue *result);

typedef struct {
    int64_t number, repeat, warmup, repeats_to_cooldown, zero_time_limit;
    double min_repeat_seconds, cooldown_seconds, max_seconds;
    /* These two are called off the clock, and stop the measurement by failing. */
    PCObject *poll;    /* about ten times a second */
    PCObject *prepare; /* before each repeat; may be NULL */
} PCTimingPlan;

/* An array of the seconds per call in each repeat. */
int pc_time(PCObject *function, const PCContainer *args, PCTimingPlan plan, PCObject **out);

/* Fills a tensor with values that are safe to time a kernel on. They are the same each time. */
int pc_fill_for_timing(const PCTensor *tensor);

/* Takes the tensors among these values out of the processor's caches. */
void pc_flush_from_caches(const PCValue *values, int32_t count);

/* The body of pc_function_call, for callers that count nanoseconds. */
static inline int pc_dispatch(const PCFunction *function, const PCValue *args, int32_t count,
                              PCValue *out) {
    *out = (PCValue){0};
    return function->call(function->context, args, count, out);
}

#endif
