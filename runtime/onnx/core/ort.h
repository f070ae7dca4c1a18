/* The part of ONNX Runtime's C interface that we call. Its wheels ship no header. The interface is
 * one table of functions, which only grows, so an entry's position holds for every later release.
 */
#ifndef PACKCALL_ONNX_ORT_H
#define PACKCALL_ONNX_ORT_H

#include "files.h"

typedef struct OrtStatus *Status; /* NULL for success */
typedef const char *const *Names;

/* Each is X(position in the table, result, name, parameters...). Release 1.19 has all of these. */
#define ORT_FUNCTIONS(X)                                                                           \
    X(2, const char *, GetErrorMessage, Status status)                                             \
    X(3, Status, CreateEnv, int log_level, const char *name, void **out)                           \
    X(6, Status, DisableTelemetryEvents, void *environment)                                        \
    X(8, Status, CreateSessionFromArray, void *environment, const void *data, size_t size,         \
      void *options, void **out)                                                                   \
    X(9, Status, Run, void *session, void *options, Names input_names, void *const *inputs,        \
      size_t input_count, Names output_names, size_t output_count, void **outputs)                 \
    X(10, Status, CreateSessionOptions, void **out)                                                \
    X(14, Status, EnableProfiling, void *options, const char *prefix)                              \
    X(22, Status, SetSessionLogSeverityLevel, void *options, int level)                            \
    X(24, Status, SetIntraOpNumThreads, void *options, int count)                                  \
    X(48, Status, CreateTensorAsOrtValue, void *allocator, const int64_t *dims, size_t rank,       \
      int type, void **out)                                                                        \
    X(49, Status, CreateTensorWithDataAsOrtValue, void *memory, void *data, size_t size,           \
      const int64_t *dims, size_t rank, int type, void **out)                                      \
    X(51, Status, GetTensorMutableData, void *value, void **out)                                   \
    X(60, Status, GetTensorElementType, void *info, int *out)                                      \
    X(61, Status, GetDimensionsCount, void *info, size_t *out)                                     \
    X(62, Status, GetDimensions, void *info, int64_t *out, size_t rank)                            \
    X(65, Status, GetTensorTypeAndShape, void *value, void **out)                                  \
    X(69, Status, CreateCpuMemoryInfo, int allocator_type, int memory_type, void **out)            \
    X(76, Status, AllocatorFree, void *allocator, void *memory)                                    \
    X(78, Status, GetAllocatorWithDefaultOptions, void **out)                                      \
    X(93, void, ReleaseStatus, Status status)                                                      \
    X(95, void, ReleaseSession, void *session)                                                     \
    X(96, void, ReleaseValue, void *value)                                                         \
    X(99, void, ReleaseTensorTypeAndShapeInfo, void *info)                                         \
    X(100, void, ReleaseSessionOptions, void *options)                                             \
    X(110, Status, SessionEndProfiling, void *session, void *allocator, char **out)                \
    X(127, Status, GetStringTensorElementLength, void *value, size_t index, size_t *out)           \
    X(128, Status, GetStringTensorElement, void *value, size_t size, size_t index, void *out)      \
    X(130, Status, AddSessionConfigEntry, void *options, const char *key, const char *value)       \
    X(204, Status, SessionOptionsAppendExecutionProvider_CUDA_V2, void *options, void *cuda)       \
    X(205, Status, CreateCUDAProviderOptions, void **out)                                          \
    X(206, Status, UpdateCUDAProviderOptions, void *cuda, Names keys, Names values, size_t count)  \
    X(208, void, ReleaseCUDAProviderOptions, void *cuda)                                           \
    X(216, Status, SessionOptionsAppendExecutionProvider, void *options, const char *name,         \
      Names keys, Names values, size_t count)                                                      \
    X(252, Status, GetResizedStringTensorElementBuffer, void *value, size_t index, size_t size,    \
      char **out)                                                                                  \
    X(279, Status, AddExternalInitializersFromFilesInMemory, void *options, Names names,           \
      Names contents, const size_t *sizes, size_t count)

/* These are NULL before release 1.24. */
#define ORT_PROVIDER_FUNCTIONS(X)                                                                  \
    X(301, Status, RegisterExecutionProviderLibrary, void *environment, const char *name,          \
      const char *path)                                                                            \
    X(303, Status, GetEpDevices, void *environment, void *const **out, size_t *count)              \
    X(304, Status, SessionOptionsAppendExecutionProvider_V2, void *options, void *environment,     \
      void *const *devices, size_t device_count, Names keys, Names values, size_t count)           \
    X(407, Status, Session_GetEpGraphAssignmentInfo, void *session, void *const **out,             \
      size_t *count)                                                                               \
    X(408, Status, EpAssignedSubgraph_GetEpName, void *subgraph, const char **out)                 \
    X(409, Status, EpAssignedSubgraph_GetNodes, void *subgraph, void *const **out, size_t *count)  \
    X(412, Status, EpAssignedNode_GetOperatorType, void *node, const char **out)

enum { ORT_LOG_FATAL = 4 };

typedef struct {
#define DECLARE(position, result, name, ...) result (*name)(__VA_ARGS__);
    ORT_FUNCTIONS(DECLARE)
    ORT_PROVIDER_FUNCTIONS(DECLARE)
#undef DECLARE
    void *environment, *cpu_memory, *allocator;
    const char *version;
    int release; /* 26 for the version 1.26.0 */
    Path path;
} Ort;

/* Good once ort_require has succeeded, and for as long as the process lasts. */
extern Ort ort;

/* Finds the library, and writes its `version`. The first does not load it. Both can fail. */
int ort_find(Text *version);
int ort_require(Text *version);

/* Raises a failure as a ModelError in the runtime's words, and releases it. */
int ort_check(Status status);

#endif
