/* One kernel for each step of a transfer. Those that wait for a rank to make a collective call are
 * one small block, so a late rank costs the others no SM's worth. */
#include "backend/cuda/transfer/lookup.cuh"
#include "backend/cuda/transfer/messages.cuh"
#include "backend/cuda/transfer/replicas.cuh"
#include "backend/cuda/transfer/shards.cuh"

/* Steps 1, 3 and 4 of a round. */
KERNEL tokenyard_open(ARGUMENT ty_transfer_args argument)
{
    const ty_transfer_args *c = &argument;
    const ty_task *task = &c->task;
    prepare_block(task);
    if (!open_send(task))
        return;
    if (warp() == warps() - 1 && ty_has_map(kind_of(task)) &&
        task->round.refusal.code == TY_FAULT_NONE)
        check_map(c);
    draft_headers(task, 0, 0);
    __syncthreads();
    if (warp() == 0)
        release_headers(task);
    open_receive(task, false);
    if (threadIdx.x == 0)
        c->transfer.link_table->verdict = ty_transfer_verdict(block()->fault);
    /* The wait statistics must not charge these waits to the lane's next call. */
    for (int32_t peer = (int32_t)threadIdx.x; peer < all_ranks(c); peer += (int32_t)blockDim.x)
        open_call(task)->late[TY_WAIT_DONE][peer] = open_call(task)->late[TY_WAIT_HEADER][peer] = 0;
}

/* By the first warp. */
DEVICE void find_round(const ty_task *task)
{
    for (int32_t peer = lane_id(); peer < map(task)->ranks; peer += WARP)
        find_lane(task, peer, task->ctx.windows[peer]);
    if (lane_id() == 0)
        block()->round = task->ctx.state->rounds[task->round.lane];
    __syncwarp();
}

/* The `ready` of a lane's first slot, which a transfer has no other use for. */
KERNEL tokenyard_sync(ARGUMENT ty_transfer_args argument)
{
    const ty_transfer_args *c = &argument;
    const ty_task *task = &c->task;
    if (!begin_transfer(c, true))
        return;
    find_round(task);
    uint64_t tag = ty_tag(block()->round, 0);
    fence_system(); /* with the acquire in the neighbours' await, below */
    for (int32_t peer = lane_id(); peer < all_ranks(c); peer += WARP)
        if (ty_is_neighbour(links(c), own_rank(c), peer))
            store_relaxed_system(&ty_ready_at(map(task), lanes(task)[peer], own_rank(c), 0)->tag,
                                 tag);
    __syncwarp();
    for (int32_t peer = lane_id(); peer < all_ranks(c); peer += WARP) {
        awaited signal = transfer_signal(
            c, TY_WAIT_SENT, peer, &ty_ready_at(map(task), own_lane(task), peer, 0)->tag, tag);
        signal.indirect = true;
        if (ty_is_neighbour(links(c), own_rank(c), peer))
            await(&task->ctx, signal);
    }
}

/* Step 6, and then the wait until the neighbours have done with this rank's storage. */
KERNEL tokenyard_close(ARGUMENT ty_transfer_args argument)
{
    const ty_transfer_args *c = &argument;
    const ty_task *task = &c->task;
    if (!begin_transfer(c, false))
        return;
    find_round(task);
    ty_fault verdict = c->transfer.link_table->verdict;
    bool has_shared = c->transfer.storages && verdict.code == TY_FAULT_NONE;
    if ((has_shared && !check_buffers(task)) || !release_lane(task))
        return;
    if (lane_id() == 0) {
        task->ctx.state->rounds[task->round.lane] = block()->round + 1;
        if (verdict.code != TY_FAULT_NONE && !task->round.quiet)
            log_fault(&task->ctx, verdict);
    }
    __syncwarp();
    for (int32_t peer = lane_id(); has_shared && peer < all_ranks(c); peer += WARP)
        if (ty_is_neighbour(links(c), own_rank(c), peer))
            await(&task->ctx, late_signal(task, TY_WAIT_DONE, peer, block()->round + 1));
}

KERNEL tokenyard_sum(ARGUMENT ty_transfer_args argument)
{
    const ty_transfer_args *c = &argument;
    mover m = start_mover(&c->task);
    if (!begin_moving(c))
        return;
    int32_t senders = ty_route(&c->task.ctx) ? warps() / 2 : 0;
    bool going = shared_by_warp(warp()) < senders
                     ? send_shards(c, &m, warp_set_of(0, senders, 0), false)
                     : sum_shard(c, warp_set_of(senders, warps() - senders, 0));
    if (senders && end_transfer(c, going))
        advance_shard_pipes(c, false);
}

KERNEL tokenyard_spread(ARGUMENT ty_transfer_args argument)
{
    const ty_transfer_args *c = &argument;
    mover m = start_mover(&c->task);
    if (!begin_transfer(c, true))
        return;
    int32_t senders = warps() / 2;
    bool going = shared_by_warp(warp()) < senders
                     ? send_shards(c, &m, warp_set_of(0, senders, 0), true)
                     : take_shards(c, &m, warp_set_of(senders, warps() - senders, 0));
    land_stores(&m);
    if (end_transfer(c, going))
        advance_shard_pipes(c, true);
}

KERNEL tokenyard_pull(ARGUMENT ty_transfer_args argument)
{
    const ty_transfer_args *c = &argument;
    mover m = start_mover(&c->task);
    if (begin_moving(c))
        pull_shards(c, &m);
    land_stores(&m);
}

/* This is the one step that writes to another rank's storage, so a rank whose host was stopped
 * before the launch first looks whether it has been left out. Each starts with the next rank's
 * spares. */
KERNEL tokenyard_push(ARGUMENT ty_transfer_args argument)
{
    const ty_transfer_args *c = &argument;
    mover m = start_mover(&c->task);
    if (!begin_moving(c))
        return;
    if (warp() == 0)
        find_round(&c->task);
    if (__syncthreads_or(warp() == 0 && !check_buffers(&c->task)))
        return;
    round_robin r = round_robin_of(whole_grid());
    int32_t start = (own_rank(c) + 1) * c->transfer.replicas.spares;
    for (int32_t lap = 0; lap < 2; lap++)
        push_weights(c, &m, &r, lap ? 0 : start, lap ? start : all_spares(c));
    land_stores(&m);
}

KERNEL tokenyard_add(ARGUMENT ty_transfer_args argument)
{
    if (begin_moving(&argument))
        add_gradients(&argument);
}

/* A pipeline's stage may wait long for its input, and other work can have the SMs meanwhile. */
KERNEL tokenyard_expect(ARGUMENT ty_transfer_args argument)
{
    const ty_transfer_args *c = &argument;
    const ty_pipe *in = begin_transfer(c, false) ? message_pipe(c, false) : NULL;
    if (in)
        await_for_warp(c, label_signal(c, c->transfer.messages.in.partner, in, 0));
}

KERNEL tokenyard_pass(ARGUMENT ty_transfer_args argument)
{
    const ty_transfer_args *c = &argument;
    mover m = start_mover(&c->task);
    if (!begin_transfer(c, false))
        return;
    ty_pipe *out = message_pipe(c, true), *in = message_pipe(c, false);
    int32_t senders = !out ? 0 : in ? warps() / 2 : warps();
    bool going = true;
    if (out && shared_by_warp(warp()) < senders)
        going = send_message(c, &m, warp_set_of(0, senders, 0), *out);
    else if (in)
        going = receive_message(c, &m, warp_set_of(senders, warps() - senders, 0), *in);
    if (end_transfer(c, going) && lane_id() == 0)
        end_messages(c, out, in);
    land_stores(&m);
}

KERNEL tokenyard_lookup(ARGUMENT ty_transfer_args argument)
{
    const ty_transfer_args *c = &argument;
    if (!begin_transfer(c, false))
        return;
    read_near_rows(c);
    if (end_transfer(c, !ty_route(&c->task.ctx) || fetch_remote_rows(c)))
        end_lookup(c);
}
