/* What happens to a thread's sums before they are stored: the bias, and the activation. */
#ifndef TY_BACKEND_CUDA_GEMM_ACTIVATION_CUH
#define TY_BACKEND_CUDA_GEMM_ACTIVATION_CUH

#include "backend/cuda/device/convert.cuh"
#include "backend/cuda/gemm/multiply.cuh"

#define EACH_OF_HALF(i) _Pragma("unroll") for (int i = 0; i < HALF_SUMS; i++)

DEVICE void add_bias(const ty_gemm *g, ty_tile tile, float *sums)
{
    int32_t outputs = ty_gemm_outputs(g);
    const uint16_t *bias = g->bias + (int64_t)tile.expert * outputs;
#pragma unroll
    for (int i = 0; i < TILE_SUMS; i += 4) {
        int32_t output = ty_gemm_first_output(g, tile.column, i / HALF_SUMS) + i % HALF_SUMS * 2 +
                         warp_lane() % 4 * 2;
        float2 pair = widen(TY_BF16, output < outputs ? *(const uint32_t *)(bias + output) : 0);
        sums[i] += pair.x, sums[i + 1] += pair.y, sums[i + 2] += pair.x, sums[i + 3] += pair.y;
    }
}

/* Puts the gates first, as if they had been a half of their own. */
DEVICE void separate_gates(float *sums)
{
    float ups[HALF_SUMS];
    EACH_OF_HALF(i) ups[i] = sums[2 * i + 1];
    EACH_OF_HALF(i) sums[i] = sums[2 * i];
    EACH_OF_HALF(i) sums[HALF_SUMS + i] = ups[i];
}

/* x * sigmoid(y). The short way is off by at most x / 4,000, which a cast to FP8 drowns. */
DEVICE float times_sigmoid(ty_operands kind, float x, float y)
{
    if (kind == TY_FP8_OPERANDS)
        return fmaf(0.5F * x, quick_tanh(0.5F * y), 0.5F * x);
    return x * quick_reciprocal(1.0F + quick_exp2(-1.44269504F * y));
}

/* Unlike fminf and fmaxf, these keep a NaN. */
DEVICE float at_most(float x, float limit)
{
    return x > limit ? limit : x;
}

DEVICE float at_least(float x, float limit)
{
    return x < limit ? limit : x;
}

/* Of the first half of the sums, in place. A gate's up projection is the second. */
DEVICE void activate(ty_operands kind, const ty_gemm *g, float *sums)
{
    float *x = sums, *ups = sums + HALF_SUMS;
    switch (g->activation) {
    case TY_ACTIVATION_SILU: EACH_OF_HALF(i) x[i] = times_sigmoid(kind, x[i], x[i]); break;
    case TY_ACTIVATION_GELU:
        EACH_OF_HALF(i) x[i] *= fmaf(0.5F, erff(x[i] * 0.70710678F), 0.5F);
        break;
    case TY_ACTIVATION_GELU_TANH: /* 1 + tanh(y) is 2 sigmoid(2y) */
        EACH_OF_HALF(i)
        x[i] = times_sigmoid(kind, x[i], 1.59576912F * x[i] * fmaf(0.044715F * x[i], x[i], 1.0F));
        break;
    case TY_ACTIVATION_RELU_SQUARED:
        EACH_OF_HALF(i) x[i] = at_least(x[i], 0.0F) * at_least(x[i], 0.0F);
        break;
    case TY_ACTIVATION_CLAMPED_SWIGLU:
        EACH_OF_HALF(i)
        {
            float gate = at_most(x[i], g->limit);
            x[i] = times_sigmoid(kind, gate, g->alpha * gate);
            ups[i] = at_least(at_most(ups[i], g->limit), -g->limit) + 1.0F;
        }
        break;
    default: break;
    }
    if (g->gate != TY_GATE_NONE)
        EACH_OF_HALF(i) x[i] *= ups[i];
}

#endif
