/* How every half begins and ends: steps 1, 3, 4 and 6 of a round in docs/design.md. Each function
 * is called by the whole block. */
#ifndef TY_BACKEND_CUDA_DEVICE_ROUND_CUH
#define TY_BACKEND_CUDA_DEVICE_ROUND_CUH

#include "backend/cuda/device/headers.cuh"

/* Runs while the previous kernel may still be running, so it only asks L2 for what comes first. */
DEVICE void clear_block(block_task task)
{
    if (threadIdx.x == 0) {
        task.block->fault.code = TY_FAULT_NONE;
        task.block->chunked_ranks = 0;
        task.block->relayed_ranks = 0;
        task.block->link_rows = 0;
        task.block->first_bad = 0;
        task.block->shrunk_at = -1;
        task.block->plain_batches = task.block->headers_read = task.block->falls_back = false;
        task.block->row_flags = task.block->row_was_late = task.block->row_failed = false;
        prefetch_l2(task.ctx->state);
        prefetch_l2(task.ctx->windows);
        prefetch_l2(task.launch->scratch);
        prefetch_l2(ty_done_at(map(task), own_lane(task), 0));
        prefetch_l2(ty_notices_at(task.ctx->window, 0));
    }
    __syncthreads();
}

DEVICE void prepare_block(block_task task)
{
    clear_block(task);
    await_previous_kernel();
    start_clock(task);
}

/* Each thread of a warp awaits one rank's `done`, and fills in the tables for it. */
DEVICE bool await_done(block_task task, int32_t peer, bool *timed)
{
    const ty_rank_context *ctx = task.ctx;
    /* These loads are all in flight together. */
    const uint64_t *done = ty_done_at(map(task), own_lane(task), peer);
    uint64_t round = ctx->state->rounds[task.round->lane];
    uint8_t *window = ctx->windows[peer];
    uint32_t failed = ctx->state->failed;
    uint64_t seen = load_acquire_system(done); /* with the fence in release_lane */

    ty_awaited signal = round_signal(task, TY_WAIT_DONE, peer, round);
    if (__any_sync(ALL, !failed && !ty_satisfies(seen, signal)))
        time_miss(task, signal, warp_lane(), WARP, clock_ns(), timed);
    bool came = !failed && (ty_satisfies(seen, signal) || await_peer(task, signal));
    find_lane(task, peer, window);
    if (peer == (ty_route(ctx) ? ctx->rank : 0))
        task.block->round = round;
    return came;
}

/* Waits until the lane's previous round is over everywhere. The block's last two warps do this and
 * check the call, so the others can work until they call it. False if the group has failed. */
DEVICE bool open_send(block_task task)
{
    bool failed = false, timed = false;
    int32_t passes = ty_needs_remote_done(task.round) ? wait_passes(task) : 1;
    if (blockIdx.x == 0 && warp() == warps() - 1 && !task.launch->follows_gate)
        ask_for_done(task);
    for (int32_t pass = 0; warp() == warps() - 1 && pass < passes; pass++)
#pragma unroll 1
        for (int32_t first = 0; first < map(task)->ranks; first += WARP) {
            int32_t peer = first + warp_lane(); /* a thread with none takes this rank */
            bool has_peer = peer < map(task)->ranks && in_pass(task, pass, peer);
            failed |= !await_done(task, has_peer ? peer : task.ctx->rank, &timed);
        }
    if (warp_lane() == 0 && warp() == max(0, warps() - 2)) {
        ty_precheck checked = ty_precheck_call(task.round);
        task.block->plan_name = checked.plan_name;
        task.block->most_tokens = checked.most_tokens;
        task.block->fault = checked.fault;
    }
    failed = __syncthreads_or(failed);
    fence_tma(task);
    return !failed;
}

/* One warp counts its block as finished, and learns whether it is the last. In that block,
 * `any_error` and `row_was_late` then cover all blocks. */
DEVICE bool finishes_last(block_task task, int kind, bool *any_error)
{
    enum { ERROR = 1 << 10, LATE = 1 << 20 }; /* the counter has three fields */
    uint32_t all = 0;
    if (warp_lane() == 0) {
        all = 1 + (*any_error ? ERROR : 0) + (task.block->row_was_late ? LATE : 0);
        if (blocks(task) > 1)
            all += add_acq_rel_device(&task.launch->scratch->blocks, all);
        if (all % ERROR == blocks(task))
            task.launch->scratch->blocks = 0;
        task.block->row_was_late = all >= LATE;
        count_link_rows(task, kind, task.block->link_rows);
    }
    __syncwarp();
    all = __shfl_sync(ALL, all, 0);
    *any_error = all % LATE >= ERROR;
    return all % ERROR == blocks(task);
}

DEVICE void record_start(block_task task)
{
    if (is_stats_warp() && warp_lane() == 0 && !task.launch->follows_gate)
        open_call(task)->start = task.block->started;
}

/* Ends this block's part in a send half whose headers wait for the whole grid. `any_error` says on
 * entry whether this thread met bad input or a failed group, and on return whether any did. Returns
 * true in the one warp of the grid that must then call send_headers. */
DEVICE bool close_send(block_task task, int kind, bool *any_error)
{
    fence_tma(task);
    *any_error = __syncthreads_or(*any_error);
    record_start(task);
    return warp() == 0 && finishes_last(task, kind, any_error) &&
           !(*any_error && task.ctx->state->failed);
}

DEVICE void send_headers(block_task task)
{
    release_headers(task);
    if (warp_lane() == 0)
        open_call(task)->sent = clock_ns();
}

/* After reading in place: whether no rank has failed, and so may have overwritten its buffer. */
DEVICE bool check_buffers(block_task task)
{
    bool peer_failed = false;
#pragma unroll 1
    for (int32_t peer = warp_lane(); peer < map(task)->ranks; peer += WARP) {
        uint64_t notice = load_acquire_system(&ty_notices_at(task.ctx->window, peer)->failed);
        if (notice) {
            fail_group(task.ctx,
                       ty_fault_from_notice(notice, peer, TY_WAIT_DONE, task.block->round),
                       round_signal(task, TY_WAIT_DONE, peer, task.block->round), 0);
            peer_failed = true;
        }
    }
    return !__any_sync(ALL, peer_failed);
}

/* By one warp of a receive half's last block. False if the group has failed. */
DEVICE bool release_lane(block_task task)
{
    const ty_rank_context *ctx = task.ctx;
    if (ty_route(ctx) && !submit_command(task, ty_command_of(TY_COMMAND_DONE, task.round->lane)))
        return false;
    if (ty_route(ctx) && warp_lane() == 0)
        ctx->state->kinds[task.round->lane] = (uint8_t)ty_kind(task.round);
    /* With await_done, await_lane, await_late_ranks, await_round, and leave_notices' last fence. */
    fence_system();
#pragma unroll 1
    for (int32_t peer = warp_lane(); peer < map(task)->ranks; peer += WARP)
        if (!ty_is_remote(ctx, peer))
            store_relaxed_system(ty_done_at(map(task), peer_lanes(task)[peer], ctx->rank),
                                 task.block->round);
    return true;
}

/* Once the block has read all that it will, and written all that a failure would have to undo.
 * `failed` says that one of this thread's waits did. Returns whether any in the block did. */
DEVICE bool end_receiving(block_task task, bool failed)
{
    fence_tma(task);
    failed = __syncthreads_or(failed || ty_fault_is_fatal(task.block->fault.code));
    launch_dependents();
    return failed || task.block->row_failed;
}

/* By the block's last warp, after that: ends a receive half. Returns true in one warp of the grid
 * if the outputs are to be marked as failed. */
DEVICE bool close_round(block_task task, int kind, bool failed, bool read_buffers)
{
    const ty_round *round = task.round;
    bool mark = false;
    if (finishes_last(task, kind, &failed)) {
        failed = failed || !release_lane(task) || (read_buffers && !check_buffers(task));
        mark = failed || !round_ok(task);
        if (warp_lane() == 0 && !failed) {
            task.ctx->state->rounds[round->lane] = task.block->round + 1;
            end_call(task);
            if (mark && !round->host_reports)
                log_fault(task.ctx, task.block->fault);
        }
        if (warp_lane() == 0 && kind == TY_KIND_DISPATCH)
            ty_name_plan(round, task.block->round, !mark && !round->skips_output);
        if (task.block->chunked_ranks || task.block->row_was_late)
            record_chunk_waits(task, failed);
    }
    return mark && !round->skips_output;
}

/* The same by the whole block, another warp of which keeps the statistics. */
DEVICE bool close_receive(block_task task, int kind, bool failed, bool read_buffers)
{
    if (is_stats_warp())
        record_call(task, kind, failed);
    return warp() == warps() - 1 && close_round(task, kind, failed, read_buffers);
}

#endif
