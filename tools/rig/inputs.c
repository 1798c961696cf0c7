#include "rig/inputs.h"

#include <math.h>
#include <string.h>

enum { TOKEN, SCALES, RESULT, BIAS, SIDE, WEIGHT };

static uint64_t seed_of(uint64_t seed, int purpose, int32_t token, int32_t slot)
{
    return rig_derive(seed, (uint64_t)token << 16 | (uint64_t)slot << 8 | (uint64_t)purpose);
}

/* Random words, with only the bits in `keep` left to chance and those in `set` set. */
static void scatter(void *to, size_t bytes, uint64_t state, uint64_t keep, uint64_t set)
{
    uint8_t *at = to;
    for (; bytes >= 8; bytes -= 8, at += 8) {
        uint64_t word = (rig_random(&state) & keep) | set;
        memcpy(at, &word, 8);
    }
    uint64_t word = (rig_random(&state) & keep) | set;
    memcpy(at, &word, bytes);
}

/* Bit masks of a type, repeated to fill a word. An ordinary number is `varying` bits over `base`:
 * its magnitude lies between 2^-7 and 2, so that no term of a sum vanishes beside another. */
static const struct {
    uint64_t sign, exponent, varying, base;
} masks[] = {
    [TY_BF16] = {0x8000800080008000, 0x7F807F807F807F80, 0x83FF83FF83FF83FF, 0x3C003C003C003C00},
    [TY_FP16] = {0x8000800080008000, 0x7C007C007C007C00, 0x9FFF9FFF9FFF9FFF, 0x2000200020002000},
    [TY_FP32] = {0x8000000080000000, 0x7F8000007F800000, 0x83FFFFFF83FFFFFF, 0x3C0000003C000000},
    [TY_BYTES] = {0, 0, UINT64_MAX, 0},
};

static void set_element(void *row, int32_t dtype, int32_t column, float value)
{
    rig_narrow((uint8_t *)row + (size_t)column * rig_dtype_bytes(dtype), dtype, &value, 1);
}

/* Fills a little over half of all rows with special values. */
static void fill_special(void *row, int32_t hidden, int32_t dtype, uint64_t state)
{
    size_t bytes = (size_t)hidden * rig_dtype_bytes(dtype);
    uint64_t exponent = masks[dtype].exponent, lowest_exponent_bit = exponent & ~(exponent << 1);
    int32_t column = rig_below(&state, hidden);
    switch (rig_below(&state, 16)) {
    case 0: scatter(row, bytes, state, 0, 0); break;
    case 1: scatter(row, bytes, state, masks[dtype].sign, 0); break;
    case 2: scatter(row, bytes, state, ~exponent, 0); break; /* denormal */
    case 3:
        scatter(row, bytes, state, ~exponent, exponent & ~lowest_exponent_bit);
        break; /* huge */
    case 4: scatter(row, bytes, state, UINT64_MAX, 0); break;
    case 5: set_element(row, dtype, column, INFINITY); break;
    case 6: set_element(row, dtype, column, -INFINITY); break;
    case 7: set_element(row, dtype, column, NAN); break;
    case 8: /* a cast then multiplies by exactly 1, which leaves many ties to round */
        for (column %= 128; column < hidden; column += 128)
            set_element(row, dtype, column, 448.0F);
        break;
    default: break;
    }
}

static void fill_row(void *row, int32_t hidden, int32_t dtype, bool exotic, uint64_t state)
{
    scatter(row, (size_t)hidden * rig_dtype_bytes(dtype), state, masks[dtype].varying,
            masks[dtype].base);
    if (exotic && dtype != TY_BYTES)
        fill_special(row, hidden, dtype, ~state);
}

/* BF16 for a cast: 16 binades, to reach FP8's denormals, placed anew for each token and 128
 * channels, so that a scale in the wrong place shows even if it is a power of two. */
static void fill_for_cast(uint16_t *row, int32_t hidden, bool exotic, uint64_t state)
{
    scatter(row, (size_t)hidden * 2, state, 0x87FF87FF87FF87FF, 0);
    uint64_t shifts = ~state;
    int32_t lowest = 100 + rig_below(&shifts, 16);
    for (int32_t at = 0; at < hidden; at += 128) {
        int32_t shift = (lowest + rig_below(&shifts, 8)) << 7;
        for (int32_t i = at; i < at + 128 && i < hidden; i++)
            row[i] = (uint16_t)(row[i] + shift);
    }
    if (exotic)
        fill_special(row, hidden, TY_BF16, shifts);
}

void rig_token_row(void *row, const rig_dispatch *dispatch, int32_t token)
{
    uint64_t seed = seed_of(dispatch->seed, TOKEN, token, 0);
    if (dispatch->cast != TY_CAST_NONE)
        fill_for_cast(row, dispatch->hidden, dispatch->exotic, seed);
    else
        fill_row(row, dispatch->hidden, dispatch->dtype, dispatch->exotic, seed);
}

void rig_token_scales(void *scales, const rig_dispatch *dispatch, int32_t token)
{
    scatter(scales, (size_t)dispatch->num_scales * (size_t)dispatch->scale_bytes,
            seed_of(dispatch->seed, SCALES, token, 0), UINT64_MAX, 0);
}

void rig_result_row(void *row, const rig_combine *combine, int32_t token, int32_t slot)
{
    uint64_t seed = combine->echo ? seed_of(combine->seed, TOKEN, token, 0)
                                  : seed_of(combine->seed, RESULT, token, slot);
    fill_row(row, combine->hidden, combine->dtype, combine->exotic, seed);
}

void rig_bias_row(void *row, const rig_combine *combine, int32_t token, int32_t which)
{
    fill_row(row, combine->hidden, combine->dtype, combine->exotic,
             seed_of(combine->seed, BIAS, token, which));
}

/* Between 1/4 and 5/4, with a full fraction, so that an unfused multiply shows. */
static float fraction(uint64_t bits)
{
    return 0.25F + (float)(bits >> 40) * 0x1p-24F;
}

float rig_side(uint64_t seed, int32_t token, int32_t slot)
{
    return fraction(seed_of(seed, SIDE, token, slot));
}

float rig_weight(uint64_t seed, int32_t token, int32_t slot)
{
    return fraction(seed_of(seed, WEIGHT, token, slot));
}
