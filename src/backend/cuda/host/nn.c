/* Launches the kernels of tokenyard.nn. */
#include "backend/cuda/nn.h"
#include "backend/cuda/host/gpu.h"

#define BLOCK 128
#define CLEARING_THREADS (1 << 17) /* about as many as a large GPU holds */

static ty_status launch(int32_t index, const char *name, const void *argument, int64_t threads,
                        CUstream stream)
{
    const ty_standalone *kernel = NULL;
    if (threads == 0)
        return TY_OK;
    TY_TRY(ty_gpu_find_standalone(index, TY_IMAGE_NN, name, &kernel));
    uint32_t blocks = (uint32_t)((threads + BLOCK - 1) / BLOCK);
    CUcontext theirs = ty_gpu_enter(&kernel->gpu);
    ty_status status = ty_gpu_launch_standalone(kernel, blocks, BLOCK, 0, argument, stream);
    return ty_gpu_leave(&kernel->gpu, theirs, status);
}

ty_status ty_gpu_swiglu(int32_t index, const ty_swiglu *swiglu, void *stream)
{
    if (swiglu->grad_weights)
        return launch(index, "tokenyard_swiglu_backward", swiglu, swiglu->rows * 32, stream);
    int64_t bytes = swiglu->rows * swiglu->width * ty_dtype_bytes(swiglu->dtype);
    return launch(index, "tokenyard_swiglu", swiglu, bytes / ty_swiglu_unit(swiglu), stream);
}

ty_status ty_gpu_clear(int32_t index, const ty_clear *clear, void *stream)
{
    int64_t most_bytes = (clear->per_expert ? 1 : clear->count) * clear->slice_bytes;
    return launch(index, "tokenyard_clear", clear, TY_MIN(most_bytes / 16, CLEARING_THREADS),
                  stream);
}
