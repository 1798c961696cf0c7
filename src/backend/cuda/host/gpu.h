/* One rank's state for its GPU, shared by the files of the CUDA back end. */
#ifndef TY_BACKEND_CUDA_HOST_GPU_H
#define TY_BACKEND_CUDA_HOST_GPU_H

#include "backend/backend.h"
#include "backend/cuda/gemm.h"
#include "backend/cuda/host/driver.h"
#include "backend/cuda/launch.h"
#include "os/error.h"

enum {
    TY_STEP_GATE = TY_STEPS,
    TY_STEP_NOTIFY_CLOSE,
    TY_STEP_TRANSPOSE_SCALES,
    TY_STEP_DISPATCH_RECEIVE_EXTENDED,
    TY_STEP_COMBINE_SEND_EXTENDED,
    TY_STEP_COMBINE_RECEIVE_CAST,
    TY_KERNEL_COUNT
};
enum { TY_SMALL_EXTENDED = TY_KINDS, TY_SMALL_KERNEL_COUNT };

/* The end of this rank's latest step, among eager calls or within one capture. */
typedef struct ty_last_launch {
    CUevent event;
    CUstream stream;
    cuuint64_t capture;
    bool recorded;
} ty_last_launch;

/* Loaded on first use. */
typedef struct ty_gemm_kernels {
    CUmodule module;
    CUfunction functions[TY_GEMM_KERNEL_COUNT];
    PFN_cuTensorMapEncodeTiled_v12000 encode; /* NULL until the rest is there */
    bool in_pairs;                            /* clusters of two blocks can fill the GPU */
} ty_gemm_kernels;

typedef struct ty_gpu {
    ty_device device;
    const ty_driver *cu;
    CUdevice handle;
    CUcontext context; /* the primary one, which the CUDA runtime and PyTorch use too */
    CUstream stream;   /* for setting up and tearing down */
    CUmodule module, small_module, transfer_module;
    CUfunction kernels[TY_KERNEL_COUNT], small_kernels[TY_SMALL_KERNEL_COUNT],
        transfer_kernels[TY_STEP_COPY];
    ty_gemm_kernels gemms;
    ty_last_launch eager, captured;
    ty_launch launch; /* the fields that are the same for every kernel */
    uint64_t scratch_bytes;
    int32_t share;                 /* of the SMs */
    int32_t colocated;             /* the group's ranks if all of them share this GPU, else 1 */
    int32_t warps, shared_bytes;   /* of a block */
    bool starts_early;             /* the kernels support programmatic dependent launch */
    bool one_island;               /* they leave out the network */
    bool crosses_link;             /* some of what they write leaves this GPU */
    bool has_waited[TY_MAX_LANES]; /* a step of the lane's open call has waited for the headers */
    ty_poll *polls;                /* for the context of each kernel */
    bool take_turns;
    const char *path; /* hooks */
} ty_gpu;

typedef struct ty_grid {
    int32_t blocks, warps;
    uint32_t shared_bytes;
    bool follows;           /* it never starts before the kernel ahead of it has ended */
    bool acquires_counters; /* of the caller's kernel, whose release reaches only its own domain */
} ty_grid;

static inline bool ty_awaits_counters(int step, const ty_task *task)
{
    return step == TY_STEP_COMBINE_SEND && task->combine.counters.at;
}

typedef enum ty_standalone_image { TY_IMAGE_COMPAT, TY_IMAGE_NN } ty_standalone_image;

/* A kernel that runs without a group, on one GPU. */
typedef struct ty_standalone {
    struct ty_standalone *next;
    int32_t index;
    const char *name;
    ty_gpu gpu; /* only as far as its context and module */
    CUfunction function;
    int most_threads; /* of a block */
} ty_standalone;

/* Lets a kernel start once the one before has admitted it. */
#define TY_EARLY_START                                                                             \
    {                                                                                              \
        .id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,                               \
        .value.programmaticStreamSerializationAllowed = 1                                          \
    }

#define TY_CU(gpu, call, doing) ty_driver_check((gpu)->cu->call, doing)

/* Every entry point runs between these two, so the caller's current context does not matter. */
static inline CUcontext ty_gpu_enter(const ty_gpu *gpu)
{
    CUcontext theirs = NULL;
    gpu->cu->cuCtxGetCurrent(&theirs);
    if (theirs != gpu->context)
        gpu->cu->cuCtxSetCurrent(gpu->context);
    return theirs;
}

static inline ty_status ty_gpu_leave(const ty_gpu *gpu, CUcontext theirs, ty_status status)
{
    if (theirs != gpu->context)
        gpu->cu->cuCtxSetCurrent(theirs);
    return status;
}

/* backend.c: finds the driver and the GPU, and fills in its `info`. Needs no context. */
ty_status ty_gpu_describe(ty_gpu *gpu, int32_t index);

/* memory.c. All but the first are the back end's functions of the same names. */
uint64_t ty_gpu_granule(const ty_gpu *gpu);
ty_status ty_gpu_create(ty_device *device, int32_t memory, uint64_t bytes, uint64_t reach,
                        ty_mapping *mapping, int *fd);
ty_status ty_gpu_move(ty_device *device, int32_t memory, ty_mapping *mapping, int *fd);
ty_status ty_gpu_vacate(ty_device *device, ty_mapping *mapping);
ty_status ty_gpu_map(ty_device *device, int32_t memory, uint64_t bytes, int fd,
                     ty_mapping *mapping);
ty_status ty_gpu_map_named(ty_device *device, uint64_t bytes, const ty_memory_name *name,
                           ty_mapping *mapping);
void ty_gpu_unmap(ty_device *device, ty_mapping *mapping);
ty_status ty_gpu_allocate(ty_device *device, uint64_t bytes, void **memory);
ty_status ty_gpu_restart(ty_device *device);
void ty_gpu_release(ty_device *device, void *memory);
ty_status ty_gpu_copy(ty_device *device, void *to, const void *from, uint64_t bytes);

/* image.c: in the GPU's context. */
ty_status ty_gpu_hold_modules(ty_gpu *gpu);
ty_status ty_gpu_hold_standalone_module(ty_gpu *gpu, ty_standalone_image image); /* instead */
ty_status ty_gpu_hold_gemm_module(ty_gpu *gpu);                                  /* as well */
void ty_gpu_drop_modules(ty_gpu *gpu);

/* standalone.c: `name` is a constant. Only the launch is in the GPU's context. */
ty_status ty_gpu_find_standalone(int32_t index, ty_standalone_image image, const char *name,
                                 const ty_standalone **kernel);
ty_status ty_gpu_find_context(int32_t index, const ty_standalone **opened); /* with no kernel */
ty_status ty_gpu_launch_standalone(const ty_standalone *kernel, uint32_t blocks, uint32_t threads,
                                   uint32_t shared_bytes, const void *argument, CUstream stream);

/* kernel.c, launch.c and transfer.c: in the GPU's context. `more` is as for the back end's `run`.
 */
ty_status ty_gpu_start_kernel(const ty_gpu *gpu, CUfunction kernel, ty_grid grid, void *argument,
                              CUstream stream);
ty_status ty_gpu_prepare_launches(ty_gpu *gpu, const ty_window_map *map);
int32_t ty_gpu_budget(const ty_gpu *gpu, const ty_round *round, CUstream stream);
int32_t ty_gpu_shape(const ty_gpu *gpu, int step, ty_task *task, CUstream stream); /* blocks */
int32_t ty_gpu_warps_beside_gemm(const ty_gpu *gpu, const ty_round *round, int32_t blocks);
ty_status ty_gpu_launch(ty_gpu *gpu, int step, const void *job, CUstream stream, bool more);
ty_status ty_gpu_launch_transfer(ty_gpu *gpu, ty_transfer_step step, const ty_transfer_job *job,
                                 CUstream stream);

#endif
