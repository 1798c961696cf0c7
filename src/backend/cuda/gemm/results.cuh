/* The way of a warp's sums to its 16 rows of an array. They pass through shared memory as BF16, 128
 * columns at a time, and leave in whole lines. Each row has an address of its own. */
#ifndef TY_BACKEND_CUDA_GEMM_RESULTS_CUH
#define TY_BACKEND_CUDA_GEMM_RESULTS_CUH

#include "backend/cuda/device/convert.cuh"
#include "backend/cuda/gemm/multiply.cuh"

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

/* The staged columns that come before `end`. */
DEVICE void store_bf16(gemm_memory *m, uint8_t *my_row, int32_t column, int32_t end)
{
    int32_t at = warp_lane() % 16 * 16;
#pragma unroll
    for (int32_t pair = 0; pair < WARP_ROWS; pair += 2) {
        int32_t row = pair + warp_lane() / 16;
        uint8_t *to = pointer_of(row, my_row);
        uint4 piece = *(const uint4 *)(staged_row(m, row) + at);
        if (to && 2 * column + at < 2 * end)
            store_global((uint4 *)(to + 2 * column + at), piece);
    }
}

#endif
