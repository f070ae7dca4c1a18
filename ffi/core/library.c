/* Shared libraries as modules.
 *
 * A library is never unloaded. Its code may live on in a closure, a tensor's destructor, a global
 * function or a thread, and no reference count sees all of those. Every load is remembered, so
 * that a library which was rebuilt since is loaded afresh and not mistaken for the old one. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

typedef struct Library {
    struct Library *next;
    struct stat file;
    pid_t loading_process;    /* 0 once the load has ended. Only then are the next three good. */
    void *handle;             /* NULL if it failed */
    const PCAdapter *adapter; /* or NULL */
    PCError *failure;         /* what its constructors raised */
    const char *path;
    char spelling[];
} Library;

static Library *libraries; /* only ever pushed onto, so it needs no lock */
static _Thread_local const char *being_loaded;

/* A library that exports a name with this prefix needs the adapter in this file. */
static const char FOREIGN_PREFIX[] = "__tvm_ffi_", ADAPTER_FILE[] = "libpackcall_tvm.so";

static const struct {
    const char *prefix;
    uint32_t flags;
} spellings[] = {
    {"packcall_export_", 0}, {"packcall_leaf_", PC_FUNCTION_LEAF}, {FOREIGN_PREFIX, 0}};

static int find_function(void *context, const PCValue *args, int32_t count, PCValue *result) {
    const Library *library = context;
    (void)count; /* only pc_module_find can reach this */
    for (size_t i = 0; i < sizeof spellings / sizeof *spellings; i++) {
        char *symbol;
        if (asprintf(&symbol, "%s%s", spellings[i].prefix, pc_value_span(args).data) < 0)
            return pc_error_no_memory();
        PCPackedCall call = (PCPackedCall)dlsym(library->handle, symbol);
        free(symbol);
        if (!call) continue;
        PCObject *function;
        bool adapted = library->adapter && spellings[i].prefix == FOREIGN_PREFIX;
        if (adapted ? library->adapter->wrap(call, &function)
                    : pc_function_create(call, NULL, NULL, spellings[i].flags, &function))
            return -1;
        *result = pc_object(function);
        break;
    }
    return 0;
}

static int refuse_path(const char *path, int error) {
    const char *kind = error == ENOENT   ? "FileNotFoundError"
                       : error == EACCES ? "PermissionError"
                       : error == EISDIR ? "IsADirectoryError"
                                         : "OSError";
    return pc_error_raise(kind, "cannot load %s: %s", path, strerror(error));
}

/* The adapter goes in the global scope, where the library will look for its host's functions. */
static int find_adapter(const char *path, int descriptor, int64_t size, const PCAdapter **out) {
    PCSpan names = pc_library_names(descriptor, size);
    int status = 0;
    if (names.data && memmem(names.data, names.size, FOREIGN_PREFIX, strlen(FOREIGN_PREFIX))) {
        char file[PATH_MAX];
        pc_path_beside_core(ADAPTER_FILE, file);
        void *handle = dlopen(file, RTLD_NOW | RTLD_GLOBAL);
        *out = handle ? dlsym(handle, "pc_adapter") : NULL;
        status = *out ? (*out)->admit(path, names)
                      : pc_error_raise("OSError", "cannot load %s: %s", path, dlerror());
    }
    free((void *)names.data);
    return status;
}

bool pc_library_is_relax_model(const char *path) {
    static const char BLOB[] = "__tvm_ffi__library_bin", KIND[] = "relax.VMExecutable";
    struct stat file;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return false;
    PCSpan names =
        fstat(descriptor, &file) ? (PCSpan){0} : pc_library_names(descriptor, file.st_size);
    bool found = names.data && memmem(names.data, names.size, BLOB, sizeof BLOB);
    free((void *)names.data);
    void *data = found ? mmap(NULL, (size_t)file.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0)
                       : MAP_FAILED;
    close(descriptor);
    if (data == MAP_FAILED) return false;
    found = memmem(data, (size_t)file.st_size, KIND, strlen(KIND));
    munmap(data, (size_t)file.st_size);
    return found;
}

static int examine(const char *path, struct stat *file, const PCAdapter **adapter) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return refuse_path(path, errno);
    int status = fstat(descriptor, file)  ? refuse_path(path, errno)
                 : S_ISDIR(file->st_mode) ? refuse_path(path, EISDIR)
                                          : pc_library_check(path, descriptor, file->st_size);
    if (!status) status = find_adapter(path, descriptor, file->st_size, adapter);
    close(descriptor);
    return status;
}

const char *pc_library_being_loaded(void) { return being_loaded; }

static void load(Library *library) {
    pc_release((PCObject *)pc_error_take_if_any());
    const char *outer = being_loaded;
    being_loaded = library->path;
    library->handle = dlopen(library->spelling, RTLD_NOW | RTLD_LOCAL);
    being_loaded = outer;
    if (library->handle && library->adapter) library->adapter->connect(library->handle);
    if (library->handle) library->failure = pc_error_take_if_any();
    else pc_error_raise("OSError", "cannot load %s: %s", library->path, dlerror());
    __atomic_store_n(&library->loading_process, 0, __ATOMIC_RELEASE);
}

/* Waits for a load that another thread has begun, and says whether it gave a handle. One that this
 * thread is inside, or that a fork cut short, would never end. */
static bool is_loaded(const Library *library) {
    pid_t process;
    while ((process = __atomic_load_n(&library->loading_process, __ATOMIC_ACQUIRE))) {
        if (process != getpid() || being_loaded) return false;
        usleep(200);
    }
    return library->handle;
}

static bool has_failed(const Library *library) {
    return !__atomic_load_n(&library->loading_process, __ATOMIC_ACQUIRE) && !library->handle;
}

/* A load is listed before it begins, so that no other thread can get the library from the dynamic
 * loader without learning what its constructors raised.
 *
 * The loader knows a library by its path's spelling, so each file at one path is given one more
 * leading slash. So is the first, as ctypes may have loaded an older file by the plain path. */
static Library *find_or_load(const char *path, const struct stat *file, const PCAdapter *adapter,
                             bool *found) {
    for (;;) {
        size_t slashes = 1;
        Library *first = __atomic_load_n(&libraries, __ATOMIC_ACQUIRE), *library;
        for (library = first; library; library = library->next) {
            bool same =
                library->file.st_dev == file->st_dev && library->file.st_ino == file->st_ino;
            if ((*found = same && is_loaded(library))) return library;
            slashes += !strcmp(library->path, path) && !has_failed(library);
        }
        if (!(library = malloc(sizeof *library + slashes + strlen(path) + 1))) {
            pc_error_no_memory();
            return NULL;
        }
        *library = (Library){
            .next = first, .file = *file, .adapter = adapter, .loading_process = getpid()};
        memset(library->spelling, '/', slashes);
        library->path = strcpy(library->spelling + slashes, path);
        if (__atomic_compare_exchange_n(&libraries, &first, library, false, __ATOMIC_RELEASE,
                                        __ATOMIC_RELAXED)) {
            load(library);
            return library->handle ? library : NULL;
        }
        free(library);
    }
}

int pc_library_open(const char *path, PCObject **out) {
    struct stat file;
    char absolute[PATH_MAX];
    const PCAdapter *adapter = NULL;
    if (examine(path, &file, &adapter)) return -1;
    if (!realpath(path, absolute)) return refuse_path(path, errno);

    bool found = false;
    Library *library = find_or_load(absolute, &file, adapter, &found);
    if (!library) return -1;
    const char *when = found ? " earlier in this process" : "";

    if (memcmp(&library->file.st_mtim, &file.st_mtim, sizeof file.st_mtim))
        return pc_error_raise("OSError",
                              "%s was changed in place while loaded; restart the process, and "
                              "next time delete the old file first",
                              path);
    if (library->failure)
        return pc_error_raise(library->failure->kind, "while loading %s%s: %s", path, when,
                              library->failure->message);
    return pc_function_create(find_function, library, NULL, 0, out);
}
