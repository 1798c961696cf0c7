/* The halves of a combine. */
#include "backend/cpu/ep/results.h"

#include "backend/cpu/common/wait_stats.h"

/* Tells `home` where its tokens' rows start among this rank's. */
static void send_first_rows(const ty_cpu_lane *lane, const ty_plan_view *plan, int32_t home)
{
    int32_t *to = ty_counts_at(lane->map, lane->cpu->lanes[home], lane->rank);
    if (plan->layout == TY_LAYOUT_RANK)
        to[0] = plan->firsts[home];
    else
        memcpy(to, plan->bases + (int64_t)home * lane->map->local_experts,
               (size_t)plan->local_experts * sizeof *to);
}

static void return_batch(const ty_cpu_lane *lane, const ty_combine_job *job, int32_t home)
{
    const ty_plan_view *plan = &job->round.plan;
    ty_chunk batch = ty_whole_batch(lane->round, plan->token_counts[home]);
    lane->cpu->peers[home].arrival = plan->firsts[home];
    lane->cpu->peers[home].packed = 0;
    ty_cpu_return(lane, job, home, &batch,
                  ty_cpu_should_bypass(plan->firsts[lane->ranks], job->round.row.bytes));
}

/* `next` is the first slot of the plan's arrivals whose row is not known to be written. */
static bool counters_are_up(ty_cpu_poll *poll, void *next)
{
    const ty_combine_job *job = (const ty_combine_job *)poll->lane->call;
    const ty_plan_view *plan = &job->round.plan;
    int64_t end = (int64_t)plan->firsts[poll->lane->ranks] * plan->top_k;
    for (int64_t *slot = next; *slot < end; ++*slot, poll->moved = true) {
        int32_t row = plan->arrival_rows[*slot];
        /* Pairs with the caller's release. */
        if (row >= 0 &&
            __atomic_load_n(ty_counter_of(job, row), __ATOMIC_ACQUIRE) < job->counters.target) {
            ty_cpu_miss(poll, TY_WAIT_COUNTER, poll->lane->rank);
            poll->is_unsignalled = true;
            return false;
        }
    }
    return true;
}

void ty_cpu_combine_send(const ty_cpu_lane *lane, const ty_combine_job *job)
{
    const ty_round *round = &job->round;
    if (!ty_cpu_await_lane(lane))
        return;

    ty_header header = ty_cpu_make_header(lane);
    bool input_ok = header.fault.code == TY_FAULT_NONE, chunked = header.flags & TY_HEADER_CHUNKED;
    bool pushes_now = input_ok && !chunked && ty_pushes(job);
    if (input_ok)
        header.flags |= ty_cpu_choose_chunks(lane);
    if (input_ok && job->counters.at && !ty_cpu_wait(lane, counters_are_up, &(int64_t){0}))
        return;

    /* Remote homes come first: theirs is the longer way, and a relay's header covers their rows. */
    for (int32_t turn = 0; turn < lane->ranks && pushes_now; turn++)
        if (ty_is_remote(lane->ctx, ty_cpu_in_turn(lane, turn)))
            return_batch(lane, job, ty_cpu_in_turn(lane, turn));
    ty_cpu_queue_header(lane, &header);
    for (int32_t turn = 0; turn < lane->ranks && !lane->ctx->state->failed; turn++) {
        int32_t home = ty_cpu_in_turn(lane, turn);
        if (ty_is_remote(lane->ctx, home))
            continue;
        if (input_ok && ty_reads_in_place(job, lane->rank, home))
            send_first_rows(lane, &round->plan, home);
        if (pushes_now)
            return_batch(lane, job, home);
        ty_cpu_send_header(lane, home, &header);
    }
}

/* Step 5 of a combine. */
typedef struct exchange {
    const ty_combine_job *job;
    int32_t reduced; /* chunks of this rank's own tokens */
} exchange;

static bool returns_chunks(const ty_cpu_lane *lane, int32_t source)
{
    return !ty_cpu_is_idle(lane, source) &&
           ty_returns_chunks(lane->ctx, source, ty_header_at(lane->own, source)->flags);
}

/* Each of these moves one chunk if it can, and returns whether none is left. */
static bool try_return(ty_cpu_poll *poll, const exchange *work, int32_t home)
{
    const ty_cpu_lane *lane = poll->lane;
    ty_cpu_peer *peer = &lane->cpu->peers[home];
    if (peer->chunk == peer->ring.chunks)
        return true;
    ty_chunk chunk = ty_chunk_of(&peer->ring, lane->round, peer->chunk);
    if (!ty_cpu_test_chunk(poll, TY_WAIT_FREED, home, &chunk))
        return false;

    ty_cpu_return(lane, work->job, home, &chunk, false);
    if (!ty_cpu_signal_chunk(lane, TY_WAIT_READY, home, &chunk))
        ty_cpu_end_results(lane, home, &chunk);
    poll->moved = true;
    return ++peer->chunk == peer->ring.chunks;
}

/* Until the home has freed the slot, the neighbours are not to blame for leaving it empty. */
static bool try_forward(ty_cpu_poll *poll, const exchange *work, int32_t home)
{
    const ty_cpu_lane *lane = poll->lane;
    const ty_peer *peers = lane->ctx->peers;
    ty_cpu_peer *peer = &lane->cpu->peers[home];
    if (peers[home].relay != lane->rank || peer->forwarded == peer->ring.chunks)
        return true;
    ty_chunk chunk = ty_chunk_of(&peer->ring, lane->round, peer->forwarded);
    if (!ty_cpu_test_chunk(poll, TY_WAIT_FREED, home, &chunk))
        return false;
    bool ready = true;
    for (int32_t source = 0; source < lane->ranks; source++)
        if (!ty_is_remote(lane->ctx, source) && ty_cpu_is_chunked(lane, source))
            ready &= ty_cpu_has(
                poll, TY_WAIT_READY, source,
                ty_relay_ready_at(lane->map, ty_relay_slots_for(lane->call, lane->cpu->lanes, home),
                                  chunk.slot, peers[source].number),
                chunk.tag);
    if (!ready)
        return false;

    ty_cpu_forward(lane, work->job, home, &chunk);
    poll->moved = true;
    return ++peer->forwarded == peer->ring.chunks;
}

static bool try_reduce(ty_cpu_poll *poll, exchange *work)
{
    const ty_cpu_lane *lane = poll->lane;
    const ty_ring *ring = &lane->cpu->peers[lane->rank].ring;
    if (work->reduced == ring->chunks)
        return true;
    ty_chunk chunk = ty_chunk_of(ring, lane->round, work->reduced);
    bool ready = true;
    for (int32_t source = 0; source < lane->ranks; source++)
        ready &=
            !returns_chunks(lane, source) || ty_cpu_test_chunk(poll, TY_WAIT_READY, source, &chunk);
    if (!ready)
        return false;

    if (!work->job->round.skips_output)
        ty_cpu_reduce(lane, work->job, &chunk);
    for (int32_t source = 0; source < lane->ranks; source++)
        if (returns_chunks(lane, source))
            ty_cpu_signal_chunk(lane, TY_WAIT_FREED, source, &chunk);
    poll->moved = true;
    return ++work->reduced == ring->chunks;
}

static bool move_chunks(ty_cpu_poll *poll, void *work)
{
    const ty_cpu_lane *lane = poll->lane;
    bool finished = true;
    for (int32_t turn = 0; turn < lane->ranks && ty_cpu_is_chunked(lane, lane->rank); turn++)
        finished &= try_return(poll, work, ty_cpu_in_turn(lane, turn));
    for (int32_t turn = 0; turn < lane->ranks && ty_route(lane->ctx) == TY_ROUTE_RELAYED; turn++)
        finished &= try_forward(poll, work, ty_cpu_in_turn(lane, turn));
    poll->wakes_for_any = !finished;
    return try_reduce(poll, work) && finished;
}

/* A ring may wrap early, to stay in cache, unless some rank has pushed a whole batch into it. */
static int32_t ring_capacity(const ty_cpu_lane *lane, const ty_combine_job *job)
{
    const ty_round *round = &job->round;
    if (job->buffer)
        return round->lane_tokens;
    for (int32_t source = 0; source < lane->ranks; source++)
        if (!ty_cpu_is_chunked(lane, source))
            return round->lane_tokens;
    int32_t rows = job->one_per_rank ? TY_MIN(round->plan.top_k, lane->ranks) : round->plan.top_k;
    return ty_cpu_cached_tokens(lane, round->lane_tokens, (uint64_t)rows * round->row.pitch);
}

static void exchange_rows(const ty_cpu_lane *lane, const ty_combine_job *job)
{
    const ty_plan_view *plan = &job->round.plan;
    int32_t capacity = ring_capacity(lane, job);
    for (int32_t rank = 0; rank < lane->ranks; rank++) {
        uint64_t offset = ty_header_at(lane->own, rank)->buffer_offset;
        lane->cpu->peers[rank] = (ty_cpu_peer){
            .ring = ty_cpu_ring_of(lane, rank, capacity),
            .arrival = plan->firsts[rank],
            .in_place = job->rows,
        };
        if (job->buffer && ty_buffer_memories(job->buffer)[rank])
            lane->cpu->peers[rank].in_place = ty_buffer_memories(job->buffer)[rank] + offset;
    }
    ty_cpu_find_busy_links(lane);
    exchange work = {.job = job};
    ty_cpu_wait(lane, move_chunks, &work);
}

void ty_cpu_combine_receive(const ty_cpu_lane *lane, const ty_combine_job *job)
{
    const ty_round *round = &job->round;
    ty_fault fault = ty_cpu_await_headers(lane);
    if (fault.code == TY_FAULT_NONE) {
        exchange_rows(lane, job);
        if (!round->skips_output)
            ty_cpu_record_combine(lane, job);
        if (job->buffer) {
            /* Ranks receive in the same order, so this round's `done` covers all earlier ones. */
            *job->buffer = (ty_buffer_state){.round = lane->round, .lane = lane->index, .used = 1};
            ty_cpu_check_buffers(lane);
        }
    }
    if (ty_cpu_finish_round(lane, round, fault) || round->skips_output)
        return;

    size_t tokens = (size_t)round->plan.tokens;
    if (job->out.rows)
        memset(job->out.rows, 0, tokens * round->row.bytes);
    if (job->out.lost)
        memset(job->out.lost, 0, tokens * sizeof *job->out.lost);
    if (job->out.side)
        memset(job->out.side, 0, tokens * (size_t)round->plan.top_k * sizeof(float));
}
