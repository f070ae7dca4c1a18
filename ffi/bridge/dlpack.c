/* Tensors to and from DLPack capsules, versioned and legacy. A consumer renames a capsule to show
 * that the tensor is now its own to delete. */
#include <stdlib.h>

#include "cpython.h"

enum { MAJOR_VERSION = 1, READ_ONLY = 1, COPIED = 2 };
static const char LEGACY[] = "dltensor", VERSIONED[] = "dltensor_versioned";

typedef struct Legacy {
    PCDLTensor tensor;
    void *owner;
    void (*deleter)(struct Legacy *);
} Legacy;

typedef struct Versioned {
    uint32_t major, minor;
    void *owner;
    void (*deleter)(struct Versioned *);
    uint64_t flags;
    PCDLTensor tensor;
} Versioned;

/* ---- Importing. A producer's deleter may take the GIL, so it has to pass the guard. ---------- */

static void run_legacy_deleter(void *managed) {
    if (((Legacy *)managed)->deleter) ((Legacy *)managed)->deleter(managed);
}

static void run_versioned_deleter(void *managed) {
    if (((Versioned *)managed)->deleter) ((Versioned *)managed)->deleter(managed);
}

static void return_legacy(void *managed) { pc_py_destroy(run_legacy_deleter, managed); }
static void return_versioned(void *managed) { pc_py_destroy(run_versioned_deleter, managed); }

static bool is_aligned(const PCDLTensor *tensor) {
    size_t size = tensor->dtype.bits / (tensor->dtype.kind == PC_KIND_COMPLEX ? 16 : 8);
    if (tensor->device.kind != PC_CPU || !size || !pc_tensor_size(tensor)) return true;
    return (uintptr_t)tensor->data % size == 0;
}

int pc_py_from_dlpack(void *unused, const PCValue *args, int32_t count, PCValue *result) {
    (void)unused, (void)count;
    PyObject *capsule = ((PCOpaque *)args[0].as_object)->object;
    PCTensor *tensor;
    if (PyCapsule_IsValid(capsule, VERSIONED)) {
        Versioned *managed = PyCapsule_GetPointer(capsule, VERSIONED);
        if (managed->major != MAJOR_VERSION)
            return pc_error_raise("BufferError",
                                  "the tensor is in DLPack %u.%u, and packcall reads 1.x",
                                  managed->major, managed->minor);
        PyCapsule_SetName(capsule, "used_dltensor_versioned");
        uint32_t flags = managed->flags & READ_ONLY ? PC_TENSOR_READ_ONLY : 0;
        if (pc_tensor_wrap(&managed->tensor, flags, managed, return_versioned, &tensor)) return -1;
    } else if (PyCapsule_IsValid(capsule, LEGACY)) {
        Legacy *managed = PyCapsule_GetPointer(capsule, LEGACY);
        PyCapsule_SetName(capsule, "used_dltensor");
        if (pc_tensor_wrap(&managed->tensor, 0, managed, return_legacy, &tensor)) return -1;
    } else {
        return pc_error_raise("TypeError",
                              "expected an object with __dlpack__, or a DLPack capsule "
                              "that has not been used");
    }
    if (!is_aligned(&tensor->dl)) {
        pc_release(&tensor->header);
        return pc_error_raise("ValueError", "the tensor is unaligned. Pass a copy.");
    }
    *result = pc_object(&tensor->header);
    return 0;
}

/* ---- Exporting. A consumer may call our deleter on any thread, with or without the GIL. ------ */

/* The stable ABI cannot tell whether this thread holds the GIL, so take it in order to let it go.
 */
static void release_exported(PCObject *tensor) {
    if (!pc_release_if_quiet(tensor)) pc_py_destroy(pc_py_release_native, tensor);
}

static void delete_legacy(Legacy *managed) {
    release_exported(managed->owner);
    free(managed);
}

static void delete_versioned(Versioned *managed) {
    release_exported(managed->owner);
    free(managed);
}

static void delete_unused_capsule(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, LEGACY)) delete_legacy(PyCapsule_GetPointer(capsule, LEGACY));
    if (PyCapsule_IsValid(capsule, VERSIONED))
        delete_versioned(PyCapsule_GetPointer(capsule, VERSIONED));
}

int pc_py_to_dlpack(void *unused, const PCValue *args, int32_t count, PCValue *result) {
    (void)unused, (void)count;
    PCTensor *tensor = (PCTensor *)args[0].as_object;
    bool versioned = args[1].as_int, read_only = tensor->flags & PC_TENSOR_READ_ONLY;
    if (read_only && !versioned)
        return pc_error_raise("BufferError",
                              "the tensor is read-only, which DLPack before 1.0 cannot say");

    void *managed = malloc(versioned ? sizeof(Versioned) : sizeof(Legacy));
    if (!managed) return pc_error_raise("MemoryError", "out of memory");
    PyObject *capsule =
        PyCapsule_New(managed, versioned ? VERSIONED : LEGACY, delete_unused_capsule);
    if (!capsule) {
        free(managed);
        return pc_py_raise();
    }
    PCObject *owner = pc_retain(&tensor->header);
    uint64_t flags = (read_only ? READ_ONLY : 0) | (args[2].as_int ? COPIED : 0);
    if (versioned)
        *(Versioned *)managed =
            (Versioned){MAJOR_VERSION, 0, owner, delete_versioned, flags, tensor->dl};
    else *(Legacy *)managed = (Legacy){tensor->dl, owner, delete_legacy};
    return pc_py_return(capsule, result);
}
