/* The flags that follow the rows of a small batch, one for each token and reader. The block that
 * has written a token's rows raises its flags, so no block waits for another. */
#ifndef TY_BACKEND_CUDA_DEVICE_ROW_FLAGS_CUH
#define TY_BACKEND_CUDA_DEVICE_ROW_FLAGS_CUH

#include "backend/cuda/device/wait.cuh"

/* After a fence_system, which pairs with the acquires below. */
DEVICE void raise_row_flag(block_task task, int32_t reader, int32_t index)
{
    store_relaxed_system(ty_row_flag_at(map(task), peer_lanes(task)[reader], task.ctx->rank, index),
                         ty_tag(task.block->round, 0));
}

DEVICE const uint64_t *row_flag_from(block_task task, int32_t writer, int32_t index)
{
    return ty_row_flag_at(map(task), own_lane(task), writer, index);
}

/* By a whole warp, while others read the headers: polls the `flag` of each thread that `waits`.
 * True if all come before the headers have been read. The round may yet fail, and the flags may
 * even be those of another kind of call, so what they cover is only good for loading ahead. */
DEVICE bool flags_precede_headers(block_task task, bool waits, const uint64_t *flag)
{
    uint64_t tag = ty_tag(task.ctx->state->rounds[task.round->lane], 0);
    bool failed = task.ctx->state->failed; /* then a recovery may be taking the windows away */
    for (int polls = 0;; polls += polls < BRIEF_POLLS) {
        waits = waits && load_acquire_system(flag) != tag; /* with the fence in release_small */
        if (!__any_sync(ALL, waits || failed))
            break;
        if (__any_sync(ALL, *(volatile bool *)&task.block->headers_read))
            return false;
        if (polls == BRIEF_POLLS)
            pause_ns(POLL_PAUSE_NS);
    }
    __syncwarp();
    return true;
}

/* By a whole warp, in which each thread that `waits` has a flag of its own. False in a thread whose
 * wait failed, which end_receiving then learns from the block. A fence_tma has to follow before
 * TMA reads the rows. */
DEVICE bool await_row_flag(block_task task, bool waits, int32_t writer, int32_t index)
{
    uint64_t round = task.block->round;
    ty_awaited signal = ty_awaited_of(ty_kind(task.round), TY_WAIT_ROW, writer, round,
                                      row_flag_from(task, writer, index), ty_tag(round, 0));
    signal.charged = true;
    bool came = !waits || poll_briefly(signal);
    if (!came) {
        task.block->row_was_late = true;
        came = !task.block->row_failed && keep_polling(task.ctx, NULL, signal);
        if (!came)
            task.block->row_failed = true;
    }
    __syncwarp();
    return came;
}

#endif
