#include "format.h"

#include <stdlib.h>
#include <string.h>

/* A command makes up inputs before it loads a model, so it must know first that they can exist. */
static int check_ports(const File *file, const Ports *ports, const char *name) {
    for (const Port *port = ports->items; port < ports->items + ports->count; port++) {
        if (!port_has_sound_scale(port))
            return refuse_damage(file, name, "has a scale or a zero point that cannot be");
        if (!strcmp(ports->role, "input") && port_size(port) > INT32_MAX)
            return pc_error_raise("ModelError",
                                  "%s takes %s, which is over the limit of 2 GiB for one tensor.",
                                  name, port_text(port).chars);
    }
    return 0;
}

int file_read(const PCValue *bytes, const char *name, File *file) {
    PCValue owned;
    *file = (File){0};
    if (format.check_header(pc_value_span(bytes), name) || pc_value_own(bytes, &owned)) return -1;
    file->bytes = owned.as_object; /* a header is too long to be held in the value itself */
    file->span = pc_value_span(&owned);
    if (format.read(name, file)) return -1;
    for (uint32_t i = 0; i < file->signature_count; i++) {
        const Signature *each = &file->signatures[i];
        if (check_ports(file, &each->inputs, name) || check_ports(file, &each->outputs, name))
            return -1;
    }
    return 0;
}

struct Copy {
    struct Copy *next;
    char chars[];
};

const char *file_text(File *file, PCSpan text) {
    struct Copy *copy = calloc(1, sizeof *copy + text.size + 1);
    if (!copy) return NULL;
    copy->next = file->copies;
    file->copies = copy;
    if (text.size) memcpy(copy->chars, text.data, text.size);
    return is_utf8(text) ? copy->chars : NULL;
}

int refuse_damage(const File *file, const char *name, const char *fault) {
    return pc_error_raise(
        "ModelError", "%s (%zu bytes) is truncated or damaged: it %s. Copy or download it again.",
        name, file->span.size, fault);
}

void file_close(File *file) {
    for (struct Copy *copy = file->copies, *next; copy; copy = next) {
        next = copy->next;
        free(copy);
    }
    for (uint32_t i = 0; i < file->signature_count; i++) {
        free(file->signatures[i].inputs.items);
        free(file->signatures[i].outputs.items);
        pc_value_clear(&file->signatures[i].variables);
    }
    free(file->signatures);
    if (file->details) format.close(file->details);
    pc_release(file->bytes);
}

static Signature *find_signature(const File *file, const char *key) {
    for (uint32_t i = 0; i < file->signature_count; i++) {
        Signature *signature = &file->signatures[i];
        if (signature->key && !strcmp(signature->key, key)) return signature;
    }
    return NULL;
}

Signature *file_signature(const File *file, const char *key) {
    Signature *signature = find_signature(file, key ? key : "serving_default");
    if (signature || !key) return signature ? signature : file->signatures;
    Text keys = {""};
    for (uint32_t i = 0; i < file->signature_count && file->signatures[i].key; i++)
        write_text(&keys, "%s'%s'", i ? ", " : "", file->signatures[i].key);
    pc_error_raise("ValueError", "the model has no signature '%s'. It has %s.", key,
                   *keys.chars ? keys.chars : "none");
    return NULL;
}

static PCValue declared_ports(const Ports *ports) {
    List list = {0};
    for (int32_t i = 0; i < ports->count; i++)
        append(&list, port_value(&ports->items[i], &ports->items[i].declared));
    return finish(&list);
}

PCValue file_signatures(const File *file) {
    List signatures = {0};
    for (uint32_t i = 0; i < file->signature_count; i++) {
        const Signature *each = &file->signatures[i];
        append(&signatures, TUPLE(str(each->key), declared_ports(&each->inputs),
                                  declared_ports(&each->outputs)));
    }
    return finish(&signatures);
}
