/* A look at a library before the dynamic loader has it. The loader dies of SIGBUS on a truncated
 * file, and says "No such file or directory" of one built for another processor. */
#include "core.h"

#ifdef __ELF__
#include <link.h>
#include <string.h>
#include <unistd.h>

extern const ElfW(Ehdr) __ehdr_start __attribute__((visibility("hidden"))); /* our own header */

static const char *processor(const ElfW(Ehdr) * header) {
    switch (header->e_machine) {
    case EM_X86_64: return "x86-64";
    case EM_AARCH64: return "aarch64";
    case EM_ARM: return "32-bit ARM";
    case EM_386: return "32-bit x86";
    default: return "another processor";
    }
}

int pc_library_check(const char *path, int descriptor, int64_t size) {
    ElfW(Ehdr) header;
    if (pread(descriptor, &header, sizeof header, 0) != sizeof header ||
        memcmp(header.e_ident, ELFMAG, SELFMAG))
        return pc_error_raise("OSError", "cannot load %s: it is not a shared library", path);
    if (header.e_machine != __ehdr_start.e_machine)
        return pc_error_raise("OSError",
                              "cannot load %s: it was built for %s, and this machine is %s", path,
                              processor(&header), processor(&__ehdr_start));
    for (unsigned i = 0; i < header.e_phnum; i++) {
        ElfW(Phdr) segment;
        off_t position = (off_t)(header.e_phoff + i * sizeof segment);
        if (pread(descriptor, &segment, sizeof segment, position) != sizeof segment ||
            segment.p_offset + segment.p_filesz > (uint64_t)size)
            return pc_error_raise("OSError", "cannot load %s: the file is truncated", path);
    }
    return 0;
}
#else
int pc_library_check(const char *path, int descriptor, int64_t size) {
    (void)path, (void)descriptor, (void)size; /* the loader of macOS reports both faults itself */
    return 0;
}
#endif
