/* Reduce: a home sums each token's rows, from its slots or from where they lie. */
#ifndef TY_BACKEND_CUDA_EP_REDUCE_CUH
#define TY_BACKEND_CUDA_EP_REDUCE_CUH

#include "backend/cuda/device/chunks.cuh"
#include "backend/cuda/device/row_flags.cuh"
#include "backend/cuda/ep/cast_results.cuh"
#include "backend/cuda/ep/trailers.cuh"

/* By the whole block, with a barrier to follow: each rank's buffer, still without its offset. */
DEVICE void load_places(block_task task)
{
    const ty_combine_job *job = task.combine;
#pragma unroll 1
    for (int32_t rank = warp_lane(); warp() == 0 && rank < map(task)->ranks; rank += WARP)
        places(task)[rank] = job->buffer ? ty_buffer_memories(job->buffer)[rank] : job->rows;
}

/* The token's slots that share one row: those of one rank, or of an island that has a relay. */
DEVICE uint32_t slots_summed(block_task task, ty_choice choice)
{
    const ty_rank_context *ctx = task.ctx;
    if (ty_route(ctx) != TY_ROUTE_RELAYED)
        return choice.slots;
    bool remote = choice.seat.rank >= 0 && ty_is_remote(ctx, choice.seat.rank);
    uint32_t island = remote ? (uint32_t)ctx->peers[choice.seat.rank].island : 0;
    uint32_t same =
        __ballot_sync(ALL, remote) & threads_matching(island, (uint32_t)map(task)->ranks);
    return remote ? same : choice.slots;
}

DEVICE bool is_lost(block_task task, ty_choice choice)
{
    return choice.seat.rank >= 0 && flags(task)[choice.seat.rank] & TY_HEADER_GONE;
}

/* By the whole warp: whether this thread's slot of a token has a row, unless that is lost. */
DEVICE bool brings_row(block_task task, ty_choice choice)
{
    bool carries =
        !task.combine->one_per_rank || warp_lane() == highest_bit(slots_summed(task, choice));
    return choice.seat.rank >= 0 && carries;
}

/* By the whole warp: that row, or NULL, once it has its row flag if it needs one. */
DEVICE const uint8_t *await_row(block_task task, ty_choice choice, int32_t token, int32_t place)
{
    const ty_combine_job *job = task.combine;
    int32_t source = max(0, choice.seat.rank), slot = place * job->round.plan.top_k + warp_lane();
    const uint8_t *row = NULL;
    if (brings_row(task, choice) && !is_lost(task, choice))
        row = ty_result_address(job, bases(task),
                                places(task)[source] + buffer_offsets(task)[source], choice, slot);
    if (ty_route(task.ctx) || !task.block->row_flags)
        return row;
    bool waits = choice.seat.rank >= 0 && ty_result_has_flag(job, source, flags(task)[source]);
    bool came = await_row_flag(task, waits, source, token);
    fence_tma(task);
    return came ? row : NULL;
}

/* Rows that are read in place cross a link now. Each counts with its first slice. */
DEVICE uint32_t link_rows_read(block_task task, ty_choice choice, const uint8_t *row, span part)
{
    int32_t source = choice.seat.rank;
    if (part.begin != 0 || !task.combine->buffer)
        return 0;
    return (uint32_t)__popc(
        __ballot_sync(ALL, row && source != task.ctx->rank && !ty_is_remote(task.ctx, source)));
}

/* One slot of a token. These depend on no peer, so they are loaded ahead of their use. */
typedef struct term {
    ty_choice choice;
    float weight;
} term;

DEVICE term load_term(block_task task, int32_t token, int32_t end)
{
    const ty_plan_view *plan = &task.round->plan;
    term t = {{{-1, 0}, 0, 0, 0}, 1.0F};
    if (token < end && warp_lane() < plan->top_k) {
        t.choice = plan->choices[token * plan->top_k + warp_lane()];
        if (task.combine->out.weights)
            t.weight = task.combine->out.weights[token * plan->top_k + warp_lane()];
    }
    return t;
}

/* By the whole warp. */
DEVICE float returned_side(block_task task, ty_choice choice, const uint8_t *row, int32_t place)
{
    int32_t source = choice.seat.rank;
    if (task.combine->round.row.trailer_bytes)
        return sum_trailers(task,
                            row ? ty_result_trailer(task.combine, bases(task), choice, row) : NULL);
    if (source < 0 || !(flags(task)[source] & TY_HEADER_SIDE))
        return 0.0F;
    return ty_sides_at(map(task), ty_lane_from(task.round, source), place)[warp_lane()];
}

/* Return slots are read once. `slot` is this thread's, or NULL. The next `freed` or `done` releases
 * this, as it does the reads. */
DEVICE void discard_slots(const uint8_t *slot, span part)
{
    for (uint32_t left = __ballot_sync(ALL, slot != NULL); left; left &= left - 1) {
        const uint8_t *row = pointer_of(lowest_bit(left), slot);
        for (uint32_t at = part.begin + (uint32_t)warp_lane() * TY_LINE; at < part.end;
             at += WARP * TY_LINE)
            discard_line(row + at);
    }
}

/* All but its row. */
DEVICE sum sum_for(block_task task, int32_t token, term t, bool evict_first)
{
    const ty_combine_job *job = task.combine;
    uint64_t offset = (uint64_t)token * job->round.row.bytes;
    sum s = {NULL, t.weight, {NULL, NULL}, job->out.rows + offset, evict_first};
    for (int b = 0; b < 2; b++)
        s.bias[b] = job->out.bias[b] ? job->out.bias[b] + offset : NULL;
    return s;
}

DEVICE void reduce_token(block_task task, mover *m, int32_t token, term t, int32_t place, span part)
{
    const ty_combine_job *job = task.combine;
    const ty_plan_view *plan = &job->round.plan;
    int32_t slot = token * plan->top_k + warp_lane(), source = t.choice.seat.rank;
    sum s = sum_for(task, token, t, m->evict_stores);
    s.row = await_row(task, t.choice, token, place);
    reading rows = {};
    if (!task.casts)
        rows = start_sum(m, &s, part);

    m->link_rows += link_rows_read(task, t.choice, s.row, part);
    if (part.begin == 0 && job->out.side) {
        float side = returned_side(task, t.choice, s.row, place);
        if (warp_lane() < plan->top_k)
            job->out.side[slot] = side;
    }
    if (part.begin == 0 && job->out.lost) {
        uint32_t lost = __ballot_sync(ALL, is_lost(task, t.choice));
        if (warp_lane() == 0)
            job->out.lost[token] = lost;
    }
    if (task.casts)
        sum_cast_rows(&job->round.row, &s, part,
                      __ballot_sync(ALL, s.row && ty_reads_in_place(job, source, task.ctx->rank)));
    else
        finish_sum(m, job->dtype, &s, rows);
    if (m->evict_stores && task.launch->drops) {
        bool in_slot = s.row && !ty_is_remote(task.ctx, source) &&
                       !ty_reads_in_place(job, source, task.ctx->rank);
        __syncwarp(); /* other threads have read these lines */
        span halves = {part.begin / 2, part.end / 2 / TY_LINE * TY_LINE}; /* short of the scales */
        discard_slots(in_slot ? s.row : NULL, task.casts ? halves : part);
    }
}

/* A warp's share of some tokens, ready to be summed as soon as their rows have come. */
typedef struct reduction {
    share mine;
    int32_t end;
    term next;
} reduction;

DEVICE reduction plan_reduction(block_task task, warp_set workers, int32_t first, int32_t end)
{
    reduction r = {
        share_of(workers, end - first, task.round->row.bytes, result_grain(task)), end, {}};
    r.mine.first += first;
    if (task.round->skips_output || task.round->refusal.code != TY_FAULT_NONE)
        r.end = 0;
    return r;
}

DEVICE void start_reduction(block_task task, reduction *r)
{
    r->next = load_term(task, r->mine.first, r->end);
}

DEVICE void finish_reduction(block_task task, mover *m, reduction r, int32_t shift)
{
    for (int32_t token = r.mine.first; token < r.end; token += r.mine.stride) {
        term t = r.next;
        r.next = load_term(task, token + r.mine.stride, r.end);
        reduce_token(task, m, token, t, token - shift, r.mine.part);
    }
}

DEVICE bool reduce_chunked(block_task task, mover *m, warp_set receivers)
{
    ty_ring ring = ring_of(task, TY_KIND_COMBINE, task.ctx->rank, task.round->plan.tokens);
    peers chunked_ranks = everyone(task, TY_HEADER_CHUNKED);
    warp_subset c = warp_subset_of(receivers, task.launch->depth);
    m->evict_stores = true; /* the output is far larger than the cache */
    for (int32_t index = c.index; index < ring.chunks; index += c.subsets) {
        ty_chunk chunk = ty_chunk_of(&ring, task.block->round, index);
        reduction r = plan_reduction(task, c.workers, chunk.first, chunk.end);
        start_reduction(task, &r);
        if (!await_chunk(task, TY_WAIT_READY, chunked_ranks, &chunk))
            return false;
        finish_reduction(task, m, r, chunk.shift);
        if (chunk.followed)
            signal_chunk(task, TY_WAIT_FREED, chunked_ranks, &chunk, c.workers,
                         own_counter(task, &chunk));
    }
    return true;
}

/* By one warp of the last block. It waits only for blocks that are past their last wait. */
COLD void mark_combine_failed(block_task task)
{
    const ty_combine_job *job = task.combine;
    uint64_t tokens = (uint64_t)job->round.plan.tokens;
    while (load_acquire_system(&task.launch->scratch->summing)) /* with the fence in end_summing */
        pause_ns(POLL_PAUSE_NS);
    zero_bytes(job->out.rows, tokens * job->round.row.bytes, (uint32_t)warp_lane(), WARP);
    if (job->out.lost)
        zero_bytes((uint8_t *)job->out.lost, tokens * sizeof(uint32_t), (uint32_t)warp_lane(),
                   WARP);
    if (job->out.side)
        zero_bytes((uint8_t *)job->out.side,
                   tokens * (uint64_t)job->round.plan.top_k * sizeof(float), (uint32_t)warp_lane(),
                   WARP);
}

#endif
