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

/* ---- For the backward pass ---- */

typedef struct point {
    float value, slope;
} point;

/* Of x * sigmoid(y), where y has that slope. */
DEVICE point times_sigmoid_at(float x, float y, float slope)
{
    float sigmoid = times_sigmoid(TY_BF16_OPERANDS, 1.0F, y);
    return {x * sigmoid, fmaf(x * sigmoid * (1.0F - sigmoid), slope, sigmoid)};
}

DEVICE point gelu_at(float x)
{
    float below = fmaf(0.5F, erff(x * 0.70710678F), 0.5F);
    return {x * below, fmaf(x, 0.39894228F * quick_exp2(-0.72134752F * x * x), below)};
}

#define VECTOR_VALUES 8
#define EACH_OF_VECTOR(i) _Pragma("unroll") for (int i = 0; i < VECTOR_VALUES; i++)

/* The two factors that `activate` multiplies. Each point comes with its argument as its value, and
 * a slope of 1. */
DEVICE void differentiate(const ty_gemm *g, point *gates, point *ups)
{
    switch (g->activation) {
    case TY_ACTIVATION_SILU:
        EACH_OF_VECTOR(i) gates[i] = times_sigmoid_at(gates[i].value, gates[i].value, 1.0F);
        break;
    case TY_ACTIVATION_GELU: EACH_OF_VECTOR(i) gates[i] = gelu_at(gates[i].value); break;
    case TY_ACTIVATION_GELU_TANH:
        EACH_OF_VECTOR(i)
        {
            float x = gates[i].value, square = 0.044715F * x * x;
            gates[i] = times_sigmoid_at(x, 1.59576912F * x * (1.0F + square),
                                        1.59576912F * fmaf(3.0F, square, 1.0F));
        }
        break;
    case TY_ACTIVATION_RELU_SQUARED:
        EACH_OF_VECTOR(i)
        {
            float x = at_least(gates[i].value, 0.0F);
            gates[i] = {x * x, 2.0F * x};
        }
        break;
    default:
        EACH_OF_VECTOR(i)
        {
            float gate = at_most(gates[i].value, g->limit), up = ups[i].value;
            point inner = times_sigmoid_at(gate, g->alpha * gate, g->alpha);
            gates[i] = {inner.value, gates[i].value > g->limit ? 0.0F : inner.slope};
            ups[i] = {at_least(at_most(up, g->limit), -g->limit) + 1.0F,
                      fabsf(up) > g->limit ? 0.0F : 1.0F};
        }
    }
}

#endif
