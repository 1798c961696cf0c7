#include "backend/cpu/common/wait_stats.h"

#include <string.h>

#include "os/clock.h"

static ty_open_call *open_call(const ty_cpu_lane *lane)
{
    return &lane->ctx->state->stats.open[lane->index];
}

static ty_call_stats *draft(const ty_cpu_lane *lane)
{
    return &lane->cpu->open_calls[lane->index];
}

static bool sends(ty_step step)
{
    return step == TY_STEP_DISPATCH_SEND || step == TY_STEP_COMBINE_SEND;
}

void ty_cpu_open_step(const ty_cpu_lane *lane, ty_step step)
{
    ty_call_stats *line = draft(lane);
    uint64_t now = ty_clock_now();
    if (!sends(step)) {
        line->idle += now - line->end;
        return;
    }
    *line = (ty_call_stats){.start = now, .kind = lane->kind, .latest = -1};
    for (int what = 0; what < TY_LATE_WAITS; what++)
        memset(open_call(lane)->late[what], 0, (size_t)lane->ranks * sizeof(uint64_t));
}

/* A sleeping rank does not see signals come, so it goes by the times that their writers left. */
void ty_cpu_time_late_peers(const ty_cpu_lane *lane, int32_t what, uint64_t since)
{
    uint64_t now = ty_clock_now();
    for (int32_t peer = 0; peer < lane->ranks; peer++) {
        uint64_t raised = *ty_raised_at(lane->map, lane->own, what, peer);
        open_call(lane)->late[what][peer] = raised > since ? TY_MIN(raised, now) - since : 0;
    }
    draft(lane)->late += now - since;
    draft(lane)->idle += now - since;
}

void ty_cpu_record_dispatch(const ty_cpu_lane *lane, const ty_round *round, int64_t arrivals)
{
    const ty_plan_view *plan = &round->plan;
    int64_t slots = 0;
    for (int32_t expert = 0; expert < plan->local_experts; expert++) {
        lane->ctx->state->stats.totals.expert_rows[expert] += (uint64_t)lane->cpu->totals[expert];
        slots += lane->cpu->totals[expert];
    }
    if (!round->reuses_plan) {
        plan->head->arrivals = (int32_t)arrivals;
        plan->head->slots = (int32_t)slots;
    }
    draft(lane)->bytes = (uint64_t)arrivals * round->row.bytes;
}

void ty_cpu_record_combine(const ty_cpu_lane *lane, const ty_combine_job *job)
{
    draft(lane)->bytes =
        ty_rows_moved(job->round.plan.head, !job->one_per_rank) * job->round.row.bytes;
}

static void book_waits(const ty_cpu_lane *lane, const ty_round *round)
{
    ty_call_stats *line = draft(lane);
    const ty_open_call *call = open_call(lane);
    uint64_t most = 0;
    for (int32_t peer = 0; peer < lane->ranks; peer++) {
        ty_wait *total = &lane->ctx->state->stats.totals.waits[line->kind][peer];
        uint64_t late = call->late[TY_WAIT_DONE][peer] + call->late[TY_WAIT_HEADER][peer];
        uint64_t chunk = lane->cpu->charges[peer].longest;
        total->late_ns += late;
        total->longest_ns = TY_MAX(total->longest_ns, late);
        total->chunk_ns += chunk;
        if (round->waits)
            round->waits[peer] = (int64_t)((uint64_t)round->waits[peer] + late + chunk);
        if (late > most) {
            most = late;
            line->latest = peer;
        }
    }
}

void ty_cpu_close_step(const ty_cpu_lane *lane, ty_step step, const ty_round *round)
{
    ty_state *state = lane->ctx->state;
    draft(lane)->end = ty_clock_now();
    if (sends(step) || step == TY_STEP_DISPATCH_COUNTS)
        return;
    if (!state->failed) {
        book_waits(lane, round);
        state->stats.totals.calls[draft(lane)->kind]++;
        state->stats.lines[state->calls++ % TY_CALL_RECORDS] = *draft(lane);
    }
    memset(lane->cpu->charges, 0, (size_t)lane->ranks * sizeof *lane->cpu->charges);
}
