/* Between a row's elements and floats. */
#ifndef TY_BACKEND_CUDA_DEVICE_CONVERT_CUH
#define TY_BACKEND_CUDA_DEVICE_CONVERT_CUH

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "backend/cuda/device/ptx.cuh"
#include "tokenyard.h"

/* A 32-bit word holds two elements, or one of FP32. */
DEVICE float2 widen(int32_t dtype, uint32_t word)
{
    if (dtype == TY_FP16) {
        __half2_raw pair = {(uint16_t)word, (uint16_t)(word >> 16)};
        return __half22float2(pair);
    }
    if (dtype == TY_BF16)
        return make_float2(__uint_as_float(word << 16), __uint_as_float(word & 0xFFFF0000U));
    return make_float2(__uint_as_float(word), 0.0F);
}

DEVICE uint32_t narrow(int32_t dtype, float2 value)
{
    if (dtype == TY_FP16) {
        __half2_raw pair = __float22half2_rn(value);
        return pair.x | (uint32_t)pair.y << 16;
    }
    if (dtype == TY_BF16) {
        __nv_bfloat162_raw pair = __float22bfloat162_rn(value);
        return pair.x | (uint32_t)pair.y << 16;
    }
    return __float_as_uint(value.x);
}

#endif
