/* The experts' kernels, for sm_90a alone. Each kind of operands gets code of its own. */
#include "backend/cuda/gemm/fused.cuh"
#include "backend/cuda/gemm/grouped.cuh"

#define GEMM_KERNEL(kernel, run, kind)                                                             \
    extern "C" __global__ __launch_bounds__(TY_GEMM_THREADS, 1) void kernel(                       \
        ARGUMENT ty_gemm_launch l)                                                                 \
    {                                                                                              \
        run(kind, &l);                                                                             \
    }

GEMM_KERNEL(tokenyard_gemm_bf16, run_grouped, TY_BF16_OPERANDS)
GEMM_KERNEL(tokenyard_gemm_transposed, run_grouped, TY_TRANSPOSED_OPERANDS)
GEMM_KERNEL(tokenyard_gemm_fp8, run_grouped, TY_FP8_OPERANDS)
GEMM_KERNEL(tokenyard_layer_bf16, run_fused, TY_BF16_OPERANDS)
GEMM_KERNEL(tokenyard_layer_transposed, run_fused, TY_TRANSPOSED_OPERANDS)
GEMM_KERNEL(tokenyard_layer_fp8, run_fused, TY_FP8_OPERANDS)

KERNEL tokenyard_layer_start(ARGUMENT ty_gemm_launch l)
{
    await_previous_kernel();
    pull_first_strips(&l);
}
