/* Forward: a relay sends its island's results on to far homes, added up if there is one per rank.
 */
#ifndef TY_BACKEND_CUDA_EP_FORWARD_CUH
#define TY_BACKEND_CUDA_EP_FORWARD_CUH

#include "backend/cuda/ep/return.cuh"

/* By the whole block, with a barrier to follow. */
DEVICE void find_clients(const ty_task *task)
{
    for (int32_t home = (int32_t)threadIdx.x; home < map(task)->ranks; home += (int32_t)blockDim.x)
        if (task->site.peers[home].relay == task->site.rank) {
            clients(task)[task->site.peers[home].number] = home;
            atomicAdd(&block()->clients, 1);
        }
}

/* The others' results came before their headers. All have waited for the home to free the slot, so
 * the relay need not; but on a later lap they are not the first to blame. */
DEVICE bool await_neighbours(const ty_task *task, int32_t link, const ty_chunk *chunk)
{
    const ty_site *site = &task->site;
    bool arrived = true;
    for (int32_t peer = thread(); arrived && peer < map(task)->ranks; peer += WARP) {
        if (ty_is_far(site, peer) || !(flags(task)[peer] & TY_HEADER_STREAMS))
            continue;
        const uint64_t *ready = ty_relay_ready_at(map(task), own_bay(task, link), chunk->slot,
                                                  site->peers[peer].number);
        awaited signal = {ready, chunk->tag,      block()->round, TY_WAIT_READY,
                          peer,  TY_KIND_COMBINE, chunk->follows, false};
        arrived = await(site, signal);
    }
    return all_arrived(task, arrived);
}

DEVICE bool forward_token(const ty_task *task, mover *m, int32_t link, const ty_chunk *chunk,
                          int32_t place)
{
    const ty_combine_job *job = &task->combine;
    int32_t top_k = job->round.plan.top_k, index = place * top_k + thread();
    result r = {NULL, 1.0F, 0.0F, {0, 0.0F, 0}};
    if (thread() < top_k)
        r.mark = *ty_mark_at(map(task), own_bay(task, link), index);
    if (r.mark.tag != chunk->tag)
        r.mark.has = 0;
    if (r.mark.has & TY_HAS_ROW)
        r.row = ty_relay_row_at(map(task), own_bay(task, link), job->round.pitch, index);
    if (job->tail_offset)
        r.tail = sum_tails(task, r.row ? ty_tail_of(job, r.row) : NULL);
    uint32_t rows = __ballot_sync(ALL, r.row != NULL);
    if (job->one_per_rank && thread() != highest_bit(rows))
        r.mark.has &= ~(uint32_t)TY_HAS_ROW;
    return !rows || mail_results(task, m, &r, clients(task)[link], chunk, place, job->one_per_rank);
}

DEVICE bool forward_chunk(const ty_task *task, mover *m, team hands, int32_t link, int32_t index)
{
    int32_t home = clients(task)[link];
    ty_ring ring = combine_ring(task, batches(task)[home]);
    if (index >= ring.chunks)
        return true;
    ty_chunk chunk = ty_chunk_of(&ring, block()->round, index);
    if (!await_neighbours(task, link, &chunk))
        return false;
    for (int32_t token = chunk.first + hands.member; token < chunk.end; token += hands.size)
        if (!forward_token(task, m, link, &chunk, token - chunk.shift))
            return false;
    uint32_t *counter = task->launch.link_done + chunk.slot * map(task)->ranks + link;
    return !last_to_finish(hands, counter) ||
           give_order(task, ty_chunk_order(TY_ORDER_RETURNED, task->round.lane, home, &chunk));
}

DEVICE bool forward_streams(const ty_task *task, mover *m, team forwarders)
{
    int64_t links = block()->clients, items = links * most_chunks(task, TY_KIND_COMBINE);
    crew c = crew_of(forwarders, task->launch.depth * (int32_t)links);
    for (int64_t i = c.index; i < items; i += c.crews)
        if (!forward_chunk(task, m, c.hands, (int32_t)(i % links), (int32_t)(i / links)))
            return false;
    return true;
}

#endif
