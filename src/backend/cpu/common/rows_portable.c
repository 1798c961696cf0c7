/* The path for any processor, in loops plain enough for a compiler to vectorise. */
#include <math.h>

#include "backend/cpu/common/rows.h"

#define BLOCK 256 /* elements summed at a time */
#define SIGN 0x80000000U
#define INFINITE 0x7F800000U

/* Drops `bits` low bits, rounding to nearest even. */
static inline uint32_t round_off(uint32_t value, int bits)
{
    return (value + (1U << (bits - 1)) - 1 + (value >> bits & 1)) >> bits;
}

/* How many times the last bit of `power` goes into `magnitude`, rounded by the adder. */
static inline uint32_t in_units_of(uint32_t magnitude, float power)
{
    return ty_float_bits(ty_float_from_bits(magnitude) + power) - ty_float_bits(power);
}

/* Compilers will not vectorise a ?: that has floating-point work on only one side. */
static inline uint32_t either(bool first, uint32_t a, uint32_t b)
{
    return b ^ ((a ^ b) & -(uint32_t)first);
}

static inline float from_bf16(uint32_t bits)
{
    return ty_float_from_bits(bits << 16);
}

static inline uint16_t to_bf16(float value)
{
    return (uint16_t)(isnan(value) ? TY_CPU_NAN_16 : round_off(ty_float_bits(value), 16));
}

static inline float from_fp16(uint32_t bits)
{
    uint32_t field = bits & 0x7FFF;
    uint32_t normal = (field << 13) + ((field >= 0x7C00 ? 255U - 31 : 127U - 15) << 23);
    uint32_t denormal = ty_float_bits((float)(int32_t)field * 0x1p-24F);
    return ty_float_from_bits((bits << 16 & SIGN) | either(field < 0x400, denormal, normal));
}

static inline uint16_t to_fp16(float value)
{
    uint32_t bits = ty_float_bits(value), magnitude = bits & ~SIGN;
    uint32_t normal = TY_MIN(round_off(magnitude, 13) - ((127 - 15) << 10), 0x7C00);
    uint32_t field =
        either(magnitude < ty_float_bits(0x1p-14F), in_units_of(magnitude, 0x1p-1F), normal);
    return (uint16_t)either(magnitude > INFINITE, TY_CPU_NAN_16, (bits & SIGN) >> 16 | field);
}

static inline uint8_t to_fp8(float value)
{
    uint32_t bits = ty_float_bits(value);
    uint32_t magnitude = TY_MIN(bits & ~SIGN, ty_float_bits(TY_FP8_LARGEST));
    uint32_t normal = round_off(magnitude, 20) - ((127 - 7) << 3);
    uint32_t field =
        either(magnitude < ty_float_bits(0x1p-6F), in_units_of(magnitude, 0x1p14F), normal);
    return (uint8_t)((bits & SIGN) >> 24 | field);
}

static void widen(float *to, const void *from, size_t count, int32_t dtype)
{
    const uint16_t *halves = from;
    if (dtype == TY_FP32)
        memcpy(to, from, count * sizeof(float));
    else if (dtype == TY_FP16)
        for (size_t i = 0; i < count; i++)
            to[i] = from_fp16(halves[i]);
    else
        for (size_t i = 0; i < count; i++)
            to[i] = from_bf16(halves[i]);
}

static void narrow(void *to, const float *from, size_t count, int32_t dtype)
{
    uint16_t *halves = to;
    uint32_t *words = to;
    if (dtype == TY_FP32)
        for (size_t i = 0; i < count; i++)
            words[i] = isnan(from[i]) ? TY_CPU_NAN_32 : ty_float_bits(from[i]);
    else if (dtype == TY_FP16)
        for (size_t i = 0; i < count; i++)
            halves[i] = to_fp16(from[i]);
    else
        for (size_t i = 0; i < count; i++)
            halves[i] = to_bf16(from[i]);
}

/* Where the processor has no fused multiply-add, fmaf is slow, and a weight of 1 needs none. */
static void accumulate(float *sums, const float *values, size_t count, float weight)
{
    if (weight == 1.0F)
        for (size_t i = 0; i < count; i++)
            sums[i] += values[i];
    else
        for (size_t i = 0; i < count; i++)
            sums[i] = fmaf(weight, values[i], sums[i]);
}

static void sum(uint8_t *to, const ty_cpu_terms *terms, size_t bytes, bool bypass)
{
    (void)bypass;
    size_t size = ty_dtype_bytes(terms->dtype);
    for (size_t at = 0; at < bytes; at += BLOCK * size) {
        size_t count = TY_MIN(BLOCK, (bytes - at) / size);
        float sums[BLOCK], values[BLOCK];
        memset(sums, 0, count * sizeof(float));
        for (int32_t term = 0; term < terms->count; term++) {
            widen(values, terms->rows[term] + at, count, terms->dtype);
            accumulate(sums, values, count, terms->weights[term]);
        }
        narrow(to + at, sums, count, terms->dtype);
    }
}

static void sum_and_scale(uint8_t *to, const ty_cpu_many *many, size_t bytes)
{
    size_t size = ty_dtype_bytes(many->dtype);
    for (size_t at = 0; at < bytes; at += BLOCK * size) {
        size_t count = TY_MIN(BLOCK, (bytes - at) / size);
        float sums[BLOCK] = {0}, values[BLOCK];
        for (int32_t term = 0; term < many->count; term++) {
            widen(values, many->rows[term] + at, count, many->dtype);
            accumulate(sums, values, count, 1.0F);
        }
        for (size_t i = 0; i < count; i++)
            sums[i] *= many->scale;
        narrow(to + at, sums, count, many->dtype);
    }
}

void ty_cpu_sum_many(const ty_cpu_path *path, uint8_t *to, const ty_cpu_many *many, size_t bytes)
{
    ty_cpu_terms terms = {.dtype = many->dtype};
    if (many->scale != 1.0F || many->count > TY_MAX_TOP_K) {
        sum_and_scale(to, many, bytes);
        return;
    }
    for (int32_t term = 0; term < many->count; term++)
        ty_cpu_add_term(&terms, many->rows[term], 1.0F);
    path->sum(to, &terms, bytes, false);
}

static uint32_t largest(const uint16_t *values, size_t count)
{
    int16_t most = 0;
    for (size_t i = 0; i < count; i++) {
        int16_t magnitude = (int16_t)(values[i] & 0x7FFF);
        most = (int16_t)TY_MAX(most, magnitude);
    }
    return (uint32_t)most;
}

static void cast(uint8_t *to, const uint16_t *values, size_t count, float multiplier)
{
    for (size_t i = 0; i < count; i++)
        to[i] = to_fp8(from_bf16(values[i]) * multiplier);
}

static void copy(uint8_t *to, const uint8_t *from, size_t bytes, bool bypass)
{
    (void)bypass;
    memcpy(to, from, bytes);
}

static void drain(void)
{
}

static bool usable(void)
{
    return true;
}

const ty_cpu_path ty_cpu_portable = {"portable", usable, copy, sum, drain, largest, cast};
