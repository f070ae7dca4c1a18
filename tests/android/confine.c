/* confine [--shell] PROGRAM ARGUMENT...: run a program without vsock, which adbd would listen on
 * and a network namespace does not contain.
 *
 * --shell also takes away what Android's policy denies its shell's user in /data/local/tmp: socket
 * files, FIFOs and hard links. */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/landlock.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define UNLESS_EQUAL(value, skip) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, skip)
#define FAIL_WITH(error) BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error)
#define ALLOW BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)

static struct sock_filter no_vsock[] = {LOAD(nr),
                                        UNLESS_EQUAL(SYS_socket, 3),
                                        LOAD(args[0]),
                                        UNLESS_EQUAL(AF_VSOCK, 1),
                                        FAIL_WITH(EAFNOSUPPORT),
                                        ALLOW};

static struct sock_filter no_links[] = {LOAD(nr),
#ifdef SYS_link
                                        UNLESS_EQUAL(SYS_link, 1),
                                        FAIL_WITH(EACCES),
#endif
                                        UNLESS_EQUAL(SYS_linkat, 1),
                                        FAIL_WITH(EACCES),
                                        ALLOW};

static void filter(struct sock_filter *rules, size_t size) {
    struct sock_fprog program = {size / sizeof *rules, rules};
    if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program)) err(1, "seccomp");
}

/* Landlock forbids a rename between folders, unless that is both handled and granted. */
static void deny_special_files(void) {
    struct landlock_ruleset_attr handled = {.handled_access_fs = LANDLOCK_ACCESS_FS_MAKE_SOCK |
                                                                 LANDLOCK_ACCESS_FS_MAKE_FIFO |
                                                                 LANDLOCK_ACCESS_FS_REFER};
    struct landlock_path_beneath_attr granted = {LANDLOCK_ACCESS_FS_REFER,
                                                 open("/", O_PATH | O_CLOEXEC)};
    long rules = syscall(SYS_landlock_create_ruleset, &handled, sizeof handled, 0);
    if (rules < 0 ||
        syscall(SYS_landlock_add_rule, rules, LANDLOCK_RULE_PATH_BENEATH, &granted, 0) ||
        syscall(SYS_landlock_restrict_self, rules, 0))
        err(1, "Landlock");
}

int main(int count, char **words) {
    if (count < 2 || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)) errx(2, "give a program");
    filter(no_vsock, sizeof no_vsock);
    if (!strcmp(*++words, "--shell")) {
        filter(no_links, sizeof no_links);
        deny_special_files();
        words++;
    }
    execvp(*words, words);
    err(127, "%s", *words);
}
