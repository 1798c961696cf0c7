/* The context of every device function: a job, and the shared memory in which the block caches what
 * its warps need to know about the round. */
#ifndef TY_BACKEND_CUDA_DEVICE_BLOCK_CUH
#define TY_BACKEND_CUDA_DEVICE_BLOCK_CUH

#include "backend/cuda/device/warp.cuh"
#include "backend/cuda/launch.h"

/* Passed by value. Once inlined it costs nothing, since each pointer is a constant. */
typedef struct block_task {
    const ty_launch *launch;
    union { /* views of one job, which starts with its ty_round */
        const ty_round *round;
        const ty_rank_context *ctx;
        const ty_dispatch_job *dispatch;
        const ty_combine_job *combine;
    };
    const struct ty_transfer *transfer; /* NULL in a dispatch or combine */
    ty_block *block; /* ty_shared_bytes of shared memory, at any multiple of TY_LINE */
    bool is_basic; /* the kernel gets only jobs that are ty_is_basic, and has no code for others */
    bool alone;    /* the grid has shrunk to this block, its first: see shrink.cuh */
    bool casts;    /* ty_casts_results, which is a constant false in most kernels */
} block_task;

#define TABLE(type, name)                                                                          \
    DEVICE type *name(block_task task)                                                             \
    {                                                                                              \
        return (type *)((uint8_t *)task.block + task.launch->at.name);                             \
    }

TABLE(uint8_t *, peer_lanes)    /* [ranks] this round's lane in each neighbour's window */
TABLE(const uint8_t *, places)  /* [ranks] each rank's rows, where they are read in place */
TABLE(uint64_t, buffer_offsets) /* [ranks] and what its header says to add */
TABLE(int32_t, firsts)          /* [ranks + 1] as in ty_plan_view */
TABLE(int32_t, arrivals)        /* [ranks] in a dispatch, the tokens that come from each */
TABLE(int32_t, token_counts)    /* [ranks] the tokens in each rank's call */
TABLE(uint32_t, flags)          /* [ranks] TY_HEADER_* */
TABLE(int32_t, counts)          /* [L] the rows of each local expert */
TABLE(int32_t, offsets)         /* [L + 1] and its first row */
TABLE(int32_t, bases)           /* [ranks][L] what ty_counts_at held; in a dispatch, its prefixes */
TABLE(int32_t, relayed_ranks)   /* [links] the remote ranks that this one relays for */
TABLE(uint8_t, stages)          /* [warps][stage_bytes] each warp's staging buffer */

DEVICE const ty_window_map *map(block_task task)
{
    return &task.ctx->map;
}

DEVICE uint8_t *own_lane(block_task task)
{
    return ty_own_lane(task.round);
}

DEVICE void find_lane(block_task task, int32_t peer, uint8_t *window)
{
    if (!ty_route(task.ctx) || window)
        peer_lanes(task)[peer] = ty_lane_at(map(task), window, task.round->lane);
}

/* Whether this kernel runs both halves. */
DEVICE bool is_fused(block_task task)
{
    return !ty_route(task.ctx) && task.round->fused;
}

DEVICE uint32_t blocks(block_task task)
{
    return task.alone ? 1 : gridDim.x;
}

/* Warps [first, first + count) of every block from `block` on. Neighbouring members lie on
 * different SMs, so that even a little work has all of them. */
DEVICE warp_set warp_set_of(block_task task, int32_t first, int32_t count, int32_t block)
{
    int32_t each = (int32_t)blocks(task) - block;
    warp_set result = {(warp_uniform(warp()) - first) * each + (int32_t)blockIdx.x - block,
                       count * each};
    return result;
}

DEVICE warp_set whole_grid(block_task task)
{
    return warp_set_of(task, 0, warps(), 0);
}

/* The block that writes the headers. */
DEVICE bool is_header_block(block_task task)
{
    return blockIdx.x == blocks(task) - 1;
}

DEVICE bool round_ok(block_task task)
{
    return task.block->fault.code == TY_FAULT_NONE;
}

DEVICE uint8_t *own_relay_slots(block_task task, int32_t link)
{
    return ty_relay_slots_at(map(task), own_lane(task), task.round->lane, link);
}

#endif
