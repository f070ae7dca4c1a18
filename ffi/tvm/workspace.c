/* Scratch memory. If TVM is loaded after us, its kernels call these too, for any device. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "tvm.h"

static const char TVM_RUNTIME[] = PC_TVM_LIBRARY("tvm_runtime");

void *pc_tvm_allocate(int device, int index, uint64_t size, int kind, int bits) {
    if (device != PC_CPU) {
        void *(*theirs)(int, int, uint64_t, int, int) =
            pc_tvm_real(TVM_RUNTIME, "TVMBackendAllocWorkspace");
        if (theirs) return theirs(device, index, size, kind, bits);
        TVMFFIErrorSetRaisedFromCStr("ValueError", "a kernel's scratch memory must be on the CPU");
        return NULL;
    }
    void *memory;
    if (size <= PTRDIFF_MAX && !posix_memalign(&memory, PC_TENSOR_ALIGNMENT, size ? size : 1))
        return memory;
    char message[96];
    snprintf(message, sizeof message, "a kernel cannot have %" PRIu64 " bytes of scratch memory",
             size);
    TVMFFIErrorSetRaisedFromCStr("MemoryError", message);
    return NULL;
}

int pc_tvm_free(int device, int index, void *memory) {
    if (device != PC_CPU) {
        int (*theirs)(int, int, void *) = pc_tvm_real(TVM_RUNTIME, "TVMBackendFreeWorkspace");
        return theirs ? theirs(device, index, memory) : -1;
    }
    free(memory);
    return 0;
}

void *TVMBackendAllocWorkspace(int device, int index, uint64_t size, int kind, int bits) {
    return pc_tvm_allocate(device, index, size, kind, bits);
}

int TVMBackendFreeWorkspace(int device, int index, void *memory) {
    return pc_tvm_free(device, index, memory);
}
