/* The kernels of tokenyard.nn. Each dtype gets code of its own. */
#include "backend/cuda/nn/clear.cuh"
#include "backend/cuda/nn/swiglu.cuh"

DEVICE int64_t place_in_grid(void)
{
    return (int64_t)blockIdx.x * blockDim.x + threadIdx.x;
}

KERNEL tokenyard_swiglu(ARGUMENT ty_swiglu s)
{
    await_previous_kernel();
    switch (s.dtype) {
    case TY_BF16: swiglu_forward(TY_BF16, &s, place_in_grid()); break;
    case TY_FP16: swiglu_forward(TY_FP16, &s, place_in_grid()); break;
    default: swiglu_forward(TY_FP32, &s, place_in_grid());
    }
}

KERNEL tokenyard_swiglu_backward(ARGUMENT ty_swiglu s)
{
    await_previous_kernel();
    switch (s.dtype) {
    case TY_BF16: swiglu_backward(TY_BF16, &s, place_in_grid() / WARP); break;
    case TY_FP16: swiglu_backward(TY_FP16, &s, place_in_grid() / WARP); break;
    default: swiglu_backward(TY_FP32, &s, place_in_grid() / WARP);
    }
}

KERNEL tokenyard_clear(ARGUMENT ty_clear c)
{
    await_previous_kernel();
    if (c.per_expert)
        clear_idle_experts(&c, place_in_grid());
    else
        clear_spare_rows(&c, place_in_grid());
}
