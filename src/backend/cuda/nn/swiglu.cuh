/* SwiGLU times the router's weight, and its gradients. Each reads and writes every byte once. */
#ifndef TY_BACKEND_CUDA_NN_SWIGLU_CUH
#define TY_BACKEND_CUDA_NN_SWIGLU_CUH

#include "backend/cuda/device/convert.cuh"
#include "backend/cuda/device/warp.cuh"
#include "backend/cuda/nn.h"

/* A thread's elements: ty_swiglu_unit bytes, then zeros, which add nothing to a sum. */
typedef struct packed {
    uint32_t words[4];
} packed;

DEVICE packed load_packed(const uint8_t *from, int32_t bytes)
{
    if (bytes == 16) {
        uint4 vector = *(const uint4 *)from;
        return {{vector.x, vector.y, vector.z, vector.w}};
    }
    return {{bytes == 4 ? *(const uint32_t *)from : *(const uint16_t *)from}};
}

DEVICE void store_packed(uint8_t *to, int32_t bytes, packed p)
{
    if (bytes == 16)
        *(uint4 *)to = make_uint4(p.words[0], p.words[1], p.words[2], p.words[3]);
    else if (bytes == 4)
        *(uint32_t *)to = p.words[0];
    else
        *(uint16_t *)to = (uint16_t)p.words[0];
}

DEVICE float sigmoid(float x)
{
    return 1.0F / (1.0F + expf(-x));
}

DEVICE float swiglu(float gate, float up, float weight)
{
    return gate * sigmoid(gate) * up * weight;
}

/* A thread for each unit of `inner`, so that even a few rows fill many SMs. */
DEVICE void swiglu_forward(int32_t dtype, const ty_swiglu *s, int64_t index)
{
    int32_t unit = ty_swiglu_unit(s);
    int64_t bytes = s->width * ty_dtype_bytes(dtype), at = index * unit, row = at / bytes;
    if (row >= s->rows)
        return;
    packed inner = {};
    if (row < s->offsets[s->experts]) {
        const uint8_t *from = s->gate_up + at + row * bytes;
        packed gates = load_packed(from, unit), ups = load_packed(from + bytes, unit);
        float weight = s->weights[row];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float2 gate = widen(dtype, gates.words[i]), up = widen(dtype, ups.words[i]);
            inner.words[i] = narrow(
                dtype, make_float2(swiglu(gate.x, up.x, weight), swiglu(gate.y, up.y, weight)));
        }
    }
    store_packed(s->inner + at, unit, inner);
}

typedef struct swiglu_gradients {
    float gate, up, weight;
} swiglu_gradients;

DEVICE swiglu_gradients differentiate(float grad, float gate, float up, float weight)
{
    float open = sigmoid(gate), silu = gate * open, scaled = grad * weight;
    return {scaled * up * (open + silu * (1.0F - open)), scaled * silu, grad * silu * up};
}

/* A warp for each row. It sums the weight's gradient in a fixed order, with no atomics. */
DEVICE void swiglu_backward(int32_t dtype, const ty_swiglu *s, int64_t row)
{
    if (row >= s->rows)
        return;
    int32_t unit = ty_swiglu_unit(s);
    int64_t bytes = s->width * ty_dtype_bytes(dtype);
    bool holds_token = row < s->offsets[s->experts];
    float weight = holds_token ? s->weights[row] : 0.0F, grad_weight = 0.0F;
    const uint8_t *from = s->gate_up + 2 * row * bytes;
    uint8_t *to = s->grad_gate_up + 2 * row * bytes;

    for (int64_t at = warp_lane() * unit; at < bytes; at += WARP * unit) {
        packed grad_gates = {}, grad_ups = {};
        if (holds_token) {
            packed gates = load_packed(from + at, unit), ups = load_packed(from + bytes + at, unit);
            packed grads = load_packed(s->grad_inner + row * bytes + at, unit);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                float2 gate = widen(dtype, gates.words[i]), up = widen(dtype, ups.words[i]);
                float2 grad = widen(dtype, grads.words[i]);
                swiglu_gradients x = differentiate(grad.x, gate.x, up.x, weight);
                swiglu_gradients y = differentiate(grad.y, gate.y, up.y, weight);
                grad_gates.words[i] = narrow(dtype, make_float2(x.gate, y.gate));
                grad_ups.words[i] = narrow(dtype, make_float2(x.up, y.up));
                grad_weight += x.weight + y.weight;
            }
        }
        store_packed(to + at, unit, grad_gates);
        store_packed(to + bytes + at, unit, grad_ups);
    }
    for (uint32_t step = WARP / 2; step; step /= 2)
        grad_weight += __shfl_xor_sync(ALL, grad_weight, step);
    if (warp_lane() == 0)
        s->grad_weights[row] = grad_weight;
}

#endif
