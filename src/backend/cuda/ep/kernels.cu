/* One kernel for each half of a call. docs/design.md gives the order of a round.
 *
 * A batch is spread over every warp of the grid. In a chunked call, the receive half's blocks split
 * their warps into senders, receivers and a relay's forwarders, and those into subsets that each
 * work on one chunk at a time. */
#include "backend/cuda/ep/forward.cuh"
#include "backend/cuda/ep/gather.cuh"
#include "backend/cuda/ep/reduce.cuh"

/* A warp's part in a chunked call. Warps with nothing to send or forward receive instead. */
typedef struct role {
    bool sends, forwards;
    warp_set workers;
} role;

DEVICE role role_in_chunked_call(const ty_task *task)
{
    int32_t senders = flags(task)[task->ctx.rank] & TY_HEADER_CHUNKED ? task->launch.senders : 0;
    int32_t forwarders = ty_route(&task->ctx) && block()->clients ? task->launch.forwarders : 0;
    int32_t me = shared_by_warp(warp()), others = senders + forwarders;
    role part = {me < senders, forwarders && me >= senders && me < others, {}};
    part.workers = part.sends      ? warp_set_of(0, senders, 0)
                   : part.forwards ? warp_set_of(senders, forwarders, 0)
                                   : warp_set_of(others, warps() - others, 0);
    return part;
}

/* Ends a send half. `troubled` says that this thread met bad input or a failed group. */
DEVICE void close_send(const ty_task *task, int kind, bool troubled)
{
    fence_engine(task);
    troubled = __syncthreads_or(troubled);
    if (keeps_books() && lane_id() == 0)
        open_call(task)->start = block()->started;
    if (warp() != 0 || !last_block(task, kind, &troubled))
        return;
    if (troubled && task->ctx.state->failed)
        return;
    if (troubled && kind == TY_KIND_DISPATCH)
        announce_bad_input(task);
    release_headers(task);
    if (lane_id() == 0)
        open_call(task)->sent = clock_ns();
}

KERNEL tokenyard_dispatch_send(ARGUMENT ty_task argument)
{
    const ty_task *task = &argument;
    bool accepted = task->round.refusal.code == TY_FAULT_NONE,
         chunked = ty_dispatch_is_chunked(&task->round);
    bool plans = accepted && (int32_t)blockIdx.x < task->launch.planners;
    bool resolves = plans && !task->round.reuses;
    bool publishes = accepted && !chunked && (int32_t)blockIdx.x >= task->launch.first_publisher;
    share mine = share_of(warp_set_of(0, warps(), task->launch.first_publisher),
                          task->round.plan.tokens, task->dispatch.input_row_bytes, CAST_STEP);
    mover m = start_mover(task);
    if (publishes)
        prefetch_tokens(task, mine);
    if (resolves) {
        prefetch_routing(task);
        clear_counts(task);
    }
    prepare_block(task);

    bool bad = false;
    opening first = {};
    if (resolves)
        first = count_routing(task, &bad);
    bool going = open_send(task);
    admit_next_kernel();
    if (going)
        draft_headers(task, chunked ? TY_HEADER_CHUNKED : 0, 0);
    if (going && round_is_sound()) {
        if (resolves)
            going = resolve_routing(task, first, !chunked);
        else if (plans)
            replay_routing(task, !chunked);
        if (resolves && publishes) { /* the counters give the stages back */
            fence_stages(task);
            __syncthreads();
        }
        if (publishes)
            publish_tokens(task, &m, mine, 0, task->round.plan.tokens, 0);
    }
    close_send(task, TY_KIND_DISPATCH, !going || bad);
}

/* Block 0 answers the host, while a chunked call's first lap is already being published. */
KERNEL tokenyard_dispatch_counts(ARGUMENT ty_task argument)
{
    const ty_task *task = &argument;
    const ty_rank_context *ctx = &task->ctx;
    mover m = start_mover(task);
    prepare_block(task);

    if (blockIdx.x == 0) {
        if (open_receive(task, true))
            lay_out_arrivals(task, INT64_MAX);
        answer_counts(task);
        if (threadIdx.x == 0)
            open_call(task)->counts_ns = clock_ns() - block()->started;
    }
    if (!ty_publishes_early(ctx))
        return;
    for (int32_t peer = (int32_t)threadIdx.x; peer < map(task)->ranks; peer += (int32_t)blockDim.x)
        find_lane(task, peer, ctx->windows[peer]);
    if (threadIdx.x == 0)
        block()->round = ctx->state->rounds[task->round.lane];
    const ty_header *own = ty_header_at(own_lane(task), ctx->rank);
    if (__syncthreads_or(ctx->state->failed || own->fault.code ||
                         !(own->flags & TY_HEADER_CHUNKED)))
        return;
    fence_engine(task);
    ty_ring ring = dispatch_ring(task, task->round.plan.tokens);
    publish_chunks(task, &m, whole_grid(), &ring, 0, min(ring.chunks, ring.slots));
}

/* False if the group failed on the way. */
DEVICE bool receive_rows(const ty_task *task, mover *m, warp_subset gatherers)
{
    const ty_dispatch_job *job = &task->dispatch;
    bool gathers = layout_warp() < 0;
    gathering batch = {};
    if (gathers)
        batch = start_batch(task, gatherers, gatherers.index);
    lay_out_arrivals(task, job->round.discards ? INT64_MAX : job->out.capacity);
    bool keeps = round_is_sound() && !job->round.discards;
    if (keeps) {
        if (gathers)
            gather_batches(task, m, gatherers, batch);
        else if (blockIdx.x == gridDim.x - 1)
            save_counts(task);
        fill_gaps(task);
    }
    if (block()->chunked_ranks == 0)
        return true;
    role part = role_in_chunked_call(task);
    if (!part.sends)
        return gather_chunked(task, m, part.workers, keeps);
    ty_ring ring = dispatch_ring(task, job->round.plan.tokens);
    int32_t first = job->counted && ty_publishes_early(&task->ctx) ? ring.slots : 0;
    return publish_chunks(task, m, part.workers, &ring, first, ring.chunks);
}

KERNEL tokenyard_dispatch_receive(ARGUMENT ty_task argument)
{
    const ty_task *task = &argument;
    mover m = start_mover(task);
    warp_subset gatherers =
        warp_subset_of(warp_set_of(0, warps() - LAYOUT_WARPS, 0), map(task)->ranks);
    prepare_block(task);

    bool failed = open_receive(task, true) && !receive_rows(task, &m, gatherers);
    if (task->launch.tiles && blockIdx.x == 0 && threadIdx.x == 0)
        task->launch.scratch->tiles = round_is_sound() ? tiles_filled(task) : 0;
    report_link_rows(&m);
    if (close_receive(task, TY_KIND_DISPATCH, failed, false))
        mark_dispatch_failed(task);
    vacate_stage(&m); /* the last stores to the output drain while the round is being closed */
}

/* Follows a receive half that has left its scales in tiles. */
KERNEL tokenyard_turn_scales(ARGUMENT ty_task argument)
{
    const ty_task *task = &argument;
    warp_set grid = whole_grid();
    uint32_t *stage = (uint32_t *)(stages(task) + (uint32_t)warp() * task->launch.stage_bytes);
    await_previous_kernel();
    for (int32_t tile = grid.member; tile < task->launch.scratch->tiles; tile += grid.size)
        turn_tile(&task->dispatch, (uint32_t *)task->dispatch.out.scales.at + (int64_t)tile * WARP,
                  stage);
}

KERNEL tokenyard_combine_send(ARGUMENT ty_task argument)
{
    const ty_task *task = &argument;
    const ty_combine_job *job = &task->combine;
    bool accepted = job->round.refusal.code == TY_FAULT_NONE;
    mover m = start_mover(task);
    if (accepted)
        prefetch_arrivals(task);
    prepare_block(task);

    if (accepted)
        load_firsts(task);
    bool going = open_send(task);
    admit_next_kernel();
    bool chunked = job->round.lent && ty_pushes(job) &&
                   ty_is_chunked(map(task), job->round.room, block()->most_tokens);
    if (going)
        draft_headers(task, (chunked ? TY_HEADER_CHUNKED : 0) | (job->side ? TY_HEADER_SIDE : 0),
                      job->buffer ? job->buffer_offset : 0);
    if (going && round_is_sound()) {
        if (!chunked && ty_pushes(job))
            going = return_batch(task, &m);
        if (blockIdx.x == gridDim.x - 1 && ty_reads_in_place(job, task->ctx.rank, task->ctx.rank))
            send_first_rows(task);
    }
    report_link_rows(&m);
    close_send(task, TY_KIND_COMBINE, !going);
}

/* False if the group failed on the way. */
DEVICE bool receive_results(const ty_task *task, mover *m, reduction batch)
{
    if (block()->chunked_ranks == 0) {
        finish_reduction(task, m, batch, 0);
        return true;
    }
    load_firsts(task);
    if (ty_route(&task->ctx) == TY_ROUTE_RELAYED)
        find_clients(task);
    __syncthreads();
    role part = role_in_chunked_call(task);
    if (part.forwards)
        return forward_chunked(task, m, part.workers);
    return part.sends ? return_chunked(task, m, part.workers)
                      : reduce_chunked(task, m, part.workers);
}

KERNEL tokenyard_combine_receive(ARGUMENT ty_task argument)
{
    const ty_task *task = &argument;
    const ty_combine_job *job = &task->combine;
    bool accepted = job->round.refusal.code == TY_FAULT_NONE;
    bool in_place = accepted && ty_reads_in_place(job, task->ctx.rank, task->ctx.rank);
    mover m = start_mover(task);
    reduction batch = plan_reduction(task, whole_grid(), 0, job->round.plan.tokens);
    prepare_block(task);

    start_reduction(task, &batch);
    if (in_place)
        load_places(task);
    bool sound = open_receive(task, in_place);
    if (sound && job->buffer && blockIdx.x == 0 && threadIdx.x == 0) {
        ty_buffer_state read = {block()->round, job->round.lane, 1};
        *job->buffer = read;
    }
    bool failed = sound && !receive_results(task, &m, batch);
    report_link_rows(&m);
    if (close_receive(task, TY_KIND_COMBINE, failed, sound && job->buffer))
        mark_combine_failed(task);
}

/* Waits for the readers of a buffer. */
KERNEL tokenyard_acquire(ARGUMENT ty_task argument)
{
    const ty_rank_context *ctx = &argument.ctx;
    await_previous_kernel();
    ty_buffer_state offered = *argument.acquire.buffer;
    if (!offered.used || ctx->state->failed)
        return;
    uint8_t *lane = ty_lane_at(&ctx->map, ctx->window, offered.lane);
    for (int32_t peer = (int32_t)threadIdx.x; peer < ctx->map.ranks; peer += (int32_t)blockDim.x) {
        awaited signal = {ty_done_at(&ctx->map, lane, peer),
                          offered.round,
                          offered.round,
                          TY_WAIT_DONE,
                          peer,
                          TY_KIND_COMBINE,
                          true,
                          false};
        if (!ty_is_remote(ctx, peer))
            await(ctx, signal);
    }
}

/* Tells the peers that no more signals will come from here. */
KERNEL tokenyard_notify_close(ARGUMENT ty_task argument)
{
    await_previous_kernel();
    if (threadIdx.x == 0 && !argument.ctx.state->failed)
        leave_notices(&argument.ctx, ty_notice_closed(argument.ctx.rank));
}
