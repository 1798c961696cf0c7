/* Publish: a home writes its tokens to its own outbox, casting them on the way if asked. */
#ifndef TY_BACKEND_CUDA_EP_PUBLISH_CUH
#define TY_BACKEND_CUDA_EP_PUBLISH_CUH

#include "backend/cuda/device/chunks.cuh"
#include "backend/cuda/device/commands.cuh"
#include "backend/cuda/ep/entries.cuh"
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
    publish_targets rows = {ty_own_row(task.round, place),
                            ty_route(task.ctx) ? ty_nic_row(task.round, place) : NULL};
    if (microscales(task)) {
        microscale_row(task, m, input_row(task, token), rows, r);
        return;
    }
    if (job->round.row.scale_group) {
        cast_row(task, m, input_row(task, token), rows, r);
        return;
    }
    for (int32_t i = warp_lane(); r.piece.begin == 0 && i < job->round.row.num_scales; i += WARP) {
        int64_t index = token * job->scales.row_stride + i * job->scales.column_stride;
        uint32_t scale = load_scale(job, job->scales.at, index);
        store_scale(job, rows.outbox + job->round.row.scales_offset, i, scale);
        if (rows.remote)
            store_scale(job, rows.remote + job->round.row.scales_offset, i, scale);
    }
    finish_copy(m, &r, warp_lane() == 0 ? rows.outbox : warp_lane() == 1 ? rows.remote : NULL, 0);
}

DEVICE void publish_tokens(block_task task, mover *m, share mine, int32_t first, int32_t end,
                           int32_t shift)
{
    for (int32_t token = first + mine.first; token < end; token += mine.stride)
        finish_publishing(task, m, token, token - shift,
                          start_publishing(task, m, token, mine.part));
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
    m->evict_loads = true;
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
        publish_tokens(task, m, mine, chunk.first, chunk.end, chunk.shift);
        bool last = signal_chunk(task, TY_WAIT_READY, everyone(task, 0), &chunk, c.workers,
                                 own_counter(task, &chunk));
        if (last && ty_route(task.ctx) &&
            !submit_command(task,
                            ty_chunk_command(TY_COMMAND_PUBLISHED, task.round->lane, -1, &chunk)))
            return false;
    }
    return true;
}

#endif
