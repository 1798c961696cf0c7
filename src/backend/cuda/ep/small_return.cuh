/* Return for small batches. Arrivals are dealt out to blocks, and each block raises the row flags
 * of its own. They go to the last blocks first, since reduce starts with the first. */
#ifndef TY_BACKEND_CUDA_EP_SMALL_RETURN_CUH
#define TY_BACKEND_CUDA_EP_SMALL_RETURN_CUH

#include "backend/cuda/device/round.cuh"
#include "backend/cuda/device/row_flags.cuh"
#include "backend/cuda/ep/return.cuh"

/* A block's arrivals: `count` of `all`, every `stride`-th from `first` on. */
typedef struct returning {
    rotation all;
    int32_t first, stride, count;
    share mine;
    int32_t flag_token; /* of the arrival whose flag this thread may have to raise */
    /* This warp's first arrival, if its rows are already on their way to the stage. */
    uint32_t slots;
    int32_t token;
    uint8_t *staged;
} returning;

DEVICE int32_t own_arrival(const returning *r, int32_t i)
{
    return arrival_in(r->all, r->first + i * r->stride);
}

DEVICE void stage_results(block_task task, mover *m, returning *r)
{
    const ty_combine_job *job = task.combine;
    record of = load_record(task, subwarp_of(task, false), own_arrival(r, r->mine.first), true);
    uint32_t slots = __ballot_sync(ALL, of.row >= 0), bytes = r->mine.part.end - r->mine.part.begin;
    const uint8_t *from = job->rows + (uint64_t)of.row * job->round.row.bytes + r->mine.part.begin;
    if (job->one_per_rank)
        slots = 1U << highest_bit(slots);
    if (bytes * (uint32_t)__popc(slots) > m->stage_bytes) { /* they go piece by piece, later */
        for (uint32_t at = 0; slots >> warp_lane() & 1 && at < bytes; at += TY_LINE)
            prefetch_l2(from + at);
        return;
    }
    r->slots = slots;
    r->token = of.token;
    r->staged = stage_rows(m, slots, from, bytes);
}

/* By the whole grid, before open_send: this touches no window. The plan is not checked yet, but
 * one with a nonzero `name` is complete. Only small batches give a block arrivals. */
DEVICE returning start_returning(block_task task, mover *m)
{
    const ty_plan_view *plan = &task.round->plan;
    returning r = {};
    r.stride = ty_row_senders((int32_t)gridDim.x);
    r.first = r.stride - 1 - (int32_t)blockIdx.x;
    if (r.first < 0 || header_warp() >= 0)
        return r;
    uint32_t name = plan->head->name;
    int32_t most_tokens = plan->head->most_tokens;
    r.all = rotation_of(task, plan->firsts);
    if (name == 0 || !ty_is_small(task.round, most_tokens) || r.first >= r.all.count)
        return r;
    r.count = ty_div_small(r.all.count - r.first + r.stride - 1, r.stride);
    warp_set block = {warp_uniform(warp()), warps() - HEADER_WARPS};
    r.mine = share_of(block, r.count, task.round->row.bytes, VECTOR_BYTES);
    if (warp_lane() < r.count)
        r.flag_token = plan->arrival_tokens[own_arrival(&r, warp_lane())];
    if (task.launch->simple_send && r.mine.first < r.count)
        stage_results(task, m, &r);
    return r;
}

/* By all but the header warps of a block that has arrivals, once the lane is free. */
DEVICE void finish_returning(block_task task, mover *m, const returning *r)
{
    const ty_round *round = task.round;
    span part = r->mine.part;
    int32_t next = r->mine.first;
    int32_t flag_home = source_of(task, own_arrival(r, min(warp_lane(), r->count - 1)));
    if (r->slots) {
        int32_t home = __shfl_sync(ALL, flag_home, next);
        uint8_t *to = ty_return_slot(round, peer_lanes(task), home,
                                     r->token * round->plan.top_k + warp_lane());
        if (part.begin == 0 && home != task.ctx->rank)
            m->link_rows += (uint32_t)__popc(r->slots);
        await_piece(m);
        store_staged(r->slots, to + part.begin, r->staged, part.end - part.begin);
        next += r->mine.stride;
    }
    for (; RARELY(next < r->count); next += r->mine.stride)
        return_arrival(task, m, own_arrival(r, next), part);

    if (!release_rows_if_last(task, m, warps() - HEADER_WARPS))
        return;
    if (warp_lane() < r->count)
        raise_row_flag(task, flag_home, r->flag_token);
#pragma unroll 1
    for (int32_t i = WARP + warp_lane(); i < r->count; i += WARP)
        raise_row_flag(task, source_of(task, own_arrival(r, i)),
                       round->plan.arrival_tokens[own_arrival(r, i)]);
}

#endif
