/* Keeping the wait statistics without holding a call up. Block 0 times the waits for late ranks,
 * since every block waits for the same signals and it starts first. One of its warps writes the
 * records, while another updates the block counter. */
#ifndef TY_BACKEND_CUDA_DEVICE_WAIT_STATS_CUH
#define TY_BACKEND_CUDA_DEVICE_WAIT_STATS_CUH

#include "backend/cuda/device/inbox.cuh"

DEVICE ty_wait_stats *stats(block_task task)
{
    return &task.ctx->state->stats;
}

DEVICE ty_open_call *open_call(block_task task)
{
    return &stats(task)->open[task.round->lane];
}

DEVICE bool is_stats_warp(void)
{
    return blockIdx.x == 0 && warp() == warps() - 2;
}

/* Does not wait for the old value. */
DEVICE void add_to(uint64_t *total, uint64_t amount)
{
    atomicAdd((unsigned long long *)total, (unsigned long long)amount);
}

DEVICE void start_clock(block_task task)
{
    if (blockIdx.x != 0 || threadIdx.x != blockDim.x - 1 || task.alone)
        return;
    task.block->started = clock_ns();
    prefetch_l2(open_call(task));
    prefetch_l2(open_call(task)->late[TY_WAIT_HEADER]);
}

DEVICE void count_link_rows(block_task task, int kind, uint32_t rows)
{
    if (rows)
        add_to(&task.ctx->state->link_rows[kind], rows);
}

DEVICE uint64_t longest_in_warp(uint64_t wait)
{
    for (uint32_t bit = 1; bit < WARP; bit *= 2)
        wait = max(wait, (uint64_t)__shfl_xor_sync(ALL, (unsigned long long)wait, bit));
    return wait;
}

DEVICE void charge(block_task task, int kind, int32_t peer, uint64_t late)
{
    ty_wait *total = &stats(task)->totals.waits[kind][peer];
    add_to(&total->late_ns, late);
    raise_to(&total->longest_ns, late);
    if (task.round->waits)
        add_to((uint64_t *)task.round->waits + peer, late);
}

/* Moves the call's waits into the totals, and sums them up in `line`. */
DEVICE void record_waits(block_task task, int kind, bool counts, ty_call_stats *line)
{
    ty_open_call *call = open_call(task);
    uint64_t most_done = 0, most_header = 0, latest = 0;
#pragma unroll 1
    for (int32_t peer = warp_lane(); peer < map(task)->ranks; peer += WARP) {
        uint64_t done = call->late[TY_WAIT_DONE][peer], header = call->late[TY_WAIT_HEADER][peer];
        if (done + header == 0)
            continue;
        call->late[TY_WAIT_DONE][peer] = call->late[TY_WAIT_HEADER][peer] = 0;
        if (counts)
            charge(task, kind, peer, done + header);
        most_done = max(most_done, done);
        most_header = max(most_header, header);
        latest = max(latest, (done + header) * TY_MAX_RANKS + (uint64_t)peer);
    }
    if (__any_sync(ALL, latest != 0)) {
        line->late = longest_in_warp(most_done) + longest_in_warp(most_header);
        line->latest = (int32_t)(longest_in_warp(latest) % TY_MAX_RANKS);
    }
}

/* Returns the tokens and slots that have come. */
DEVICE ty_plan_head record_expert_rows(block_task task)
{
    const ty_plan_view *plan = &task.round->plan;
    ty_plan_head got = {0, 0, (int32_t)task.block->arrivals, 0, 0};
#pragma unroll 1
    for (int32_t e = warp_lane(); e < plan->local_experts; e += WARP) {
        add_to(&stats(task)->totals.expert_rows[e], (uint64_t)counts(task)[e]);
        got.slots += counts(task)[e];
    }
    got.slots = __reduce_add_sync(ALL, got.slots);
    if (warp_lane() == 0 && !task.round->reuses_plan) {
        plan->head->arrivals = got.arrivals;
        plan->head->slots = got.slots;
    }
    return got;
}

DEVICE ty_call_stats *call_record(block_task task)
{
    return &stats(task)->lines[task.block->call % TY_CALL_RECORDS];
}

/* By the statistics warp, at the end of a receive half: all of the record but `end`. */
DEVICE void record_call(block_task task, int kind, bool failed)
{
    ty_open_call *call = open_call(task);
    bool moved = !failed && task.block->fault.code == TY_FAULT_NONE && !task.round->skips_output;
    uint64_t start = call->start, sent = call->sent, between_ns = call->between_ns;
    if (is_fused(task))
        start = sent = task.block->started;
    ty_plan_head rows = {};
    if (moved)
        rows = kind == TY_KIND_DISPATCH ? record_expert_rows(task) : *task.round->plan.head;
    ty_call_stats line = {0, 0, 0, 0, 0, kind, -1};
    record_waits(task, kind, !failed, &line);
    if (warp_lane() != 0)
        return;
    call->between_ns = 0;
    if (failed) {
        task.ctx->state->has_failed_calls = true;
        return;
    }
    bool each_slot = kind == TY_KIND_COMBINE && !task.combine->one_per_rank;
    ty_call_stats *to = call_record(task);
    to->start = start;
    to->idle = task.block->started - sent - between_ns + line.late;
    to->late = line.late;
    to->bytes = ty_rows_moved(&rows, each_slot) * task.round->row.bytes;
    to->kind = kind;
    to->latest = line.latest;
    add_to(&stats(task)->totals.calls[kind], 1);
}

/* By one warp of the block that finishes last, which has acquired the waits for chunks and row
 * flags that the others have timed. */
COLD void record_chunk_waits(block_task task, bool failed)
{
    for (int32_t peer = warp_lane(); peer < map(task)->ranks; peer += WARP) {
        uint64_t wait = load_relaxed_system(&stats(task)->chunk_waits[peer]);
        stats(task)->chunk_waits[peer] = 0;
        if (!wait || failed)
            continue;
        add_to(&stats(task)->totals.waits[ty_kind(task.round)][peer].chunk_ns, wait);
        if (task.round->waits)
            add_to((uint64_t *)task.round->waits + peer, wait);
    }
}

/* By one thread of a receive half's last block. */
DEVICE void end_call(block_task task)
{
    call_record(task)->end = clock_ns();
    task.ctx->state->calls = task.block->call + 1;
}

#endif
