/* What the kernels of transfers share: how they begin and end, and a warp's plain copy. */
#ifndef TY_BACKEND_CUDA_TRANSFER_COMMON_CUH
#define TY_BACKEND_CUDA_TRANSFER_COMMON_CUH

#include "backend/cuda/device/mover.cuh"
#include "backend/cuda/device/round.cuh"
#include "backend/cuda/transfer_launch.h"

DEVICE ty_link *links(block_task task)
{
    return ty_links(task.transfer->link_table);
}

DEVICE int32_t own_rank(block_task task)
{
    return task.ctx->rank;
}

DEVICE int32_t all_ranks(block_task task)
{
    return task.ctx->map.ranks;
}

/* By the whole block. False if the group has failed, or the round that this step is part of. */
DEVICE bool begin_transfer(block_task task, bool needs_round_ok)
{
    prepare_block(task);
    return !__syncthreads_or(
        task.ctx->state->failed ||
        (needs_round_ok && task.transfer->link_table->round_fault.code != TY_FAULT_NONE));
}

/* The same for a step that moves a round's bytes. If it waits for nobody, the next may start. */
DEVICE bool begin_moving(block_task task)
{
    bool group_ok = begin_transfer(task, true);
    if (!ty_route(task.ctx))
        launch_dependents();
    return group_ok;
}

/* By the whole block. True in one warp of the last, if no thread's wait has failed. That warp has
 * acquired the work of all. */
DEVICE bool end_transfer(block_task task, bool group_ok)
{
    bool failed = __syncthreads_or(!group_ok);
    return warp() == 0 && finishes_last(task, TY_KIND_DISPATCH, &failed) && !failed;
}

DEVICE ty_awaited transfer_signal(block_task task, int32_t what, int32_t peer, const uint64_t *word,
                                  uint64_t value)
{
    return ty_awaited_of(ty_kind(task.round), what, peer, 0, word, value);
}

/* Its stores may still be under way on return. */
DEVICE void copy_bytes(mover *m, uint8_t *to, const uint8_t *from, uint32_t bytes)
{
    if (!bytes)
        return;
    span all = {0, bytes};
    to = warp_lane() == 0 ? to : NULL;
    reading r = start_copy(m, warp_lane() == 0 ? from : NULL, to, all);
    finish_copy(m, &r, to, 0);
}

/* A warp's share of several things whose pieces a warp set takes in turn, as if they were one. */
typedef struct round_robin {
    uint64_t next; /* piece of the thing at hand */
    uint32_t workers;
} round_robin;

DEVICE round_robin round_robin_of(warp_set workers)
{
    round_robin result = {(uint64_t)workers.member, (uint32_t)workers.size};
    return result;
}

/* False once the thing's `pieces` are used up, and the round robin then goes on with the next
 * thing. */
DEVICE bool take_piece(round_robin *r, uint64_t pieces, uint64_t *piece)
{
    *piece = r->next;
    r->next = *piece < pieces ? *piece + r->workers : *piece - pieces;
    return *piece < pieces;
}

#endif
