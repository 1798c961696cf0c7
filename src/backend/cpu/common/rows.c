#include "backend/cpu/common/rows.h"

#include "protocol/microscaling.h"

#define CACHED_OUTPUT_BYTES (8U << 20) /* more would be evicted before anyone reads it */

const ty_cpu_path *ty_cpu_find_path(const char *name)
{
    static const ty_cpu_path *const best_first[] = {
#ifdef __x86_64__
        &ty_cpu_avx512,
        &ty_cpu_avx2,
#endif
        &ty_cpu_portable,
        NULL,
    };
    for (const ty_cpu_path *const *path = best_first; *path; path++)
        if ((!name || strcmp(name, (*path)->name) == 0) && (*path)->usable())
            return *path;
    return NULL;
}

bool ty_cpu_should_bypass(int64_t rows, uint32_t row_bytes)
{
#ifdef __x86_64__
    /* One core of these servers writes faster through the cache, at any size. */
    if (__builtin_cpu_is("skylake-avx512") || __builtin_cpu_is("cascadelake"))
        return false;
#endif
    return (uint64_t)rows * row_bytes > CACHED_OUTPUT_BYTES;
}

static void cast_to_fp8(const ty_cpu_path *path, uint8_t *to, const uint16_t *values, size_t count,
                        float multiplier)
{
    if (ty_float_bits(multiplier) == TY_CPU_NAN_32)
        memset(to, TY_FP8_NAN, count);
    else
        path->cast(to, values, count, multiplier);
}

/* As ty_fp4_magnitude, which would cost three calls into the C library. A tie goes to the even
 * code, and NaN passes every test. */
static uint8_t to_fp4(uint16_t value, float multiplier)
{
    float v = ty_float_from_bits((value & 0x7FFFU) << 16) * multiplier;
    int steps = !(v <= 0.25F) + !(v < 0.75F) + !(v <= 1.25F) + !(v < 1.75F) + !(v <= 2.5F) +
                !(v < 3.5F) + !(v <= 5.0F);
    return (uint8_t)((value >> 12 & 8) | steps);
}

static void cast_to_fp4(uint8_t *to, const uint16_t *values, float multiplier)
{
    uint8_t codes[TY_NVFP4_GROUP];
    for (size_t i = 0; i < TY_NVFP4_GROUP; i++)
        codes[i] = to_fp4(values[i], multiplier);
    for (size_t i = 0; i < TY_NVFP4_GROUP / 2; i++)
        to[i] = (uint8_t)(codes[2 * i] | codes[2 * i + 1] << 4);
}

void ty_cpu_cast_row(const ty_cpu_path *path, uint8_t *to, uint8_t *scales, const uint16_t *values,
                     const ty_row_format *format, float global_scale)
{
    size_t total = (size_t)format->elements, group = (size_t)format->scale_group;
    memset(scales, 0, (size_t)format->num_scales * sizeof(uint32_t));

    for (size_t first = 0, index = 0; first < total; first += group, index++) {
        size_t count = TY_MIN(group, total - first);
        uint32_t largest = path->largest(values + first, count);
        if (format->scale_type == TY_SCALES_NVFP4) {
            ty_microscale scale = ty_nvfp4_scale_of(largest, global_scale);
            cast_to_fp4(to + first / 2, values + first, scale.multiplier);
            scales[index] = (uint8_t)scale.code;
        } else if (format->scale_type == TY_SCALES_MXFP8) {
            ty_microscale scale = ty_mxfp8_scale_of(largest);
            cast_to_fp8(path, to + first, values + first, count, scale.multiplier);
            scales[index] = (uint8_t)scale.code;
        } else {
            ty_fp8_scale scale = ty_fp8_scale_of(largest, format->scale_type);
            cast_to_fp8(path, to + first, values + first, count, scale.multiplier);
            if (format->scale_type == TY_SCALES_UE8M0)
                scales[index] = ty_ue8m0(scale.scale);
            else
                memcpy(scales + index * sizeof(float), &scale.scale, sizeof(float));
        }
    }
}
