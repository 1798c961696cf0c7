/* Launches the routing histogram. */
#include "backend/cuda/host/gpu.h"

#define MOST_BLOCKS 32

static ty_status launch(const ty_standalone *kernel, const ty_routing_histogram *histogram,
                        CUstream stream)
{
    uint32_t bytes = (uint32_t)((size_t)ty_histogram_counters(histogram) * sizeof(int32_t));
    uint32_t threads = (uint32_t)kernel->most_threads;
    uint32_t blocks = ty_div_up((uint32_t)(histogram->tokens * histogram->top_k), threads);
    TY_TRY(TY_CU(&kernel->gpu, cuMemsetD8Async((CUdeviceptr)histogram->counts, 0, bytes, stream),
                 "counting a batch's tokens"));
    return ty_gpu_launch_standalone(kernel, TY_MAX(1, TY_MIN(blocks, MOST_BLOCKS)), threads, bytes,
                                    histogram, stream);
}

ty_status ty_gpu_count_routing(int32_t index, const ty_routing_histogram *histogram, void *stream)
{
    const ty_standalone *kernel = NULL;
    TY_TRY(ty_gpu_find_standalone(index, TY_IMAGE_HISTOGRAM, "tokenyard_histogram", &kernel));
    CUcontext theirs = ty_gpu_enter(&kernel->gpu);
    return ty_gpu_leave(&kernel->gpu, theirs, launch(kernel, histogram, stream));
}
