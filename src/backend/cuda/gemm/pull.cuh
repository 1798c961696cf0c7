/* The fused kernel's pullers: warps that copy rows from their homes' outboxes to the first ring.
 * The dispatch ahead of this kernel has acquired the outboxes. They stay as they are until their
 * homes have this rank's header of the combine behind it. */
#ifndef TY_BACKEND_CUDA_GEMM_PULL_CUH
#define TY_BACKEND_CUDA_GEMM_PULL_CUH

#include "backend/cuda/gemm/stages.cuh"
#include "protocol/signal.h"

#define TICKET_ROWS 4 /* which share the latency of a ticket, their origins and a fence */
#define STRIP_TICKETS (TY_TILE_ROWS / TICKET_ROWS)

/* By a whole warp. */
DEVICE int32_t draw_ticket(uint32_t *counter)
{
    return warp_uniform(warp_lane() == 0 ? (int32_t)atomicAdd(counter, 1) : 0);
}

/* By a whole warp. Acquires what count_releasing has released, or sees count_relaxed free a slot.
 */
DEVICE void await_condition(gemm_memory *m, ty_condition c)
{
    if (!c.counter || has_stalled(m))
        return;
#pragma unroll 1
    for (uint32_t polls = 0; polls < MOST_POLLS; polls++) {
        if (__all_sync(ALL, load_acquire_device(c.counter) >= c.value))
            return;
        pause_ns(LONG_PAUSE_NS);
    }
    m->stalled = 1;
}

/* By a warp, after its stores to a ring. TMA reads those, behind the fence in await_rows. */
DEVICE void count_stores(uint32_t *counter, int32_t amount)
{
    fence_proxy_global();
    __syncwarp();
    if (warp_lane() == 0)
        count_releasing(counter, (uint32_t)amount);
}

/* Through registers, since the stages have all the shared memory, and past L1, which has scales. */
template <int DEPTH> DEVICE void copy_row(uint4 *to, const uint4 *from, int32_t vectors)
{
#pragma unroll 1
    for (int32_t at = warp_lane(); at < vectors; at += DEPTH * WARP) {
        uint4 held[DEPTH];
#pragma unroll
        for (int i = 0; i < DEPTH; i++)
            if (at + i * WARP < vectors)
                held[i] = __ldcg(from + at + i * WARP);
#pragma unroll
        for (int i = 0; i < DEPTH; i++)
            if (at + i * WARP < vectors)
                __stcg(to + at + i * WARP, held[i]);
    }
}

/* Copies `count` rows, scales and all, and notes where their results go. Returns how many of them
 * have crossed a link. */
template <int DEPTH>
DEVICE uint32_t pull_some(const ty_gemm *g, const ty_fusion *f, int32_t first, int32_t count,
                          int32_t ring_row)
{
    const uint8_t *from = NULL;
    bool crosses = false;
    if (warp_lane() < count) {
        ty_origin origin = f->origins[first + warp_lane()];
        uint8_t *window = f->windows[origin.rank];
        uint64_t slot = (uint64_t)origin.token * f->top_k + origin.slot;
        f->returns[first + warp_lane()] = window + f->return_slots + slot * f->return_pitch;
        from = window + f->outbox + (uint64_t)origin.token * f->outbox_pitch;
        crosses = origin.rank != f->rank;
    }
    uint32_t crossing = (uint32_t)__popc(__ballot_sync(ALL, crosses));
#pragma unroll 1
    for (int32_t i = 0; i < count; i++)
        copy_row<DEPTH>((uint4 *)(g->rows + (ring_row + i) * g->row_pitch),
                        (const uint4 *)pointer_of(i, from), f->row_vectors);
    return crossing;
}

/* Each result goes back the way its row came. */
DEVICE void count_crossings(const ty_gemm_launch *l, uint32_t link_rows)
{
    if (warp_lane() < TY_KINDS && link_rows)
        atomicAdd((unsigned long long *)&l->state->link_rows[warp_lane()], link_rows);
}

/* By a whole kernel, ahead of the fused one, whose few pullers would keep all its blocks waiting
 * for these. It leaves the counters as if they had. */
DEVICE void pull_first_strips(const ty_gemm_launch *l)
{
    const ty_gemm *g = &l->gemms[0].gemm;
    const ty_fusion *f = &l->fusion;
    int32_t me = (int32_t)(blockIdx.x * blockDim.x + threadIdx.x), all = gridDim.x * blockDim.x;
    for (int32_t strip = me; strip < f->most_strips; strip += all)
        f->counters[strip] = {strip < f->order.first_strips ? TY_TILE_ROWS : 0U, {0, 0}};
    if (me == 0)
        *f->tickets = {0, (uint32_t)f->order.first_strips * STRIP_TICKETS};

    ty_tile_cursor strips = {g->offsets, g->experts, 1, 0, 0};
    uint32_t link_rows = 0;
    for (int32_t row = me / WARP; row < f->order.first_strips * TY_TILE_ROWS; row += all / WARP) {
        ty_tile strip = ty_tile_at(&strips, row / TY_TILE_ROWS);
        int32_t within = row % TY_TILE_ROWS;
        if (within < strip.rows)
            link_rows += pull_some<8>(g, f, strip.first_row + within, 1,
                                      ty_ring_row(&f->order, 0, strip) + within);
    }
    fence_proxy_global(); /* with await_rows */
    count_crossings(l, link_rows);
}

DEVICE void pull_rows(const ty_gemm_launch *l, gemm_memory *m)
{
    const ty_gemm *g = &l->gemms[0].gemm;
    const ty_fusion *f = &l->fusion;
    ty_tile_cursor strips = {g->offsets, g->experts, 1, 0, 0};
    uint32_t link_rows = 0;
    while (!has_stalled(m)) {
        int32_t ticket = draw_ticket(&f->tickets->rows),
                first = ticket % STRIP_TICKETS * TICKET_ROWS;
        ty_tile strip = ty_tile_at(&strips, ticket / STRIP_TICKETS);
        int32_t count = min(strip.rows - first, TICKET_ROWS);
        if (!strip.rows)
            break;
        if (count <= 0)
            continue;
        await_condition(m, ty_slot_is_free(&f->order, f->counters, 0, strip.strip));
        link_rows += pull_some<6>(g, f, strip.first_row + first, count,
                                  ty_ring_row(&f->order, 0, strip) + first);
        count_stores(&f->counters[strip.strip].pulled, count);
    }
    count_crossings(l, link_rows);
}

#endif
