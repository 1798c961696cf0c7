/* Reduce: a home sums each token's rows, from its return slots or from where they lie. */
#include "backend/cpu/ep/results.h"

/* The result for `choice`, whose return slot is `slot`. */
static const uint8_t *find_row(const ty_cpu_lane *lane, const ty_combine_job *job,
                               const ty_choice *choice, int32_t slot)
{
    int32_t source = choice->seat.rank;
    lane->ctx->state->link_rows[TY_KIND_COMBINE] +=
        source != lane->rank && ty_reads_in_place(job, source, lane->rank);
    return ty_result_address(job, ty_counts_at(lane->map, lane->own, 0),
                             lane->cpu->peers[source].in_place, *choice, slot);
}

/* With one row for each rank, or for each island that has a relay: whether it is in this slot. */
static bool is_last(const ty_rank_context *ctx, const ty_choice *choices, int32_t slot,
                    int32_t top_k)
{
    int32_t source = choices[slot].seat.rank;
    if (!ty_is_relayed(ctx, source))
        return slot == ty_cpu_last_slot(choices[slot].slots);
    for (int32_t later = slot + 1; later < top_k; later++) {
        int32_t other = choices[later].seat.rank;
        if (other >= 0 && ctx->peers[other].island == ctx->peers[source].island)
            return false;
    }
    return true;
}

static bool is_lost(const ty_cpu_lane *lane, const ty_choice *choice)
{
    return choice->seat.rank >= 0 && !ty_is_from_member(ty_header_at(lane->own, choice->seat.rank));
}

static uint32_t lost_slots(const ty_cpu_lane *lane, const ty_plan_view *plan, int32_t token)
{
    uint32_t slots = 0;
    for (int32_t slot = 0; slot < plan->top_k; slot++)
        slots |= (uint32_t)is_lost(lane, &plan->choices[(int64_t)token * plan->top_k + slot])
                 << slot;
    return slots;
}

static void sum_token(const ty_cpu_lane *lane, const ty_combine_job *job, int32_t token,
                      int32_t place, bool bypass)
{
    const ty_plan_view *plan = &job->round.plan;
    size_t offset = (size_t)token * job->round.row.bytes;
    int64_t first = (int64_t)token * plan->top_k;
    ty_cpu_addends addends;
    ty_cpu_clear_addends(&addends, job);
    for (int which = 0; which < 2; which++)
        if (job->out.bias[which])
            ty_cpu_add_term(&addends.rows, job->out.bias[which] + offset, 1.0F);
    int32_t biases = addends.rows.count;
    uint64_t in_place = 0;
    for (int32_t slot = 0; slot < plan->top_k; slot++) {
        const ty_choice *choice = &plan->choices[first + slot];
        if (choice->seat.rank < 0 || is_lost(lane, choice) ||
            (job->one_per_rank && !is_last(lane->ctx, plan->choices + first, slot, plan->top_k)))
            continue;
        const uint8_t *row = find_row(lane, job, choice, place * plan->top_k + slot);
        in_place |= (uint64_t)ty_reads_in_place(job, choice->seat.rank, lane->rank)
                    << addends.rows.count;
        ty_cpu_add_term(&addends.rows, row,
                        job->out.weights ? job->out.weights[first + slot] : 1.0F);
        if (job->round.row.trailer_bytes)
            ty_cpu_add_trailer(
                &addends,
                ty_result_trailer(job, ty_counts_at(lane->map, lane->own, 0), *choice, row));
    }
    if (ty_casts_results(&job->round))
        ty_cpu_sum_cast_rows(lane->cpu->path, &job->round.row, job->out.rows + offset, false,
                             &addends.rows, biases, in_place);
    else
        lane->cpu->path->sum(job->out.rows + offset, &addends.rows, job->round.row.bytes, bypass);
    if (job->round.row.trailer_bytes && job->out.side)
        ty_cpu_sum_trailers(lane, job, job->out.side + first, &addends);
}

static void collect_sides(const ty_cpu_lane *lane, const ty_combine_job *job, int32_t token,
                          int32_t place)
{
    const ty_plan_view *plan = &job->round.plan;
    const float *returned = ty_sides_at(lane->map, lane->own, place);
    int64_t first = (int64_t)token * plan->top_k;
    for (int32_t slot = 0; slot < plan->top_k; slot++) {
        int32_t source = plan->choices[first + slot].seat.rank;
        bool came = source >= 0 && ty_header_at(lane->own, source)->flags & TY_HEADER_SIDE;
        job->out.side[first + slot] = came ? returned[slot] : 0.0F;
    }
}

void ty_cpu_reduce(const ty_cpu_lane *lane, const ty_combine_job *job, const ty_chunk *chunk)
{
    bool bypass = ty_cpu_should_bypass(job->round.plan.tokens, job->round.row.bytes);
    for (int32_t token = chunk->first; token < chunk->end; token++) {
        sum_token(lane, job, token, token - chunk->shift, bypass);
        if (job->out.side && !job->round.row.trailer_bytes)
            collect_sides(lane, job, token, token - chunk->shift);
        if (job->out.lost)
            job->out.lost[token] = lost_slots(lane, &job->round.plan, token);
    }
}
