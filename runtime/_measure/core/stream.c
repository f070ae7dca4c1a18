/* One stream of a sustained load: it calls a function flat out or on a schedule, and keeps count.
 *
 * A scheduled frame is timed from when it was due, however late it starts. So a stall counts
 * against every frame that waited behind it, as it would for a camera.
 *
 * All counts go into the caller's arrays, which another thread may read meanwhile. Nothing here
 * allocates, and nothing grows with the duration. _streams.py has the same layout. */
#include <math.h>
#include <packcall/packcall.h>
#include <time.h>

enum { STOP, FRAMES, LATE, SUM, SUM_OF_SQUARES, LEAST, MOST, LAST_END, KEPT, TOTALS };

static const double SMALLEST_SECONDS = 1e-7, BUCKETS_PER_OCTAVE = 128;
static const double LONGEST_SLEEP = 0.05; /* A stream sees STOP within this time. */

typedef struct {
    volatile double *values;
    int64_t size;
} Array;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

/* Returns the time once `due` has come, or once the stream is stopped. */
static double wait_for(double due, volatile double *totals) {
    for (double time = now();; time = now()) {
        if (time >= due || totals[STOP]) return time;
        struct timespec nap = {.tv_nsec = (long)(1e9 * fmin(due - time, LONGEST_SLEEP))};
        nanosleep(&nap, NULL);
    }
}

static void count_in(Array histogram, double seconds) {
    double bucket = BUCKETS_PER_OCTAVE * log2(fmax(seconds / SMALLEST_SECONDS, 1));
    histogram.values[(int64_t)fmin(bucket, (double)(histogram.size - 1))] += 1;
}

/* Keeps every `*stride`th latency. When the array is full, every other one goes. */
static void keep_sample(Array samples, volatile double *totals, int64_t *stride, double seconds) {
    int64_t kept = (int64_t)totals[KEPT];
    samples.values[kept++] = seconds;
    if (kept == samples.size) {
        for (int64_t i = 0; 2 * i < kept; i++) samples.values[i] = samples.values[2 * i];
        kept /= 2;
        *stride *= 2;
    }
    totals[KEPT] = (double)kept;
}

static bool as_array(const PCValue *value, int64_t least_size, Array *out) {
    const PCDLTensor *tensor = pc_value_tensor(value);
    if (!tensor || tensor->dtype.kind != PC_KIND_FLOAT || tensor->dtype.bits != 64) return false;
    *out = (Array){tensor->data, pc_tensor_size(tensor)};
    return pc_tensor_is_contiguous(tensor) && out->size >= least_size;
}

/* run(function, start, period, end, totals, samples, latencies, run_times). The times are those of
 * CLOCK_MONOTONIC, and a period of 0 is flat out. No frame starts after `end`. */
PC_EXPORT(run)(void *context, const PCValue *args, int32_t count, PCValue *result) {
    (void)context, (void)result;
    Array all_totals, samples, latencies, run_times;
    if (count != 8 || args[0].type != PC_FUNCTION || args[1].type != PC_FLOAT ||
        args[2].type != PC_FLOAT || args[3].type != PC_FLOAT ||
        !as_array(&args[4], TOTALS, &all_totals) || !as_array(&args[5], 2, &samples) ||
        !as_array(&args[6], 1, &latencies) || !as_array(&args[7], 1, &run_times))
        return pc_error_raise("TypeError", "run takes a function, 3 floats and 4 float64 arrays");
    double start = args[1].as_float, period = args[2].as_float, end = args[3].as_float;
    volatile double *totals = all_totals.values;
    totals[KEPT] = 0;

    for (int64_t frame = 0, stride = 1;; frame++) {
        double due = start + (double)frame * period;
        if (due >= end) return 0;
        double began = wait_for(due, totals);
        if (totals[STOP] || began >= end) return 0;
        PCValue ignored;
        if (pc_function_call(args[0].as_object, NULL, 0, &ignored)) return -1;
        double ended = now(), latency = ended - (period ? due : began);
        pc_value_clear(&ignored);

        count_in(latencies, latency);
        count_in(run_times, ended - began);
        if (frame % stride == 0) keep_sample(samples, totals, &stride, latency);
        totals[LATE] += period && latency > period;
        totals[SUM] += latency;
        totals[SUM_OF_SQUARES] += latency * latency;
        totals[LEAST] = frame ? fmin(totals[LEAST], latency) : latency;
        totals[MOST] = fmax(totals[MOST], latency);
        totals[LAST_END] = ended;
        totals[FRAMES] += 1;
    }
}
