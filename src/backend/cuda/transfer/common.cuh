/* What the kernels of transfers share: how they begin and end, and a warp's plain copy. */
#ifndef TY_BACKEND_CUDA_TRANSFER_COMMON_CUH
#define TY_BACKEND_CUDA_TRANSFER_COMMON_CUH

#include "backend/cuda/device/mover.cuh"
#include "backend/cuda/device/round.cuh"
#include "backend/cuda/transfer_launch.h"

DEVICE ty_link *links(const ty_chore *c)
{
    return ty_links(c->transfer.hub);
}

DEVICE int32_t own_rank(const ty_chore *c)
{
    return c->task.site.rank;
}

DEVICE int32_t all_ranks(const ty_chore *c)
{
    return c->task.site.map.ranks;
}

/* By the whole block. False if the group has failed, or the round that this step is part of. */
DEVICE bool begin_chore(const ty_chore *c, bool needs_sound_round)
{
    prepare_block(&c->task);
    return !__syncthreads_or(c->task.site.state->failed ||
                             (needs_sound_round && c->transfer.hub->verdict.code != TY_FAULT_NONE));
}

/* The same for a step that moves a round's bytes. If it waits for nobody, the next may start. */
DEVICE bool begin_moving(const ty_chore *c)
{
    bool going = begin_chore(c, true);
    if (!ty_route(&c->task.site))
        admit_next_kernel();
    return going;
}

/* By the whole block. True in one warp of the last, if no thread's wait has failed. That warp has
 * acquired the work of all. */
DEVICE bool end_chore(const ty_chore *c, bool going)
{
    bool failed = __syncthreads_or(!going);
    return warp() == 0 && last_block(&c->task, TY_KIND_DISPATCH, &failed) && !failed;
}

DEVICE awaited transfer_signal(const ty_chore *c, int32_t what, int32_t peer, const uint64_t *word,
                               uint64_t value)
{
    awaited signal = {word, value, 0, what, peer, (uint8_t)kind_of(&c->task), false, false};
    return signal;
}

/* Its stores may still be under way on return. */
DEVICE void copy_bytes(mover *m, uint8_t *to, const uint8_t *from, uint32_t bytes)
{
    if (!bytes)
        return;
    span all = {0, bytes};
    to = thread() == 0 ? to : NULL;
    reading r = start_copy(m, thread() == 0 ? from : NULL, to, all);
    finish_copy(m, &r, to, 0);
}

/* A warp's share of several things whose pieces a team takes in turn, as if they were one. */
typedef struct rota {
    uint64_t next; /* piece of the thing at hand */
    uint32_t hands;
} rota;

DEVICE rota rota_of(team hands)
{
    rota result = {(uint64_t)hands.member, (uint32_t)hands.size};
    return result;
}

/* False once the thing's `pieces` are used up, and the rota then goes on with the next thing. */
DEVICE bool take_piece(rota *r, uint64_t pieces, uint64_t *piece)
{
    *piece = r->next;
    r->next = *piece < pieces ? *piece + r->hands : *piece - pieces;
    return *piece < pieces;
}

#endif
