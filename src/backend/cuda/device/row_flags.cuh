/* The flags that follow the rows of a small batch, one for each token and reader. The block that
 * has written a token's rows raises its flags, so no block waits for another. */
#ifndef TY_BACKEND_CUDA_DEVICE_ROW_FLAGS_CUH
#define TY_BACKEND_CUDA_DEVICE_ROW_FLAGS_CUH

#include "backend/cuda/device/mover.cuh"

/* By the whole block, once it has written its rows. Afterwards the threads of the one warp that
 * `raises` the flags may store them. */
DEVICE void release_rows(block_task task, mover *m, bool raises)
{
    wait_for_stores(m);
    fence_tma(task);
    __syncthreads();
    if (raises)
        fence_system(); /* with the acquires in row_flags_precede_headers and await_row_flag */
}

/* The same with no barrier, by each of the block's `writers`. True in the last of them, whose
 * threads may then store the flags. */
DEVICE bool release_rows_if_last(block_task task, mover *m, int32_t writers)
{
    bool last = false;
    wait_for_stores(m);
    fence_tma(task);
    __syncwarp();
    if (warp_lane() == 0) {
        fence_block(); /* with the fence_block below, in the last warp */
        last = atomicAdd(&task.block->returned, 1U) == (uint32_t)writers - 1;
        fence_block();
    }
    __syncwarp();
    last = __any_sync(ALL, last);
    if (last)
        fence_system(); /* with the acquires in row_flags_precede_headers and await_row_flag */
    return last;
}

DEVICE void raise_row_flag(block_task task, int32_t reader, int32_t index)
{
    store_relaxed_system(ty_row_flag_at(map(task), peer_lanes(task)[reader], task.ctx->rank, index),
                         ty_tag(task.block->round, 0));
}

/* By a whole warp, while others read the headers: polls the flag of each thread that `waits`. True
 * if all flags come before the headers have been read. The round may yet fail, and the flags may
 * even be those of another kind of call, so what they cover is only good for loading ahead. */
DEVICE bool row_flags_precede_headers(block_task task, bool waits, int32_t writer, int32_t index)
{
    const uint64_t *flag = ty_row_flag_at(map(task), own_lane(task), writer, index);
    uint64_t tag = ty_tag(task.ctx->state->rounds[task.round->lane], 0);
    bool failed = task.ctx->state->failed; /* then a recovery may be taking the windows away */
    for (int polls = 0;; polls += polls < BRIEF_POLLS) {
        waits = waits && load_acquire_system(flag) != tag; /* with the fence in release_rows */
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
 * wait failed, which end_receiving then learns from the block. */
DEVICE bool await_row_flag(block_task task, bool waits, int32_t writer, int32_t index)
{
    uint64_t round = task.block->round;
    ty_awaited signal =
        ty_awaited_of(ty_kind(task.round), TY_WAIT_ROW, writer, round,
                      ty_row_flag_at(map(task), own_lane(task), writer, index), ty_tag(round, 0));
    signal.charged = true;
    bool came = !waits || poll_briefly(signal);
    if (!came) {
        task.block->row_was_late = true;
        came = !task.block->row_failed && keep_polling(task.ctx, signal);
        if (!came)
            task.block->row_failed = true;
    }
    __syncwarp();
    fence_tma(task);
    return came;
}

#endif
