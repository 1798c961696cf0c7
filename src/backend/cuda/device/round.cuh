/* How every half begins and ends: steps 1, 3, 4 and 6 of a round in docs/design.md. Each function
 * is called by the whole block. */
#ifndef TY_BACKEND_CUDA_DEVICE_ROUND_CUH
#define TY_BACKEND_CUDA_DEVICE_ROUND_CUH

#include <stddef.h>

#include "backend/cuda/device/chunks.cuh"
#include "backend/cuda/device/commands.cuh"
#include "backend/cuda/device/wait_stats.cuh"

#define HEADER_WORD(field) ((int32_t)(offsetof(ty_header, field) / sizeof(uint32_t)))
static_assert(sizeof(ty_header) == WARP * sizeof(uint32_t), "a warp reads a header in one load");

DEVICE bool round_is_sound(void)
{
    return block()->fault.code == TY_FAULT_NONE;
}

/* Each line of the argument misses the constant cache once. Here the warps take all those misses
 * side by side. No rank is negative, but the compiler has to think that the loads matter. */
DEVICE void touch_argument(const ty_task *task)
{
    enum { WORDS = 16 };
    int32_t seen = task->ctx.rank;
    for (uint32_t line = (uint32_t)warp(); line < sizeof *task / 4 / WORDS;
         line += (uint32_t)warps())
        seen &= ((const int32_t *)task)[line * WORDS];
    if (seen < 0)
        block()->link_rows = 0;
}

/* Runs while the previous kernel may still be running, so it only asks L2 for what comes first. */
DEVICE void prepare_block(const ty_task *task)
{
    touch_argument(task);
    if (threadIdx.x == 0) {
        block()->fault.code = TY_FAULT_NONE;
        block()->chunked_ranks = 0;
        block()->clients = 0;
        block()->link_rows = 0;
        prefetch_l2(task->ctx.state);
        prefetch_l2(task->ctx.windows);
        prefetch_l2(task->launch.scratch);
        prefetch_l2(ty_done_at(map(task), own_lane(task), 0));
    }
    __syncthreads();
    await_previous_kernel();
    start_clock(task);
}

DEVICE void find_lane(const ty_task *task, int32_t peer, uint8_t *window)
{
    if (!ty_route(&task->ctx) || window)
        lanes(task)[peer] = ty_lane_at(map(task), window, task->round.lane);
}

/* What this rank has to confess before it has looked at any token. */
DEVICE ty_fault opening_fault(const ty_task *task, ty_plan_head head, uint64_t oldest)
{
    const ty_round *round = &task->round;
    if (round->refusal.code != TY_FAULT_NONE || !round->reuses)
        return round->refusal;
    if (ty_plan_fault(head, oldest) != TY_FAULT_NONE)
        return ty_fault_of(ty_plan_fault(head, oldest), task->ctx.rank, 0, 0, 0);
    if (round->lent || head.most_tokens <= round->room || kind_of(task) == TY_KIND_DISPATCH ||
        !ty_pushes(&task->combine))
        return round->refusal;
    int32_t culprit = 0;
    while (round->plan.batches[culprit] != head.most_tokens)
        culprit++;
    return ty_fault_of(TY_FAULT_TOKENS, culprit, head.most_tokens, round->room, 0);
}

/* Each thread of a warp awaits one rank's `done`, and fills in the tables for it. */
DEVICE bool await_done(const ty_task *task, int32_t peer, bool *timed)
{
    const ty_rank_context *ctx = &task->ctx;
    /* These loads are all in flight together. */
    const uint64_t *done = ty_done_at(map(task), own_lane(task), peer);
    uint64_t round = ctx->state->rounds[task->round.lane];
    uint8_t *window = ctx->windows[peer];
    uint32_t failed = ctx->state->failed;
    uint64_t seen = load_acquire_system(done); /* with the fence in release_lane */

    awaited signal = late_signal(task, TY_WAIT_DONE, peer, round);
    if (__any_sync(ALL, !failed && !satisfies(seen, signal)))
        time_miss(task, signal, lane_id(), WARP, timed);
    bool came = !failed && (satisfies(seen, signal) || await_peer(task, signal));
    find_lane(task, peer, window);
    if (peer == 0)
        block()->round = round;
    return came;
}

/* Waits until the lane's previous round is over everywhere. The block's last warp does this, so the
 * others can work until they call it. False if the group has failed. */
DEVICE bool open_send(const ty_task *task)
{
    bool failed = false, timed = false;
    for (int32_t sweep = 0; warp() == warps() - 1 && sweep < sweeps(task); sweep++)
        for (int32_t first = 0; first < map(task)->ranks; first += WARP) {
            int32_t peer = first + lane_id(); /* a thread with none takes this rank */
            bool has_peer = peer < map(task)->ranks && in_sweep(task, sweep, peer);
            failed |= !await_done(task, has_peer ? peer : task->ctx.rank, &timed);
        }
    if (threadIdx.x == 0) {
        ty_plan_head head = {};
        uint64_t oldest = 0;
        if (task->round.reuses && task->round.refusal.code == TY_FAULT_NONE) {
            head = *task->round.plan.head;
            oldest = task->ctx.state->oldest_plan[kind_of(task)];
        }
        block()->plan_name = head.name;
        block()->most_tokens = head.most_tokens;
        block()->fault = opening_fault(task, head, oldest);
    }
    failed = __syncthreads_or(failed);
    fence_engine(task);
    return !failed;
}

/* A header goes to each neighbour. One more, on the control block, stands for those of all remote
 * ranks. */
DEVICE int32_t headers(const ty_task *task)
{
    return map(task)->ranks + (ty_route(&task->ctx) != 0);
}

/* NULL for a remote rank. */
DEVICE ty_header *header_for(const ty_task *task, int32_t peer)
{
    const ty_rank_context *ctx = &task->ctx;
    if (ty_route(ctx) && peer == map(task)->ranks)
        return ty_remote_header_at(&map(task)->remote, ctx->control, task->round.lane);
    return ty_is_remote(ctx, peer) ? NULL : ty_header_at(lanes(task)[peer], ctx->rank);
}

/* One warp writes the headers early, all but their tags and `arrivals`. */
DEVICE void draft_headers(const ty_task *task, uint32_t header_flags, uint64_t buffer_offset)
{
    if (blockIdx.x != gridDim.x - 1 || warp() != warps() - 1)
        return;
    for (int32_t peer = lane_id(); peer < headers(task); peer += WARP) {
        ty_header *header = header_for(task, peer);
        if (!header)
            continue;
        header->buffer_offset = buffer_offset;
        for (int param = 0; param < TY_PARAMS; param++)
            header->params[param] =
                param == TY_PARAM_PLAN ? block()->plan_name : task->round.params[param];
        if (task->round.placed)
            header->params[TY_PARAM_PLACEMENT] = task->ctx.seat_table->name;
        header->tokens = task->round.plan.tokens;
        header->flags = header_flags;
        header->fault = block()->fault;
    }
}

/* Counts the block out, by its first warp, and tells whether it is the last. In that one,
 * `troubled` says on return whether any block was. */
DEVICE bool last_block(const ty_task *task, int kind, bool *troubled)
{
    uint32_t mine = *troubled ? 0x10001 : 1, all = mine;
    if (lane_id() == 0) {
        if (gridDim.x > 1)
            all += add_acq_rel_device(&task->launch.scratch->blocks, mine);
        if ((all & 0xFFFF) == gridDim.x)
            task->launch.scratch->blocks = 0;
        if (block()->link_rows)
            atomicAdd((unsigned long long *)&task->ctx.state->link_rows[kind], block()->link_rows);
    }
    __syncwarp();
    all = __shfl_sync(ALL, all, 0);
    *troubled = all >> 16;
    return (all & 0xFFFF) == gridDim.x;
}

/* By one warp of a send half's last block: all that the half wrote goes out with this. */
DEVICE void release_headers(const ty_task *task)
{
    if (ty_route(&task->ctx) &&
        !give_command(task, ty_command_of(TY_COMMAND_HEADER, task->round.lane)))
        return;
    fence_system(); /* with the acquire in read_header */
    for (int32_t peer = lane_id(); peer < map(task)->ranks; peer += WARP)
        if (!ty_is_remote(&task->ctx, peer))
            store_relaxed_system(&header_for(task, peer)->tag, ty_tag(block()->round, 0));
}

enum { HEADERS_DIFFER = 1, GROUP_FAILED = 2 };

/* One warp awaits one rank's header, then copies it and the counts that came with it into the
 * tables. */
DEVICE uint32_t read_header(const ty_task *task, int32_t peer, bool with_counts, bool *timed)
{
    const ty_rank_context *ctx = &task->ctx;
    const ty_header *header = ty_header_at(own_lane(task), peer);
    uint64_t round = ctx->state->rounds[task->round.lane];
    uint8_t *window = ctx->windows[peer];
    uint32_t failed = ctx->state->failed;
    uint64_t call = ctx->state->calls;
    uint32_t ours = ((const uint32_t *)ty_header_at(own_lane(task), ctx->rank))[lane_id()];
    uint64_t seen = load_acquire_system(&header->tag); /* with the fence in release_headers */

    awaited signal = late_signal(task, TY_WAIT_HEADER, peer, round);
    if (__any_sync(ALL, failed || !satisfies(seen, signal))) {
        if (__any_sync(ALL, failed))
            return GROUP_FAILED;
        time_miss(task, signal, warp() + lane_id() * warps(), WARP * warps(), timed);
        if (!__all_sync(ALL, await_header(task, signal)))
            return GROUP_FAILED;
    }

    uint32_t word = ((const uint32_t *)header)[lane_id()];
    const int32_t *sent = ty_counts_at(map(task), own_lane(task), peer);
    for (int32_t e = lane_id(); with_counts && e < map(task)->local_experts; e += WARP)
        bases(task)[peer * map(task)->local_experts + e] = sent[e];

    if (lane_id() == 0) {
        find_lane(task, peer, window);
        if (peer == 0) {
            block()->round = round;
            block()->call = call;
        }
    } else if (lane_id() / 2 == HEADER_WORD(buffer_offset) / 2) {
        ((uint32_t *)&buffer_offsets(task)[peer])[lane_id() % 2] = word;
    } else if (lane_id() == HEADER_WORD(tokens)) {
        batches(task)[peer] = (int32_t)word;
    } else if (lane_id() == HEADER_WORD(arrivals)) {
        arrivals(task)[peer] = (int32_t)word;
    } else if (lane_id() == HEADER_WORD(flags)) {
        bool chunked = kind_of(task) == TY_KIND_COMBINE ? ty_returns_chunks(ctx, peer, word)
                                                        : word & TY_HEADER_CHUNKED;
        flags(task)[peer] = (word & ~TY_HEADER_CHUNKED) | (chunked ? TY_HEADER_CHUNKED : 0);
        if (chunked)
            atomicAdd(&block()->chunked_ranks, 1);
    }
    bool is_param = (uint32_t)(lane_id() - HEADER_WORD(params)) < TY_PARAMS;
    bool differs =
        is_param ? word != ours : lane_id() == HEADER_WORD(fault) && word != TY_FAULT_NONE;
    return differs && seen != TY_TAG_GONE ? HEADERS_DIFFER : 0;
}

COLD void judge_headers(const ty_task *task)
{
    block()->fault = ty_compare_headers(ty_header_at(own_lane(task), 0), map(task)->ranks);
}

/* Awaits every rank's header. If the round is not to go on, the block's fault says why. */
DEVICE bool open_receive(const ty_task *task, bool with_counts)
{
    uint32_t findings = 0;
    bool timed = false;
    /* Blocks start at different ranks, and so fetch different remote headers at once. */
    int32_t ranks = map(task)->ranks, start = (int32_t)blockIdx.x * warps();
    for (int32_t sweep = 0; sweep < sweeps(task); sweep++)
        for (int32_t i = shared_by_warp(warp()); i < ranks; i += warps()) {
            int32_t peer = sweep ? (start + i) % ranks : i;
            if (in_sweep(task, sweep, peer))
                findings |= read_header(task, peer, with_counts, &timed);
        }
    if (__syncthreads_or((int)findings)) {
        bool failed = __syncthreads_or((int)(findings & GROUP_FAILED));
        if (threadIdx.x == 0 && failed)
            block()->fault.code = TY_FAULT_ABORTED; /* the report has the real cause */
        else if (threadIdx.x == 0)
            judge_headers(task);
        __syncthreads();
        return false;
    }
    fence_engine(task);
    /* A kernel that starts early takes SMs, which a rank must not hold while it waits for others.
     */
    if (block()->chunked_ranks == 0)
        admit_next_kernel();
    return true;
}

COLD void log_fault(const ty_rank_context *ctx, ty_fault fault)
{
    uint32_t number = ctx->state->faults++;
    ctx->report->log[number % TY_REPORT_FAULTS] = fault;
    fence_system(); /* with the host's acquire of `faults` */
    store_relaxed_system(&ctx->report->faults, number + 1);
}

/* After reading in place: whether every rank was still keeping its buffer for us. */
DEVICE bool check_buffers(const ty_task *task)
{
    bool spoiled = false;
    for (int32_t peer = lane_id(); peer < map(task)->ranks; peer += WARP) {
        uint64_t notice = load_acquire_system(&ty_notices_at(task->ctx.window, peer)->failed);
        if (notice) {
            give_up(&task->ctx, ty_fault_from_notice(notice, peer, TY_WAIT_DONE, block()->round),
                    late_signal(task, TY_WAIT_DONE, peer, block()->round), 0);
            spoiled = true;
        }
    }
    return !__any_sync(ALL, spoiled);
}

/* By one warp of a receive half's last block. False if the group has failed. */
DEVICE bool release_lane(const ty_task *task)
{
    const ty_rank_context *ctx = &task->ctx;
    if (ty_route(ctx) && !give_command(task, ty_command_of(TY_COMMAND_DONE, task->round.lane)))
        return false;
    fence_system(); /* with await_done, tokenyard_acquire, and leave_notices' last fence */
    for (int32_t peer = lane_id(); peer < map(task)->ranks; peer += WARP)
        if (!ty_is_remote(ctx, peer))
            store_relaxed_system(ty_done_at(map(task), lanes(task)[peer], ctx->rank),
                                 block()->round);
    return true;
}

/* Ends a receive half. `failed` says that one of this thread's waits did. Returns true in one
 * warp, the last block's first, if the outputs are to be marked as failed. */
DEVICE bool close_receive(const ty_task *task, int kind, bool failed, bool read_buffers)
{
    const ty_round *round = &task->round;
    bool mark = false;
    fence_engine(task);
    failed = __syncthreads_or(failed || ty_fault_is_fatal(block()->fault.code));
    if (keeps_books())
        book_call(task, kind, failed);
    if (warp() == 0 && last_block(task, kind, &failed)) {
        failed = failed || !release_lane(task) || (read_buffers && !check_buffers(task));
        mark = failed || !round_is_sound();
        if (lane_id() == 0 && !failed) {
            task->ctx.state->rounds[round->lane] = block()->round + 1;
            end_call(task);
            if (mark && !round->quiet)
                log_fault(&task->ctx, block()->fault);
        }
        if (lane_id() == 0 && kind == TY_KIND_DISPATCH && !round->reuses && round->plan.head) {
            round->plan.head->name =
                mark || round->discards ? 0 : ty_plan_name(block()->round, round->lane);
            round->plan.head->round = block()->round;
        }
        if (block()->chunked_ranks)
            book_chunk_waits(task, failed);
    }
    return mark && !round->discards;
}

#endif
