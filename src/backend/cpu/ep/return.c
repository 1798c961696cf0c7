/* Return: an expert's rank pushes its results towards the return slots of each token's home. */
#include "backend/cpu/ep/results.h"

/* One slot of one token, on its way home. */
typedef struct result {
    int32_t home, place, slot;
    int32_t choice; /* its number on a relay's link */
    ty_slot_flag flag;
    ty_cpu_addends addends; /* of its row */
} result;

/* Whether a home's results are packed already, in the caller's array. */
static bool lie_together(const ty_cpu_lane *lane, const ty_combine_job *job)
{
    return job->round.plan.layout == TY_LAYOUT_RANK && job->as_they_are &&
           ty_cpu_can_zero_copy(lane);
}

void ty_cpu_send_result(const ty_cpu_lane *lane, const ty_combine_job *job, int32_t home,
                        const ty_chunk *chunk, int32_t index, ty_slot_flag flag,
                        const ty_cpu_addends *addends, bool adds)
{
    const ty_rank_context *ctx = lane->ctx;
    int32_t *packed = &lane->cpu->peers[home].packed;
    ty_command command = ty_result_command(&ctx->map.remote, lane->index, home, chunk, index, flag,
                                           job->round.row.pitch, (uint32_t)*packed);
    bool has_row = flag.has & TY_HAS_ROW;
    bool is_callers = has_row && !adds && !addends->are_forwarded;
    bool stays = is_callers && !command.lines && lie_together(lane, job);
    if (stays && *packed == 0)
        ty_cpu_zero_copy(lane, home, chunk, addends->rows.rows[0]);
    if (!ty_cpu_reserve(lane, &command))
        return;
    if (has_row && !stays)
        ty_cpu_make_row(lane, job, ty_outgoing_result(ctx, &command, ctx->state->queued), addends,
                        adds, false);
    *packed += has_row;
    ty_cpu_submit(lane, command);
}

void ty_cpu_end_results(const ty_cpu_lane *lane, int32_t home, const ty_chunk *chunk)
{
    lane->cpu->peers[home].packed = 0;
    ty_cpu_queue_chunk(lane, TY_COMMAND_RETURNED, home, chunk);
}

/* A relay with no neighbours need not hand its results to itself. Those of a batch it must: a home
 * takes only chunks from a relay. */
static bool needs_relay(const ty_cpu_lane *lane, int32_t home, const ty_chunk *chunk)
{
    return ty_is_relayed(lane->ctx, home) &&
           (chunk->slot == TY_BATCH_SLOT || lane->map->remote.fanout > 1);
}

/* Straight there, to the home's relay, or by way of the proxy. */
static void push(const ty_cpu_lane *lane, const ty_combine_job *job, const ty_chunk *chunk,
                 const result *r, bool bypass)
{
    uint8_t *const *lanes = lane->cpu->lanes;
    int32_t index = r->place * job->round.plan.top_k + r->slot;
    bool has_row = r->flag.has & TY_HAS_ROW, remote = ty_is_remote(lane->ctx, r->home);
    bool adds = job->presums || r->addends.rows.count == 0; /* a dropped row is an empty sum */
    lane->ctx->state->link_rows[TY_KIND_COMBINE] += has_row && r->home != lane->rank;

    if (remote && !needs_relay(lane, r->home, chunk)) {
        ty_cpu_send_result(lane, job, r->home, chunk, index, r->flag, &r->addends, adds);
        return;
    }
    uint8_t *to = remote
                      ? ty_relay_result(lane->call, lanes, r->home, index, r->flag, r->choice, true)
                      : ty_return_slot(lane->call, lanes, r->home, index);
    if (!remote && r->flag.has & TY_HAS_SIDE)
        ty_sides_at(lane->map, lanes[r->home], r->place)[r->slot] = r->flag.side;
    if (has_row)
        ty_cpu_make_row(lane, job, to, &r->addends, adds, bypass);
}

static void return_arrival(const ty_cpu_lane *lane, const ty_combine_job *job, int32_t home,
                           const ty_chunk *chunk, int32_t arrival, bool bypass)
{
    const ty_plan_view *plan = &job->round.plan;
    const int32_t *rows = plan->arrival_rows + (int64_t)arrival * plan->top_k;
    bool moves_rows = !ty_reads_in_place(job, lane->rank, home);
    int32_t last = plan->top_k - 1;
    while (rows[last] == TY_ROW_ELSEWHERE)
        last--;

    result r;
    r.home = home;
    r.choice = ty_is_relayed(lane->ctx, home) ? plan->first_choices[arrival] : 0;
    r.addends.are_forwarded = false;
    r.place = plan->arrival_tokens[arrival] - chunk->shift;
    ty_cpu_clear_addends(&r.addends, job);
    for (r.slot = 0; r.slot <= last; r.slot++) {
        int64_t row = rows[r.slot];
        if (row == TY_ROW_ELSEWHERE)
            continue;
        if (!job->presums)
            ty_cpu_clear_addends(&r.addends, job);
        if (job->round.row.trailer_bytes)
            ty_cpu_add_trailer(&r.addends, ty_input_trailer(job, row));
        if (row != TY_ROW_DROPPED)
            ty_cpu_add_term(&r.addends.rows, job->rows + (size_t)row * job->round.row.bytes,
                            job->row_weights ? job->row_weights[row] : 1.0F);
        r.flag = (ty_slot_flag){.tag = chunk->tag};
        if (moves_rows && (r.slot == last || !job->one_per_rank))
            r.flag.has = TY_HAS_ROW;
        if (job->side) {
            r.flag.has |= TY_HAS_SIDE;
            r.flag.side = row == TY_ROW_DROPPED ? 0.0F : *ty_input_side(job, arrival, r.slot, row);
        }
        if (r.flag.has)
            push(lane, job, chunk, &r, bypass);
        r.choice++;
    }
}

void ty_cpu_return(const ty_cpu_lane *lane, const ty_combine_job *job, int32_t home,
                   const ty_chunk *chunk, bool bypass)
{
    const ty_plan_view *plan = &job->round.plan;
    int32_t *next = &lane->cpu->peers[home].arrival;
    for (; *next < plan->firsts[home + 1] && plan->arrival_tokens[*next] < chunk->end; ++*next)
        return_arrival(lane, job, home, chunk, *next, bypass);
    lane->cpu->path->drain();
}
