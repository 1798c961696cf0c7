/* From the counts that came with the headers to the shape of a dispatch's output, and everything in
 * that output that is not a token's row. */
#ifndef TY_BACKEND_CUDA_EP_ARRIVALS_CUH
#define TY_BACKEND_CUDA_EP_ARRIVALS_CUH

#include "backend/cuda/device/headers.cuh"
#include "backend/cuda/device/mover.cuh"
#include "backend/cuda/ep/scales.cuh"

DEVICE bool drops(block_task task)
{
    return !task.is_basic && task.round->plan.most_arrivals;
}

/* Turns each source's count of expert `e` into its first row within that expert, in `bases`.
 * Returns their total. */
DEVICE int64_t add_up_sources(block_task task, const int32_t *sent, int32_t e)
{
    enum { DEPTH = 8 };
    int32_t stride = map(task)->local_experts, *base = bases(task) + e;
    int64_t count = 0;
    sent += e;
#pragma unroll 1
    for (int32_t left = map(task)->ranks; left > 0; left -= DEPTH) {
        uint32_t held[DEPTH] = {};
#pragma unroll
        for (int i = 0; i < DEPTH; i++, sent += stride)
            if (i < left)
                held[i] = (uint32_t)*sent;
#pragma unroll
        for (int i = 0; i < DEPTH; i++, base += stride) {
            if (i < left)
                *base = (int32_t)count;
            count += held[i];
        }
    }
    return count;
}

/* One warp lays the experts out, from the counts in `sent`. Returns the rows needed. The tables are
 * only used if that fits, so they can be 32-bit. */
DEVICE int64_t lay_out_experts(block_task task, const int32_t *sent)
{
    const ty_plan_view *plan = &task.round->plan;
    int64_t end = 0;
#pragma unroll 1
    for (int32_t first = 0; first < plan->local_experts; first += WARP) {
        int32_t e = first + warp_lane();
        int64_t count = e < plan->local_experts ? add_up_sources(task, sent, e) : 0;
        int64_t rows = e >= plan->local_experts ? 0 : ty_expert_span(plan, count);
        bool wide = __any_sync(ALL, rows >> 26 != 0);
        int64_t through = end + (RARELY(wide) ? running_sum(rows) : running_sum((int32_t)rows));
        if (e < plan->local_experts) {
            counts(task)[e] = (int32_t)count;
            offsets(task)[e] = (int32_t)(through - rows);
        }
        uint32_t over = __ballot_sync(ALL, !drops(task) && ty_outgrows_stride(plan, count));
        if (warp_lane() == lowest_bit(over) && round_ok(task))
            task.block->fault =
                ty_fault_of(TY_FAULT_EXPERT_ROWS, task.ctx->rank, count, plan->expert_stride, e);
        __syncwarp();
        end = __shfl_sync(ALL, (long long)through, WARP - 1);
    }
    if (warp_lane() == 0)
        offsets(task)[plan->local_experts] = (int32_t)end;
    return end;
}

/* By the same warp, for a plan that drops: cuts those `rows` to fit. Returns what is left. */
DEVICE int64_t drop_overflow(block_task task, int64_t rows, int64_t capacity)
{
    const ty_plan_view *plan = &task.round->plan;
    int64_t usable = ty_usable_rows(plan, capacity);
    int32_t dropped = 0;
#pragma unroll 1
    for (int32_t e = warp_lane(); e < plan->local_experts; e += WARP) {
        int64_t first = offsets(task)[e];
        int32_t kept = (int32_t)ty_kept_rows(plan, first, counts(task)[e], usable);
        dropped += counts(task)[e] - kept;
        counts(task)[e] = kept;
        offsets(task)[e] = (int32_t)TY_MIN(first, usable);
    }
    dropped = running_sum(dropped);
    if (warp_lane() == WARP - 1)
        task.block->dropped = dropped;
    if (warp_lane() == 0)
        offsets(task)[plan->local_experts] = (int32_t)TY_MIN(rows, usable);
    return TY_MIN(rows, usable);
}

/* By one warp: fills `firsts` with the exclusive prefix sum of `arrivals`. Returns the total. */
DEVICE int64_t lay_out_sources(block_task task)
{
    int32_t ranks = map(task)->ranks, most = 0;
    int64_t end = 0;
#pragma unroll 1
    for (int32_t first = 0; first < ranks; first += WARP) {
        int32_t source = first + warp_lane(), count = source < ranks ? arrivals(task)[source] : 0;
        int64_t through = end + running_sum((uint32_t)count);
        if (source < ranks) {
            firsts(task)[source] = (int32_t)(through - count);
            most = max(most, token_counts(task)[source]);
        }
        end = __shfl_sync(ALL, (long long)through, WARP - 1);
    }
    most = __reduce_max_sync(ALL, most);
    if (warp_lane() == 0) {
        firsts(task)[ranks] = (int32_t)end;
        task.block->most_tokens = most;
        task.block->arrivals = end;
    }
    return end;
}

/* By header warp `me`. Leaves a fault if `capacity` rows are too few. If the headers disagree, all
 * that this leaves is void. */
DEVICE void lay_out_output(block_task task, int32_t me, const int32_t *sent, int64_t capacity)
{
    bool by_expert = task.round->plan.layout == TY_LAYOUT_EXPERT;
    int64_t rows = me == 0 ? lay_out_experts(task, sent) : lay_out_sources(task);
    int32_t records = task.round->plan.most_arrivals;
    if (drops(task) && me == 0)
        rows = drop_overflow(task, rows, capacity);
    else if (drops(task) && warp_lane() == 0 && rows > records && round_ok(task))
        task.block->fault = ty_fault_of(TY_FAULT_ARRIVALS, task.ctx->rank, rows, records, 0);
    if (warp_lane() == 0 && by_expert == (me == 0)) {
        task.block->rows = rows;
        if (rows > capacity && round_ok(task))
            task.block->fault = ty_fault_of(TY_FAULT_ROWS, task.ctx->rank, rows, capacity, 0);
    }
}

/* The same by the whole block, with the `findings` of receive_headers, before check_agreement. */
DEVICE void lay_out_arrivals(block_task task, uint32_t findings, int64_t capacity)
{
    const int32_t *sent = ty_counts_at(map(task), own_lane(task), 0);
    int32_t me = header_warp();
    if (me < 0 || findings & GROUP_FAILED)
        return;
    if (me == 0 && map(task)->ranks > 8) { /* or each eight would be another trip to L2 */
        read_counts(task, NO_RANK);
        sent = bases(task);
    }
    lay_out_output(task, me, sent, capacity);
}

/* Thread `me` of `all`: the counts for the caller, and the tables that a combine will need. */
DEVICE void save_counts(block_task task, int32_t me, int32_t all)
{
    const ty_dispatch_job *job = task.dispatch;
    const ty_plan_view *plan = &job->round.plan;
    int32_t ranks = map(task)->ranks, stride = map(task)->local_experts;
    bool by_expert = plan->layout == TY_LAYOUT_EXPERT, reuses_plan = job->round.reuses_plan;
#pragma unroll 1
    for (int32_t i = me; i <= ranks * stride; i += all) {
        if (job->out.counts && i < plan->local_experts)
            job->out.counts[i] = counts(task)[i];
        if (job->out.offsets && by_expert && i <= plan->local_experts)
            job->out.offsets[i] = offsets(task)[i];
        if (job->out.source_counts && i < ranks)
            job->out.source_counts[i] = arrivals(task)[i];
        if (drops(task) && job->out.dropped && i == 0)
            *job->out.dropped = task.block->dropped;
        if (reuses_plan)
            continue;
        int32_t e = i - ty_div_small(i, stride) * stride;
        if (i <= ranks)
            plan->firsts[i] = firsts(task)[i];
        if (i < ranks)
            plan->token_counts[i] = token_counts(task)[i];
        if (by_expert && i < ranks * stride)
            plan->bases[i] = e < plan->local_experts ? offsets(task)[e] + bases(task)[i] : 0;
        if (i == 0)
            plan->head->most_tokens = task.block->most_tokens;
    }
}

/* Rows [first, end) hold no token. `me` of `all` threads share them. */
DEVICE void mark_unused(const ty_dispatch_job *job, int64_t first, int64_t end, int64_t me,
                        int64_t all)
{
    int64_t slots = job->round.plan.layout == TY_LAYOUT_RANK ? job->round.plan.top_k : 1;
    ty_origin nowhere = {-1, -1, -1};
#pragma unroll 1
    for (int64_t i = first * slots + me; (job->out.ids || job->out.side) && i < end * slots;
         i += all)
        ty_write_metadata(job, i, -1, 0.0F);
#pragma unroll 1
    for (int64_t row = first + me; job->out.origins && row < end; row += all)
        job->out.origins[row] = nowhere;
}

DEVICE void pad_expert(block_task task, warp_set workers, int32_t e)
{
    const ty_dispatch_job *job = task.dispatch;
    int64_t me = workers.member * WARP + warp_lane(), all = (int64_t)workers.size * WARP;
    int64_t first = (int64_t)offsets(task)[e] + counts(task)[e];
    int64_t rows = ty_padded_rows(&job->round.plan, counts(task)[e]) - counts(task)[e];

    mark_unused(job, first, offsets(task)[e + 1], me, all);
    zero_bytes(job->out.rows + first * job->round.row.bytes, (uint64_t)rows * job->round.row.bytes,
               (uint64_t)me, (uint64_t)all);
    for (int64_t row = first + workers.member; row < first + rows; row += workers.size) {
        scale_dest s = scale_dest_of(task, e, (int32_t)row);
        for (int32_t i = warp_lane(); i < job->round.row.num_scales; i += WARP)
            store_scale(job, s.at, place_on(job, s, i), 0);
    }
}

DEVICE bool has_metadata(const ty_dispatch_job *job)
{
    return job->out.ids || job->out.side || job->out.origins;
}

/* By header warp `role` of every block: the counts, and the unused rows at the output's end. */
DEVICE void write_counts_and_tail(block_task task, int32_t role)
{
    const ty_dispatch_job *job = task.dispatch;
    int32_t me = (int32_t)blockIdx.x * WARP + warp_lane(), all = (int32_t)blocks(task) * WARP;
    if (role == 0)
        save_counts(task, me, all);
    else if (has_metadata(job))
        mark_unused(job, task.block->rows, job->out.capacity, me, all);
}

DEVICE bool has_padding(const ty_dispatch_job *job)
{
    return job->round.plan.alignment > 1 || (job->round.plan.expert_stride && has_metadata(job));
}

DEVICE void pad_experts(block_task task, warp_set workers)
{
    warp_subset c = warp_subset_of(workers, task.round->plan.local_experts);
    for (int32_t e = c.index; e < task.round->plan.local_experts; e += c.subsets)
        pad_expert(task, c.workers, e);
}

/* By one warp. */
COLD void mark_dispatch_failed(block_task task)
{
    const ty_dispatch_job *job = task.dispatch;
    uint64_t experts = (uint64_t)job->round.plan.local_experts, word = sizeof(int32_t);
    mark_unused(job, 0, job->out.capacity, (uint32_t)warp_lane(), WARP);
    if (job->out.counts)
        zero_bytes((uint8_t *)job->out.counts, experts * word, (uint32_t)warp_lane(), WARP);
    if (job->out.offsets && job->round.plan.layout == TY_LAYOUT_EXPERT)
        zero_bytes((uint8_t *)job->out.offsets, (experts + 1) * word, (uint32_t)warp_lane(), WARP);
    if (job->out.dropped && warp_lane() == 0)
        *job->out.dropped = 0;
    if (job->out.source_counts)
        zero_bytes((uint8_t *)job->out.source_counts, (uint64_t)map(task)->ranks * word,
                   (uint32_t)warp_lane(), WARP);
}

/* By one block: tells the host what is coming. */
DEVICE void answer_counts(block_task task)
{
    ty_counts_result *result = &task.ctx->report->counts_results[task.round->lane];
    bool ok = round_ok(task);
    for (int32_t e = (int32_t)threadIdx.x; ok && e < task.round->plan.local_experts;
         e += (int32_t)blockDim.x)
        result->counts[e] = counts(task)[e];
    __syncthreads();
    if (threadIdx.x == 0) {
        result->fault = task.block->fault;
        if (ty_fault_is_fatal(task.block->fault.code))
            result->fault = task.ctx->report->failure;
        result->rows = ok ? task.block->rows : 0;
        result->tokens = ok ? task.block->arrivals : 0;
        fence_system(); /* with the host's acquire of the ticket */
        store_relaxed_system(&result->ticket, task.dispatch->ticket);
    }
}

#endif
