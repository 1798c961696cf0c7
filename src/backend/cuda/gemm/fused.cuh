/* Both GEMMs of a layer in one kernel, which pulls its rows from their homes and stores its results
 * there: see protocol/fused.h. */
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

/* By a warp. */
DEVICE int32_t count_strips(const ty_gemm *g)
{
    int32_t strips = 0;
    for (int32_t expert = warp_lane(); expert < g->experts; expert += WARP)
        strips += ty_strips_of(g->offsets, expert);
    return __reduce_add_sync(ALL, strips);
}

/* The cluster's ticket number `turn`. It is above the `last`, which tells it from older ones. */
DEVICE int32_t next_ticket(const ty_fusion *f, gemm_memory *m, uint32_t turn, int32_t last)
{
    uint32_t *posted = &m->tickets[turn % (2 * STAGES)];
    if (cluster_blocks() == 1 || blockIdx.x % 2 == 0) {
        int32_t ticket = draw_ticket(&f->tickets->tiles);
        if (cluster_blocks() == 2 && warp_lane() == 0)
            store_relaxed_in(1, posted, (uint32_t)ticket + 1);
        return ticket;
    }
#pragma unroll 1
    for (uint32_t polls = 0; polls < MOST_POLLS; polls++) {
        int32_t ticket = warp_uniform((int32_t)load_relaxed_cluster(posted)) - 1;
        if (ticket > last)
            return ticket;
        pause_ns(LONG_PAUSE_NS);
    }
    m->stalled = 1;
    return last + 1;
}

DEVICE void load_fused(ty_operands kind, const ty_gemm_launch *l, ring r)
{
    const ty_fusion *f = &l->fusion;
    const ty_gemm *g = &l->gemms[0].gemm;
    ty_tile_cursor firsts = {g->offsets, g->experts, f->order.columns[0], 0, 0};
    ty_tile_cursor seconds = {g->offsets, g->experts, f->order.columns[1], 0, 0};
    int32_t strips = count_strips(g), size = (int32_t)cluster_blocks(), ticket = -1;
    for (uint32_t turn = 0; !has_stalled(r.memory); turn++) {
        ticket = next_ticket(f, r.memory, turn, ticket);
        ty_fused_task task = ty_fused_task_of(&f->order, strips, size, ticket);
        int32_t gemm = task.gemm;
        ty_tile tiles[2];
        if (gemm)
            ty_tiles_at(&seconds, task.index, size, tiles);
        else
            ty_tiles_at(&firsts, task.index, size, tiles);
        if (!tiles[0].rows)
            break;
        ty_tile tile = own_tile(tiles);
        weight_use use = use_of_weights(g, tiles);
        if (tile.rows)
            await_rows(f, r.memory, gemm, tile);
        load_tile(kind, &l->gemms[gemm], &r, {tile, gemm, ty_ring_row(&f->order, gemm, tile)}, use);
    }
    end_tiles(kind, &r);
}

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
                            : place_in_output(g, a.tile, ty_ring_row(&f->order, 1, a.tile)));
        uint32_t *finished = &f->counters[a.tile.strip].finished[a.gemm];
        if (a.tile.rows && a.gemm == 0)
            count_stores(finished, 1);
        else if (a.tile.rows && threadIdx.x == 0)
            count_relaxed(finished, TY_TILE_PARTS);
    }
    /* With the homes' acquire of the combine's headers. That kernel's own fence does not cover
     * these stores, since it may run in another memory-sync domain. */
    fence_system();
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
            pull_rows(l, r.memory);
    }
    close_ring(l, r);
}

#endif
