/* What an .onnx file says of itself, read without ONNX Runtime. */
#ifndef PACKCALL_ONNX_FILE_H
#define PACKCALL_ONNX_FILE_H

#include "format.h"

/* The `details` of a File. */
struct Details {
    const char *description, *producer;
    const char *precision;      /* the floating-point type that most of the weights have */
    PCValue operators;          /* a map from each type to its uses, in all subgraphs */
    PCValue properties;         /* a map of the file's metadata_props */
    PCValue weight_files;       /* a map from each file of external weights to its least size */
    PCValue sigmoids;           /* a tuple of the names of the tensors that a Sigmoid gives */
    PCValue dimension_names;    /* for each input, a tuple with the name of each axis, or "" */
    int32_t *batch_inputs;      /* for each output, an input whose first axis has its name, or -1 */
    bool has_external_subgraph; /* a branch or a loop has external weights of its own */
};

/* These are members of the Format. */
int onnx_check_header(PCSpan header, const char *name);
int onnx_read(const char *name, File *file);
void onnx_close(Details *details);

/* ONNX's number for a port's type. */
int onnx_type_code(const TensorType *type);

#endif
