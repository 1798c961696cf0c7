/* Launches the routing histogram. With no group to own it, its kernel stays loaded once a GPU has
 * used it. */
#include <pthread.h>
#include <stdlib.h>

#include "backend/cuda/host/gpu.h"

#define MOST_BLOCKS 32
#define DOING "counting a batch's tokens"

typedef struct taker {
    struct taker *next;
    int32_t index;
    ty_gpu gpu; /* only as far as its context and module */
    CUfunction kernel;
    int threads;
} taker;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static taker *takers;

static ty_status load(taker *t)
{
    ty_gpu *gpu = &t->gpu;
    TY_TRY(ty_gpu_hold_histogram_module(gpu));
    TY_TRY(TY_CU(gpu, cuModuleGetFunction(&t->kernel, gpu->module, "tokenyard_histogram"), DOING));
    return TY_CU(
        gpu, cuFuncGetAttribute(&t->threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, t->kernel),
        DOING);
}

static ty_status open_taker(taker *t)
{
    ty_gpu *gpu = &t->gpu;
    TY_TRY(ty_gpu_describe(gpu, t->index));
    TY_TRY(TY_CU(gpu, cuDevicePrimaryCtxRetain(&gpu->context, gpu->handle), "opening the GPU"));
    CUcontext theirs = ty_gpu_enter(gpu);
    ty_status status = load(t);
    if (status != TY_OK)
        ty_gpu_drop_modules(gpu);
    ty_gpu_leave(gpu, theirs, TY_OK);
    if (status != TY_OK)
        gpu->cu->cuDevicePrimaryCtxRelease(gpu->handle);
    return status;
}

/* With the lock held. */
static ty_status find_taker(int32_t index, const taker **found)
{
    for (*found = takers; *found; *found = (*found)->next)
        if ((*found)->index == index)
            return TY_OK;
    taker *fresh = calloc(1, sizeof *fresh);
    if (!fresh)
        return ty_fail(TY_NO_MEMORY, -1, "no host memory for " DOING);
    fresh->next = takers;
    fresh->index = index;
    ty_status status = open_taker(fresh);
    if (status == TY_OK)
        *found = takers = fresh;
    else
        free(fresh);
    return status;
}

static ty_status launch(const taker *t, const ty_routing_histogram *histogram, CUstream stream)
{
    size_t bytes = (size_t)ty_histogram_counters(histogram) * sizeof(int32_t);
    uint32_t threads = (uint32_t)t->threads;
    uint32_t blocks = ty_div_up((uint32_t)(histogram->tokens * histogram->top_k), threads);
    CUlaunchConfig config = {.gridDimX = TY_MAX(1, TY_MIN(blocks, MOST_BLOCKS)),
                             .gridDimY = 1,
                             .gridDimZ = 1,
                             .blockDimX = threads,
                             .blockDimY = 1,
                             .blockDimZ = 1,
                             .sharedMemBytes = (unsigned)bytes,
                             .hStream = stream};
    void *arguments[] = {(void *)histogram};
    TY_TRY(
        TY_CU(&t->gpu, cuMemsetD8Async((CUdeviceptr)histogram->counts, 0, bytes, stream), DOING));
    return TY_CU(&t->gpu, cuLaunchKernelEx(&config, t->kernel, arguments, NULL), DOING);
}

ty_status ty_gpu_count_routing(int32_t index, const ty_routing_histogram *histogram, void *stream)
{
    const taker *t = NULL;
    pthread_mutex_lock(&lock);
    ty_status status = find_taker(index, &t);
    pthread_mutex_unlock(&lock);
    if (!t)
        return status;
    CUcontext theirs = ty_gpu_enter(&t->gpu);
    return ty_gpu_leave(&t->gpu, theirs, launch(t, histogram, stream));
}
