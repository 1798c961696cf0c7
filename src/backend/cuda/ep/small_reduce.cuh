/* Reduce for a batch so small that each thread has one vector of one token. Its rows go through
 * registers, and are loaded as soon as the token's rows are flagged, while the header warps check
 * the round. */
#ifndef TY_BACKEND_CUDA_EP_SMALL_REDUCE_CUH
#define TY_BACKEND_CUDA_EP_SMALL_REDUCE_CUH

#include "backend/cuda/device/headers.cuh"
#include "backend/cuda/ep/reduce.cuh"

typedef struct early_sum {
    sum s;
    bool loaded; /* `s.row` is known, and `held` is on its way */
    vectors held;
} early_sum;

/* Before check_agreement, by a warp that has a token. Without a buffer, a row's address follows
 * from the plan alone. That is not checked yet, but one with a nonzero `name` is complete. */
DEVICE early_sum start_early_sum(block_task task, const reduction *r)
{
    const ty_combine_job *job = task.combine;
    const ty_plan_view *plan = &job->round.plan;
    int32_t token = r->mine.first, rank = task.ctx->rank;
    ty_choice choice = r->next.choice;
    early_sum e = {sum_for(task, token, r->next, false), false, {}};
    if (job->buffer || plan->head->name == 0)
        return e;
    bool brings = brings_row(task, choice);
    bool in_place = brings && ty_reads_in_place(job, choice.seat.rank, rank);
    if (in_place) {
        int32_t first = plan->layout == TY_LAYOUT_EXPERT
                            ? plan->bases[ty_expert_bin(map(task), choice.seat)]
                            : plan->firsts[rank];
        e.s.row =
            job->rows + (uint64_t)(first + ty_row_after_first(job, choice)) * job->round.row.bytes;
    } else if (brings) {
        e.s.row = ty_own_row(task.round, token * plan->top_k + warp_lane());
    }
    e.loaded =
        row_flags_precede_headers(task, brings && !in_place, max(0, choice.seat.rank), token);
    if (e.loaded)
        e.held = load_vectors(e.s.row, 0, vector_at(r->mine.part.begin, r->mine.part.end));
    return e;
}

DEVICE void finish_early_sum(block_task task, mover *m, const reduction *r, early_sum e)
{
    span part = r->mine.part;
    if (!e.loaded) {
        e.s.row = await_row(task, r->next.choice, r->mine.first, r->mine.first);
        count_rows_read(task, m, r->next.choice, e.s.row, part);
        if (task.combine->buffer &&
            __any_sync(ALL, (uintptr_t)e.s.row % 16)) { /* a peer's offset */
            reading rows = start_sum(m, &e.s, part);
            sum_elements(task.combine->dtype, &e.s, &rows);
            return;
        }
        e.held = load_vectors(e.s.row, 0, vector_at(part.begin, part.end));
    }
    if (task.combine->dtype == TY_BF16) /* a constant type for each inlined copy */
        sum_loaded(TY_BF16, &e.s, part, &e.held);
    else if (task.combine->dtype == TY_FP16)
        sum_loaded(TY_FP16, &e.s, part, &e.held);
    else
        sum_loaded(TY_FP32, &e.s, part, &e.held);
}

#endif
