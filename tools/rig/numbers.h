/* Seeded random numbers, and the library's number formats in plain scalar C. */
#ifndef RIG_NUMBERS_H
#define RIG_NUMBERS_H

#include "tokenyard.h"

/* SplitMix64. Any state will do. */
static inline uint64_t rig_random(uint64_t *state)
{
    uint64_t bits = *state += 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
}

/* A new seed for each `key`. */
static inline uint64_t rig_derive(uint64_t seed, uint64_t key)
{
    uint64_t state = rig_random(&seed) ^ key;
    return rig_random(&state);
}

static inline int32_t rig_below(uint64_t *state, int32_t limit)
{
    return (int32_t)(rig_random(state) % (uint64_t)limit);
}

static inline size_t rig_dtype_bytes(int32_t dtype)
{
    return dtype == TY_FP32 ? 4 : dtype == TY_BYTES ? 1 : 2;
}

/* Rows of TY_BF16, TY_FP16 or TY_FP32. Narrowing rounds to nearest even, and turns every NaN into
 * the all-ones positive one. */
void rig_widen(float *to, const void *from, int32_t dtype, int32_t count);
void rig_narrow(void *to, int32_t dtype, const float *from, int32_t count);

/* FP8 E4M3: nearest even, saturating at 448. */
uint8_t rig_e4m3(float value);
float rig_from_e4m3(uint8_t code);

/* FP4 E2M1, likewise, saturating at 6. */
uint8_t rig_e2m1(float value);

/* The 32-bit scales of a cast row. */
int32_t rig_cast_words(int32_t hidden, int32_t cast, int32_t scale_format);

/* Casts one BF16 row. Only NVFP4 has a `global_scale`. */
void rig_cast(uint8_t *to, uint32_t *scales, const uint16_t *from, int32_t hidden, int32_t cast,
              int32_t scale_format, float global_scale);

/* Replaces a BF16 row with what a cast to MXFP8 leaves of it. */
void rig_round_to_mxfp8(uint16_t *row, int32_t hidden);

#endif
