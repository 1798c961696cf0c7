/* The multipliers' half of the main loop. Every row goes through the same instructions in the same
 * order, wherever it lies in a tile, so its bits depend on no other row. */
#ifndef TY_BACKEND_CUDA_GEMM_MULTIPLY_CUH
#define TY_BACKEND_CUDA_GEMM_MULTIPLY_CUH

#include "backend/cuda/gemm/stages.cuh"

#define HALF_SUMS (TY_HALF / 2) /* of a thread */
#define TILE_SUMS (2 * HALF_SUMS)
#define WGMMA_BYTES 32

/* 0 or 1. */
DEVICE int32_t multiplier(void)
{
    return warp_uniform(warp() / 4);
}

/* Its tile has NO_MORE_ROWS after the last. Loops call this once before they start, and then at
 * their end: with one call at the top, ptxas keeps nothing of the main loop in uniform registers.
 */
DEVICE assignment next_assignment(const ring *r)
{
    await_full(r);
    assignment a = r->memory->assignments[stage_of(r)];
    return {{warp_uniform(a.tile.expert), warp_uniform(a.tile.column), warp_uniform(a.tile.strip),
             warp_uniform(a.tile.first_row),
             warp_uniform(has_stalled(r->memory) ? NO_MORE_ROWS : a.tile.rows)},
            warp_uniform(a.gemm),
            0};
}

/* For a multiplier that has none of the tile's rows. */
DEVICE void skip_tile(ring *r, int32_t steps)
{
#pragma unroll 1
    for (int32_t step = 0; step < steps; step++, r->turn++) {
        await_full(r);
        release_stage(r, r->turn);
    }
}

/* One stage's wgmmas are always in flight, so each stage is released a step late. */
DEVICE void multiply_bf16(bool transposed, ring *r, int32_t steps, float *sums)
{
    const uint32_t weight_bytes = transposed ? WGMMA_BYTES / 2 * TY_BOX_BYTES : WGMMA_BYTES;
    int32_t mine = multiplier();
    pin_sums(sums, TILE_SUMS);
#pragma unroll 1
    for (int32_t step = 0; step < steps; step++, r->turn++) {
        uint64_t rows = describe_operand(r->memory->rows[stage_of(r)][mine], 0);
        uint64_t weights = describe_operand(r->memory->weights[stage_of(r)], transposed ? BOX : 0);
        await_full(r);
        wgmma_begin();
#pragma unroll
        for (uint32_t i = 0; i < TY_BOX_BYTES / WGMMA_BYTES; i++)
            wgmma_bf16(sums, rows + i * WGMMA_BYTES / 16, weights + i * weight_bytes / 16,
                       transposed);
        wgmma_commit();
        WGMMA_WAIT(1);
        if (step)
            release_stage(r, r->turn - 1);
    }
    WGMMA_WAIT(0);
    pin_sums(sums, TILE_SUMS);
    release_stage(r, r->turn - 1);
}

DEVICE void start_fp8_half(float *products, uint64_t rows, uint64_t weights)
{
    pin_sums(products, HALF_SUMS);
    wgmma_begin();
#pragma unroll
    for (uint32_t i = 0; i < TY_BOX_BYTES / WGMMA_BYTES; i++)
        wgmma_fp8(products, rows + i * WGMMA_BYTES / 16, weights + i * WGMMA_BYTES / 16, i);
    wgmma_commit();
}

/* Each stage has scales of its own, so its products are added up outside the tensor cores, and in
 * full precision. Meanwhile those work for the other multiplier. All else is done while this one's
 * wgmmas run, including a look at the next stage. */
DEVICE void multiply_fp8(ring *r, int32_t steps, float *sums)
{
    const gemm_memory *m = r->memory;
    int32_t row = warp() * WARP_ROWS + warp_lane() / 4;
    uint64_t first_rows = describe_operand(m->rows[0][multiplier()], 0);
    uint64_t first_weights = describe_operand(m->weights[0], 0);
    float products[HALF_SUMS] = {}; /* or they would keep their registers through the epilogue */
    bool is_full = true;
#pragma unroll 1
    for (int32_t step = 0; step < steps; step++) {
        uint32_t stage = stage_of(r);
        uint64_t rows = first_rows + stage * (sizeof m->rows[0] / 16);
        uint64_t weights = first_weights + stage * (sizeof m->weights[0] / 16);
        if (RARELY(!is_full))
            await_full(r);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            start_fp8_half(products, rows, weights + half * (sizeof m->weights[0][0] / 16));
            float scale = m->weight_scales[stage][half];
            float upper = m->row_scales[stage][row] * scale;
            float lower = m->row_scales[stage][row + 8] * scale;
            if (half) {
                r->turn++;
                is_full = peek_full(r);
            }
            WGMMA_WAIT(0);
            pin_sums(products, HALF_SUMS);
            if (half)
                release_stage(r, r->turn - 1);
#pragma unroll
            for (int i = 0; i < HALF_SUMS; i++)
                sums[half * HALF_SUMS + i] =
                    fmaf(products[i], i % 4 < 2 ? upper : lower, sums[half * HALF_SUMS + i]);
        }
    }
}

DEVICE void multiply_tile(ty_operands kind, ring *r, int32_t steps, float *sums)
{
    if (kind == TY_FP8_OPERANDS)
        multiply_fp8(r, steps, sums);
    else
        multiply_bf16(kind == TY_TRANSPOSED_OPERANDS, r, steps, sums);
}

#endif
