/* What a model format gives to the model contract.
 *
 * A format is a folder, runtime/NAME, whose core/ defines `format` and its engines (see model.h).
 * It is compiled with this folder into a library of its own, which exports no symbol. Loading that
 * library registers the functions in globals.c. */
#ifndef PACKCALL_MODEL_FORMAT_H
#define PACKCALL_MODEL_FORMAT_H

#include "files.h"
#include "gpu.h"
#include "ports.h"

typedef struct Details Details; /* each format defines its own */
typedef struct Engine Engine;
typedef struct Model Model;
typedef struct Options Options;

/* A way into the model. A file that names none has one, for its first subgraph. */
typedef struct {
    const char *key; /* NULL if the file names none */
    int32_t index, subgraph;
    Ports inputs, outputs;
    bool is_one_to_one; /* it gives each of those one name of its own, or has no key */
    PCValue variables;  /* a tuple of the ids of its subgraph's variable tensors */
} Signature;

/* What a model's file says of itself, read without its runtime. */
typedef struct {
    PCObject *bytes; /* owns the span, which strings here point into unless they are copies */
    PCSpan span;
    Signature *signatures; /* one at least. file_close frees them, with their ports. */
    uint32_t signature_count;
    bool stateful;         /* a run may depend on the runs before it */
    bool sized_before_run; /* the shapes of the inputs decide those of the outputs */
    Details *details;
    struct Copy *copies; /* what file_text has made */
} File;

/* A function that returns an int can fail, and raises a ModelError that uses the model's name. */
typedef struct {
    const char *name;  /* in the names of global functions, and the extension of its files */
    const char *title; /* in messages */
    const Engine *const *engines; /* ends with NULL */

    /* Refuses a file of another kind by its first bytes, before it is copied. */
    int (*check_header)(PCSpan header, const char *name);
    /* Checks `file->span` from end to end, and fills in the rest of the file. */
    int (*read)(const char *name, File *file);
    void (*close)(Details *details);
    /* What `inspect` gives, as a map. */
    PCValue (*inspect)(const File *file);

    /* Chooses an engine by the options, and calls module_load with it. */
    int (*load)(const PCValue *bytes, const Options *options, PCValue *out);
    /* Finds gpu:`index`, and the libraries through which this format's runtime would use it. */
    int (*find_gpu)(int32_t index, Gpu *gpu);
    /* Opens the target or delegate that the options ask for, or refuses one that does not suit. */
    int (*open_target)(Model *model, const Options *options);
    /* What runs where, as a map; or None if everything is on the CPU. */
    PCValue (*placement)(const Model *model);

    /* The rest may be NULL. */

    /* Loads the runtime's library, which an engine's `version` only finds, and says which it is. */
    int (*open_runtime)(Text *version);

    /* Whether only a run can show that the runtime has every operator. */
    bool (*may_lack_operators)(const File *file);
    /* What a runtime's message says that it lacks, or nothing. */
    Text (*missing_operator)(const File *file, const char *message);

    /* Whether a runtime's message blames fast kernels that its plain ones can replace. */
    bool (*blames_fast_kernels)(const char *message);
    const char *plain_kernels_note; /* what `engine_note` says once they have */
} Format;

extern const Format format;

/* Checks a model, and keeps its bytes. Whether or not that fails, the file is to be closed. */
int file_read(const PCValue *bytes, const char *name, File *file);
void file_close(File *file);

/* A copy of `text` that ends with a NUL, and lasts until the file is closed. NULL if it is not
 * UTF-8, or if memory has run out. */
const char *file_text(File *file, PCSpan text);

/* Raises that the file is damaged, where `fault` follows "it". Returns -1. */
int refuse_damage(const File *file, const char *name, const char *fault);

/* The signature called `key`, or the default for NULL. NULL, with an error, if there is none. */
Signature *file_signature(const File *file, const char *key);

/* A tuple of (key, inputs, outputs) for each signature, with the shapes that the file declares. */
PCValue file_signatures(const File *file);

#endif
