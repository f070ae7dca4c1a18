/* A function whose every call takes a time that the test has chosen. */
#define _POSIX_C_SOURCE 200809L
#include <packcall/packcall.h>
#include <time.h>

static double usual_secs, stall_secs;
static int64_t stall_every, calls;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

/* plan(usual_secs, stall_secs, stall_every) */
PC_EXPORT(plan)(void *context, const PCValue *args, int32_t count, PCValue *result) {
    (void)context, (void)count, (void)result;
    usual_secs = args[0].as_float;
    stall_secs = args[1].as_float;
    stall_every = args[2].as_int;
    calls = 0;
    return 0;
}

PC_EXPORT(work)(void *context, const PCValue *args, int32_t count, PCValue *result) {
    (void)context, (void)args, (void)count, (void)result;
    double end = now() + (++calls % stall_every ? usual_secs : stall_secs);
    while (now() < end) continue;
    return 0;
}
