/* The home's side of a plan. One pass in token order makes every counter a prefix sum (rule 3). */
#include "backend/cpu/ep/dispatch.h"

static const ty_seat nowhere = {-1, 0};

static ty_fault seat_by_ids(const ty_cpu_lane *lane, const ty_dispatch_job *job, int32_t token,
                            ty_choice *choices)
{
    const ty_plan_view *plan = &job->round.plan;
    for (int32_t slot = 0; slot < plan->top_k; slot++) {
        int64_t at = (int64_t)token * plan->top_k + slot;
        int64_t id = plan->id_type == TY_IDS_INT64 ? ((const int64_t *)job->ids)[at]
                                                   : ((const int32_t *)job->ids)[at];
        if (id < -1 || id >= plan->num_experts)
            return ty_fault_of(TY_FAULT_ID, lane->rank, token, slot, id);
        choices[slot].seat = id < 0 ? nowhere : ty_seat_for(lane->ctx, plan, token, (int32_t)id);
    }
    return TY_CPU_NO_FAULT;
}

static ty_fault seat_by_mask(const ty_cpu_lane *lane, const ty_dispatch_job *job, int32_t token,
                             ty_choice *choices)
{
    const uint8_t *marks = job->mask + (int64_t)token * lane->ranks;
    int32_t top_k = job->round.plan.top_k, marked = 0;
    for (int32_t rank = 0; rank < lane->ranks; rank++) {
        if (marks[rank] && marked < top_k)
            choices[marked].seat = (ty_seat){(int16_t)rank, 0};
        marked += marks[rank] != 0;
    }
    if (marked > top_k)
        return ty_fault_of(TY_FAULT_MASK, lane->rank, token, marked, top_k);
    for (int32_t slot = marked; slot < top_k; slot++)
        choices[slot].seat = nowhere;
    return TY_CPU_NO_FAULT;
}

/* Numbers one token's seated choices. `slots_on` is all zeros before and after. */
static void number(const ty_window_map *map, const ty_plan_view *plan, ty_choice *choices,
                   uint32_t *slots_on)
{
    for (int32_t slot = 0; slot < plan->top_k; slot++)
        if (choices[slot].seat.rank >= 0)
            slots_on[choices[slot].seat.rank] |= 1U << slot;

    for (int32_t slot = 0; slot < plan->top_k; slot++) {
        ty_seat seat = choices[slot].seat;
        if (seat.rank < 0) {
            choices[slot] = (ty_choice){.seat = seat};
            continue;
        }
        int32_t *tokens_sent = &plan->sent[ty_rank_bin(map, seat.rank)];
        choices[slot].slots = slots_on[seat.rank];
        choices[slot].ordinal = plan->sent[ty_expert_bin(map, seat)]++;
        choices[slot].position = *tokens_sent;
        if (slot == ty_cpu_last_slot(slots_on[seat.rank])) {
            slots_on[seat.rank] = 0;
            ++*tokens_sent;
        }
    }
}

ty_fault ty_cpu_route(const ty_cpu_lane *lane, const ty_dispatch_job *job)
{
    const ty_plan_view *plan = &job->round.plan;
    uint32_t slots_on[TY_MAX_RANKS];
    memset(slots_on, 0, (size_t)lane->ranks * sizeof *slots_on);
    memset(plan->sent, 0, (size_t)ty_bins(lane->map) * sizeof *plan->sent);

    for (int32_t token = 0; token < plan->tokens; token++) {
        ty_choice *choices = plan->choices + (int64_t)token * plan->top_k;
        ty_fault fault = job->mask ? seat_by_mask(lane, job, token, choices)
                                   : seat_by_ids(lane, job, token, choices);
        if (fault.code != TY_FAULT_NONE)
            return fault;
        number(lane->map, plan, choices, slots_on);
    }
    return TY_CPU_NO_FAULT;
}
