#include "files.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* ---- Paths ----------------------------------------------------------------------------------- */

Path path_beside(const char *file, const char *name) {
    Path path;
    const char *slash = strrchr(file, '/');
    if (!slash) snprintf(path.chars, sizeof path.chars, "./%s", name);
    else snprintf(path.chars, sizeof path.chars, "%.*s/%s", (int)(slash - file), file, name);
    return path;
}

Path match_beside(const char *file, const char *pattern) {
    Path escaped = {""}, found = {""};
    for (size_t used = 0; *file && used + 2 < sizeof escaped.chars; file++) {
        if (strchr("*?[\\", *file)) escaped.chars[used++] = '\\';
        escaped.chars[used++] = *file;
    }
    glob_t matches = {0};
    if (glob(path_beside(escaped.chars, pattern).chars, 0, NULL, &matches) == 0)
        snprintf(found.chars, sizeof found.chars, "%s", matches.gl_pathv[matches.gl_pathc - 1]);
    globfree(&matches);
    return found;
}

Path find_library(const char *setting, const char *package, const char *pattern) {
    Path path = {""};
    const char *given = setting ? getenv(setting) : NULL;
    if (given && *given) {
        if (!realpath(given, path.chars)) snprintf(path.chars, sizeof path.chars, "%s", given);
        return path;
    }
    PCObject *ask_python = pc_global_get("packcall.find_in_package");
    if (!ask_python) {
        Dl_info self;
        Text relative = {""};
        write_text(&relative, "../../../%s/%s", package, pattern);
        if (!dladdr((void *)path_beside, &self)) return path;
        return match_beside(self.dli_fname, relative.chars);
    }
    PCValue found;
    if (pc_function_call(ask_python, (PCValue[]){str(package), str(pattern)}, 2, &found))
        pc_release(&pc_error_take()->header);
    if (pc_is_bytes(&found))
        snprintf(path.chars, sizeof path.chars, "%s", pc_value_span(&found).data);
    pc_value_clear(&found);
    pc_release(ask_python);
    return path;
}

int refuse_missing_runtime(const char *needs, const char *format, const char *package) {
    const char *login = getenv("PACKCALL_LOGIN");
    if (login)
        return pc_error_raise(
            "ModelError", "%s, which is not installed on %s. Run `packcall deploy %s --with %s`.",
            needs, login, login, format);
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    return pc_error_raise("ModelError",
                          "%s, which is not installed on %s. Run `pip install %s` there.", needs,
                          host, package);
}

int make_scratch_folder(Path *folder) {
    const char *parent = getenv("TMPDIR");
    if (!parent || !*parent) parent = "/tmp";
    snprintf(folder->chars, sizeof folder->chars, "%s/packcall-XXXXXX", parent);
    if (mkdtemp(folder->chars)) return 0;
    *folder->chars = 0;
    return pc_error_raise("OSError", "cannot make a folder in %s: %s. Set TMPDIR to another.",
                          parent, strerror(errno));
}

/* ---- Reading --------------------------------------------------------------------------------- */

static PCValue refuse_path(const char *path, int error) {
    const char *kind = error == ENOENT   ? "FileNotFoundError"
                       : error == EACCES ? "PermissionError"
                       : error == EISDIR ? "IsADirectoryError"
                                         : "OSError";
    pc_error_raise(kind, "cannot load %s: %s", path, strerror(error));
    return FAILED;
}

static PCValue read_all(const char *path, int descriptor, int (*check)(PCSpan, const char *)) {
    struct stat file;
    if (fstat(descriptor, &file)) return refuse_path(path, errno);
    if (S_ISDIR(file.st_mode)) return refuse_path(path, EISDIR);
    size_t size = (size_t)file.st_size;
    void *data = size ? mmap(NULL, size, PROT_READ, MAP_PRIVATE, descriptor, 0) : NULL;
    if (data == MAP_FAILED) return refuse_path(path, errno);
    PCValue bytes;
    if ((check && check((PCSpan){data, size}, path)) || pc_bytes_create(data, size, &bytes))
        bytes = FAILED;
    if (data) munmap(data, size);
    return bytes;
}

PCValue read_file(const char *path, int (*check)(PCSpan, const char *)) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return refuse_path(path, errno);
    PCValue bytes = read_all(path, descriptor, check);
    close(descriptor);
    return bytes;
}

/* ---- Files of other kinds -------------------------------------------------------------------- */

enum { ANYWHERE = -1, HEADER_SIZE = 512 }; /* _info.py reads as much */

#define MARK(offset, bytes) {offset, bytes, sizeof bytes - 1}
#define ZIP MARK(0, "PK\3\4")
#define FROM_TORCH "Export it with torch.onnx.export."
#define FROM_TENSORFLOW "Convert it with tf.lite.TFLiteConverter."
#define ANY_FORMAT "Load it with packcall.runtime.load."
#define DOWNLOAD "The download gave a page in place of the file. Use the file's raw link."
#define UNPACK "Unpack it, and give the model in it."
#define NOT_FIRST "Give the model first, and its inputs after it."

/* The first kind whose marks are all there is the file's. */
static const struct {
    struct {
        int offset;
        const char *bytes;
        size_t size;
    } marks[2];
    const char *kind, *advice;
} kinds[] = {
    {{MARK(4, "TFL3")}, "a TFLite model", ANY_FORMAT},
    {{MARK(0, "\177ELF")}, "a compiled library", ANY_FORMAT},
    {{MARK(4, "ET1")}, "an ExecuTorch program (.pte)", "Export its source with torch.onnx.export."},
    {{MARK(4, "ORTM")}, "a model in ORT format", "Give the .onnx file that it was made from."},
    {{ZIP, MARK(ANYWHERE, ".pkl")}, "a PyTorch file (.pt)", FROM_TORCH},
    {{ZIP, MARK(ANYWHERE, "/data/")}, "a PyTorch file (.pt)", FROM_TORCH},
    {{MARK(0, "\x80\x02\x8a\x0a\x6c\xfc\x9c\x46")}, "a PyTorch file (.pt)", FROM_TORCH},
    {{ZIP, MARK(ANYWHERE, "keras_version")}, "a Keras model (.keras)", FROM_TENSORFLOW},
    {{ZIP, MARK(ANYWHERE, ".npy")}, "an archive of NumPy arrays", NOT_FIRST},
    {{ZIP}, "a zip archive", UNPACK},
    {{MARK(0, "\x89HDF\r\n")}, "an HDF5 file, such as a Keras model (.h5)", FROM_TENSORFLOW},
    {{MARK(0, "\x08\x01\x12")}, "a TensorFlow SavedModel (.pb)", FROM_TENSORFLOW},
    {{MARK(0, "\x0a"), MARK(ANYWHERE, "\x12\x0bPlaceholder")},
     "a frozen TensorFlow graph (.pb)",
     FROM_TENSORFLOW},
    {{MARK(0, "GGUF")}, "a GGUF model", "llama.cpp runs those."},
    {{MARK(5, "\0\0\0{\"")}, "a safetensors file", "It has weights and no graph. " FROM_TORCH},
    {{MARK(0, "\x1f\x8b")}, "a gzip archive", UNPACK},
    {{MARK(257, "ustar")}, "a tar archive", UNPACK},
    {{MARK(0, "\x93NUMPY")}, "a NumPy array", NOT_FIRST},
    {{MARK(0, "\x89PNG")}, "a PNG image", NOT_FIRST},
    {{MARK(0, "\xff\xd8\xff")}, "a JPEG image", NOT_FIRST},
    {{MARK(ANYWHERE, "<!DOCTYPE html")}, "an HTML page", DOWNLOAD},
    {{MARK(ANYWHERE, "<!doctype html")}, "an HTML page", DOWNLOAD},
    {{MARK(ANYWHERE, "<html")}, "an HTML page", DOWNLOAD},
    {{MARK(ANYWHERE, "<HTML")}, "an HTML page", DOWNLOAD},
    {{MARK(0, "<?xml"), MARK(ANYWHERE, "<Error>")}, "a server's error page", DOWNLOAD},
};

static bool has_mark(PCSpan header, int offset, const char *bytes, size_t size) {
    if (!size) return true;
    if (offset == ANYWHERE) return memmem(header.data, header.size, bytes, size);
    return header.size >= (size_t)offset + size && !memcmp(header.data + offset, bytes, size);
}

int refuse_other_kind(PCSpan header, const char *name, const char *expected) {
    if (!header.size)
        return pc_error_raise("ModelError", "%s is empty. Copy or download it again.", name);
    if (has_mark(header, 0, "version ", 8))
        return pc_error_raise("ModelError",
                              "%s looks like a Git LFS pointer, not a model. Run `git lfs pull`.",
                              name);
    if (header.size > HEADER_SIZE) header.size = HEADER_SIZE;
    for (size_t i = 0; i < COUNT(kinds); i++) {
        bool fits = true;
        for (size_t j = 0; j < COUNT(kinds[i].marks); j++)
            fits = fits && has_mark(header, kinds[i].marks[j].offset, kinds[i].marks[j].bytes,
                                    kinds[i].marks[j].size);
        if (fits)
            return pc_error_raise("ModelError", "%s is not %s: it looks like %s. %s", name,
                                  expected, kinds[i].kind, kinds[i].advice);
    }
    return pc_error_raise("ModelError", "%s is not %s: it does not begin as one does.", name,
                          expected);
}
