/* The part of libLiteRt.so's interface that the native engine uses. The wheels ship no headers and
 * the interface changes between releases, so this holds only for the versions listed in litert.c.
 */
#ifndef PACKCALL_TFLITE_LITERT_H
#define PACKCALL_TFLITE_LITERT_H

#include "files.h"

enum { LITERT_MAX_RANK = 8, LITERT_CPU = 1, LITERT_GPU = 2 };

typedef struct {
    unsigned rank : 7, has_strides : 1;
    int32_t dims[LITERT_MAX_RANK];
    uint32_t strides[LITERT_MAX_RANK];
} LiteRtLayout;

typedef struct {
    int32_t element_type;
    LiteRtLayout layout;
} LiteRtTensorType;

typedef struct {
    int32_t tag;
    struct {
        int32_t type;
        union {
            int64_t number;
            const char *text;
        };
    } value;
} LiteRtEnvironmentOption;

enum { LITERT_LIBRARY_FOLDER = 22, LITERT_ACCELERATORS = 24, LITERT_LOG_LEVEL = 25 }; /* tags */
enum { LITERT_INT = 2, LITERT_TEXT = 8, LITERT_SILENT = 4 };

enum { LITERT_OPERATOR = 2, LITERT_DELEGATED_OPERATOR = 8 };

typedef struct {
    const char *tag;
    int32_t type;
    uint64_t start_us, elapsed_us;
    size_t memory_use[6];
    uint64_t node, subgraph;
    int32_t source;
} LiteRtEvent;

/* Each is X(result, name without "LiteRt", parameters...). An int result is 0 for success. */
#define LITERT_FUNCTIONS(X)                                                                        \
    X(int, CreateEnvironment, int count, const LiteRtEnvironmentOption *options, void **out)       \
    X(int, CreateModelFromBuffer, void *environment, const void *data, size_t size, void **out)    \
    X(void, DestroyModel, void *model)                                                             \
    X(int, CreateOptions, void **out)                                                              \
    X(int, SetOptionsHardwareAccelerators, void *options, int accelerators)                        \
    X(int, CreateOpaqueOptions, const char *id, void *toml, void (*destroy)(void *), void **out)   \
    X(int, AddOpaqueOptions, void *options, void *opaque)                                          \
    X(void, DestroyOptions, void *options)                                                         \
    X(int, CreateCompiledModel, void *environment, void *model, void *options, void **out)         \
    X(void, DestroyCompiledModel, void *compiled)                                                  \
    X(int, CompiledModelGetErrorMessages, void *compiled, char **out)                              \
    X(int, CompiledModelClearErrors, void *compiled)                                               \
    X(int, CompiledModelResizeInputTensorNonStrict, void *compiled, size_t signature,              \
      size_t input, const int32_t *dims, size_t rank)                                              \
    X(int, GetCompiledModelOutputTensorLayouts, void *compiled, size_t signature, size_t count,    \
      LiteRtLayout *out, bool allocate)                                                            \
    X(int, CreateTensorBufferFromHostMemory, const LiteRtTensorType *type, void *data,             \
      size_t size, void (*destroy)(void *), void **out)                                            \
    X(void, DestroyTensorBuffer, void *buffer)                                                     \
    X(int, RunCompiledModel, void *compiled, size_t signature, size_t input_count, void **inputs,  \
      size_t output_count, void **outputs)                                                         \
    X(int, CompiledModelGetProfiler, void *compiled, void **out)                                   \
    X(int, StartProfiler, void *profiler)                                                          \
    X(int, GetNumProfilerEvents, void *profiler, int *out)                                         \
    X(int, GetProfilerEvents, void *profiler, int count, LiteRtEvent *out)

typedef struct {
#define DECLARE(result, name, ...) result (*name)(__VA_ARGS__);
    LITERT_FUNCTIONS(DECLARE)
#undef DECLARE
    void *library, *environment;
    Path path;
    char version[32];
} LiteRt;

/* Good once litert_require has succeeded, and for as long as the process lasts. */
extern LiteRt litert;

/* Finds and loads the library, unless that is done, and writes its `version`. Can fail. */
int litert_require(Text *version);

/* Adds options in TOML. Returns LiteRT's status. */
int litert_add_options(void *options, const char *id, const char *toml);

/* LiteRT does not promise that models can be made and destroyed by two threads at once. */
void litert_lock(void);
void litert_unlock(void);

#endif
