/* The casts to MXFP8 and NVFP4, whose few channels share a scale of one byte. Every back end gives
 * the same bits. */
#ifndef TY_PROTOCOL_MICROSCALING_H
#define TY_PROTOCOL_MICROSCALING_H

#include "protocol/fp8.h"

#define TY_FP4_LARGEST 6.0F
#define TY_UE8M0_NAN 0xFF
#define TY_LARGEST_GLOBAL_SCALE 0x1p118F /* over the least scale, it is still finite */

typedef struct ty_microscale {
    float multiplier; /* applied before rounding to nearest even, saturating */
    uint32_t code;    /* stored */
} ty_microscale;

/* In both of these, `largest` is as for ty_fp8_scale_of.
 *
 * The least power of two that brings the group within 448, which is 1.75 * 2^8: a fraction above
 * 0.75 carries into the exponent. A multiplier that is NaN makes all channels so. */
TY_INLINE ty_microscale ty_mxfp8_scale_of(uint32_t largest)
{
    uint32_t code = TY_MAX((largest + 0x1F) >> 7, 8U) - 8;
    ty_microscale finite = {ty_float_from_bits((254 - code) << 23), code};
    ty_microscale other = {ty_float_from_bits(0x7FFFFFFF), TY_UE8M0_NAN};
    return largest < 0x7F80 ? finite : other;
}

/* The least code is a denormal. TY_UE8M0_NAN gives infinity. */
TY_INLINE float ty_ue8m0_value(uint32_t code)
{
    return ty_float_from_bits(TY_MAX(code << 23, 1U << 22));
}

/* FP4 has no NaN, so only the scale can show one. */
TY_INLINE ty_microscale ty_nvfp4_scale_of(uint32_t largest, float global_scale)
{
    ty_microscale result = {0.0F, TY_FP8_NAN};
    if (largest >= 0x7F80 || !(global_scale > 0 && global_scale <= TY_LARGEST_GLOBAL_SCALE))
        return result;
    float wanted = global_scale * (ty_float_from_bits(largest << 16) / TY_FP4_LARGEST);
    result.code = ty_fp8_magnitude(wanted) & 0xFF;
    if (result.code)
        result.multiplier = global_scale / ty_fp8_value(result.code);
    return result;
}

/* The low byte is the E2M1 code of |value|, by the method of ty_fp8_magnitude. NaN saturates. */
TY_INLINE uint32_t ty_fp4_magnitude(float value)
{
    float magnitude = fminf(fabsf(value), TY_FP4_LARGEST);
    uint32_t power = ty_float_bits(fmaxf(magnitude, 1.0F)) & 0x7F800000;
    return ty_float_bits(fmaf(ty_float_from_bits(power), 0x1p22F + 1, magnitude)) + (power >> 22);
}

#endif
