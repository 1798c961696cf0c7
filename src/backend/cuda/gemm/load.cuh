/* The loader's half of the main loop: it hands a tile to the multipliers, stage by stage. */
#ifndef TY_BACKEND_CUDA_GEMM_LOAD_CUH
#define TY_BACKEND_CUDA_GEMM_LOAD_CUH

#include "backend/cuda/gemm/stages.cuh"

typedef enum weight_use {
    READ_ONCE,   /* so they need not stay in L2 */
    READ_AGAIN,  /* by other tiles */
    READ_BY_BOTH /* blocks of the cluster, each of which loads a half for both */
} weight_use;

/* Of those from ty_tiles_at. It has no rows if only the other block has work. */
DEVICE ty_tile own_tile(const ty_tile tiles[2])
{
    ty_tile first = tiles[0], second = tiles[1];
    return blockIdx.x % 2 ? second : first;
}

DEVICE weight_use use_of_weights(const ty_gemm *g, const ty_tile tiles[2])
{
    if (cluster_blocks() == 2 && ty_same_weights(tiles[0], tiles[1]))
        return READ_BY_BOTH;
    return ty_strips_of(g->offsets, own_tile(tiles).expert) == 1 ? READ_ONCE : READ_AGAIN;
}

/* `step` counts the tile's stages. */
DEVICE void load_weights(ty_operands kind, const ty_mapped_gemm *l, const ring *r, ty_tile tile,
                         int32_t step, weight_use use)
{
    gemm_memory *m = r->memory;
    uint64_t *full = &m->full[stage_of(r)], policy = cache_policy(use == READ_ONCE);
#pragma unroll
    for (int32_t half = 0; half < 2; half++) {
        int32_t first = ty_gemm_first_output(&l->gemm, tile.column, half);
#pragma unroll
        for (int32_t box = 0; box < (kind == TY_TRANSPOSED_OPERANDS ? 2 : 1); box++) {
            uint8_t *to = &m->weights[stage_of(r)][half][box * BOX];
            int3 at =
                kind == TY_TRANSPOSED_OPERANDS
                    ? make_int3(2 * first + box * TY_BOX_BYTES, step * TY_BOX_ROWS, tile.expert)
                    : make_int3(step * TY_BOX_BYTES, first, tile.expert);
            if (use != READ_BY_BOTH)
                box_load(to, &l->weights, at, full, policy);
            else if (half == (int32_t)(blockIdx.x % 2))
                box_load_for_both(to, &l->weights, at, full);
        }
    }
}

/* By one thread. Rows that do not fill a box come in smaller ones, since TMA is slow to
 * make up zeros for rows beyond an array. */
DEVICE void load_operands(ty_operands kind, const ty_mapped_gemm *l, const ring *r, assignment a,
                          int32_t step, weight_use use)
{
    gemm_memory *m = r->memory;
    uint64_t *full = &m->full[stage_of(r)];
    int32_t rows = (int32_t)ty_align((uint64_t)a.tile.rows, TY_FEW_ROWS);
    if (step == 0)
        m->assignments[stage_of(r)] = a;
    barrier_expect(full, rows ? (uint32_t)(rows * TY_BOX_BYTES + sizeof m->weights[0]) : 0);
    if (rows)
        load_weights(kind, l, r, a.tile, step, use);
#pragma unroll 1
    for (int32_t row = 0; row < rows;) {
        bool few = rows - row < TY_BOX_ROWS;
        box_load(&m->rows[stage_of(r)][0][0] + row * TY_BOX_BYTES, few ? &l->few_rows : &l->rows,
                 make_int3(step * TY_BOX_BYTES, a.array_row + row, 0), full, cache_policy(false));
        row += few ? TY_FEW_ROWS : TY_BOX_ROWS;
    }
}

/* Where a thread's scales of a tile start. The first two threads have a half of the weights each.
 */
typedef struct scale_sources {
    const float *rows, *weights;
} scale_sources;

DEVICE scale_sources find_scales(const ty_gemm *g, ty_tile tile, int32_t array_row)
{
    int32_t blocks = ty_gemm_outputs(g) / TY_HALF;
    int32_t block =
        min(ty_gemm_first_output(g, tile.column, warp_lane() % 2) / TY_HALF, blocks - 1);
    return {g->row_scales + (array_row + warp_lane()) * g->scale_row_stride,
            g->weight_scales + ((int64_t)tile.expert * blocks + block) * stages_of_tile(g)};
}

/* Not by TMA, which would need each expert's first scale to be aligned. */
DEVICE void load_scales(const ty_gemm *g, const ring *r, ty_tile tile, scale_sources *from)
{
    gemm_memory *m = r->memory;
#pragma unroll
    for (int32_t row = 0; row < TY_TILE_ROWS; row += WARP)
        if (row + warp_lane() < tile.rows)
            copy_float(&m->row_scales[stage_of(r)][row + warp_lane()],
                       from->rows + row * g->scale_row_stride);
    if (warp_lane() < 2)
        copy_float(&m->weight_scales[stage_of(r)][warp_lane()], from->weights);
    barrier_arrive_after_copies(&m->full[stage_of(r)]);
    from->rows += g->scale_column_stride;
    from->weights++;
}

/* A tile with no rows keeps this block in step with the other of its cluster. */
DEVICE void load_tile(ty_operands kind, const ty_mapped_gemm *l, ring *r, assignment a,
                      weight_use use)
{
    scale_sources scales = find_scales(&l->gemm, a.tile, a.array_row);
#pragma unroll 1
    for (int32_t step = 0; step < stages_of_tile(&l->gemm); step++, r->turn++) {
        await_empty(r);
        __syncwarp();
        if (elected())
            load_operands(kind, l, r, a, step, use);
        if (kind == TY_FP8_OPERANDS)
            load_scales(&l->gemm, r, a.tile, &scales);
    }
}

DEVICE void end_tiles(ty_operands kind, const ring *r)
{
    uint64_t *full = &r->memory->full[stage_of(r)];
    await_empty(r);
    if (warp_lane() == 0) {
        r->memory->assignments[stage_of(r)].tile.rows = NO_MORE_ROWS;
        barrier_expect(full, 0);
    }
    if (kind == TY_FP8_OPERANDS)
        barrier_arrive_after_copies(full);
}

#endif
