/* The steps of transfers. Those that wait for a rank to make a collective call run as one small
 * block, so waiting for a late rank occupies almost nothing. */
#ifndef TY_BACKEND_CUDA_TRANSFER_STEPS_CUH
#define TY_BACKEND_CUDA_TRANSFER_STEPS_CUH

#include "backend/cuda/transfer/lookup.cuh"
#include "backend/cuda/transfer/messages.cuh"
#include "backend/cuda/transfer/replicas.cuh"
#include "backend/cuda/transfer/shards.cuh"

/* Steps 1, 3 and 4 of a round. */
DEVICE void open_step(block_task task)
{
    prepare_block(task);
    if (!open_send(task))
        return;
    if (warp() == warps() - 1 && ty_has_map(ty_kind(task.round)) &&
        task.round->refusal.code == TY_FAULT_NONE)
        check_map(task);
    write_headers(task, 0, 0);
    __syncthreads();
    if (warp() == 0)
        release_headers(task);
    check_agreement(task, receive_headers(task, false, false));
    if (threadIdx.x == 0)
        task.transfer->link_table->round_fault = ty_transfer_fault(task.block->fault);
    /* The wait statistics must not charge these waits to the lane's next call. */
    for (int32_t peer = (int32_t)threadIdx.x; peer < all_ranks(task); peer += (int32_t)blockDim.x)
        open_call(task)->late[TY_WAIT_DONE][peer] = open_call(task)->late[TY_WAIT_HEADER][peer] = 0;
}

/* By the first warp. */
DEVICE void find_round(block_task task)
{
    for (int32_t peer = warp_lane(); peer < map(task)->ranks; peer += WARP)
        find_lane(task, peer, task.ctx->windows[peer]);
    if (warp_lane() == 0)
        task.block->round = task.ctx->state->rounds[task.round->lane];
    __syncwarp();
}

/* A barrier among neighbours: see ty_sync_signal. */
DEVICE void sync_step(block_task task)
{
    if (!begin_transfer(task, true))
        return;
    find_round(task);
    uint64_t tag = ty_tag(task.block->round, 0);
    fence_system(); /* with the acquire in the neighbours' await, below */
    for (int32_t peer = warp_lane(); peer < all_ranks(task); peer += WARP)
        if (ty_is_neighbour(links(task), own_rank(task), peer))
            store_relaxed_system(
                &ty_ready_at(map(task), peer_lanes(task)[peer], own_rank(task), 0)->tag, tag);
    __syncwarp();
    for (int32_t peer = warp_lane(); peer < all_ranks(task); peer += WARP)
        if (ty_is_neighbour(links(task), own_rank(task), peer))
            await(task.ctx, ty_sync_signal(task.round, task.block->round, peer));
}

/* Step 6, and then the wait until the neighbours have finished with this rank's storage. */
DEVICE void close_step(block_task task)
{
    if (!begin_transfer(task, false))
        return;
    find_round(task);
    ty_fault round_fault = task.transfer->link_table->round_fault;
    bool has_shared = task.transfer->storages && round_fault.code == TY_FAULT_NONE;
    if ((has_shared && !check_buffers(task)) || !release_lane(task))
        return;
    if (warp_lane() == 0) {
        task.ctx->state->rounds[task.round->lane] = task.block->round + 1;
        if (round_fault.code != TY_FAULT_NONE && !task.round->host_reports)
            log_fault(task.ctx, round_fault);
    }
    __syncwarp();
    for (int32_t peer = warp_lane(); has_shared && peer < all_ranks(task); peer += WARP)
        if (ty_is_neighbour(links(task), own_rank(task), peer))
            await(task.ctx, round_signal(task, TY_WAIT_DONE, peer, task.block->round + 1));
}

DEVICE void sum_step(block_task task)
{
    mover m = start_mover(task);
    if (!begin_moving(task))
        return;
    int32_t senders = ty_route(task.ctx) ? warps() / 2 : 0;
    bool group_ok = warp_uniform(warp()) < senders
                        ? send_shards(task, &m, warp_set_of(task, 0, senders, 0), false)
                        : sum_shard(task, warp_set_of(task, senders, warps() - senders, 0));
    if (senders && end_transfer(task, group_ok))
        advance_shard_pipes(task, false);
}

DEVICE void spread_step(block_task task)
{
    mover m = start_mover(task);
    if (!begin_transfer(task, true))
        return;
    int32_t senders = warps() / 2;
    bool group_ok = warp_uniform(warp()) < senders
                        ? send_shards(task, &m, warp_set_of(task, 0, senders, 0), true)
                        : take_shards(task, &m, warp_set_of(task, senders, warps() - senders, 0));
    wait_for_stores(&m);
    if (end_transfer(task, group_ok))
        advance_shard_pipes(task, true);
}

DEVICE void pull_step(block_task task)
{
    mover m = start_mover(task);
    if (begin_moving(task))
        pull_shards(task, &m);
    wait_for_stores(&m);
}

/* This is the one step that writes to another rank's storage, so a rank whose host was stopped
 * before the launch first looks whether it has been left out. Each starts with the next rank's
 * spares. */
DEVICE void push_step(block_task task)
{
    mover m = start_mover(task);
    if (!begin_moving(task))
        return;
    if (warp() == 0)
        find_round(task);
    if (__syncthreads_or(warp() == 0 && !check_buffers(task)))
        return;
    round_robin r = round_robin_of(whole_grid(task));
    int32_t start = (own_rank(task) + 1) * task.transfer->replicas.spares;
    for (int32_t lap = 0; lap < 2; lap++)
        push_weights(task, &m, &r, lap ? 0 : start, lap ? start : all_spares(task));
    wait_for_stores(&m);
}

DEVICE void add_step(block_task task)
{
    if (begin_moving(task))
        add_gradients(task);
}

/* A pipeline's stage may wait long for its input, and other work can have the SMs meanwhile. */
DEVICE void expect_step(block_task task)
{
    const ty_pipe *in = begin_transfer(task, false) ? message_pipe(task, false) : NULL;
    if (in)
        await_for_warp(task, label_signal(task, task.transfer->messages.in.partner, in, 0));
}

DEVICE void pass_step(block_task task)
{
    mover m = start_mover(task);
    if (!begin_transfer(task, false))
        return;
    ty_pipe *out = message_pipe(task, true), *in = message_pipe(task, false);
    int32_t senders = !out ? 0 : in ? warps() / 2 : warps();
    bool group_ok = true;
    if (out && warp_uniform(warp()) < senders)
        group_ok = send_message(task, &m, warp_set_of(task, 0, senders, 0), *out);
    else if (in)
        group_ok = receive_message(task, &m, warp_set_of(task, senders, warps() - senders, 0), *in);
    if (end_transfer(task, group_ok) && warp_lane() == 0)
        end_messages(task, out, in);
    wait_for_stores(&m);
}

DEVICE void lookup_step(block_task task)
{
    if (!begin_transfer(task, false))
        return;
    read_island_rows(task);
    if (end_transfer(task, !ty_route(task.ctx) || fetch_remote_rows(task)))
        end_lookup(task);
}

#endif
