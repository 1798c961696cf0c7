/* The general steps of a combine. They are called like those of dispatch.cuh. */
#ifndef TY_BACKEND_CUDA_EP_COMBINE_CUH
#define TY_BACKEND_CUDA_EP_COMBINE_CUH

#include "backend/cuda/device/round.cuh"
#include "backend/cuda/ep/counters.cuh"
#include "backend/cuda/ep/forward.cuh"
#include "backend/cuda/ep/links.cuh"
#include "backend/cuda/ep/reduce.cuh"
#include "backend/cuda/ep/return.cuh"

/* By the header block: tells the proxy which links have results to bring. */
DEVICE void send_token_counts(block_task task)
{
    for (int32_t peer = (int32_t)threadIdx.x; peer < map(task)->ranks;
         peer += (int32_t)blockDim.x) {
        int32_t bin = ty_rank_bin(map(task), peer);
        if (ty_is_remote(task.ctx, peer))
            send_count(task, bin, task.round->plan.sent[bin]);
    }
}

/* The block that finishes last sends the headers. One that waits for the caller's `counters` admits
 * no other kernel, which could take the SMs of the one that raises them. */
DEVICE void combine_send(block_task task, mover *m, bool counters = false)
{
    const ty_combine_job *job = task.combine;
    bool accepted = job->round.refusal.code == TY_FAULT_NONE;
    m->evict_loads = true; /* each result is read once */
    if (accepted)
        prefetch_arrivals(task);
    prepare_block(task);

    if (accepted)
        load_firsts(task);
    bool group_ok = open_send(task);
    if (!counters)
        admit_receive_half(task);
    uint32_t header_flags = ty_combine_flags(job, task.block->most_tokens);
    if (group_ok)
        write_headers(task, header_flags, job->buffer_offset);
    if (group_ok && round_ok(task)) {
        if (job->buffer && is_header_block(task))
            send_first_rows(task, (int32_t)blockDim.x);
        if (ty_route(task.ctx) && is_header_block(task))
            send_token_counts(task);
        shorten_chunks(task, m, true);
        if (ty_pushes(job) && !(header_flags & TY_HEADER_CHUNKED))
            group_ok = counters ? return_as_counted(task, m) : return_batch(task, m);
    }
    report_link_rows(task, m);
    bool any_error = !group_ok;
    if (!close_send(task, TY_KIND_COMBINE, &any_error))
        return;
    if (round_ok(task))
        announce_chunks(task, header_flags);
    if (ty_route(task.ctx) == TY_ROUTE_DIRECT)
        for (int32_t home = warp_lane(); home < map(task)->ranks; home += WARP)
            *packed_counter(task, home, TY_BATCH_SLOT) = 0;
    send_headers(task);
}

/* For a round in which some rank goes in chunks. False if the group failed on the way. */
DEVICE bool exchange_results(block_task task, mover *m)
{
    load_firsts(task);
    if (ty_route(task.ctx))
        find_busy_links(task);
    if (ty_route(task.ctx) == TY_ROUTE_RELAYED)
        find_relayed_ranks(task);
    __syncthreads();
    role part = role_in_chunked_call(task);
    if (part.forwards)
        return forward_chunked(task, m, part.workers);
    return part.sends ? return_chunked(task, m, part.workers)
                      : reduce_chunked(task, m, part.workers);
}

/* By one thread of the grid, in a round that is agreed. */
DEVICE void note_buffer_read(block_task task)
{
    ty_buffer_state read = {task.block->round, task.round->lane, 1};
    *task.combine->buffer = read;
}

/* After prepare_block. `failed` is as for receive_headers. */
DEVICE void receive_results(block_task task, mover *m, bool failed)
{
    const ty_combine_job *job = task.combine;
    bool accepted = job->round.refusal.code == TY_FAULT_NONE;
    bool in_place = accepted && ty_reads_in_place(job, task.ctx->rank, task.ctx->rank);
    reduction batch = plan_reduction(task, whole_grid(task), 0, job->round.plan.tokens);
    start_reduction(task, &batch);
    uint32_t findings = receive_headers(task, in_place && job->buffer, failed);
    if (in_place && header_warp() == 0 && !findings) {
        if (job->buffer)
            read_counts(task, NO_RANK);
        load_own_first_rows(task);
    }
    if (in_place)
        load_places(task);
    bool agreed = check_agreement(task, findings);
    if (agreed && job->buffer && blockIdx.x == 0 && threadIdx.x == 0)
        note_buffer_read(task);
    failed = false;
    if (agreed && task.block->chunked_ranks)
        failed = !exchange_results(task, m);
    else if (agreed)
        finish_reduction(task, m, batch, 0);
    report_link_rows(task, m);
    if (close_receive(task, TY_KIND_COMBINE, end_receiving(task, failed), agreed && job->buffer))
        mark_combine_failed(task);
}

DEVICE void combine_receive(block_task task, mover *m)
{
    m->evict_loads = true;
    prepare_block(task);
    receive_results(task, m, false);
}

/* Combines with a cast or with counters have kernels of their own, and cost the others nothing. */
DEVICE void combine_send_extended(block_task task, mover *m)
{
    task.casts = ty_is_microscaled(&task.round->row);
    combine_send(task, m, task.combine->counters.at != NULL);
}

DEVICE void combine_receive_cast(block_task task, mover *m)
{
    task.casts = true;
    combine_receive(task, m);
}

#endif
