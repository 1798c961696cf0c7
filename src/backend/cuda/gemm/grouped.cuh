/* One grouped GEMM. A block stays on its SM, and takes every gridDim.x-th tile. */
#ifndef TY_BACKEND_CUDA_GEMM_GROUPED_CUH
#define TY_BACKEND_CUDA_GEMM_GROUPED_CUH

#include "backend/cuda/gemm/epilogue.cuh"
#include "backend/cuda/gemm/load.cuh"

/* By a warp: takes the cursor to the expert that has tile `index`, 32 experts at a time. ty_tile_at
 * would get there alone, but with many idle experts that takes as long as a tile. */
DEVICE void seek(ty_tile_cursor *c, int32_t index)
{
    for (uint32_t passed = WARP; passed == WARP && c->expert < c->experts;
         c->expert += (int32_t)passed) {
        int32_t mine = c->expert + warp_lane();
        int32_t strips = mine < c->experts ? ty_strips_of(c->offsets, mine) : 0;
        bool is_before = (c->first_strip + running_sum(strips)) * c->columns <= index;
        passed = (uint32_t)__popc(__ballot_sync(ALL, is_before));
        c->first_strip += __reduce_add_sync(ALL, is_before ? strips : 0);
    }
}

DEVICE void load_grouped(ty_operands kind, const ty_mapped_gemm *l, ring r)
{
    ty_tile_cursor cursor = {l->gemm.offsets, l->gemm.experts, ty_gemm_columns(&l->gemm), 0, 0};
    int32_t start = (int32_t)(blockIdx.x & -cluster_blocks()); /* the same for the whole cluster */
    for (int32_t index = start; !has_stalled(r.memory); index += (int32_t)gridDim.x) {
        ty_tile tiles[2];
        seek(&cursor, index);
        ty_tiles_at(&cursor, index, (int32_t)cluster_blocks(), tiles);
        if (!tiles[0].rows)
            break;
        ty_tile tile = own_tile(tiles);
        load_tile(kind, l, &r, {tile, 0, tile.first_row}, use_of_weights(&l->gemm, tiles));
    }
    end_tiles(kind, &r);
}

DEVICE void multiply_grouped(ty_operands kind, const ty_gemm *g, ring r)
{
    for (assignment a = next_assignment(&r); a.tile.rows != NO_MORE_ROWS; a = next_assignment(&r))
        compute_tile(kind, g, &r, a.tile, place_in_output(g, a.tile, a.tile.first_row));
}

DEVICE void run_grouped(ty_operands kind, const ty_gemm_launch *l)
{
    ring r = open_ring(kind, l);
    if (warp_uniform(warp()) < MULTIPLIER_WARPS) {
        TAKE_REGISTERS(MULTIPLIER_REGISTERS);
        multiply_grouped(kind, &l->gemms[0].gemm, r);
    } else {
        GIVE_REGISTERS_UP(OTHER_REGISTERS);
        if (warp_uniform(warp()) == MULTIPLIER_WARPS)
            load_grouped(kind, &l->gemms[0], r);
    }
    close_ring(l, r);
}

#endif
