/* Files on this machine: a model's, a runtime's library, and those that are no model. */
#ifndef PACKCALL_MODEL_FILES_H
#define PACKCALL_MODEL_FILES_H

#include <limits.h>

#include "values.h"

typedef struct {
    char chars[PATH_MAX];
} Path;

/* The file called `name` in the folder of `file`. */
Path path_beside(const char *file, const char *name);

/* The last path that matches `pattern` in the folder of `file`, or an empty one. */
Path match_beside(const char *file, const char *pattern);

/* A runtime's library: the path in the environment variable `setting`, unless that is NULL or
 * unset. Otherwise `pattern` in the package that Python would import or, without Python, in the
 * one that is installed beside packcall. It is empty if nothing matches. */
Path find_library(const char *setting, const char *package, const char *pattern);

/* Raises that what a model `needs` is not on this machine, which it names, and gives the command
 * that installs it: deploy's for the `format`, or pip's for the `package`. Returns -1. */
int refuse_missing_runtime(const char *needs, const char *format, const char *package);

/* A new folder in TMPDIR, which the caller removes. Can fail. */
int make_scratch_folder(Path *folder);

/* A copy of a file as bytes, so that a model outlives whatever is done to the file. Unless it is
 * NULL, `check` may refuse the content before it is copied. */
PCValue read_file(const char *path, int (*check)(PCSpan content, const char *path));

/* Raises that the file which begins with `header` is not `expected`, such as "an ONNX model", and
 * says what it is instead if that can be told. Returns -1. */
int refuse_other_kind(PCSpan header, const char *name, const char *expected);

#endif
