/* What a library that TVM compiled says of its Relax model, read without loading it. So a library
 * for another processor can be described, and one that is no model never runs. */
#ifndef PACKCALL_TVM_FILE_H
#define PACKCALL_TVM_FILE_H

#include "format.h"

/* The `details` of a File. Each function of the model is a signature. */
struct Details {
    const char **functions; /* the name of each signature's */
    const char *processor;  /* that the library was built for, or NULL for an archive of objects */
    bool runs_here;         /* that is this machine's */
    const char *device;     /* "opencl", "cuda" and so on; or NULL if all its code is for the CPU */
    const char *precision;
    PCValue kernels; /* a map from each compiled function to the number of places that call it */
};

/* These are members of the Format. */
int tvm_check_header(PCSpan header, const char *name);
int tvm_read(const char *name, File *file);
void tvm_close(Details *details);

#endif
