/* From a warp's sums to its 16 rows of the output. They pass through shared memory as BF16, 128
 * columns at a time, and leave in whole lines. Each row has an address of its own. */
#ifndef TY_BACKEND_CUDA_GEMM_EPILOGUE_CUH
#define TY_BACKEND_CUDA_GEMM_EPILOGUE_CUH

#include "backend/cuda/ep/cast.cuh"
#include "backend/cuda/gemm/activation.cuh"

/* `row` is one of this warp's. */
DEVICE uint8_t *staged_row(gemm_memory *m, int32_t row)
{
    return &m->results[row % 8][(warp() * 2 + row / 8) * TY_HALF * 2];
}

/* Where a warp's results go. Thread t has the fields of row_in_tile. */
typedef struct destination {
    uint8_t *row; /* NULL if there is no such row */
    float weight;
    int32_t array_row; /* of the tile, among the output's scales */
} destination;

DEVICE int32_t row_in_tile(void)
{
    return warp() * WARP_ROWS + warp_lane() % WARP_ROWS;
}

/* For a tile that goes to the GEMM's own output, from `array_row` on. */
DEVICE destination place_in_output(const ty_gemm *g, ty_tile tile, int32_t array_row)
{
    destination to = {NULL, 1.0F, array_row};
    int64_t pitch = g->out_scales ? g->width : 2 * g->width;
    if (row_in_tile() < tile.rows)
        to.row = g->out + (array_row + row_in_tile()) * pitch;
    if (row_in_tile() < tile.rows && g->row_weights)
        to.weight = g->row_weights[tile.first_row + row_in_tile()];
    return to;
}

DEVICE uint32_t bf16_pair(const float *values, float first_weight, float second_weight)
{
    return narrow(TY_BF16, make_float2(values[0] * first_weight, values[1] * second_weight));
}

/* `upper` and `lower` are the weights of the thread's two rows. */
DEVICE void stage_results(gemm_memory *m, const float *values, float upper, float lower)
{
    uint8_t *to = staged_row(m, warp_lane() % WARP_ROWS) + warp_lane() / WARP_ROWS * 16;
#pragma unroll
    for (int i = 0; i < HALF_SUMS; i += 8)
        store_matrices(to + i * 4, make_uint4(bf16_pair(values + i, upper, upper),
                                              bf16_pair(values + i + 2, lower, lower),
                                              bf16_pair(values + i + 4, upper, upper),
                                              bf16_pair(values + i + 6, lower, lower)));
}

/* After separate_gates, a thread has every fourth column of its two rows. */
DEVICE void stage_separated_results(gemm_memory *m, const float *values, float upper, float lower)
{
    uint16_t *first = (uint16_t *)staged_row(m, warp_lane() / 4) + warp_lane() % 4;
    uint16_t *second = (uint16_t *)staged_row(m, warp_lane() / 4 + 8) + warp_lane() % 4;
#pragma unroll
    for (int i = 0; i < HALF_SUMS; i += 2) {
        uint32_t both = bf16_pair(values + i, upper, lower);
        first[2 * i] = (uint16_t)both;
        second[2 * i] = (uint16_t)(both >> 16);
    }
}

DEVICE void store_bf16(const ty_gemm *g, gemm_memory *m, uint8_t *my_row, int32_t column)
{
    int32_t at = warp_lane() % 16 * 16;
#pragma unroll
    for (int32_t pair = 0; pair < WARP_ROWS; pair += 2) {
        int32_t row = pair + warp_lane() / 16;
        uint8_t *to = pointer_of(row, my_row);
        uint4 piece = *(const uint4 *)(staged_row(m, row) + at);
        if (to && 2 * column + at < 2 * g->width)
            store_global((uint4 *)(to + 2 * column + at), piece);
    }
}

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
        store_bf16(g, m, my_row, column + half * TY_HALF);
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
            store_bf16(g, m, to.row, column);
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
    float sums[TILE_SUMS] = {};
    multiply_tile(kind, r, stages_of_tile(g), sums);
    if (warp_uniform(warp()) * WARP_ROWS < tile.rows)
        finish_tile(kind, g, r->memory, tile, sums, to);
}

#endif
