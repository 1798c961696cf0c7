/* The general steps of a dispatch. Each is called by every thread of the grid. */
#ifndef TY_BACKEND_CUDA_EP_DISPATCH_CUH
#define TY_BACKEND_CUDA_EP_DISPATCH_CUH

#include "backend/cuda/ep/gather.cuh"
#include "backend/cuda/ep/publish.cuh"
#include "backend/cuda/ep/route.cuh"

/* For a large batch, a chunked call, bad arguments, or several islands. Scan blocks (route.cuh)
 * resolve the routing, and the block that finishes last sends the headers. */
DEVICE void dispatch_send(block_task task, mover *m)
{
    bool accepted = task.round->refusal.code == TY_FAULT_NONE,
         chunked = ty_dispatch_is_chunked(task.round);
    bool is_scan_block = accepted && (int32_t)blockIdx.x < task.launch->scan_blocks;
    bool scans = is_scan_block && !task.round->reuses_plan;
    bool publishes = accepted && !chunked && (int32_t)blockIdx.x >= task.launch->first_publisher;
    warp_set publishers = warp_set_of(task, 0, warps(), task.launch->first_publisher);
    share mine =
        share_of(publishers, task.round->plan.tokens, task.dispatch->input_row_bytes, CAST_TILE);
    if (publishes)
        prefetch_tokens(task, mine, task.round->plan.tokens);
    if (scans) {
        prefetch_routing(task);
        clear_counts(task);
    }
    prepare_block(task);

    loaded_tile first = {};
    if (scans)
        first = count_routing(task);
    bool group_ok = open_send(task);
    admit_receive_half(task);
    if (group_ok)
        write_headers(task, chunked ? TY_HEADER_CHUNKED : 0, 0);
    if (group_ok && round_ok(task)) {
        if (scans)
            group_ok = resolve_routing(task, first, !chunked);
        else if (is_scan_block)
            replay_routing(task, !chunked);
        if (scans && (publishes || ty_route(task.ctx))) { /* the stages held its counters */
            fence_stages(task);
            __syncthreads();
        }
        ty_chunk batch = ty_whole_batch(0, task.round->plan.tokens);
        if (publishes && ty_route(task.ctx))
            publish_and_pack(task, m, publishers, &batch, task.round->reuses_plan);
        else if (publishes)
            publish_tokens(task, m, mine, 0, batch.end, 0);
        else
            shorten_chunks(task, m, task.round->reuses_plan);
    }
    uint32_t *first_bad = &task.launch->scratch->first_bad;
    if (threadIdx.x == 0 && task.block->first_bad)
        atomicMax(first_bad, task.block->first_bad);
    bool any_error = !group_ok || (threadIdx.x == 0 && task.block->first_bad);
    if (!close_send(task, TY_KIND_DISPATCH, &any_error))
        return;
    if (round_ok(task))
        announce_chunks(task, TY_HEADER_CHUNKED);
    if (any_error) {
        announce_bad_input(task, *first_bad);
        if (warp_lane() == 0)
            *first_bad = 0;
    }
    send_headers(task);
}

/* Block 0 answers the host, while a chunked call's first lap is already being published. */
DEVICE void dispatch_counts(block_task task, mover *m)
{
    const ty_rank_context *ctx = task.ctx;
    prepare_block(task);

    if (blockIdx.x == 0) {
        uint32_t findings = receive_headers(task, true, false);
        lay_out_arrivals(task, findings, INT64_MAX);
        check_agreement(task, findings);
        answer_counts(task);
        if (threadIdx.x == 0)
            open_call(task)->between_ns = clock_ns() - task.block->started;
    }
    if (!ty_publishes_early(ctx))
        return;
    for (int32_t peer = (int32_t)threadIdx.x; peer < map(task)->ranks; peer += (int32_t)blockDim.x)
        find_lane(task, peer, ctx->windows[peer]);
    if (threadIdx.x == 0)
        task.block->round = ctx->state->rounds[task.round->lane];
    const ty_header *own = ty_header_at(own_lane(task), ctx->rank);
    if (__syncthreads_or(ctx->state->failed || own->fault.code ||
                         !(own->flags & TY_HEADER_CHUNKED)))
        return;
    fence_tma(task);
    ty_ring ring = ring_of(task, TY_KIND_DISPATCH, task.ctx->rank, task.round->plan.tokens);
    publish_chunks(task, m, whole_grid(task), &ring, 0, min(ring.chunks, ring.slots));
}

/* For a rank whose peers, or which itself, go in chunks. False if the group failed on the way. */
DEVICE bool exchange_chunks(block_task task, mover *m, bool writes_output)
{
    const ty_dispatch_job *job = task.dispatch;
    if (ty_route(task.ctx)) {
        find_busy_links(task);
        __syncthreads();
    }
    role part = role_in_chunked_call(task);
    if (!part.sends)
        return gather_chunked(task, m, part.workers, writes_output);
    ty_ring ring = ring_of(task, TY_KIND_DISPATCH, task.ctx->rank, job->round.plan.tokens);
    int32_t first = job->counted && ty_publishes_early(task.ctx) ? ring.slots : 0;
    return publish_chunks(task, m, part.workers, &ring, first, ring.chunks);
}

/* After prepare_block. `failed` is as for receive_headers. */
DEVICE void receive_tokens(block_task task, mover *m, bool failed)
{
    const ty_dispatch_job *job = task.dispatch;
    uint32_t findings = receive_headers(task, true, failed);
    lay_out_arrivals(task, findings, job->round.skips_output ? INT64_MAX : job->out.capacity);
    bool agreed = check_agreement(task, findings);
    bool writes_output = round_ok(task) && !job->round.skips_output;
    if (writes_output) {
        int32_t role = header_warp();
        if (role >= 0)
            write_counts_and_tail(task, role);
        if (has_padding(job))
            pad_experts(task, whole_grid(task));
        if (!ty_route(task.ctx) && task.block->row_flags)
            gather_flagged(task, m);
        if (task.block->plain_batches)
            gather_batches(task, m);
    }
    failed = agreed && task.block->chunked_ranks && !exchange_chunks(task, m, writes_output);
    if ((task.launch->tiles_scales || task.launch->blocks_scales) && blockIdx.x == 0 &&
        threadIdx.x == 0)
        note_scale_tiles(task);
    report_link_rows(task, m);
    if (close_receive(task, TY_KIND_DISPATCH, end_receiving(task, failed), false))
        mark_dispatch_failed(task);
    free_stage(m); /* the last stores to the output drain while the round is being closed */
}

DEVICE void dispatch_receive(block_task task, mover *m)
{
    prepare_block(task);
    receive_tokens(task, m, false);
}

DEVICE void dispatch_receive_basic(block_task task, mover *m)
{
    task.is_basic = true;
    dispatch_receive(task, m);
}

/* Follows a receive half that has left its scales in tiles, or row by row instead of in blocks. */
DEVICE void transpose_scales(block_task task)
{
    warp_set grid = whole_grid(task);
    uint32_t *stage = (uint32_t *)(stages(task) + (uint32_t)warp() * task.launch->stage_bytes);
    uint32_t *scales = (uint32_t *)task.dispatch->out.scales.at;
    int32_t columns = task.round->row.num_scales;
    await_previous_kernel();
    int64_t tiles = task.launch->scratch->scale_tiles;
    if (task.launch->blocks_scales)
        for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x)
            block_scales(columns, (uint4 *)(scales + tile * TY_SCALE_BLOCK_ROWS * columns),
                         (uint32_t *)stages(task));
    else
        for (int64_t tile = grid.member; tile < tiles; tile += grid.size)
            transpose_tile(task.dispatch, scales + tile * WARP, stage);
}

#endif
