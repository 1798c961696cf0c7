/* Forward: a relay sends its island's results to remote homes, summed if `one_per_rank`. */
#ifndef TY_BACKEND_CUDA_EP_FORWARD_CUH
#define TY_BACKEND_CUDA_EP_FORWARD_CUH

#include "backend/cuda/ep/return.cuh"

/* By the whole block, with a barrier to follow. */
DEVICE void find_relayed_ranks(block_task task)
{
    for (int32_t home = (int32_t)threadIdx.x; home < map(task)->ranks; home += (int32_t)blockDim.x)
        if (task.ctx->peers[home].relay == task.ctx->rank) {
            relayed_ranks(task)[task.ctx->peers[home].number] = home;
            atomicAdd(&task.block->relayed_ranks, 1);
        }
}

/* The others' results came before their headers. All have waited for the home to free the slot, so
 * the relay need not; but on a later lap they are not the first to blame. */
DEVICE bool await_neighbours(block_task task, int32_t link, const ty_chunk *chunk)
{
    const ty_rank_context *ctx = task.ctx;
    bool arrived = true;
    for (int32_t peer = warp_lane(); arrived && peer < map(task)->ranks; peer += WARP) {
        if (ty_is_remote(ctx, peer) || !(flags(task)[peer] & TY_HEADER_CHUNKED))
            continue;
        const uint64_t *ready = ty_relay_ready_at(map(task), own_relay_slots(task, link),
                                                  chunk->slot, ctx->peers[peer].number);
        ty_awaited signal = ty_awaited_of(TY_KIND_COMBINE, TY_WAIT_READY, peer, task.block->round,
                                          ready, chunk->tag);
        signal.indirect = chunk->follows;
        arrived = await(ctx, signal);
    }
    return all_arrived(task, arrived);
}

/* With many links, most tokens have none. */
DEVICE bool has_results(block_task task, int32_t link, const ty_chunk *chunk, int32_t place)
{
    int32_t top_k = task.round->plan.top_k;
    const ty_slot_flag *flag =
        ty_slot_flag_at(map(task), own_relay_slots(task, link), place * top_k);
    bool any = false;
    for (int32_t slot = 0; slot < top_k; slot++)
        any |= flag[slot].tag == chunk->tag;
    return any;
}

DEVICE bool forward_token(block_task task, mover *m, int32_t link, const ty_chunk *chunk,
                          int32_t place)
{
    const ty_combine_job *job = task.combine;
    int32_t top_k = job->round.plan.top_k, index = place * top_k + warp_lane();
    result r = {NULL, 1.0F, 0.0F, {0, 0.0F, 0}, true};
    if (warp_lane() < top_k)
        r.flag = *ty_slot_flag_at(map(task), own_relay_slots(task, link), index);
    if (r.flag.tag != chunk->tag)
        r.flag.has = 0;
    if (r.flag.has & TY_HAS_ROW)
        r.row = ty_relay_row_at(map(task), own_relay_slots(task, link), job->round.row.pitch,
                                (int32_t)(r.flag.has / TY_RELAY_ROW));
    r.flag.has %= TY_RELAY_ROW;
    if (job->round.row.trailer_bytes)
        r.trailer = sum_trailers(task, r.row ? ty_trailer_of(&job->round.row, r.row) : NULL);
    uint32_t rows = __ballot_sync(ALL, r.row != NULL);
    if (job->one_per_rank && warp_lane() != highest_bit(rows))
        r.flag.has &= ~(uint32_t)TY_HAS_ROW;
    return !rows ||
           queue_results(task, m, &r, relayed_ranks(task)[link], chunk, place, job->one_per_rank);
}

DEVICE bool forward_chunk(block_task task, mover *m, warp_set workers, int32_t link, int32_t index)
{
    int32_t home = relayed_ranks(task)[link];
    ty_ring ring = ring_of(task, TY_KIND_COMBINE, home, token_counts(task)[home]);
    if (index >= ring.chunks)
        return true;
    ty_chunk chunk = ty_chunk_of(&ring, task.block->round, index);
    if (!await_neighbours(task, link, &chunk))
        return false;
    int32_t end = chunk.end - chunk.shift;
    for (int32_t first = chunk.first - chunk.shift + workers.member; first < end;
         first += WARP * workers.size) {
        int32_t own = first + warp_lane() * workers.size;
        uint32_t left = __ballot_sync(ALL, own < end && has_results(task, link, &chunk, own));
        for (; left; left &= left - 1)
            if (!forward_token(task, m, link, &chunk, first + lowest_bit(left) * workers.size))
                return false;
    }
    uint32_t *counter = task.launch->link_done + chunk.slot * map(task)->ranks + link;
    return !last_to_finish(workers, counter) || end_results(task, home, &chunk);
}

DEVICE bool forward_chunked(block_task task, mover *m, warp_set forwarders)
{
    int64_t links = task.block->relayed_ranks, items = links * most_chunks(task, TY_KIND_COMBINE);
    warp_subset c = warp_subset_of(forwarders, task.launch->depth * (int32_t)links);
    for (int64_t i = c.index; i < items; i += c.subsets)
        if (!forward_chunk(task, m, c.workers, (int32_t)(i % links), (int32_t)(i / links)))
            return false;
    return true;
}

#endif
