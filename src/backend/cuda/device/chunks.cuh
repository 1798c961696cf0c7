/* The signals of a chunked call: `ready` from a chunk's writers, and `freed` from its readers. */
#ifndef TY_BACKEND_CUDA_DEVICE_CHUNKS_CUH
#define TY_BACKEND_CUDA_DEVICE_CHUNKS_CUH

#include "backend/cuda/device/inbox.cuh"

/* Chunk signals concern a range of peers: those whose header has all the bits of `flagged`. */
typedef struct peers {
    int32_t first, end;
    uint32_t flagged;
    bool skips_idle; /* and not those behind a link that none of this rank's tokens take */
} peers;

#define HAS_TOKENS (1U << (TY_HEADER_CHUNK_SHIFT - 1)) /* among a relay's `flags` */

/* By the whole block, with a barrier to follow. */
DEVICE void find_busy_links(block_task task)
{
    for (int32_t peer = (int32_t)threadIdx.x; peer < map(task)->ranks; peer += (int32_t)blockDim.x)
        if (ty_is_remote(task.ctx, peer) && task.round->plan.sent[ty_rank_bin(map(task), peer)])
            atomicOr(&flags(task)[task.ctx->peers[peer].our_relay], HAS_TOKENS);
}

DEVICE peers only(int32_t peer)
{
    peers result = {peer, peer + 1, 0, false};
    return result;
}

/* For a chunk of this rank's own tokens. */
DEVICE peers everyone(block_task task, uint32_t flagged)
{
    peers result = {0, map(task)->ranks, flagged, true};
    return result;
}

DEVICE bool includes(block_task task, peers set, int32_t peer)
{
    if (set.skips_idle && ty_is_remote(task.ctx, peer) &&
        !(flags(task)[task.ctx->peers[peer].our_relay] & HAS_TOKENS))
        return false;
    return !set.flagged || (flags(task)[peer] & set.flagged);
}

/* Ends a warp's wait, in which each thread had peers of its own. */
DEVICE bool all_arrived(block_task task, bool arrived)
{
    __syncwarp();
    fence_tma(task);
    return __all_sync(ALL, arrived);
}

/* The warp waits until a chunk is ready to read, or its slot free to write. Neighbours come first:
 * see wait_passes. */
DEVICE bool await_chunk(block_task task, int32_t what, peers from, const ty_chunk *chunk)
{
    uint64_t round = task.block->round;
    bool arrived = true;
    if (what == TY_WAIT_FREED && !chunk->follows)
        return true;
#pragma unroll 1
    for (int32_t first = from.first; arrived && first < from.end; first += WARP) {
        int32_t peer = min(first + warp_lane(), from.end - 1);
        bool waits = peer == first + warp_lane() && includes(task, from, peer) &&
                     !ty_is_remote(task.ctx, peer);
        arrived = await_together(task.ctx, waits,
                                 ty_chunk_signal_from(task.round, round, what, peer, chunk));
    }
    for (int32_t peer = from.first + warp_lane(); arrived && peer < from.end; peer += WARP)
        if (ty_is_remote(task.ctx, peer) && includes(task, from, peer))
            arrived = await_peer(task, ty_chunk_signal_from(task.round, round, what, peer, chunk));
    return all_arrived(task, arrived);
}

/* The warp has done its share of a chunk. The last of its set signals that, and returns true. */
DEVICE bool signal_chunk(block_task task, int32_t what, peers to, const ty_chunk *chunk,
                         warp_set workers, uint32_t *counter)
{
    fence_tma(task);
    if (!last_to_finish(workers, counter))
        return false;
    fence_system(); /* with await_chunk and await_neighbours, and a proxy's is_freed */
    for (int32_t peer = to.first + warp_lane(); peer < to.end; peer += WARP) {
        uint64_t *word = includes(task, to, peer) ? ty_chunk_signal_to(task.round, peer_lanes(task),
                                                                       what, peer, chunk->slot)
                                                  : NULL;
        if (word)
            store_relaxed_system(word, chunk->tag);
    }
    return true;
}

DEVICE uint32_t *own_counter(block_task task, const ty_chunk *chunk)
{
    return task.launch->own_done + chunk->slot;
}

DEVICE uint32_t *peer_counter(block_task task, int32_t peer, const ty_chunk *chunk)
{
    return task.launch->peer_done + chunk->slot * map(task)->ranks + peer;
}

/* How `home` cuts up its batch of so many tokens, once the headers are in the tables. */
DEVICE ty_ring ring_of(block_task task, int kind, int32_t home, int32_t tokens)
{
    return ty_home_ring(map(task), kind, task.round->lane_tokens, tokens,
                        ty_route(task.ctx) ? flags(task)[home] : 0);
}

#endif
