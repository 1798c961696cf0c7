/* Waiting for ranks that are late with their `done` or their header, which can take any time.
 * Little of the GPU is held meanwhile: a general kernel has a gate before it, and a small one
 * shrinks. */
#ifndef TY_BACKEND_CUDA_DEVICE_LATE_RANKS_CUH
#define TY_BACKEND_CUDA_DEVICE_LATE_RANKS_CUH

#include "backend/cuda/device/commands.cuh"
#include "backend/cuda/device/shrink.cuh"

/* The `done` or the header of `peer` that this round needs. */
DEVICE ty_awaited round_signal(block_task task, int32_t what, int32_t peer, uint64_t round)
{
    bool done = what == TY_WAIT_DONE;
    const uint64_t *word = done ? ty_done_at(map(task), own_lane(task), peer)
                                : &ty_header_at(own_lane(task), peer)->tag;
    return ty_awaited_of(ty_kind(task.round), what, peer, round, word,
                         done ? round - 1 : ty_tag(round, 0));
}

/* A remote signal counts from when it is in the inbox, so `signal` may be left pointing there. */
DEVICE bool has_come(block_task task, ty_awaited *signal)
{
    if (ty_satisfies(load_relaxed_system(signal->word), *signal))
        return true;
    if (!ty_is_remote(task.ctx, signal->peer))
        return false;
    signal->word = in_inbox(task, signal->word);
    return ty_satisfies(load_relaxed_system(signal->word), *signal);
}

typedef struct late_wait {
    int32_t what;
    uint64_t round, since;
    int32_t first, stride; /* this thread's peers */
    bool times;            /* for the statistics */
    bool shrinks, votes;   /* the grid may shrink; this warp speaks for its block */
} late_wait;

/* One look at this thread's peers. Returns whether any is missing. If it `checks`, it also finds
 * out whether the wait `fails`. */
DEVICE bool misses_peers(block_task task, const late_wait *wait, uint64_t now, bool checks,
                         bool *fails)
{
    bool missing = false;
    bool skips_remote = wait->what == TY_WAIT_DONE && !ty_needs_remote_done(task.round);
    for (int32_t peer = wait->first; peer < map(task)->ranks; peer += wait->stride) {
        ty_awaited signal = round_signal(task, wait->what, peer, wait->round);
        if (peer == task.ctx->rank || (skips_remote && ty_is_remote(task.ctx, peer)) ||
            has_come(task, &signal))
            continue;
        *fails = *fails || (checks && should_give_up(task.ctx, signal, wait->since));
        if (wait->times)
            open_call(task)->late[wait->what][peer] = now - wait->since;
        missing = true;
    }
    return missing;
}

/* By a whole warp. Polls all its peers at once, so that none is hidden behind another. It acquires
 * nothing. False if the group has failed, or the block is to leave its grid. */
COLD bool poll_late_ranks(block_task task, late_wait wait)
{
    uint64_t checked = wait.since, next_vote = voting_period(task, wait.since) + 2;
    bool votes = wait.votes && warp_lane() == 0 && gridDim.x > 1;
    for (;;) {
        uint64_t now = clock_ns();
        bool checks = (now - checked) >> CHECK_PERIOD_SHIFT;
        bool ends = wait.shrinks && blockIdx.x != 0 && has_shrunk(task);
        checked = checks ? now : checked;
        bool missing = misses_peers(task, &wait, now, checks, &ends);
        if (!__any_sync(ALL, missing || ends))
            return true;
        if (__any_sync(ALL, ends))
            return false;
        if (votes && voting_period(task, now) >= next_vote && !has_shrunk(task)) {
            vote_to_shrink(task, wait.what);
            next_vote = voting_period(task, now) + 1;
        }
        pause_ns(POLL_PAUSE_NS);
    }
}

/* ---- The general kernels ---- */

/* By one warp of the grid, before any waits for a `done` that may not come unasked. */
DEVICE void ask_for_done(block_task task)
{
    if (ty_overlaps(task.ctx) && ty_needs_remote_done(task.round) &&
        !__any_sync(ALL, task.ctx->state->failed))
        submit_command(task, ty_command_of(TY_COMMAND_ASK, task.round->lane));
}

/* By a whole warp that first missed a signal at `since`. Only its first miss in block 0 is timed.
 */
DEVICE void time_miss(block_task task, ty_awaited signal, int32_t first, int32_t stride,
                      uint64_t since, bool *timed)
{
    if (!*timed && blockIdx.x == 0)
        poll_late_ranks(task,
                        {signal.what, signal.round, since, first, stride, true, false, false});
    *timed = true;
}

/* A gate: one block lets the next kernel start only once all peers have signalled, or the group has
 * failed. That kernel acquires the signals for itself. */
DEVICE void hold_gate(block_task task, int32_t what)
{
    const ty_state *state = task.ctx->state;
    int32_t me = (int32_t)threadIdx.x, all = (int32_t)blockDim.x, ranks = map(task)->ranks;
    late_wait wait = {what, state->rounds[task.round->lane], clock_ns(), me, all, true, false,
                      false};
    if (what == TY_WAIT_DONE && warp() == 0)
        ask_for_done(task);
    if (__all_sync(ALL, !state->failed) && me - warp_lane() < ranks)
        poll_late_ranks(task, wait);
    __syncthreads();
    launch_dependents();

    ty_open_call *call = open_call(task);
    if (what == TY_WAIT_DONE && me == 0)
        call->start = wait.since;
    for (int32_t peer = me; what == TY_WAIT_HEADER && peer < ranks; peer += all)
        raise_to(&call->between_ns, call->late[what][peer]);
}

/* A whole call needs no kernel for the gate between its halves: block 0 of the send half stays. */
DEVICE bool ends_as_gate(block_task task)
{
    return task.launch->ends_as_gate && blockIdx.x == 0;
}

/* Its wait starts once this rank's own headers have gone, since a peer is not to blame for missing
 * them. */
DEVICE void end_as_gate(block_task task)
{
    uint64_t round = task.ctx->state->rounds[task.round->lane];
    if (threadIdx.x == 0 && !task.ctx->state->failed)
        await(task.ctx, round_signal(task, TY_WAIT_HEADER, task.ctx->rank, round));
    __syncthreads();
    hold_gate(task, TY_WAIT_HEADER);
}

/* After a send half's last wait, unless this block has yet to wait for the headers. */
DEVICE void admit_receive_half(block_task task)
{
    if (!ends_as_gate(task) && !is_fused(task))
        launch_dependents();
}

/* ---- The kernels for small batches ---- */

/* By a whole warp that has missed a signal: acquires `what` from every peer. One warp of the block
 * `leads`. False if the group has failed, or the grid has shrunk. */
COLD bool await_late_ranks(block_task task, int32_t what, uint64_t round, bool leads)
{
    late_wait wait = {what, round, clock_ns(), warp_lane(), WARP, leads && blockIdx.x == 0,
                      true, leads};
    if (__any_sync(ALL, task.ctx->state->failed))
        return false;
    for (bool came = false; !came;) {
        came = true;
        for (int32_t peer = warp_lane(); came && peer < map(task)->ranks; peer += WARP)
            came = peer == task.ctx->rank || poll_briefly(round_signal(task, what, peer, round));
        came = __all_sync(ALL, came);
        if (!came && !poll_late_ranks(task, wait))
            return false;
    }
    __syncwarp(); /* each thread may now read what another has acquired */
    return !__any_sync(ALL, has_shrunk(task));
}

#endif
