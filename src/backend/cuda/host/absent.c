/* The CUDA back end of a build without CUDA. */
#include "backend/backend.h"
#include "backend/cuda/gemm.h"
#include "backend/cuda/nn.h"
#include "os/error.h"

static ty_status absent(void)
{
    return ty_fail(TY_UNAVAILABLE, -1,
                   "this build of Tokenyard has no CUDA back end: install the CUDA toolkit "
                   "(12.0 or later), put nvcc on PATH, and build again");
}

static ty_status query(int32_t index, ty_device_info *info)
{
    (void)index, (void)info;
    return absent();
}

static ty_status open_device(const ty_group_options *options, const ty_hooks *hooks,
                             ty_device **device)
{
    (void)options, (void)hooks, (void)device;
    return absent();
}

ty_status ty_gpu_swiglu(int32_t index, const ty_swiglu *swiglu, void *stream)
{
    (void)index, (void)swiglu, (void)stream;
    return absent();
}

ty_status ty_gpu_clear(int32_t index, const ty_clear *clear, void *stream)
{
    (void)index, (void)clear, (void)stream;
    return absent();
}

ty_status ty_gpu_load_gemms(ty_device *device)
{
    (void)device;
    return absent();
}

ty_status ty_gpu_run_gemms(const ty_device *device, const ty_rank_context *ctx,
                           const ty_gemm *gemms, const ty_fusion *fusion, void *stream)
{
    (void)device, (void)ctx, (void)gemms, (void)fusion, (void)stream;
    return absent();
}

const ty_backend ty_cuda_backend = {.query = query, .open = open_device};
