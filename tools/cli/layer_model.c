#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cli/layer.h"
#include "rig/numbers.h"

#define BLOCK 128
#define SHIFT 4112 /* bytes from one matrix's start in the pool to the next's */

static bool is_fp8(const cli_layer_options *o)
{
    return o->format == TY_WEIGHTS_FP8;
}

static int32_t depth_of(const cli_layer_options *o, int32_t matrix)
{
    return matrix == CLI_UP ? o->hidden : o->inner;
}

uint64_t cli_matrix_elements(const cli_layer_options *o, int32_t matrix)
{
    return (uint64_t)o->hidden * (uint64_t)o->inner * (matrix == CLI_UP ? 2 : 1);
}

uint64_t cli_matrix_bytes(const cli_layer_options *o, int32_t matrix)
{
    return cli_matrix_elements(o, matrix) * (is_fp8(o) ? 1 : 2);
}

/* A bell curve, with a deviation of 1. */
static float random_value(uint64_t *state)
{
    uint64_t bits = rig_random(state);
    int32_t sum = (int16_t)bits + (int16_t)(bits >> 16) + (int16_t)(bits >> 32);
    return (float)sum / 32768;
}

/* Fills `bytes` from a short list of values, which is much quicker than rounding each. */
static void fill(uint8_t *to, uint64_t bytes, bool fp8, float deviation, uint64_t seed)
{
    enum { VALUES = 1 << 10 };
    uint16_t values[VALUES];
    for (int32_t i = 0; i < VALUES; i += 2) {
        float value = deviation * random_value(&seed);
        values[i] = rig_e4m3(value);
        if (!fp8)
            rig_narrow(&values[i], TY_BF16, &value, 1);
        values[i + 1] = values[i] ^ (fp8 ? 0x80 : 0x8000);
    }
    for (uint64_t i = 0; fp8 && i < bytes; i++)
        to[i] = (uint8_t)values[rig_random(&seed) % VALUES];
    for (uint64_t i = 0; !fp8 && i < bytes; i += 2)
        memcpy(to + i, &values[rig_random(&seed) % VALUES], 2);
}

cli_layer_model cli_layer_model_create(const cli_layer_options *o)
{
    uint64_t bytes = cli_matrix_bytes(o, CLI_UP) + (uint64_t)o->experts * CLI_MATRICES * SHIFT;
    cli_layer_model model = {o, rig_share(bytes), bytes};
    fill(model.pool, bytes, is_fp8(o), is_fp8(o) ? 100 : 1 / sqrtf((float)o->hidden), 1);
    return model;
}

void cli_layer_model_destroy(const cli_layer_model *model)
{
    rig_unshare(model->pool, model->pool_bytes);
}

const uint8_t *cli_matrix(const cli_layer_model *model, int32_t expert, int32_t matrix)
{
    return model->pool + (uint64_t)(expert * CLI_MATRICES + matrix) * SHIFT;
}

float cli_block_scale(const cli_layer_options *o, int32_t expert, int32_t matrix, uint64_t block)
{
    uint64_t seed = rig_derive((uint64_t)expert * CLI_MATRICES + (uint64_t)matrix, block);
    return (float)(50 + rig_below(&seed, 100)) / 1e4F / sqrtf((float)depth_of(o, matrix));
}

void cli_layer_token(const cli_layer_options *o, int32_t rank, int32_t token, uint16_t *row,
                     int32_t *ids, float *weights)
{
    uint64_t seed = rig_derive((uint64_t)rank, (uint64_t)token);
    for (int32_t slot = 0; slot < o->top_k;) {
        bool is_new = true;
        ids[slot] = rig_below(&seed, o->experts);
        weights[slot] = (float)(1 + rig_below(&seed, 64)) / 64;
        for (int32_t earlier = 0; earlier < slot; earlier++)
            is_new &= ids[earlier] != ids[slot];
        slot += is_new;
    }
    for (int32_t i = 0; row && i < o->hidden; i++) {
        float value = random_value(&seed);
        uint32_t bits;
        memcpy(&bits, &value, sizeof bits);
        row[i] = (uint16_t)(bits >> 16);
    }
}

/* ---- The reference ---- */

/* What a GEMM makes of its input: BF16, and then FP8 if the weights are. */
static void round_input(const cli_layer_options *o, float *values, int32_t count)
{
    for (int32_t first = 0; first < count; first += BLOCK) {
        int32_t some = count - first < BLOCK ? count - first : BLOCK;
        uint16_t narrow[BLOCK];
        uint8_t codes[BLOCK];
        union {
            uint32_t bits;
            float value;
        } scale;
        rig_narrow(narrow, TY_BF16, values + first, some);
        rig_widen(values + first, narrow, TY_BF16, some);
        if (!is_fp8(o))
            continue;
        rig_cast(codes, &scale.bits, narrow, some, TY_CAST_FP8_PER_128, TY_SCALES_FLOAT, 1);
        for (int32_t i = 0; i < some; i++)
            values[first + i] = rig_from_e4m3(codes[i]) * scale.value;
    }
}

static void multiply(const cli_layer_model *model, int32_t expert, int32_t matrix, const float *in,
                     float *out)
{
    const cli_layer_options *o = model->options;
    const uint8_t *weights = cli_matrix(model, expert, matrix);
    uint64_t depth = (uint64_t)depth_of(o, matrix),
             outputs = cli_matrix_elements(o, matrix) / depth;
    float codes[256], wide[BLOCK];
    for (int32_t code = 0; code < 256; code++)
        codes[code] = rig_from_e4m3((uint8_t)code);
    for (uint64_t row = 0; row < outputs; row++) {
        out[row] = 0;
        for (uint64_t first = 0; first < depth; first += BLOCK) {
            int32_t some = depth - first < BLOCK ? (int32_t)(depth - first) : BLOCK;
            uint64_t at = row * depth + first,
                     block = row / BLOCK * (depth / BLOCK) + first / BLOCK;
            float sum = 0;
            if (!is_fp8(o))
                rig_widen(wide, weights + 2 * at, TY_BF16, some);
            for (int32_t i = 0; i < some; i++)
                sum += (is_fp8(o) ? codes[weights[at + (uint64_t)i]] : wide[i]) *
                       in[first + (uint64_t)i];
            out[row] += is_fp8(o) ? sum * cli_block_scale(o, expert, matrix, block) : sum;
        }
    }
}

double cli_layer_error(const cli_layer_model *model, int32_t rank, int32_t token,
                       const uint16_t *result)
{
    const cli_layer_options *o = model->options;
    size_t hidden = (size_t)o->hidden, inner = (size_t)o->inner;
    uint16_t *row = rig_calloc(hidden, sizeof *row);
    float *x = rig_calloc(3 * hidden + 2 * inner, sizeof *x), *y = x + hidden, *sum = y + hidden;
    float *gates = sum + hidden, weights[TY_MAX_TOP_K];
    int32_t ids[TY_MAX_TOP_K];
    cli_layer_token(o, rank, token, row, ids, weights);
    rig_widen(x, row, TY_BF16, o->hidden);
    round_input(o, x, o->hidden);
    for (int32_t slot = 0; slot < o->top_k; slot++) {
        multiply(model, ids[slot], CLI_UP, x, gates);
        for (size_t i = 0; i < inner; i++)
            gates[i] *= gates[inner + i] / (1 + expf(-gates[i]));
        round_input(o, gates, o->inner);
        multiply(model, ids[slot], CLI_DOWN, gates, y);
        for (size_t i = 0; i < hidden; i++)
            sum[i] += weights[slot] * y[i];
    }
    double distance = 0, length = 0;
    rig_widen(y, result, TY_BF16, o->hidden);
    for (size_t i = 0; i < hidden; i++) {
        distance += pow(y[i] - sum[i], 2);
        length += pow(sum[i], 2);
    }
    free(x);
    free(row);
    return isnan(distance) ? INFINITY : sqrt(distance / length);
}
