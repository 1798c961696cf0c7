/* Who works on what in a chunked call. A receive half splits each block's warps into senders,
 * receivers and a relay's forwarders, and those into subsets that take a chunk at a time. */
#ifndef TY_BACKEND_CUDA_EP_SCHEDULE_CUH
#define TY_BACKEND_CUDA_EP_SCHEDULE_CUH

#include "backend/cuda/device/chunks.cuh"

/* A warp's part in a chunked call. Warps with nothing to send or forward receive instead. */
typedef struct role {
    bool sends, forwards;
    warp_set workers;
} role;

DEVICE role role_in_chunked_call(block_task task)
{
    int32_t senders = flags(task)[task.ctx->rank] & TY_HEADER_CHUNKED ? task.launch->senders : 0;
    int32_t forwarders =
        ty_route(task.ctx) && task.block->relayed_ranks ? task.launch->forwarders : 0;
    int32_t me = warp_uniform(warp()), others = senders + forwarders;
    role part = {me < senders, forwarders && me >= senders && me < others, {}};
    part.workers = part.sends      ? warp_set_of(task, 0, senders, 0)
                   : part.forwards ? warp_set_of(task, senders, forwarders, 0)
                                   : warp_set_of(task, others, warps() - others, 0);
    return part;
}

/* Where a rank works on its peers' chunked calls, subsets take items round-robin. An item is one
 * chunk of one peer. */
typedef struct item {
    uint32_t chunk, position;
} item;

DEVICE item advance_item(block_task task, item i, int32_t by)
{
    uint32_t ranks = (uint32_t)map(task)->ranks, position = i.position + (uint32_t)by;
    uint32_t chunks = (uint32_t)ty_div_small((int32_t)position, (int32_t)ranks);
    item result = {i.chunk + chunks, position - chunks * ranks};
    return result;
}

DEVICE item first_item(block_task task, warp_subset c)
{
    item start = {0, 0};
    return advance_item(task, start, c.index);
}

DEVICE item next_item(block_task task, warp_subset c, item i)
{
    return advance_item(task, i, c.subsets);
}

/* The order of peers differs from rank to rank and from chunk to chunk, which also spreads a lone
 * busy peer's chunks over all subsets. */
DEVICE int32_t peer_of(block_task task, item i)
{
    uint32_t turn = (i.chunk * 0x9E3779B1U >> 16) + (uint32_t)task.ctx->rank;
    return (int32_t)((i.position + turn) % (uint32_t)map(task)->ranks);
}

/* The chunks of the longest chunked call, once `token_counts` is filled in. */
DEVICE uint32_t most_chunks(block_task task, int kind)
{
    int32_t most = 0;
    for (int32_t home = warp_lane(); home < map(task)->ranks; home += WARP)
        most = max(most, ring_of(task, kind, home, token_counts(task)[home]).chunks);
    return (uint32_t)__reduce_max_sync(ALL, most);
}

#endif
