/* The exchange of headers, which are steps 3 and 4 of a round in docs/design.md. */
#ifndef TY_BACKEND_CUDA_DEVICE_HEADERS_CUH
#define TY_BACKEND_CUDA_DEVICE_HEADERS_CUH

#include <stddef.h>

#include "backend/cuda/device/commands.cuh"
#include "backend/cuda/device/wait_stats.cuh"

/* How many headers to write: one for each rank, which is skipped if that is remote, and one in the
 * control block for all remote ranks. */
DEVICE int32_t headers(block_task task)
{
    return map(task)->ranks + (ty_route(task.ctx) != 0);
}

/* NULL for a remote rank. */
DEVICE ty_header *header_for(block_task task, int32_t peer)
{
    const ty_rank_context *ctx = task.ctx;
    if (ty_route(ctx) && peer == map(task)->ranks)
        return ty_remote_header_at(&map(task)->remote, ctx->control, task.round->lane);
    return ty_is_remote(ctx, peer) ? NULL : ty_header_at(peer_lanes(task)[peer], ctx->rank);
}

/* One warp writes the headers, all but their tags and `arrivals`, for a later release_headers. */
DEVICE void write_headers(block_task task, uint32_t header_flags, uint64_t buffer_offset)
{
    if (!is_header_block() || warp() != warps() - 1)
        return;
    for (int32_t peer = warp_lane(); peer < headers(task); peer += WARP) {
        ty_header *header = header_for(task, peer);
        if (header)
            ty_fill_header(header, task.round, task.block->plan_name, header_flags, buffer_offset,
                           &task.block->fault);
    }
}

#define HEADER_WORD(field) ((int32_t)(offsetof(ty_header, field) / sizeof(uint32_t)))
static_assert(sizeof(ty_header) == WARP * sizeof(uint32_t), "a warp writes a header in one store");

/* By the header block, before open_send: the part of its header that is known by then. */
DEVICE void prepare_header(block_task task, uint64_t buffer_offset)
{
    if (threadIdx.x != WARP)
        return;
    ty_header header = {};
    ty_fill_header(&header, task.round, 0, 0, buffer_offset, &task.round->refusal);
    task.block->header = header;
}

/* By the header block, on one island: completes that header, with the table `arrivals`, and writes
 * it to every rank. If `with_counts`, each also gets its row of `bases`, except this rank in a
 * combine: see load_own_first_rows. */
DEVICE void copy_headers(block_task task, uint32_t header_flags, bool with_counts)
{
    int32_t me = warp_lane(), each = map(task)->local_experts;
    bool dispatches = ty_kind(task.round) == TY_KIND_DISPATCH;
    uint32_t word = ((const uint32_t *)&task.block->header)[me];
    if (me == HEADER_WORD(params) + TY_PARAM_PLAN)
        word = task.block->plan_name;
    if (me == HEADER_WORD(flags))
        word = header_flags;
    if ((uint32_t)(me - HEADER_WORD(fault)) < sizeof(ty_fault) / sizeof word)
        word = ((const uint32_t *)&task.block->fault)[me - HEADER_WORD(fault)];
#pragma unroll 1
    for (int32_t peer = warp(); peer < map(task)->ranks; peer += warps()) {
        uint8_t *lane = peer_lanes(task)[peer];
        if (me == HEADER_WORD(arrivals) && dispatches)
            word = (uint32_t)arrivals(task)[peer];
        if (me >= HEADER_WORD(buffer_offset))
            ((uint32_t *)ty_header_at(lane, task.ctx->rank))[me] = word;
#pragma unroll 1
        for (int32_t e = with_counts && (dispatches || peer != task.ctx->rank) ? me : each;
             e < each; e += WARP)
            ty_counts_at(map(task), lane, task.ctx->rank)[e] = bases(task)[peer * each + e];
    }
}

/* By one warp. All that it has written or acquired goes out with the headers. */
DEVICE void release_headers(block_task task)
{
    if (ty_route(task.ctx) &&
        !submit_command(task, ty_command_of(TY_COMMAND_HEADER, task.round->lane)))
        return;
    fence_system(); /* with the acquires in await_headers */
#pragma unroll 1
    for (int32_t peer = warp_lane(); peer < map(task)->ranks; peer += WARP)
        if (!ty_is_remote(task.ctx, peer))
            store_relaxed_system(&header_for(task, peer)->tag, ty_tag(task.block->round, 0));
}

enum { HEADERS_DIFFER = 1, GROUP_FAILED = 2 };

/* The header warps are a block's last two. The first reads the counts that came with the headers,
 * and the second the headers themselves. The other warps can load rows meanwhile. */
#define HEADER_WARPS 2

DEVICE int32_t header_warp(void)
{
    return warp_uniform(warp()) - (warps() - HEADER_WARPS);
}

/* Before prepare_block. Headers that came early may have left L2 by now. */
DEVICE void prefetch_headers(block_task task)
{
    enum { SECTOR = 32 };
    int32_t ranks = map(task)->ranks, me = (int32_t)threadIdx.x;
    if (blockIdx.x != 0)
        return;
    if (me * SECTOR < ranks * (int32_t)sizeof(ty_header))
        prefetch_l2(own_lane(task) + me * SECTOR);
    if (me * SECTOR < ty_rank_bin(map(task), 0) * (int32_t)sizeof(int32_t))
        prefetch_l2((uint8_t *)ty_counts_at(map(task), own_lane(task), 0) + me * SECTOR);
    if (me < ranks && !ty_route(task.ctx))
        prefetch_l2(ty_row_flag_at(map(task), own_lane(task), me, 0));
}

/* A fused combine's own header would tell its blocks nothing new, so they do not wait for it. */
DEVICE bool knows_header_of(block_task task, int32_t peer)
{
    return is_fused(task) && ty_kind(task.round) == TY_KIND_COMBINE && peer == task.ctx->rank;
}

/* By a whole warp: waits in turn for the header of each `missing` thread's `peer`. */
DEVICE bool await_late_headers(block_task task, bool missing, int32_t peer, uint64_t round)
{
    for (uint32_t left = __ballot_sync(ALL, missing); left; left &= left - 1) {
        int32_t late = __shfl_sync(ALL, peer, lowest_bit(left));
        if (!__all_sync(ALL, await_header(task, round_signal(task, TY_WAIT_HEADER, late, round))))
            return false;
    }
    return true;
}

/* The `readers` deal the ranks out among their threads, and acquire their headers. This pairs with
 * the fence in release_headers. False if the group has failed. */
DEVICE bool await_headers(block_task task, warp_set readers, uint64_t round, bool times)
{
    int32_t ranks = map(task)->ranks, own = readers.member + warp_lane() * readers.size;
    bool failed = task.ctx->state->failed, timed = !times;
    for (int32_t pass = 0; pass < wait_passes(task); pass++)
#pragma unroll 1
        for (int32_t first = 0; first < ranks; first += WARP * readers.size) {
            /* Blocks start at different remote ranks, and so fetch different headers at once. */
            int32_t i = first + own;
            int32_t peer =
                pass ? ((int32_t)blockIdx.x * readers.size + i) % ranks : min(i, ranks - 1);
            ty_awaited signal = round_signal(task, TY_WAIT_HEADER, peer, round);
            uint64_t since = clock_ns();
            bool came = i >= ranks || knows_header_of(task, peer) || !in_pass(task, pass, peer) ||
                        (!ty_is_remote(task.ctx, peer) && poll_briefly(signal)) ||
                        ty_satisfies(load_acquire_system(signal.word), signal);
            if (__all_sync(ALL, came && !failed))
                continue;
            if (__any_sync(ALL, failed))
                return false;
            time_miss(task, signal, own, WARP * readers.size, since, &timed);
            if (!await_late_headers(task, !came, peer, round))
                return false;
        }
    __syncwarp(); /* each thread may now read what another has acquired */
    return true;
}

/* By one warp: copies every rank's counts into `bases`. */
DEVICE void read_counts(block_task task)
{
    enum { DEPTH = 8 };
    const int32_t *sent = ty_counts_at(map(task), own_lane(task), 0);
    int32_t all = ty_rank_bin(map(task), 0);
#pragma unroll 1
    for (int32_t first = warp_lane(); first < all; first += DEPTH * WARP) {
        int32_t held[DEPTH];
#pragma unroll
        for (int i = 0; i < DEPTH; i++)
            held[i] = first + i * WARP < all ? sent[first + i * WARP] : 0;
#pragma unroll
        for (int i = 0; i < DEPTH; i++)
            if (first + i * WARP < all)
                bases(task)[first + i * WARP] = held[i];
    }
    __syncwarp();
}

/* The ids of the call's plan and placement: the two parameters that the device fills in. */
typedef struct names {
    uint32_t plan, placement;
} names;

/* In a fused call this rank's own header may not have come yet. */
DEVICE names own_names(block_task task)
{
    const uint32_t *sent = ty_header_at(own_lane(task), task.ctx->rank)->params;
    names own = {task.block->plan_name, task.round->params[TY_PARAM_PLACEMENT]};
    if (!is_fused(task))
        own = {sent[TY_PARAM_PLAN], sent[TY_PARAM_PLACEMENT]};
    else if (task.round->placed)
        own.placement = task.ctx->seat_table->name;
    return own;
}

/* Copies a header into the tables. True if it has a fault, or other parameters than this call. */
DEVICE bool note_header(block_task task, int32_t peer, const ty_header *header, names own)
{
    bool chunked = ty_kind(task.round) == TY_KIND_COMBINE
                       ? ty_returns_chunks(task.ctx, peer, header->flags)
                       : header->flags & TY_HEADER_CHUNKED;
    buffer_offsets(task)[peer] = header->buffer_offset;
    token_counts(task)[peer] = header->tokens;
    arrivals(task)[peer] = header->arrivals;
    flags(task)[peer] = (header->flags & ~TY_HEADER_CHUNKED) | (chunked ? TY_HEADER_CHUNKED : 0);
    if (chunked)
        atomicAdd(&task.block->chunked_ranks, 1);
    if (header->flags & TY_HEADER_ROW_FLAGS)
        task.block->row_flags = true;
    else if (!chunked && header->arrivals)
        task.block->plain_batches = true;
    uint32_t differences = (uint32_t)header->fault.code;
#pragma unroll
    for (int param = 0; param < TY_PARAMS; param++)
        differences |=
            header->params[param] ^ (param == TY_PARAM_PLAN        ? own.plan
                                     : param == TY_PARAM_PLACEMENT ? own.placement
                                                                   : task.round->params[param]);
    return differences && ty_is_from_member(header);
}

/* By one warp, which has acquired the headers. */
DEVICE uint32_t read_headers(block_task task, names own)
{
    bool differs = false;
#pragma unroll 1
    for (int32_t peer = warp_lane(); peer < map(task)->ranks; peer += WARP) {
        ty_header header = {};
        if (knows_header_of(task, peer))
            ty_fill_header(&header, task.round, own.plan, task.block->own_flags,
                           task.combine->buffer_offset, &task.block->fault);
        else
            header = *ty_header_at(own_lane(task), peer);
        if (!is_fused(task))
            find_lane(task, peer, task.ctx->windows[peer]);
        differs |= note_header(task, peer, &header, own);
    }
    __syncwarp();
    return differs ? HEADERS_DIFFER : 0;
}

/* By the whole block. The second header warp returns once it has filled in the tables, and the
 * first, `with_counts`, once it may read those. The other warps return at once, unless there are
 * remote headers to fetch. `failed` says that the block's send half found the group to have failed.
 * Returns HEADERS_DIFFER, GROUP_FAILED or zero, as this thread's `findings` for check_agreement. */
DEVICE uint32_t receive_headers(block_task task, bool with_counts, bool failed)
{
    const ty_state *state = task.ctx->state;
    int32_t role = header_warp();
    if (!ty_route(task.ctx) && role < (with_counts ? 0 : 1))
        return 0;
    /* These loads are in flight together with the first acquire. */
    uint64_t round = state->rounds[task.round->lane], call = state->calls;
    names own = own_names(task);
    if (ty_route(task.ctx)) {
        warp_set all = {warp_uniform(warp()), warps()};
        failed = __syncthreads_or(!await_headers(task, all, round, true));
    } else {
        warp_set alone = {0, 1};
        failed = failed || !await_headers(task, alone, round, role == 1);
    }
    uint32_t findings = failed ? (uint32_t)GROUP_FAILED : role == 1 ? read_headers(task, own) : 0;
    if (role == 1 && warp_lane() == 0) {
        if (!is_fused(task))
            task.block->round = round;
        task.block->call = call;
        *(volatile bool *)&task.block->headers_read = true;
    }
    return findings;
}

/* Compares the headers with each other, not with this call, so all ranks find the same fault. */
COLD bool headers_disagree(block_task task)
{
    if (!await(task.ctx, round_signal(task, TY_WAIT_HEADER, task.ctx->rank, task.block->round))) {
        task.block->fault.code = TY_FAULT_ABORTED;
        return true;
    }
    ty_fault fault = ty_compare_headers(ty_header_at(own_lane(task), 0), map(task)->ranks);
    if (fault.code != TY_FAULT_NONE)
        task.block->fault = fault;
    return fault.code != TY_FAULT_NONE;
}

/* The barrier after receive_headers. If the round is not to go on, the block's fault says why. */
DEVICE bool check_agreement(block_task task, uint32_t findings)
{
    if (RARELY(__syncthreads_or((int)findings))) {
        bool failed = __syncthreads_or((int)(findings & GROUP_FAILED));
        if (threadIdx.x == 0 && failed)
            task.block->fault.code = TY_FAULT_ABORTED; /* the report has the real cause */
        if (__syncthreads_or(failed || (threadIdx.x == 0 && headers_disagree(task))))
            return false;
    }
    fence_tma(task);
    /* A kernel that starts early takes SMs, so none may while this one waits for chunks. */
    if (task.block->chunked_ranks == 0)
        launch_dependents();
    return true;
}

#endif
