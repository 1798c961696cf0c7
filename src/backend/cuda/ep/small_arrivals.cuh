/* How the header warps lay a small dispatch's output out. In a fused call they take this rank's own
 * counts from the block's counters. If the round falls back, all that they leave is void. */
#ifndef TY_BACKEND_CUDA_EP_SMALL_ARRIVALS_CUH
#define TY_BACKEND_CUDA_EP_SMALL_ARRIVALS_CUH

#include "backend/cuda/ep/arrivals.cuh"
#include "backend/cuda/ep/small_round.cuh"
#include "backend/cuda/ep/small_route.cuh"

/* By the last warp, after check_small_headers. */
DEVICE void lay_out_small_sources(block_task task)
{
    int32_t rank = task.ctx->rank;
    if (task.launch->sends && warp_lane() == 0) {
        arrivals(task)[rank] = tokens_sent(task, rank);
        token_counts(task)[rank] = task.round->plan.tokens;
    }
    __syncwarp();
    lay_out_output(task, 1, NULL, task.dispatch->out.capacity);
}

/* With a thread for each expert, and few enough ranks, the counts stay in registers. */
#define FEW_RANKS 8

DEVICE bool has_few_counts(block_task task)
{
    int32_t alignment = task.round->plan.alignment;
    return map(task)->ranks <= FEW_RANKS && map(task)->local_experts <= WARP &&
           alignment <= 1 << 20 && !(alignment & (alignment - 1));
}

/* What lay_out_output does for the experts, given this thread's count from each source. Small
 * batches' rows fit in 32 bits. An output that is too small is left to the general steps. */
DEVICE void lay_out_few_counts(block_task task, const uint32_t *sent)
{
    const ty_plan_view *plan = &task.round->plan;
    int32_t e = warp_lane(), each = map(task)->local_experts;
    uint32_t count = 0, stride = (uint32_t)plan->expert_stride,
             spare = (uint32_t)plan->alignment - 1;
    bool exists = e < plan->local_experts;
#pragma unroll
    for (int source = 0; source < FEW_RANKS; source++) {
        if (exists && source < map(task)->ranks)
            bases(task)[source * each + e] = (int32_t)count;
        count += sent[source];
    }
    uint32_t rows = !exists ? 0 : stride ? stride : (count + spare) & ~spare;
    uint32_t through = running_sum(rows);
    bool by_expert = plan->layout == TY_LAYOUT_EXPERT;
    if (exists) {
        counts(task)[e] = (int32_t)count;
        offsets(task)[e] = (int32_t)(through - rows);
    }
    if (e == WARP - 1)
        offsets(task)[plan->local_experts] = (int32_t)through;
    if (e == WARP - 1 && drops(task))
        task.block->dropped = 0;
    if (e == WARP - 1 && by_expert)
        task.block->rows = through;
    if (RARELY((exists && stride && count > stride) ||
               (by_expert && through > task.dispatch->out.capacity)))
        task.block->falls_back = true;
}

/* By the warp before the last. */
DEVICE void lay_out_small_experts(block_task task, small_roles roles, const ty_header *header)
{
    int32_t known = known_rank(task), each = map(task)->local_experts, e = warp_lane();
    const int32_t *received = ty_counts_at(map(task), own_lane(task), 0) + e;
    bool waited = false;
    if (RARELY(!acquire_small_headers(task, roles, header, &waited))) {
        task.block->falls_back = true;
        return;
    }
    if (has_few_counts(task)) {
        uint32_t sent[FEW_RANKS];
#pragma unroll
        for (int source = 0; source < FEW_RANKS; source++) {
            bool has = e < each && source < map(task)->ranks && source != known;
            sent[source] = has ? (uint32_t)received[source * each] : 0;
        }
        await_own_call(roles, waited);
        uint32_t own = e < each && known >= 0 ? (uint32_t)choices_sent(task, known * each + e) : 0;
#pragma unroll
        for (int source = 0; source < FEW_RANKS; source++)
            sent[source] = source == known ? own : sent[source];
        lay_out_few_counts(task, sent);
        return;
    }
    read_counts(task, known);
    await_own_call(roles, waited);
#pragma unroll 1
    for (; known >= 0 && e < each; e += WARP)
        bases(task)[known * each + e] = choices_sent(task, known * each + e);
    __syncwarp();
    lay_out_output(task, 0, bases(task), task.dispatch->out.capacity);
}

#endif
