/* Waits until other ranks have finished a round, and so have let go of this rank's memory. */
#ifndef TY_BACKEND_CUDA_EP_ACQUIRE_CUH
#define TY_BACKEND_CUDA_EP_ACQUIRE_CUH

#include "backend/cuda/device/round.cuh"

/* Waits for the `done` of the neighbours, or of the remote ranks, with the fence in release_lane or
 * the release in ty_deliver. */
DEVICE void await_round(const ty_rank_context *ctx, int32_t lane, uint64_t round, bool remote)
{
    uint8_t *own = ty_lane_at(&ctx->map, ctx->window, lane);
    for (int32_t peer = (int32_t)threadIdx.x; peer < ctx->map.ranks; peer += (int32_t)blockDim.x) {
        ty_awaited signal = ty_awaited_of(TY_KIND_COMBINE, TY_WAIT_DONE, peer, round,
                                          ty_done_at(&ctx->map, own, peer), round);
        if (ty_is_remote(ctx, peer) != remote ||
            ty_satisfies(load_acquire_system(signal.word), signal))
            continue;
        if (remote)
            signal.word =
                ty_done_at(&ctx->map, ty_inbox_lane_at(&ctx->map, ctx->inbox, lane), peer);
        await(ctx, signal);
    }
    __syncwarp();
}

/* Waits for the readers of a buffer, or without one for all ranks. */
DEVICE void acquire_buffer(block_task task, const ty_buffer_state *buffer)
{
    const ty_rank_context *ctx = task.ctx;
    int32_t lane = task.round->lane;
    await_previous_kernel();
    if (__any_sync(ALL, ctx->state->failed))
        return;
    if (buffer) {
        if (buffer->used)
            await_round(ctx, buffer->lane, buffer->round, false);
        return;
    }
    if (ty_overlaps(ctx))
        submit_command(task, ty_command_of(TY_COMMAND_ASK, lane));
    for (int32_t pass = 0; pass < wait_passes(task); pass++)
        await_round(ctx, lane, ctx->state->rounds[lane] - 1, pass == 1);
}

#endif
