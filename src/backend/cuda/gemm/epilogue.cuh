/* From a tile's sums to the output: the bias, the activation and the cast. */
#ifndef TY_BACKEND_CUDA_GEMM_EPILOGUE_CUH
#define TY_BACKEND_CUDA_GEMM_EPILOGUE_CUH

#include "backend/cuda/ep/cast.cuh"
#include "backend/cuda/gemm/training.cuh"

/* The columns are one group of each row, and are cast as a dispatch would cast them. */
DEVICE void store_fp8(const ty_gemm *g, gemm_memory *m, uint8_t *my_row, int32_t column,
                      int32_t first_row)
{
    float *scales = g->out_scales + column / TY_FP8_GROUP * g->out_scale_stride + first_row;
    int32_t part = warp_lane() % CAST_GROUP_THREADS;
#pragma unroll
    for (int32_t some = 0; some < WARP_ROWS; some += WARP / CAST_GROUP_THREADS) {
        int32_t row = some + warp_lane() / CAST_GROUP_THREADS;
        uint8_t *to = pointer_of(row, my_row);
        channels c = load_channels(staged_row(m, row) + part * CAST_THREAD_BYTES, 0,
                                   CAST_THREAD_BYTES, true);
        ty_fp8_scale scale = ty_fp8_scale_of(largest_in_group(largest_of(&c)), TY_SCALES_FLOAT);
        if (to)
            store_global((uint4 *)(to + column) + part, cast_channels(&c, scale.multiplier));
        if (to && part == 0)
            scales[row] = scale.scale;
    }
}

/* For a GEMM that has only its sums to store. This is the shortest way, and has to be: the second
 * GEMM's tiles are shallow, and the tensor cores rest meanwhile. */
DEVICE void store_sums(const ty_gemm *g, gemm_memory *m, int32_t column, const float *sums,
                       uint8_t *my_row)
{
#pragma unroll
    for (int half = 0; half < 2; half++) {
        __syncwarp();
        stage_results(m, sums + half * HALF_SUMS, 1.0F, 1.0F);
        __syncwarp();
        store_bf16(m, my_row, column + half * TY_HALF, g->width);
    }
}

DEVICE void finish_tile(ty_operands kind, const ty_gemm *g, gemm_memory *m, ty_tile tile,
                        float *sums, destination to)
{
    int32_t span = g->gate == TY_GATE_NONE ? TY_TILE_WEIGHTS : TY_HALF;
    int32_t column = tile.column * span, end = min(column + span, g->width);
    if (g->bias)
        add_bias(g, tile, sums);
    if (g->activation == TY_ACTIVATION_NONE) {
        store_sums(g, m, column, sums, to.row);
        return;
    }
    if (is_backward(kind, g)) {
        differentiate_tile(g, m, tile, sums, to.weight);
        return;
    }
    if (kind != TY_FP8_OPERANDS && g->training.preactivations)
        store_preactivations(g, m, tile, sums);
    if (g->gate == TY_GATE_INTERLEAVED)
        separate_gates(sums);
    float upper = __shfl_sync(ALL, to.weight, warp_lane() / 4);
    float lower = __shfl_sync(ALL, to.weight, warp_lane() / 4 + 8);
#pragma unroll 1
    for (; column < end; column += TY_HALF) {
        activate(kind, g, sums);
        __syncwarp();
        if (g->gate == TY_GATE_INTERLEAVED)
            stage_separated_results(m, sums, upper, lower);
        else
            stage_results(m, sums, upper, lower);
        __syncwarp();
        if (kind == TY_FP8_OPERANDS)
            store_fp8(g, m, to.row, column, to.array_row + warp() * WARP_ROWS);
        else
            store_bf16(m, to.row, column, g->width);
        EACH_OF_HALF(i) sums[i] = sums[HALF_SUMS + i];
    }
}

/* By both multipliers: all that they do with a tile. */
DEVICE void compute_tile(ty_operands kind, const ty_gemm *g, ring *r, ty_tile tile, destination to)
{
    if (tile.rows <= multiplier() * TY_BOX_ROWS) {
        skip_tile(r, stages_of_tile(g));
        return;
    }
    if (is_backward(kind, g))
        prefetch_preactivations(g, tile);
    float sums[TILE_SUMS] = {};
    multiply_tile(kind, r, stages_of_tile(g), sums);
    if (warp_uniform(warp()) * WARP_ROWS < tile.rows)
        finish_tile(kind, g, r->memory, tile, sums, to);
}

#endif
