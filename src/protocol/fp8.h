/* The cast of a group of channels to FP8 E4M3. Every back end gives the same bits. */
#ifndef TY_PROTOCOL_FP8_H
#define TY_PROTOCOL_FP8_H

#include <math.h>
#include <string.h>

#include "protocol/format.h"

#define TY_FP8_LARGEST 448.0F
#define TY_FP8_NAN 0x7F

typedef struct ty_fp8_scale {
    float multiplier; /* applied before rounding to nearest even, saturating */
    float scale;      /* stored; value * scale undoes the cast */
} ty_fp8_scale;

TY_INLINE float ty_float_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

TY_INLINE uint32_t ty_float_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* `largest` is the greatest BF16 bit pattern in the group, signs cleared. E4M3 has no infinity, and
 * saturating would hide one, so a group with Inf or NaN becomes all TY_FP8_NAN, with scale 1. */
TY_INLINE ty_fp8_scale ty_fp8_scale_of(uint32_t largest, int32_t format)
{
    ty_fp8_scale result = {ty_float_from_bits(0x7FFFFFFF), 1.0F};
    if (largest >= 0x7F80)
        return result;
    float magnitude = TY_MAX(ty_float_from_bits(largest << 16), 1e-4F);
    result.scale = magnitude * (1.0F / TY_FP8_LARGEST);
    if (format == TY_SCALES_FLOAT) {
        result.multiplier = TY_FP8_LARGEST / magnitude;
    } else {
        uint32_t exponent = (ty_float_bits(result.scale) + 0x7FFFFF) >> 23;
        result.scale = ty_float_from_bits(exponent << 23);
        result.multiplier = ty_float_from_bits((254 - exponent) << 23);
    }
    return result;
}

/* For a GPU with no cast of its own: the low byte is the code of |value|, which is not NaN, and the
 * other bytes mean nothing.
 *
 * Adding 2^20 times the value's power of two leaves its four leading bits, rounded by the adder, at
 * the bottom of the sum. Denormals share the lowest power. Adding the exponent completes the code,
 * and 7 more of the power are 56 in that byte, which turns FP32's bias into FP8's. */
TY_INLINE uint32_t ty_fp8_magnitude(float value)
{
    float magnitude = fminf(fabsf(value), TY_FP8_LARGEST);
    uint32_t power = ty_float_bits(fmaxf(magnitude, 0x1p-6F)) & 0x7F800000;
    return ty_float_bits(fmaf(ty_float_from_bits(power), 0x1p20F + 7, magnitude)) + (power >> 20);
}

/* Of a code that is not NaN. Its fields in FP32's places make a number 2^120 times too small. */
TY_INLINE float ty_fp8_value(uint32_t code)
{
    return ty_float_from_bits((code & 0x80) << 24 | (code & 0x7F) << 20) * 0x1p120F;
}

TY_INLINE uint8_t ty_ue8m0(float power_of_two)
{
    return (uint8_t)(ty_float_bits(power_of_two) >> 23);
}

#endif
