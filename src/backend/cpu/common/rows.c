#include "backend/cpu/common/rows.h"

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

void ty_cpu_cast_row(const ty_cpu_path *path, uint8_t *to, uint8_t *scales, const uint16_t *values,
                     const ty_row_format *format)
{
    size_t total = (size_t)format->elements, group = (size_t)format->scale_group;
    if (format->scale_type == TY_SCALES_UE8M0)
        memset(scales, 0, (size_t)format->num_scales * sizeof(uint32_t));

    for (size_t first = 0, index = 0; first < total; first += group, index++) {
        size_t count = TY_MIN(group, total - first);
        ty_fp8_scale scale =
            ty_fp8_scale_of(path->largest(values + first, count), format->scale_type);
        if (ty_float_bits(scale.multiplier) == TY_CPU_NAN_32)
            memset(to + first, TY_FP8_NAN, count);
        else
            path->cast(to + first, values + first, count, scale.multiplier);
        if (format->scale_type == TY_SCALES_UE8M0)
            scales[index] = ty_ue8m0(scale.scale);
        else
            memcpy(scales + index * sizeof(float), &scale.scale, sizeof(float));
    }
}
