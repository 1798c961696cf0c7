/* Kernels that run without a group. With none to own it, each stays loaded once a GPU has used it.
 */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cuda/host/gpu.h"

#define LOADING "loading the kernels"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ty_standalone *loaded;

static ty_status load(ty_standalone *k, ty_standalone_image image)
{
    ty_gpu *gpu = &k->gpu;
    if (!k->name[0]) /* ty_gpu_find_context */
        return TY_OK;
    TY_TRY(ty_gpu_hold_standalone_module(gpu, image));
    TY_TRY(TY_CU(gpu, cuModuleGetFunction(&k->function, gpu->module, k->name), LOADING));
    return TY_CU(
        gpu,
        cuFuncGetAttribute(&k->most_threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, k->function),
        LOADING);
}

static ty_status open_and_load(ty_standalone *k, ty_standalone_image image)
{
    ty_gpu *gpu = &k->gpu;
    TY_TRY(ty_gpu_describe(gpu, k->index));
    TY_TRY(TY_CU(gpu, cuDevicePrimaryCtxRetain(&gpu->context, gpu->handle), "opening the GPU"));
    CUcontext theirs = ty_gpu_enter(gpu);
    ty_status status = load(k, image);
    if (status != TY_OK)
        ty_gpu_drop_modules(gpu);
    ty_gpu_leave(gpu, theirs, TY_OK);
    if (status != TY_OK)
        gpu->cu->cuDevicePrimaryCtxRelease(gpu->handle);
    return status;
}

/* With the lock held. */
static ty_status find(int32_t index, ty_standalone_image image, const char *name,
                      const ty_standalone **found)
{
    for (*found = loaded; *found; *found = (*found)->next)
        if ((*found)->index == index && strcmp((*found)->name, name) == 0)
            return TY_OK;
    ty_standalone *fresh = calloc(1, sizeof *fresh);
    if (!fresh)
        return ty_fail(TY_NO_MEMORY, -1, "no host memory for " LOADING);
    fresh->next = loaded;
    fresh->index = index;
    fresh->name = name;
    ty_status status = open_and_load(fresh, image);
    if (status == TY_OK)
        *found = loaded = fresh;
    else
        free(fresh);
    return status;
}

ty_status ty_gpu_find_standalone(int32_t index, ty_standalone_image image, const char *name,
                                 const ty_standalone **kernel)
{
    pthread_mutex_lock(&lock);
    ty_status status = find(index, image, name, kernel);
    pthread_mutex_unlock(&lock);
    return status;
}

ty_status ty_gpu_find_context(int32_t index, const ty_standalone **opened)
{
    return ty_gpu_find_standalone(index, TY_IMAGE_COMPAT, "", opened);
}

ty_status ty_gpu_launch_standalone(const ty_standalone *kernel, uint32_t blocks, uint32_t threads,
                                   uint32_t shared_bytes, const void *argument, CUstream stream)
{
    CUlaunchConfig config = {.gridDimX = blocks,
                             .gridDimY = 1,
                             .gridDimZ = 1,
                             .blockDimX = threads,
                             .blockDimY = 1,
                             .blockDimZ = 1,
                             .sharedMemBytes = shared_bytes,
                             .hStream = stream};
    void *arguments[] = {(void *)argument};
    return TY_CU(&kernel->gpu, cuLaunchKernelEx(&config, kernel->function, arguments, NULL),
                 "launching a kernel");
}
