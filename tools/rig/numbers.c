#include "rig/numbers.h"

#include <math.h>
#include <stdbool.h>
#include <string.h>

#define GROUP 128 /* channels that share a scale */

static uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static float float_of(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static float power_of_two(int32_t exponent)
{
    return float_of((uint32_t)(exponent + 127) << 23);
}

/* Encodes a magnitude in a small format, by counting steps of its binade's size. A count that
 * rounds up into the next binade carries into the exponent. */
static uint32_t encode(float magnitude, int32_t least_exponent, int32_t fraction_bits)
{
    int32_t exponent = (int32_t)(bits_of(magnitude) >> 23) - 127;
    if (exponent < least_exponent)
        exponent = least_exponent;
    float steps = magnitude * power_of_two(fraction_bits - exponent);
    steps = (steps + 0x1p23F) - 0x1p23F; /* to a whole number, nearest even */
    return (uint32_t)(((exponent - least_exponent) << fraction_bits) + (int32_t)steps);
}

static float at_most(float value, float limit)
{
    return value < limit ? value : limit;
}

uint8_t rig_e4m3(float value)
{
    uint32_t sign = bits_of(value) >> 31 << 7;
    return (uint8_t)(sign | encode(at_most(fabsf(value), 448.0F), -6, 3));
}

float rig_from_e4m3(uint8_t code)
{
    int32_t exponent = code >> 3 & 15, fraction = code & 7;
    float magnitude =
        exponent ? (float)(8 + fraction) * power_of_two(exponent - 10) : (float)fraction * 0x1p-9F;
    return (code & 0x7F) == 0x7F ? NAN : code & 0x80 ? -magnitude : magnitude;
}

uint8_t rig_e2m1(float value)
{
    uint32_t sign = bits_of(value) >> 31 << 3;
    return (uint8_t)(sign | encode(at_most(fabsf(value), 6.0F), 0, 1));
}

static uint16_t to_fp16(float value)
{
    uint32_t sign = bits_of(value) >> 31 << 15;
    return isnan(value) ? 0x7FFF
                        : (uint16_t)(sign | encode(at_most(fabsf(value), 0x1p16F), -14, 10));
}

static float from_fp16(uint16_t bits)
{
    int32_t exponent = bits >> 10 & 31, fraction = bits & 1023;
    float magnitude = (float)fraction * 0x1p-24F;
    if (exponent == 31)
        magnitude = fraction ? NAN : INFINITY;
    else if (exponent > 0)
        magnitude = (float)(1024 + fraction) * power_of_two(exponent - 25);
    return float_of(bits_of(magnitude) | (uint32_t)(bits >> 15) << 31);
}

static uint16_t to_bf16(float value)
{
    uint32_t bits = bits_of(value);
    return isnan(value) ? 0x7FFF : (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

static float from_bf16(uint16_t bits)
{
    return float_of((uint32_t)bits << 16);
}

void rig_widen(float *to, const void *from, int32_t dtype, int32_t count)
{
    const uint16_t *halves = from;
    if (dtype == TY_FP32)
        memcpy(to, from, (size_t)count * sizeof(float));
    else
        for (int32_t i = 0; i < count; i++)
            to[i] = dtype == TY_FP16 ? from_fp16(halves[i]) : from_bf16(halves[i]);
}

void rig_narrow(void *to, int32_t dtype, const float *from, int32_t count)
{
    for (int32_t i = 0; i < count; i++) {
        if (dtype == TY_FP32)
            ((uint32_t *)to)[i] = isnan(from[i]) ? 0x7FFFFFFF : bits_of(from[i]);
        else
            ((uint16_t *)to)[i] = dtype == TY_FP16 ? to_fp16(from[i]) : to_bf16(from[i]);
    }
}

int32_t rig_cast_words(int32_t hidden, int32_t cast, int32_t scale_format)
{
    if (cast == TY_CAST_MXFP8 || cast == TY_CAST_NVFP4)
        return (hidden / (cast == TY_CAST_MXFP8 ? 32 : 16) + 3) / 4;
    int32_t groups = cast == TY_CAST_FP8_PER_128 ? (hidden + GROUP - 1) / GROUP : 1;
    return scale_format == TY_SCALES_UE8M0 ? (groups + 3) / 4 : groups;
}

static float largest_of(const uint16_t *from, int32_t count)
{
    int32_t most = 0; /* without their signs, bit patterns sort as magnitudes do, NaN last */
    for (int32_t i = 0; i < count; i++)
        most = (from[i] & 0x7FFF) > most ? from[i] & 0x7FFF : most;
    return from_bf16((uint16_t)most);
}

/* These two return the scale's code. */
static uint8_t cast_mxfp8(uint8_t *to, const uint16_t *from)
{
    float largest = largest_of(from, 32);
    if (!isfinite(largest)) {
        memset(to, 0x7F, 32);
        return 0xFF;
    }
    int exponent = largest < 0x1p-100F ? -127 : ilogbf(largest) - 9;
    while (ldexp(largest, -exponent) > 448)
        exponent++;
    for (int32_t i = 0; i < 32; i++)
        to[i] = rig_e4m3(from_bf16(from[i]) * power_of_two(-exponent));
    return (uint8_t)(exponent + 127);
}

static uint8_t cast_nvfp4(uint8_t *to, const uint16_t *from, float global_scale)
{
    float largest = largest_of(from, 16);
    bool usable = isfinite(largest) && global_scale > 0 && global_scale <= 0x1p118F;
    uint8_t code = usable ? rig_e4m3(global_scale * (largest / 6)) : 0x7F;
    float multiplier = usable && code ? global_scale / rig_from_e4m3(code) : 0;
    memset(to, 0, 8);
    for (int32_t i = 0; i < 16; i++) {
        float value = from_bf16(from[i]);
        value = isfinite(value) ? value * multiplier : copysignf(6, value);
        to[i / 2] |= (uint8_t)(rig_e2m1(value) << i % 2 * 4);
    }
    return code;
}

/* Returns the scale. */
static float cast_group(uint8_t *restrict to, const uint16_t *restrict from, int32_t count,
                        bool round_scale)
{
    float largest = largest_of(from, count);
    if (!isfinite(largest)) {
        memset(to, 0x7F, (size_t)count);
        return 1.0F;
    }
    largest = fmaxf(largest, 1e-4F);
    float scale = largest * (1.0F / 448.0F), multiplier = 448.0F / largest;
    if (round_scale) {
        int exponent = 0;
        if (frexpf(scale, &exponent) == 0.5F)
            exponent--;
        scale = power_of_two(exponent);
        multiplier = power_of_two(-exponent);
    }
    for (int32_t i = 0; i < count; i++)
        to[i] = rig_e4m3(from_bf16(from[i]) * multiplier);
    return scale;
}

void rig_cast(uint8_t *to, uint32_t *scales, const uint16_t *from, int32_t hidden, int32_t cast,
              int32_t scale_format, float global_scale)
{
    int32_t width = cast == TY_CAST_FP8_PER_128 ? GROUP : hidden;
    memset(scales, 0, (size_t)rig_cast_words(hidden, cast, scale_format) * sizeof(uint32_t));
    uint8_t *codes = (uint8_t *)scales;
    for (size_t at = 0; cast == TY_CAST_MXFP8 && at < (size_t)hidden; at += 32)
        codes[at / 32] = cast_mxfp8(to + at, from + at);
    for (size_t at = 0; cast == TY_CAST_NVFP4 && at < (size_t)hidden; at += 16)
        codes[at / 16] = cast_nvfp4(to + at / 2, from + at, global_scale);
    for (int32_t group = 0, at = 0; cast <= TY_CAST_FP8_PER_TOKEN && at < hidden;
         group++, at += width) {
        int32_t count = hidden - at < width ? hidden - at : width;
        float scale = cast_group(to + at, from + at, count, scale_format != TY_SCALES_FLOAT);
        if (scale_format == TY_SCALES_UE8M0)
            scales[group / 4] |= (uint32_t)(ilogbf(scale) + 127) << group % 4 * 8;
        else
            scales[group] = bits_of(scale);
    }
}

void rig_round_to_mxfp8(uint16_t *row, int32_t hidden)
{
    for (uint16_t *group = row; group < row + hidden; group += 32) {
        uint8_t codes[32];
        int32_t exponent = cast_mxfp8(codes, group) - 127;
        for (int32_t i = 0; i < 32; i++)
            group[i] = to_bf16(ldexpf(rig_from_e4m3(codes[i]), exponent));
    }
}
