/* This machine's GPUs, as Vulkan, Metal, OpenCL or CUDA lists them. Each runtime drives one by
 * itself, but none says reliably which it is, whether it is only a CPU, or why there is none. */
#ifndef PACKCALL_MODEL_GPU_H
#define PACKCALL_MODEL_GPU_H

#include "values.h"

enum { MAX_GPUS = 16 };

typedef enum { WEBGPU, OPENCL, CUDA } GpuApi; /* WebGPU is on Metal on a Mac, or else on Vulkan */

typedef struct {
    int32_t index; /* the N of gpu:N */
    char name[256];
    char driver[128];  /* such as "Vulkan 1.3" */
    bool is_software;  /* it is a driver that runs on the CPU */
    bool has_namesake; /* an earlier one has the same name */
    const char *lacks; /* what WebGPU needs of a Vulkan driver and this one lacks, or NULL */
    int preference;    /* a runtime that chooses by itself takes the lowest */
    double open_ms;
} Gpu;

/* Finds gpu:`index`. Otherwise a DeviceUnavailableError says what is missing: the library, a
 * driver, or permission. Hardware comes before software in the numbering, and what is usable
 * before what is not. */
int gpu_find(GpuApi api, int32_t index, Gpu *gpu);

/* Raises an error on a system whose drivers are for another C library than this process has. */
int gpu_check_system(void);

/* The fields of a Placement. It takes over `options`, `on_gpu` and `on_cpu`, which are maps. */
PCValue gpu_placement(const Gpu *gpu, const char *library, const char *version,
                      const char *precision, PCValue options, PCValue on_gpu, PCValue on_cpu);

/* Whether this process is a fork of one that had opened a GPU, whose driver stayed behind. */
bool gpu_is_inherited(void);

/* Raises an error if so. */
int gpu_check_process(void);

/* The runtimes share one queue for each device, and do not all guard it. So a thread holds this
 * lock while it uses a GPU. */
void gpu_lock(void);
void gpu_unlock(void);

#endif
