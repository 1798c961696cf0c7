/* Publish: a home writes its tokens to its own outbox, casting them on the way if asked. */
#ifndef TY_BACKEND_CUDA_EP_PUBLISH_CUH
#define TY_BACKEND_CUDA_EP_PUBLISH_CUH

#include "backend/cuda/device/chunks.cuh"
#include "backend/cuda/device/commands.cuh"
#include "backend/cuda/ep/links.cuh"
#include "backend/cuda/ep/microscaling.cuh"
#include "backend/cuda/ep/scales.cuh"

DEVICE const uint8_t *input_row(block_task task, int32_t token)
{
    return task.dispatch->rows + (uint64_t)token * task.dispatch->input_row_bytes;
}

/* Asks for a token's first piece. This touches no window, so it need not wait for the lane. */
DEVICE reading start_publishing(block_task task, mover *m, int32_t token, span part)
{
    return start_reading(m, warp_lane() == 0 ? input_row(task, token) : NULL, 0, part,
                         task.round->row.scale_group ? CAST_TILE : TY_LINE);
}

DEVICE void finish_publishing(block_task task, mover *m, int32_t token, int32_t place, reading r)
{
    const ty_dispatch_job *job = task.dispatch;
    uint8_t *to = ty_own_row(task.round, place);
    if (microscales(task)) {
        microscale_row(task, m, input_row(task, token), to, r);
        return;
    }
    if (job->round.row.scale_group) {
        cast_row(task, m, input_row(task, token), to, r);
        return;
    }
    for (int32_t i = warp_lane(); r.piece.begin == 0 && i < job->round.row.num_scales; i += WARP) {
        int64_t index = token * job->scales.row_stride + i * job->scales.column_stride;
        store_scale(job, to + job->round.row.scales_offset, i,
                    load_scale(job, job->scales.at, index));
    }
    finish_copy(m, &r, warp_lane() == 0 ? to : NULL, 0);
}

DEVICE void publish_tokens(block_task task, mover *m, share mine, int32_t first, int32_t end,
                           int32_t shift)
{
    for (int32_t token = first + mine.first; token < end; token += mine.stride)
        finish_publishing(task, m, token, token - shift,
                          start_publishing(task, m, token, mine.part));
    wait_for_stores(m);
}

/* Between islands, a warp publishes a run of whole tokens, a tile at a time, and then copies each
 * from the outbox for each of its links. */
DEVICE void publish_and_pack(block_task task, mover *m, warp_set workers, const ty_chunk *chunk,
                             bool resolved)
{
    token_tile s = token_tile_of(&task.round->plan);
    int32_t each =
        (int32_t)ty_div_up((uint32_t)(chunk->end - chunk->first), (uint32_t)workers.size);
    int32_t first = chunk->first + workers.member * each, end = min(first + each, chunk->end);
    share whole = {0, 1, {0, task.dispatch->input_row_bytes}};
    for (; first < end; first += s.tokens) {
        token_run tile = {first, min(first + s.tokens, end), resolved};
        uint8_t *to = place_on_link(task, m, chunk, tile);
        publish_tokens(task, m, whole, tile.first, tile.end, chunk->shift);
        fence_tma(task); /* the loads below see this warp's stores, however either is made */
        __syncwarp();
        int32_t holder = warp_lane() - s.slot;
        bool leaves =
            __ballot_sync(ALL, to != NULL) >> holder & ALL >> (WARP - task.round->plan.top_k);
        const uint8_t *from =
            leaves && s.slot == 0 ? ty_own_row(task.round, first + s.token - chunk->shift) : NULL;
        reading rows = start_copy(m, from, to, {0, task.round->row.pitch});
        finish_copy(m, &rows, to, holder);
    }
    wait_for_stores(m);
}

/* Asks L2 for the start of a warp's share of a batch. */
DEVICE void prefetch_tokens(block_task task, share mine, int32_t end)
{
    uint32_t at = mine.part.begin + (uint32_t)warp_lane() * TY_LINE;
    if (mine.first < end && at < mine.part.end)
        prefetch_l2(input_row(task, mine.first) + at);
}

/* Chunks [first, end) of this home's chunked call. False if the group failed. */
DEVICE bool publish_chunks(block_task task, mover *m, warp_set senders, const ty_ring *ring,
                           int32_t first, int32_t end)
{
    warp_subset c = warp_subset_of(senders, task.launch->depth);
    m->evict_loads = !ty_route(task.ctx); /* packing reads rows that the neighbours still need */
    for (int32_t index = first + c.index; index < end; index += c.subsets) {
        ty_chunk chunk = ty_chunk_of(ring, task.block->round, index);
        if (!await_chunk(task, TY_WAIT_FREED, everyone(task, 0), &chunk))
            return false;
        if (c.workers.member == c.workers.size - 1) {
            free_stage(m);
            m->touched = true;
            list_chunk(task, ring, &chunk, (int32_t *)m->stage);
        }
        share mine =
            share_of(c.workers, chunk.end - chunk.first, task.dispatch->input_row_bytes, CAST_TILE);
        if (ty_route(task.ctx))
            publish_and_pack(task, m, c.workers, &chunk, true);
        else
            publish_tokens(task, m, mine, chunk.first, chunk.end, chunk.shift);
        bool last = signal_chunk(task, TY_WAIT_READY, everyone(task, 0), &chunk, c.workers,
                                 own_counter(task, &chunk));
        if (last && ty_route(task.ctx) &&
            !submit_chunk(task, TY_COMMAND_PUBLISHED, task.ctx->rank, &chunk))
            return false;
    }
    return true;
}

#endif
