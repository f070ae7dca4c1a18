/* What a kernel compiled by TVM expects of its host. The core loads this library with the first
 * such kernel, into the global scope, where the real TVM may also be or may come later. */
#ifndef PACKCALL_TVM_H
#define PACKCALL_TVM_H

#include "../core/core.h"

#ifdef __APPLE__
#define PC_TVM_LIBRARY(name) "@rpath/lib" name ".dylib"
#else
#define PC_TVM_LIBRARY(name) "lib" name ".so"
#endif

/* A function of one of TVM's own libraries, or NULL if that is not in this process. */
void *pc_tvm_real(const char *library, const char *name);

/* Raises an error where both packcall and tvm_ffi, whichever called the kernel, will find it. */
PC_API void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *message);
PC_API void TVMFFIErrorSetRaisedFromCStrParts(const char *kind, const char **parts, int32_t count);

/* After a kernel has failed, moves its error to this thread's slot. Returns -1. */
int pc_tvm_collect_error(void);

void *pc_tvm_allocate(int device, int index, uint64_t size, int kind, int bits);
int pc_tvm_free(int device, int index, void *memory);

/* The same, for `c` libraries. These names mean TVM's functions if it was loaded first. */
PC_API void *TVMBackendAllocWorkspace(int device, int index, uint64_t size, int kind, int bits);
PC_API int TVMBackendFreeWorkspace(int device, int index, void *memory);

/* A task does its share of a loop, which it works out from its index and the team's size. */
typedef struct {
    void *unused;
    int32_t size;
} PCTeam;
typedef int (*PCTask)(int index, PCTeam *team, void *closure);

/* Not exported, so that the real TVM keeps its own threads. */
int pc_tvm_launch(PCTask task, void *closure, int wanted);
int pc_tvm_barrier(int index, PCTeam *team);

#endif
