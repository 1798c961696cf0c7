/* The loops that touch every byte of a row. All paths give the same bits, which are also the GPU's.
 * They expect the default floating-point environment. */
#ifndef TY_BACKEND_CPU_COMMON_ROWS_H
#define TY_BACKEND_CPU_COMMON_ROWS_H

#include "protocol/fp8.h"

#define TY_CPU_NAN_16 0x7FFFU /* BF16 and FP16 */
#define TY_CPU_NAN_32 0x7FFFFFFFU

/* Rows to add up, in order, starting from +0. A bias is a row of weight 1. */
typedef struct ty_cpu_terms {
    int32_t dtype, count;
    const uint8_t *rows[TY_MAX_TOP_K + 2];
    float weights[TY_MAX_TOP_K + 2];
} ty_cpu_terms;

static inline void ty_cpu_add_term(ty_cpu_terms *terms, const uint8_t *row, float weight)
{
    terms->rows[terms->count] = row;
    terms->weights[terms->count++] = weight;
}

/* With `bypass`, stores may skip the cache. No release orders those until `drain` has run. */
typedef struct ty_cpu_path {
    const char *name;
    bool (*usable)(void);
    void (*copy)(uint8_t *to, const uint8_t *from, size_t bytes, bool bypass);
    /* `to` may be one of the terms. */
    void (*sum)(uint8_t *to, const ty_cpu_terms *terms, size_t bytes, bool bypass);
    void (*drain)(void);
    /* The greatest of `count` BF16 bit patterns, signs cleared. */
    uint32_t (*largest)(const uint16_t *values, size_t count);
    /* BF16 to FP8 E4M3. The products must be finite. */
    void (*cast)(uint8_t *to, const uint16_t *values, size_t count, float multiplier);
} ty_cpu_path;

extern const ty_cpu_path ty_cpu_portable, ty_cpu_avx2, ty_cpu_avx512;

/* The path of that name, or NULL if this processor lacks it. With no name, the best one. */
const ty_cpu_path *ty_cpu_find_path(const char *name);

/* Whether to `bypass` the cache when writing so many rows. */
bool ty_cpu_should_bypass(int64_t rows, uint32_t row_bytes);

/* Any number of rows to add up, in order and from +0, and then to scale. */
typedef struct ty_cpu_many {
    int32_t dtype, count;
    const uint8_t *const *rows;
    float scale;
} ty_cpu_many;

/* `to` may be one of the rows. */
void ty_cpu_sum_many(const ty_cpu_path *path, uint8_t *to, const ty_cpu_many *many, size_t bytes);

/* Casts a BF16 row to `format`, a ty_cast_format, and writes its scales to `scales`. Only NVFP4
 * has a `global_scale`. */
void ty_cpu_cast_row(const ty_cpu_path *path, uint8_t *to, uint8_t *scales, const uint16_t *values,
                     const ty_row_format *format, float global_scale);

#endif
