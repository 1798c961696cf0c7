/* The steps of a combine. They are called like those of dispatch.cuh. */
#ifndef TY_BACKEND_CUDA_EP_COMBINE_CUH
#define TY_BACKEND_CUDA_EP_COMBINE_CUH

#include "backend/cuda/device/round.cuh"
#include "backend/cuda/ep/forward.cuh"
#include "backend/cuda/ep/small_reduce.cuh"
#include "backend/cuda/ep/small_return.cuh"

/* By the whole grid, for a large batch or several islands: the block that finishes last sends the
 * headers. */
DEVICE void return_before_headers(block_task task, mover *m, bool has_first_rows, bool has_batch,
                                  bool group_ok)
{
    const ty_combine_job *job = task.combine;
    if (group_ok) {
        write_headers(task, ty_combine_flags(job, task.block->most_tokens), job->buffer_offset);
        if (has_first_rows)
            send_first_rows(task);
        group_ok = !has_batch || return_batch(task, m);
    }
    report_link_rows(task, m);
    bool any_error = !group_ok;
    if (close_send(task, TY_KIND_COMBINE, &any_error))
        send_headers(task);
}

/* By the whole grid, after prepare_block. False if the group has failed. */
DEVICE bool send_results(block_task task, mover *m, bool fused)
{
    const ty_combine_job *job = task.combine;
    bool accepted = fused || job->round.refusal.code == TY_FAULT_NONE;
    bool has_first_rows = accepted && is_header_block() && job->buffer;
    returning small = {};
    if (accepted && ty_pushes(job))
        load_firsts(task);
    if (accepted && !ty_route(task.ctx) && ty_pushes(job))
        small = start_returning(task, m);
    if (has_first_rows)
        load_first_rows(task);

    if (!ty_route(task.ctx) && is_header_block())
        prepare_header(task, job->buffer_offset);
    bool group_ok = open_send(task);
    if (!fused)
        launch_dependents();

    uint32_t header_flags = ty_combine_flags(job, task.block->most_tokens);
    bool has_batch = round_ok(task) && ty_pushes(job) && !(header_flags & TY_HEADER_CHUNKED);
    if (!fused &&
        (ty_route(task.ctx) || (has_batch && !ty_is_small(task.round, task.block->most_tokens)))) {
        return_before_headers(task, m, has_first_rows, has_batch, group_ok);
        return group_ok;
    }
    header_flags |= has_batch ? TY_HEADER_ROW_FLAGS : 0;
    if (threadIdx.x == blockDim.x - 1)
        task.block->own_flags = header_flags;
    if (group_ok && is_header_block()) {
        copy_headers(task, header_flags, has_first_rows);
        send_headers_early(task);
    }
    if (group_ok && has_batch && small.count)
        finish_returning(task, m, &small);
    else if (small.slots)
        await_piece(m);
    if (!fused) {
        count_link_rows(task, TY_KIND_COMBINE, warp_lane() == 0 ? m->link_rows : 0);
        record_start(task);
    }
    return group_ok;
}

DEVICE void combine_send(block_task task, mover *m)
{
    m->evict_loads = true; /* each result is read once */
    if (task.round->refusal.code == TY_FAULT_NONE)
        prefetch_arrivals(task);
    prepare_block(task);
    send_results(task, m, false);
}

/* For a round in which some rank goes in chunks. False if the group failed on the way. */
DEVICE bool exchange_results(block_task task, mover *m)
{
    load_firsts(task);
    if (ty_route(task.ctx) == TY_ROUTE_RELAYED)
        find_relayed_ranks(task);
    __syncthreads();
    role part = role_in_chunked_call(task);
    if (part.forwards)
        return forward_chunked(task, m, part.workers);
    return part.sends ? return_chunked(task, m, part.workers)
                      : reduce_chunked(task, m, part.workers);
}

DEVICE void combine_receive(block_task task, mover *m)
{
    const ty_combine_job *job = task.combine;
    bool accepted = job->round.refusal.code == TY_FAULT_NONE;
    bool in_place = accepted && ty_reads_in_place(job, task.ctx->rank, task.ctx->rank);
    bool simple = !ty_route(task.ctx) && task.launch->simple_receive;
    m->evict_loads = true;
    reduction batch = plan_reduction(task, warp_set_of(0, warps() - (simple ? HEADER_WARPS : 0), 0),
                                     0, job->round.plan.tokens);
    if (simple && header_warp() >= 0)
        batch.end = 0;
    if (is_fused(task))
        prefetch_arrivals(task);
    prefetch_headers(task);
    prepare_block(task);

    start_reduction(task, &batch);
    bool failed = is_fused(task) && !send_results(task, m, true);
    uint32_t findings = receive_headers(task, in_place && job->buffer, failed);
    if (in_place && header_warp() == 0 && !findings) {
        if (job->buffer)
            read_counts(task);
        load_own_first_rows(task);
    }
    if (in_place)
        load_places(task);
    bool sums_early = simple && batch.mine.first < batch.end;
    early_sum early = {};
    if (sums_early)
        early = start_early_sum(task, &batch);
    bool agreed = check_agreement(task, findings);
    failed = false;
    if (RARELY(agreed && task.block->chunked_ranks))
        failed = !exchange_results(task, m);
    else if (agreed && sums_early)
        finish_early_sum(task, m, &batch, early);
    else if (agreed && !simple)
        finish_reduction(task, m, batch, 0);
    if (agreed && job->buffer && is_header_block() && threadIdx.x == blockDim.x - 1) {
        ty_buffer_state read = {task.block->round, job->round.lane, 1};
        *job->buffer = read;
    }
    report_link_rows(task, m);
    if (close_receive(task, TY_KIND_COMBINE, end_receiving(task, failed), agreed && job->buffer))
        mark_combine_failed(task);
}

/* Waits for the readers of a buffer. */
DEVICE void acquire_buffer(const ty_acquire_job *job)
{
    const ty_rank_context *ctx = &job->ctx;
    await_previous_kernel();
    ty_buffer_state offered = *job->buffer;
    if (!offered.used || ctx->state->failed)
        return;
    uint8_t *lane = ty_lane_at(&ctx->map, ctx->window, offered.lane);
    for (int32_t peer = (int32_t)threadIdx.x; peer < ctx->map.ranks; peer += (int32_t)blockDim.x) {
        ty_awaited signal = ty_awaited_of(TY_KIND_COMBINE, TY_WAIT_DONE, peer, offered.round,
                                          ty_done_at(&ctx->map, lane, peer), offered.round);
        if (!ty_is_remote(ctx, peer))
            await(ctx, signal);
    }
}

#endif
