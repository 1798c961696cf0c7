/* Both GEMMs of a layer in one kernel, which pulls its rows from their homes and stores its results
 * there: see protocol/fused.h. Blocks wait for each other, so all of them must have SMs. */
#ifndef TY_BACKEND_CUDA_GEMM_FUSED_CUH
#define TY_BACKEND_CUDA_GEMM_FUSED_CUH

#include "backend/cuda/gemm/epilogue.cuh"
#include "backend/cuda/gemm/load.cuh"
#include "backend/cuda/gemm/pull.cuh"

static_assert(TY_TILE_PARTS == MULTIPLIER_WARPS, "each warp counts its own part of a tile");

/* The loader waits for the output's slot too. The multipliers follow it through the stage. */
DEVICE void await_rows(const ty_fusion *f, gemm_memory *m, int32_t gemm, ty_tile tile)
{
    if (gemm == 0)
        await_condition(m, ty_slot_is_free(&f->order, f->counters, 1, tile.strip));
    await_condition(m, ty_rows_are_there(&f->order, f->counters, gemm, tile));
    fence_proxy_global(); /* with count_stores */
}

DEVICE void load_fused(ty_operands kind, const ty_gemm_launch *l, ring r)
{
    const ty_fusion *f = &l->fusion;
    const ty_gemm *g = &l->gemms[0].gemm;
    int32_t blocks = (int32_t)gridDim.x, size = (int32_t)cluster_blocks();
    ty_fused_cursor cursor = ty_fused_start(&f->order, g->offsets, g->experts, cluster_start());
    while (!has_stalled(r.memory)) {
        ty_tile tiles[2];
        int32_t gemm = ty_fused_next(&cursor, &f->order, blocks, size, tiles);
        if (!tiles[0].rows)
            break;
        ty_tile tile = own_tile(tiles);
        weight_use use = use_of_weights(g, tiles);
        if (tile.rows)
            await_rows(f, r.memory, gemm, tile);
        load_tile(kind, &l->gemms[gemm], &r, {tile, gemm, ty_ring_row(&f->order, gemm, tile.strip)},
                  use);
    }
    end_tiles(kind, &r);
}

/* The combine behind this kernel releases these stores with its headers. */
DEVICE destination place_at_homes(const ty_fusion *f, ty_tile tile)
{
    destination to = {NULL, 1.0F, 0};
    if (row_in_tile() < tile.rows)
        to.row = (uint8_t *)__ldcg((const unsigned long long *)f->returns + tile.first_row +
                                   row_in_tile());
    return to;
}

/* The second GEMM's counter only frees a slot. The first warp has seen all of the tile's copies
 * land, so none can still read that. A release would wait for the stores to cross their links. */
DEVICE void multiply_fused(ty_operands kind, const ty_gemm_launch *l, ring r)
{
    const ty_fusion *f = &l->fusion;
    for (assignment a = next_assignment(&r); a.tile.rows != NO_MORE_ROWS; a = next_assignment(&r)) {
        const ty_gemm *g = &l->gemms[a.gemm].gemm;
        compute_tile(kind, g, &r, a.tile,
                     a.gemm ? place_at_homes(f, a.tile)
                            : place_in_output(g, a.tile, ty_ring_row(&f->order, 1, a.tile.strip)));
        uint32_t *finished = &f->counters[a.tile.strip].finished[a.gemm];
        if (a.tile.rows && a.gemm == 0)
            count_stores(finished);
        else if (a.tile.rows && threadIdx.x == 0)
            count_relaxed(finished, TY_TILE_PARTS);
    }
}

DEVICE void run_fused(ty_operands kind, const ty_gemm_launch *l)
{
    ring r = open_ring(kind, l);
    int32_t role = warp_uniform(warp()) - MULTIPLIER_WARPS;
    if (role < 0) {
        TAKE_REGISTERS(MULTIPLIER_REGISTERS);
        multiply_fused(kind, l, r);
    } else {
        GIVE_REGISTERS_UP(OTHER_REGISTERS);
        if (role == 0)
            load_fused(kind, l, r);
        else
            pull_rows(kind, l, r.memory, role - 1);
    }
    close_ring(l, r);
}

#endif
