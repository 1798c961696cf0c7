/* The halves of a dispatch, and the counts step between them. */
#include "backend/cpu/ep/tokens.h"

#include "backend/cpu/common/wait_stats.h"

void ty_cpu_dispatch_send(const ty_cpu_lane *lane, const ty_dispatch_job *job)
{
    const ty_round *round = &job->round;
    const ty_plan_view *plan = &round->plan;
    const ty_window_map *map = lane->map;
    if (!ty_cpu_await_lane(lane))
        return;

    ty_header header = ty_cpu_make_header(lane);
    if (header.fault.code == TY_FAULT_NONE && !round->reuses_plan)
        header.fault = ty_cpu_route(lane, job);
    bool input_ok = header.fault.code == TY_FAULT_NONE;
    ty_chunk batch = ty_whole_batch(lane->round, plan->tokens);
    if (input_ok && ty_dispatch_is_chunked(round))
        header.flags = TY_HEADER_CHUNKED | ty_cpu_choose_chunks(lane);
    else if (input_ok)
        ty_cpu_publish(lane, job, &batch);

    ty_cpu_queue_header(lane, &header);
    for (int32_t turn = 0; turn < lane->ranks; turn++) {
        int32_t reader = ty_cpu_in_turn(lane, turn);
        if (ty_is_remote(lane->ctx, reader))
            continue;
        if (input_ok) {
            memcpy(ty_counts_at(map, lane->cpu->lanes[reader], lane->rank),
                   plan->sent + ty_expert_bin(map, (ty_seat){(int16_t)reader, 0}),
                   (size_t)map->local_experts * sizeof *plan->sent);
            header.arrivals = plan->sent[ty_rank_bin(map, reader)];
        }
        ty_cpu_send_header(lane, reader, &header);
    }
}

void ty_cpu_dispatch_counts(const ty_cpu_lane *lane, const ty_dispatch_job *job)
{
    const ty_plan_view *plan = &job->round.plan;
    ty_counts_result *result = &lane->ctx->report->counts_results[lane->index];
    ty_cpu_totals demand = {.fault = ty_cpu_await_headers(lane)};
    bool counted = demand.fault.code == TY_FAULT_NONE;
    if (counted)
        demand = ty_cpu_add_up(lane, plan, INT64_MAX);

    result->fault = demand.fault;
    result->rows = demand.rows;
    result->tokens = demand.tokens;
    for (int32_t expert = 0; expert < plan->local_experts; expert++)
        result->counts[expert] =
            counted ? (int32_t)TY_MIN(lane->cpu->totals[expert], INT32_MAX) : 0;
    __atomic_store_n(&result->ticket, job->ticket,
                     __ATOMIC_RELEASE); /* the host code acquires it */
}

/* Step 5 of a dispatch. */
typedef struct exchange {
    const ty_dispatch_job *job;
    bool writes, bypass; /* to the output */
    int32_t published;   /* chunks of this rank's chunked call */
} exchange;

/* Each of these moves one chunk if it can, and returns whether none is left. */
static bool try_publish(ty_cpu_poll *poll, exchange *work)
{
    const ty_cpu_lane *lane = poll->lane;
    const ty_ring *ring = &lane->cpu->peers[lane->rank].ring;
    if (work->published == ring->chunks)
        return true;
    ty_chunk chunk = ty_chunk_of(ring, lane->round, work->published);
    bool freed = true;
    for (int32_t reader = 0; reader < lane->ranks; reader++)
        freed &=
            ty_cpu_is_idle(lane, reader) || ty_cpu_test_chunk(poll, TY_WAIT_FREED, reader, &chunk);
    if (!freed)
        return false;

    ty_cpu_publish(lane, work->job, &chunk);
    if (ty_route(lane->ctx))
        ty_cpu_queue_chunk(lane, TY_COMMAND_PUBLISHED, lane->rank, &chunk);
    for (int32_t turn = 0; turn < lane->ranks; turn++) {
        int32_t reader = ty_cpu_in_turn(lane, turn);
        if (ty_is_remote(lane->ctx, reader))
            continue;
        ty_ready_at(lane->map, lane->cpu->lanes[reader], lane->rank, chunk.slot)->entries =
            lane->cpu->peers[reader].entries;
        ty_cpu_signal_chunk(lane, TY_WAIT_READY, reader, &chunk);
    }
    poll->moved = true;
    return ++work->published == ring->chunks;
}

static bool try_gather(ty_cpu_poll *poll, const exchange *work, int32_t source)
{
    const ty_cpu_lane *lane = poll->lane;
    ty_cpu_peer *peer = &lane->cpu->peers[source];
    if (peer->chunk == peer->ring.chunks)
        return true;
    ty_chunk chunk = ty_chunk_of(&peer->ring, lane->round, peer->chunk);
    poll->wakes_for_any |= chunk.followed;
    if (!ty_cpu_test_chunk(poll, TY_WAIT_READY, source, &chunk))
        return false;

    if (work->writes)
        ty_cpu_gather(lane, work->job, source, &chunk,
                      ty_ready_at(lane->map, lane->own, source, chunk.slot)->entries, work->bypass);
    ty_cpu_signal_chunk(lane, TY_WAIT_FREED, source, &chunk);
    poll->moved = true;
    return ++peer->chunk == peer->ring.chunks;
}

/* This rank gathers from itself first, while the chunk it has just published is in its cache. */
static bool move_chunks(ty_cpu_poll *poll, void *work)
{
    bool finished = try_publish(poll, work);
    poll->wakes_for_any = !finished;
    for (int32_t turn = 0; turn < poll->lane->ranks; turn++)
        finished &= try_gather(poll, work, ty_cpu_in_turn(poll->lane, turn));
    return finished;
}

static void exchange_rows(const ty_cpu_lane *lane, exchange *work)
{
    const ty_round *round = &work->job->round;
    /* An outbox has one writer, so its ring may wrap even where the batch would fit. */
    int32_t capacity = ty_cpu_cached_tokens(lane, round->lane_tokens, round->row.pitch);
    for (int32_t turn = 0; turn < lane->ranks; turn++) {
        int32_t source = ty_cpu_in_turn(lane, turn);
        const ty_header *header = ty_header_at(lane->own, source);
        ty_cpu_peer *peer = &lane->cpu->peers[source];
        ty_chunk batch = ty_whole_batch(lane->round, header->tokens);
        peer->chunk = peer->ring.chunks = 0;
        if (ty_cpu_is_chunked(lane, source))
            peer->ring = ty_cpu_ring_of(lane, source, capacity);
        else if (work->writes)
            ty_cpu_gather(lane, work->job, source, &batch, header->arrivals, work->bypass);
    }
    ty_cpu_find_busy_links(lane);
    ty_cpu_wait(lane, move_chunks, work);
}

/* Returns this rank's own fault, if its output is too small. */
static ty_fault receive_rows(const ty_cpu_lane *lane, const ty_dispatch_job *job)
{
    exchange work = {.job = job};
    ty_cpu_totals demand = {.fault = TY_CPU_NO_FAULT};
    if (!job->round.skips_output) {
        demand = ty_cpu_add_up(lane, &job->round.plan, job->out.capacity);
        work.writes = demand.fault.code == TY_FAULT_NONE;
    }
    if (work.writes) {
        ty_cpu_place(lane, job, &demand);
        ty_cpu_record_dispatch(lane, &job->round, demand.tokens);
        work.bypass = ty_cpu_should_bypass(demand.rows, job->round.row.bytes);
    }
    exchange_rows(lane, &work);
    return demand.fault;
}

void ty_cpu_dispatch_receive(const ty_cpu_lane *lane, const ty_dispatch_job *job)
{
    const ty_round *round = &job->round;
    ty_fault fault = ty_cpu_await_headers(lane);
    if (fault.code == TY_FAULT_NONE)
        fault = receive_rows(lane, job);
    bool succeeded = ty_cpu_finish_round(lane, round, fault) && !round->skips_output;

    if (!succeeded && !round->skips_output)
        ty_cpu_clear_output(lane, job);
    ty_name_plan(round, lane->round, succeeded);
}
