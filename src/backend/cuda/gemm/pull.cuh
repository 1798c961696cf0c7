/* The fused kernel's pullers: warps that copy rows from their homes' outboxes to the first ring.
 * The dispatch ahead of this kernel has acquired the outboxes. They stay as they are until their
 * homes have this rank's header of the combine behind it. */
#ifndef TY_BACKEND_CUDA_GEMM_PULL_CUH
#define TY_BACKEND_CUDA_GEMM_PULL_CUH

#include "backend/cuda/gemm/stages.cuh"
#include "protocol/signal.h"

#define PULLERS (TY_GEMM_THREADS / WARP - MULTIPLIER_WARPS - 1) /* of a block */

/* By a whole warp. Acquires what count_releasing has released. */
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
DEVICE void count_stores(uint32_t *counter)
{
    fence_proxy_global();
    __syncwarp();
    if (warp_lane() == 0)
        count_releasing(counter);
}

/* Through registers, since the stages have all the shared memory, and past L1, which has scales. */
DEVICE void copy_row(uint4 *to, const uint4 *from, int32_t vectors)
{
    enum { DEPTH = 6 };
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

/* Returns whether it has crossed a link. */
DEVICE bool pull_row(ty_operands kind, const ty_gemm *g, const ty_fusion *f, int32_t row,
                     int32_t ring_row)
{
    ty_origin origin = f->origins[row];
    uint8_t *window = f->windows[origin.rank];
    const uint8_t *from = window + f->outbox + (uint64_t)origin.token * f->outbox_pitch;
    int32_t bytes = ty_gemm_row_bytes(g);
    if (warp_lane() == 0)
        f->returns[row] = window + f->return_slots +
                          (uint64_t)(origin.token * f->top_k + origin.slot) * f->return_pitch;
    copy_row((uint4 *)(g->rows + (int64_t)ring_row * bytes), (const uint4 *)from, bytes / 16);
#pragma unroll 1
    for (int32_t i = warp_lane(); kind == TY_FP8_OPERANDS && i < stages_of_tile(g); i += WARP)
        ((float *)g->row_scales)[(int64_t)ring_row * stages_of_tile(g) + i] =
            __ldcg((const float *)(from + f->scales_offset) + i);
    return origin.rank != f->rank;
}

/* The grid's pullers take rows in turn. */
DEVICE void pull_rows(ty_operands kind, const ty_gemm_launch *l, gemm_memory *m, int32_t puller)
{
    const ty_gemm *g = &l->gemms[0].gemm;
    const ty_fusion *f = &l->fusion;
    ty_tile_cursor strips = {g->offsets, g->experts, 1, 0, 0};
    int32_t row = puller * (int32_t)gridDim.x + (int32_t)blockIdx.x;
    uint32_t link_rows = 0;
    for (int32_t index = 0; !has_stalled(m); index++) {
        ty_tile strip = ty_tile_at(&strips, index);
        if (!strip.rows)
            break;
        for (; row < strip.first_row + strip.rows; row += PULLERS * (int32_t)gridDim.x) {
            await_condition(m, ty_slot_is_free(&f->order, f->counters, 0, index));
            link_rows +=
                pull_row(kind, g, f, row, ty_ring_row(&f->order, 0, index) + row - strip.first_row);
            count_stores(&f->counters[index].pulled);
        }
    }
    if (warp_lane() < TY_KINDS && link_rows) /* each result goes back the way its row came */
        atomicAdd((unsigned long long *)&l->state->link_rows[warp_lane()], link_rows);
}

#endif
