/* The steps of a combine. They are called like those of dispatch.cuh. */
#ifndef TY_BACKEND_CUDA_EP_COMBINE_CUH
#define TY_BACKEND_CUDA_EP_COMBINE_CUH

#include "backend/cuda/device/round.cuh"
#include "backend/cuda/ep/forward.cuh"
#include "backend/cuda/ep/reduce.cuh"

DEVICE void combine_send(block_task task, mover *m)
{
    const ty_combine_job *job = task.combine;
    bool accepted = job->round.refusal.code == TY_FAULT_NONE;
    m->evict_loads = true; /* each result is read once */
    if (accepted)
        prefetch_arrivals(task);
    prepare_block(task);

    if (accepted)
        load_firsts(task);
    bool going = open_send(task);
    admit_next_kernel();
    uint32_t header_flags = ty_combine_flags(job, task.block->most_tokens);
    if (going)
        write_headers(task, header_flags, job->buffer_offset);
    if (going && round_ok(task)) {
        if (!(header_flags & TY_HEADER_CHUNKED) && ty_pushes(job))
            going = return_batch(task, m);
        if (blockIdx.x == gridDim.x - 1 && ty_reads_in_place(job, task.ctx->rank, task.ctx->rank))
            send_first_rows(task);
    }
    report_link_rows(task, m);
    bool any_error = !going;
    if (close_send(task, TY_KIND_COMBINE, &any_error))
        send_headers(task);
}

/* False if the group failed on the way. */
DEVICE bool receive_results(block_task task, mover *m, reduction batch)
{
    if (task.block->chunked_ranks == 0) {
        finish_reduction(task, m, batch, 0);
        return true;
    }
    load_firsts(task);
    if (ty_route(task.ctx) == TY_ROUTE_RELAYED)
        find_relayed_ranks(task);
    __syncthreads();
    role part = role_in_chunked_call(task);
    if (part.forwards)
        return forward_chunked(task, m, part.workers);
    return part.sends ? return_chunked(task, m, part.workers)
                      : reduce_chunked(task, m, part.workers);
}

DEVICE void combine_receive(block_task task, mover *m)
{
    const ty_combine_job *job = task.combine;
    bool accepted = job->round.refusal.code == TY_FAULT_NONE;
    bool in_place = accepted && ty_reads_in_place(job, task.ctx->rank, task.ctx->rank);
    m->evict_loads = true;
    reduction batch = plan_reduction(task, whole_grid(), 0, job->round.plan.tokens);
    prepare_block(task);

    start_reduction(task, &batch);
    if (in_place)
        load_places(task);
    bool sound = open_receive(task, in_place);
    if (sound && job->buffer && blockIdx.x == 0 && threadIdx.x == 0) {
        ty_buffer_state read = {task.block->round, job->round.lane, 1};
        *job->buffer = read;
    }
    bool failed = sound && !receive_results(task, m, batch);
    report_link_rows(task, m);
    if (close_receive(task, TY_KIND_COMBINE, failed, sound && job->buffer))
        mark_combine_failed(task);
}

/* Waits for the readers of a buffer. */
DEVICE void acquire_buffer(const ty_acquire_job *job)
{
    const ty_rank_context *ctx = &job->ctx;
    await_previous_kernel();
    ty_buffer_state offered = *job->buffer;
    if (!offered.used || ctx->state->failed)
        return;
    uint8_t *lane = ty_lane_at(&ctx->map, ctx->window, offered.lane);
    for (int32_t peer = (int32_t)threadIdx.x; peer < ctx->map.ranks; peer += (int32_t)blockDim.x) {
        ty_awaited signal = ty_awaited_of(TY_KIND_COMBINE, TY_WAIT_DONE, peer, offered.round,
                                          ty_done_at(&ctx->map, lane, peer), offered.round);
        if (!ty_is_remote(ctx, peer))
            await(ctx, signal);
    }
}

#endif
