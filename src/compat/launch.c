#include "compat/launch.h"

#include "backend/backend.h"

#ifdef TY_HAS_CUDA
#include "backend/cuda/host/gpu.h"

static ty_status run(const ty_standalone *kernel, const ty_compat_launch *launch, CUstream stream)
{
    uint32_t threads = (uint32_t)kernel->most_threads;
    uint32_t blocks = TY_MAX(1, ty_div_up(launch->threads, threads));
    if (launch->zeroed && blocks > 1)
        TY_TRY(TY_CU(&kernel->gpu,
                     cuMemsetD8Async((CUdeviceptr)launch->zeroed, 0, launch->shared_bytes, stream),
                     "clearing memory"));
    return ty_gpu_launch_standalone(kernel, blocks, threads, launch->shared_bytes, launch->argument,
                                    stream);
}

ty_status ty_compat_run(int32_t gpu, const ty_compat_launch *launch, void *stream)
{
    const ty_standalone *kernel = NULL;
    TY_TRY(ty_gpu_find_standalone(gpu, TY_IMAGE_COMPAT, launch->kernel, &kernel));
    CUcontext theirs = ty_gpu_enter(&kernel->gpu);
    return ty_gpu_leave(&kernel->gpu, theirs, run(kernel, launch, stream));
}

#else

ty_status ty_compat_run(int32_t gpu, const ty_compat_launch *launch, void *stream)
{
    (void)launch, (void)stream;
    return ty_cuda_backend.query(gpu, NULL); /* says that this build has no CUDA */
}

#endif
