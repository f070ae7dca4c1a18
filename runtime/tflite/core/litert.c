/* Finding libLiteRt.so: where PACKCALL_LITERT_LIBRARY says, or else in the ai-edge-litert package
 * that Python would import or, without Python, in the one installed beside packcall. */
#include "litert.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SETTING "PACKCALL_LITERT_LIBRARY"
#ifdef __APPLE__
#define LIBRARY "libLiteRt.dylib"
#else
#define LIBRARY "libLiteRt.so"
#endif

/* A wrong prototype crashes, so a version is added only once the tests have passed on it. */
static const char *const tested_versions[] = {"2.1.6", "2.2.0", "2.3.0", "2.4.1"};

LiteRt litert;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

void litert_lock(void) { pthread_mutex_lock(&mutex); }
void litert_unlock(void) { pthread_mutex_unlock(&mutex); }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(litert_lock, litert_unlock, litert_unlock);
}

/* The library does not know its version. The package around it does. */
static bool read_version(const char *library, LiteRt *api) {
    FILE *file = fopen(path_beside(library, "__init__.py").chars, "re");
    bool found = false;
    for (char line[256]; file && !found && fgets(line, sizeof line, file);)
        found = sscanf(line, "__version__ = %*[\"']%31[0-9A-Za-z.+-]", api->version) == 1;
    if (file) fclose(file);
    return found;
}

static bool check_version(const char *library, LiteRt *api, Text *reason) {
    if (!read_version(library, api)) {
        write_text(reason,
                   "the version of %s is unknown. Keep the __init__.py of its package beside it",
                   library);
        return false;
    }
    Text tested = {""};
    for (size_t i = 0; i < COUNT(tested_versions); i++) {
        if (!strcmp(api->version, tested_versions[i])) return true;
        write_text(&tested, "%s%s", i ? ", " : "", tested_versions[i]);
    }
    write_text(reason,
               "it works with ai-edge-litert %s, and this is %s. Run `pip install "
               "ai-edge-litert==%s`, on Python 3.10 or later",
               tested.chars, api->version, tested_versions[COUNT(tested_versions) - 1]);
    return false;
}

/* LiteRT's aarch64 wheels install on systems that are too old to load them. _runtime.py says the
 * same for the interpreter engine. */
static void explain_loader(const char *failure, Text *reason) {
    const char *version = strstr(failure, "version `");
    char needed[32];
    if (version && sscanf(version, "version `%31[A-Z0-9_.]", needed) == 1 &&
        (!strncmp(needed, "GLIBC", 5) || !strncmp(needed, "CXXABI", 6)))
        write_text(reason,
                   "ai-edge-litert needs %s, which this system's libraries are too old to have. "
                   "Use the interpreter engine with an older runtime instead: "
                   "`pip install 'tflite-runtime<2.14' 'numpy<2'`",
                   needed);
    else write_text(reason, "%s", failure);
}

static bool link_functions(const char *path, LiteRt *api, Text *reason) {
    void *library = api->library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    bool linked = library;
#define LINK(result, name, ...) linked = linked && (api->name = dlsym(library, "LiteRt" #name));
    LITERT_FUNCTIONS(LINK)
#undef LINK
    if (!linked) explain_loader(dlerror(), reason);
    return linked;
}

static bool create_environment(LiteRt *api, Text *reason) {
    LiteRtEnvironmentOption options[] = {{LITERT_ACCELERATORS, {LITERT_INT, {LITERT_CPU}}},
                                         {LITERT_LOG_LEVEL, {LITERT_INT, {LITERT_SILENT}}}};
    int status = api->CreateEnvironment(COUNT(options), options, &api->environment);
    if (status) write_text(reason, "LiteRT failed to start, with status %d", status);
    return !status;
}

static bool open_library(Text *reason) {
    litert_lock();
    bool is_open = litert.environment;
    litert_unlock();
    if (is_open) return true;

    /* Asking Python and the dynamic loader both wait on other threads, so neither has the lock. */
    Path path = find_library(SETTING, "ai_edge_litert", LIBRARY);
    if (access(path.chars, F_OK)) {
        if (*path.chars) write_text(reason, "there is no %s. ", path.chars);
        else write_text(reason, "ai-edge-litert is not installed. ");
        write_text(reason, "Install ai-edge-litert %s, or set " SETTING " to its " LIBRARY,
                   tested_versions[COUNT(tested_versions) - 1]);
        return false;
    }
    LiteRt api = {0};
    if (!check_version(path.chars, &api, reason) || !link_functions(path.chars, &api, reason))
        return false;
    api.path = path;
    litert_lock();
    if (!litert.environment && create_environment(&api, reason)) litert = api;
    is_open = litert.environment;
    litert_unlock();
    return is_open;
}

int litert_require(Text *version) {
    Text reason = {""};
    if (!open_library(&reason))
        return pc_error_raise("ModelError", "the native engine is unavailable: %s.", reason.chars);
    write_text(version, "ai-edge-litert %s", litert.version);
    return 0;
}

int litert_add_options(void *options, const char *id, const char *toml) {
    void *opaque;
    char *owned = strdup(toml);
    int status = litert.CreateOpaqueOptions(id, owned, free, &opaque);
    if (status) free(owned);
    return status ? status : litert.AddOpaqueOptions(options, opaque);
}
