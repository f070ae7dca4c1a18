/* Errors, and the slot in which each thread keeps its latest. Raising one cannot fail. */
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core.h"

/* These hold a reference to themselves, so they are never deleted. */
static PCError no_memory = {
    {PC_SOLE_REFERENCE, PC_ERROR, 0, NULL}, "MemoryError", "out of memory", NULL};
static PCError unexplained = {
    {PC_SOLE_REFERENCE, PC_ERROR, 0, NULL},
    "RuntimeError",
    "a native function failed without raising an error; it should return pc_error_raise(...)",
    NULL,
};

static pthread_key_t slot;

static void release_at_thread_exit(void *error) { pc_release(error); }

/* The priority puts this before the constructors of a program that is linked with the sources. */
__attribute__((constructor(101))) static void create_slot(void) {
    if (pthread_key_create(&slot, release_at_thread_exit)) abort();
}

static void delete_error(PCObject *self, int flags) {
    pc_release(((PCError *)self)->cause);
    pc_object_free(self, flags);
}

PCError *pc_error_take_if_any(void) {
    PCError *error = pthread_getspecific(slot);
    pthread_setspecific(slot, NULL);
    return error;
}

PCError *pc_error_take(void) {
    PCError *error = pc_error_take_if_any();
    return error ? error : (PCError *)pc_retain(&unexplained.header);
}

int pc_error_restore(PCError *error) {
    /* The old error goes first: its destructor may itself raise and take errors. */
    for (PCError *old; (old = pc_error_take_if_any());) pc_release(&old->header);
    pthread_setspecific(slot, error);
    return -1;
}

int pc_error_no_memory(void) { return pc_error_restore((PCError *)pc_retain(&no_memory.header)); }

int pc_error_raise_from(const char *kind, const char *message, PCObject *cause) {
    size_t kind_size = strlen(kind) + 1, message_size = strlen(message) + 1;
    PCError *error = malloc(sizeof *error + kind_size + message_size);
    if (!error) {
        pc_release(cause);
        return pc_error_no_memory();
    }
    char *text = (char *)(error + 1);
    *error = (PCError){
        .header = {.count = PC_SOLE_REFERENCE, .type = PC_ERROR, .deleter = delete_error},
        .kind = memcpy(text, kind, kind_size),
        .message = memcpy(text + kind_size, message, message_size),
        .cause = cause,
    };
    return pc_error_restore(error);
}

int pc_error_raise(const char *kind, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *message;
    int length = vasprintf(&message, format, arguments);
    va_end(arguments);
    if (length < 0) return pc_error_no_memory();
    pc_error_raise_from(kind, message, NULL);
    free(message);
    return -1;
}
