/* TVM's own runtime: libtvm_ffi.so and libtvm_runtime.so, called through the C interface of the
 * first. Its values have the layout of ours, but its objects are its own, so a PCValue that holds
 * one is released with tvm_clear and is never given to a pc_ function. */
#ifndef PACKCALL_TVM_RUNTIME_H
#define PACKCALL_TVM_RUNTIME_H

#include "files.h"

enum { TVM_OPENCL = 4 }; /* DLPack's number for the device */

/* Finds the libraries, and writes their `version`. The first does not load them. Both can fail. */
int tvm_find(Text *version);
int tvm_require(Text *version);

/* Loads TVM's OpenCL library, which its wheel lacks. Can fail. */
int tvm_require_opencl(void);

/* The rest are for after tvm_require. A failure is raised as a ModelError in TVM's words. */
int tvm_call(const PCValue *function, const PCValue *args, int32_t count, PCValue *out);
int tvm_call_global(const char *name, const PCValue *args, int32_t count, PCValue *out);
#define ARGS(...) (PCValue[]){__VA_ARGS__}, COUNT(((PCValue[]){__VA_ARGS__}))

/* `*out` is None if the module has no such function. */
int tvm_find_function(const PCValue *module, const char *name, PCValue *out);
int tvm_call_member(const PCValue *module, const char *name, const PCValue *args, int32_t count,
                    PCValue *out);

/* These move the error that a kernel raised in TVM from one thread to another. It may be NULL. */
PCObject *tvm_take_error(void);
void tvm_restore_error(PCObject *error);

PCValue tvm_share(const PCValue *value);
void tvm_clear(PCValue *value);

/* A tensor of TVM's over the memory of one of ours, which must outlive it. */
int tvm_borrow_tensor(const PCDLTensor *tensor, PCValue *out);

/* A copy on the CPU of a tensor of TVM's. It waits for the tensor's device. */
int tvm_copy_tensor(const PCValue *tensor, PCTensor **out);

/* The header of TVM's tensor is followed by a DLTensor, as ours is. */
static inline const PCDLTensor *tvm_tensor(const PCValue *value) { return pc_value_tensor(value); }

#endif
