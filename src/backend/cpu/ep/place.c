/* From the counts of a dispatch to the rows of its output, before any token moves (rule 3). */
#include "backend/cpu/ep/tokens.h"

static void add_up_experts(const ty_cpu_lane *lane, const ty_plan_view *plan, int64_t capacity,
                           ty_cpu_totals *demand)
{
    int64_t *totals = lane->cpu->totals, usable = ty_usable_rows(plan, capacity);
    for (int32_t expert = 0; expert < plan->local_experts; expert++) {
        int64_t count = totals[expert];
        if (plan->most_arrivals)
            totals[expert] = ty_kept_rows(plan, demand->rows, count, usable);
        demand->dropped += count - totals[expert];
        demand->rows += ty_expert_span(plan, totals[expert]);
        if (ty_outgrows_stride(plan, totals[expert]) && demand->fault.code == TY_FAULT_NONE)
            demand->fault =
                ty_fault_of(TY_FAULT_EXPERT_ROWS, lane->rank, count, plan->expert_stride, expert);
    }
}

ty_cpu_totals ty_cpu_add_up(const ty_cpu_lane *lane, const ty_plan_view *plan, int64_t capacity)
{
    ty_cpu_totals demand = {.fault = TY_CPU_NO_FAULT};
    int64_t *totals = lane->cpu->totals;
    memset(totals, 0, (size_t)plan->local_experts * sizeof *totals);
    for (int32_t source = 0; source < lane->ranks; source++) {
        const int32_t *counts = ty_counts_at(lane->map, lane->own, source);
        demand.tokens += ty_header_at(lane->own, source)->arrivals;
        for (int32_t expert = 0; expert < plan->local_experts; expert++)
            totals[expert] += counts[expert];
    }
    if (plan->layout == TY_LAYOUT_RANK)
        demand.rows = demand.tokens;
    else
        add_up_experts(lane, plan, capacity, &demand);
    if (plan->most_arrivals && demand.tokens > plan->most_arrivals)
        demand.fault =
            ty_fault_of(TY_FAULT_ARRIVALS, lane->rank, demand.tokens, plan->most_arrivals, 0);
    if (demand.fault.code == TY_FAULT_NONE && demand.rows > capacity)
        demand.fault = ty_fault_of(TY_FAULT_ROWS, lane->rank, demand.rows, capacity, 0);
    return demand;
}

/* Sets every byte of elements `first` to `end` of an array that may be absent. */
static void fill(void *array, size_t size, int64_t first, int64_t end, int byte)
{
    if (array && first < end)
        memset((uint8_t *)array + (size_t)first * size, byte, (size_t)(end - first) * size);
}

/* Rows that hold no token have ids and origins of -1, which is all ones at any width. */
static void mark_vacant(const ty_dispatch_job *job, int64_t first, int64_t end)
{
    const ty_plan_view *plan = &job->round.plan;
    size_t slots = plan->layout == TY_LAYOUT_RANK ? (size_t)plan->top_k : 1;
    fill(job->out.ids, slots * ty_id_bytes(plan->id_type), first, end, 0xFF);
    fill(job->out.origins, sizeof(ty_origin), first, end, 0xFF);
    fill(job->out.side, slots * sizeof(float), first, end, 0);
}

static void zero_padding(const ty_dispatch_job *job, int32_t expert, int64_t first, int64_t end)
{
    static const uint8_t zero[sizeof(float)];
    fill(job->out.rows, job->round.row.bytes, first, end, 0);
    for (int64_t row = first; row < end && job->round.row.num_scales; row++)
        ty_cpu_copy_scales(job, ty_output_scales(job, expert, row, job->out.blocked_scales),
                           job->out.scales.column_stride, zero, 0);
}

static void place_experts(const ty_cpu_lane *lane, const ty_dispatch_job *job)
{
    const ty_plan_view *plan = &job->round.plan;
    int32_t *bases = lane->cpu->bases, width = lane->map->local_experts;
    int64_t first = 0;
    for (int32_t expert = 0; expert < plan->local_experts; expert++) {
        int64_t count = lane->cpu->totals[expert], padded = ty_padded_rows(plan, count);
        int64_t end = first + ty_expert_span(plan, count);
        bases[expert] = (int32_t)first;
        if (job->out.offsets)
            job->out.offsets[expert] = (int32_t)first;
        zero_padding(job, expert, first + count, first + padded);
        mark_vacant(job, first + count, end);
        first = end;
    }
    if (job->out.offsets)
        job->out.offsets[plan->local_experts] = (int32_t)first;

    for (int32_t source = 0; source + 1 < lane->ranks; source++, bases += width) {
        const int32_t *counts = ty_counts_at(lane->map, lane->own, source);
        for (int32_t expert = 0; expert < plan->local_experts; expert++)
            bases[width + expert] = bases[expert] + counts[expert];
    }
}

/* What a combine will need to know of the sources. */
static void record_sources(const ty_cpu_lane *lane, const ty_plan_view *plan, int64_t arrivals)
{
    int32_t most_tokens = 0;
    for (int32_t source = 0; source < lane->ranks; source++) {
        plan->firsts[source] = lane->cpu->peers[source].first_arrival;
        plan->token_counts[source] = ty_header_at(lane->own, source)->tokens;
        most_tokens = TY_MAX(most_tokens, plan->token_counts[source]);
    }
    plan->firsts[lane->ranks] = (int32_t)arrivals;
    plan->head->most_tokens = most_tokens;
    if (plan->layout == TY_LAYOUT_EXPERT)
        memcpy(plan->bases, lane->cpu->bases,
               (size_t)lane->ranks * (size_t)lane->map->local_experts * sizeof *plan->bases);
}

void ty_cpu_place(const ty_cpu_lane *lane, const ty_dispatch_job *job, const ty_cpu_totals *demand)
{
    const ty_plan_view *plan = &job->round.plan;
    for (int32_t source = 0, first = 0; source < lane->ranks; source++) {
        int32_t arrivals = ty_header_at(lane->own, source)->arrivals;
        lane->cpu->peers[source].first_arrival = first;
        first += arrivals;
        if (job->out.source_counts)
            job->out.source_counts[source] = arrivals;
    }
    for (int32_t expert = 0; expert < plan->local_experts && job->out.counts; expert++)
        job->out.counts[expert] = (int32_t)lane->cpu->totals[expert];
    if (plan->layout == TY_LAYOUT_EXPERT)
        place_experts(lane, job);
    if (job->out.dropped)
        *job->out.dropped = (int32_t)demand->dropped;
    mark_vacant(job, demand->rows, job->out.capacity);
    if (!job->round.reuses_plan)
        record_sources(lane, plan, demand->tokens);
}

void ty_cpu_clear_output(const ty_cpu_lane *lane, const ty_dispatch_job *job)
{
    const ty_plan_view *plan = &job->round.plan;
    mark_vacant(job, 0, job->out.capacity);
    fill(job->out.counts, sizeof(int32_t), 0, plan->local_experts, 0);
    fill(job->out.dropped, sizeof(int32_t), 0, 1, 0);
    fill(job->out.source_counts, sizeof(int32_t), 0, lane->ranks, 0);
    if (plan->layout == TY_LAYOUT_EXPERT)
        fill(job->out.offsets, sizeof(int32_t), 0, plan->local_experts + 1, 0);
}
