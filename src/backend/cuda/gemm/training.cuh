/* The first GEMM's epilogues in training: see ty_training. The forward pass keeps its sums. The
 * backward pass multiplies the tokens' gradients by the down projection, and takes that back
 * through the activation. A router weight's gradient is the dot of that product with the
 * activations, so the experts' results need not be kept. */
#ifndef TY_BACKEND_CUDA_GEMM_TRAINING_CUH
#define TY_BACKEND_CUDA_GEMM_TRAINING_CUH

#include "backend/cuda/gemm/activation.cuh"
#include "backend/cuda/gemm/results.cuh"

#define ROW_THREADS (TY_HALF / VECTOR_VALUES)

DEVICE bool is_backward(ty_operands kind, const ty_gemm *g)
{
    return kind != TY_FP8_OPERANDS && g->training.dots;
}

/* Where a row starts among the preactivations, or their gradients. */
DEVICE int64_t preactivations_of(const ty_gemm *g, int32_t row)
{
    return (int64_t)row * g->width * (g->training.gate == TY_GATE_NONE ? 2 : 4);
}

DEVICE void store_preactivations(const ty_gemm *g, gemm_memory *m, ty_tile tile, const float *sums)
{
    uint8_t *row = NULL;
    if (row_in_tile() < tile.rows)
        row = g->training.preactivations + preactivations_of(g, tile.first_row + row_in_tile());
#pragma unroll
    for (int half = 0; half < 2; half++) {
        __syncwarp();
        stage_results(m, sums + half * HALF_SUMS, 1.0F, 1.0F);
        __syncwarp();
        store_bf16(m, row, ty_gemm_first_output(g, tile.column, half),
                   g->gate == TY_GATE_FIRST_HALF && half == 0 ? g->width : ty_gemm_outputs(g));
    }
}

/* The preactivations of 8 columns of a row are two vectors, at these offsets. Without gates, the
 * second is the first. */
typedef struct pair_offsets {
    int64_t first, second;
} pair_offsets;

DEVICE pair_offsets pair_offsets_of(const ty_gemm *g, int32_t row, int32_t column)
{
    int32_t gate = g->training.gate;
    int64_t first = preactivations_of(g, row) + column * (gate == TY_GATE_INTERLEAVED ? 4 : 2);
    return {first, first + (gate == TY_GATE_FIRST_HALF    ? 2 * g->width
                            : gate == TY_GATE_INTERLEAVED ? 16
                                                          : 0)};
}

/* Before the main loop, so that they are in L2 by its end. */
DEVICE void prefetch_preactivations(const ty_gemm *g, ty_tile tile)
{
    int32_t step = TY_LINE / (g->training.gate == TY_GATE_INTERLEAVED ? 4 : 2);
    int32_t first = tile.column * TY_TILE_WEIGHTS, end = min(first + TY_TILE_WEIGHTS, g->width);
#pragma unroll 1
    for (int32_t column = first + warp_lane() / WARP_ROWS * step;
         column < end && row_in_tile() < tile.rows; column += 2 * step) {
        pair_offsets at = pair_offsets_of(g, tile.first_row + row_in_tile(), column);
        prefetch_l2(g->training.preactivations + at.first);
        prefetch_l2(g->training.preactivations + at.second);
    }
}

/* Two vectors of BF16. */
typedef struct pair {
    uint32_t words[VECTOR_VALUES];
} pair;

DEVICE pair load_pair(const uint8_t *array, pair_offsets at)
{
    uint4 a = __ldcs((const uint4 *)(array + at.first));
    uint4 b = __ldcs((const uint4 *)(array + at.second));
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

DEVICE uint4 vector_of(const uint32_t *words)
{
    return make_uint4(words[0], words[1], words[2], words[3]);
}

DEVICE float value_in(const uint32_t *words, int i)
{
    float2 both = widen(TY_BF16, words[i / 2]);
    return i % 2 ? both.y : both.x;
}

/* From interleaved values to the gates and then the others, and back. */
DEVICE pair separated(pair p)
{
    pair made;
    EACH_OF_VECTOR(i)
    made.words[i] =
        __byte_perm(p.words[i % 4 * 2], p.words[i % 4 * 2 + 1], i < 4 ? 0x5410 : 0x7632);
    return made;
}

DEVICE pair interleaved(pair p)
{
    pair made;
    EACH_OF_VECTOR(i)
    made.words[i] = __byte_perm(p.words[i / 2], p.words[4 + i / 2], i % 2 ? 0x7632 : 0x5410);
    return made;
}

/* For 8 columns of a row, whose sums are the `product`. Returns their part of the row's dot. */
DEVICE float differentiate_vector(const ty_gemm *g, int32_t row, int32_t column, uint4 product,
                                  pair kept, float weight)
{
    bool has_gates = g->training.gate != TY_GATE_NONE;
    bool alternate = g->training.gate == TY_GATE_INTERLEAVED;
    const uint32_t sums[] = {product.x, product.y, product.z, product.w};
    point gates[VECTOR_VALUES], ups[VECTOR_VALUES];
    if (alternate)
        kept = separated(kept);
    EACH_OF_VECTOR(i)
    {
        gates[i] = {value_in(kept.words, i), 1.0F};
        ups[i] = {has_gates ? value_in(kept.words + 4, i) : 1.0F, 1.0F};
    }
    differentiate(g, gates, ups);

    float dot = 0.0F, activations[VECTOR_VALUES], of_gates[VECTOR_VALUES], of_ups[VECTOR_VALUES];
    EACH_OF_VECTOR(i)
    {
        activations[i] = gates[i].value * ups[i].value;
        dot = fmaf(value_in(sums, i), activations[i], dot);
        of_gates[i] = value_in(sums, i) * gates[i].slope * ups[i].value;
        of_ups[i] = value_in(sums, i) * gates[i].value * ups[i].slope;
    }
    pair gradients;
    uint32_t weighted[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        weighted[i] = bf16_pair(activations + 2 * i, weight, weight);
        gradients.words[i] = bf16_pair(of_gates + 2 * i, weight, weight);
        gradients.words[4 + i] = bf16_pair(of_ups + 2 * i, weight, weight);
    }
    if (alternate)
        gradients = interleaved(gradients);
    pair_offsets at = pair_offsets_of(g, row, column);
    store_global((uint4 *)(g->out + at.first), vector_of(gradients.words));
    if (has_gates)
        store_global((uint4 *)(g->out + at.second), vector_of(gradients.words + 4));
    __stcs((uint4 *)(g->training.activations + 2 * ((int64_t)row * g->width + column)),
           vector_of(weighted));
    return dot;
}

/* The staged half of a tile, two rows at a time. The next two are loaded meanwhile. Threads beyond
 * the array load its last row or columns, and do nothing with them. */
DEVICE void differentiate_half(const ty_gemm *g, gemm_memory *m, ty_tile tile, int32_t half,
                               float my_weight)
{
    int32_t part = warp_lane() % ROW_THREADS, column = half * TY_HALF + part * VECTOR_VALUES;
    int32_t first = tile.first_row + warp() * WARP_ROWS, last = tile.first_row + tile.rows - 1;
    int32_t loaded = min(column, g->width - VECTOR_VALUES), own = warp_lane() / ROW_THREADS;
    pair next =
        load_pair(g->training.preactivations, pair_offsets_of(g, min(first + own, last), loaded));
#pragma unroll 1
    for (int32_t above = 0; above < WARP_ROWS && first + above <= last; above += 2) {
        int32_t row = first + above + own;
        pair kept = next;
        if (above + 2 < WARP_ROWS)
            next = load_pair(g->training.preactivations,
                             pair_offsets_of(g, min(row + 2, last), loaded));
        uint4 product = ((const uint4 *)staged_row(m, above + own))[part];
        float weight = __shfl_sync(ALL, my_weight, above + own), dot = 0.0F;
        if (row <= last && column < g->width)
            dot = differentiate_vector(g, row, column, product, kept, weight);
#pragma unroll
        for (int32_t apart = 1; apart < ROW_THREADS; apart *= 2)
            dot += __shfl_xor_sync(ALL, dot, apart);
        if (row <= last && part == 0)
            g->training.dots[(int64_t)row * ty_gemm_halves(g) + half] = dot;
    }
}

/* `my_weight` is that of row_in_tile. */
DEVICE void differentiate_tile(const ty_gemm *g, gemm_memory *m, ty_tile tile, float *sums,
                               float my_weight)
{
#pragma unroll 1
    for (int32_t half = 2 * tile.column; half < min(2 * tile.column + 2, ty_gemm_halves(g));
         half++) {
        __syncwarp();
        stage_results(m, sums, 1.0F, 1.0F);
        __syncwarp();
        differentiate_half(g, m, tile, half, my_weight);
        EACH_OF_HALF(i) sums[i] = sums[HALF_SUMS + i];
    }
}

#endif
