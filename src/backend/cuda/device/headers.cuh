/* The exchange of headers, which are steps 3 and 4 of a round in docs/design.md. */
#ifndef TY_BACKEND_CUDA_DEVICE_HEADERS_CUH
#define TY_BACKEND_CUDA_DEVICE_HEADERS_CUH

#include "backend/cuda/device/commands.cuh"
#include "backend/cuda/device/late_ranks.cuh"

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
        return ty_remote_header_at(&map(task)->remote, ctx->control, task.round->lane,
                                   task.block->round);
    return ty_is_remote(ctx, peer) ? NULL : ty_header_at(peer_lanes(task)[peer], ctx->rank);
}

/* One warp writes the headers, all but their tags and `arrivals`, for a later release_headers. */
DEVICE void fill_headers(block_task task, uint32_t plan_name, uint32_t header_flags,
                         uint64_t buffer_offset, const ty_fault *fault)
{
#pragma unroll 1
    for (int32_t peer = warp_lane(); peer < headers(task); peer += WARP) {
        ty_header *header = header_for(task, peer);
        if (header)
            ty_fill_header(header, task.round, plan_name, header_flags, buffer_offset, fault);
    }
}

/* The same by the whole grid, after open_send. */
DEVICE void write_headers(block_task task, uint32_t header_flags, uint64_t buffer_offset)
{
    if (is_header_block(task) && warp() == warps() - 1)
        fill_headers(task, task.block->plan_name, header_flags, buffer_offset, &task.block->fault);
}

/* By one warp, after a fence_system. */
DEVICE void tag_headers(block_task task)
{
#pragma unroll 1
    for (int32_t peer = warp_lane(); peer < map(task)->ranks; peer += WARP)
        if (!ty_is_remote(task.ctx, peer))
            store_relaxed_system(&header_for(task, peer)->tag, ty_tag(task.block->round, 0));
}

/* By one warp. All that it has written or acquired goes out with the headers. */
DEVICE void release_headers(block_task task)
{
    if (ty_route(task.ctx) &&
        !submit_command(task, ty_command_of(TY_COMMAND_HEADER, task.round->lane)))
        return;
    fence_system(); /* with the acquires in await_headers */
    tag_headers(task);
}

enum { HEADERS_DIFFER = 1, GROUP_FAILED = 2 };

/* The header warps are a block's last two. The first reads the counts that came with the headers,
 * and the second the headers themselves. */
#define HEADER_WARPS 2

DEVICE int32_t header_warp(void)
{
    return warp_uniform(warp()) - (warps() - HEADER_WARPS);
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
 * the fence before tag_headers. False if the group has failed. */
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
            bool came = i >= ranks || !in_pass(task, pass, peer) ||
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

#define NO_RANK (-1)

/* By one warp: copies the counts of every rank but `skipped` into `bases`. */
DEVICE void read_counts(block_task task, int32_t skipped)
{
    enum { DEPTH = 8 };
    const int32_t *sent = ty_counts_at(map(task), own_lane(task), 0);
    int32_t all = ty_rank_bin(map(task), 0), each = map(task)->local_experts;
#pragma unroll 1
    for (int32_t first = warp_lane(); first < all; first += DEPTH * WARP) {
        int32_t held[DEPTH];
#pragma unroll
        for (int i = 0; i < DEPTH; i++) {
            int32_t at = first + i * WARP;
            bool wanted = at < all && (uint32_t)(at - skipped * each) >= (uint32_t)each;
            held[i] = wanted ? sent[at] : 0;
        }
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
    const ty_round *round = task.round;
    const uint32_t *sent = ty_header_at(own_lane(task), task.ctx->rank)->params;
    if (!is_fused(task))
        return {sent[TY_PARAM_PLAN], sent[TY_PARAM_PLACEMENT]};
    return {round->reuses_plan ? round->plan.head->name : 0,
            round->placed ? task.ctx->seat_table->name : round->params[TY_PARAM_PLACEMENT]};
}

/* Whether a header has a fault, or other parameters than this call. */
DEVICE bool header_differs(block_task task, const ty_header *header, names own)
{
    uint32_t differences = (uint32_t)header->fault.code;
#pragma unroll
    for (int param = 0; param < TY_PARAMS; param++)
        differences |=
            header->params[param] ^ (param == TY_PARAM_PLAN        ? own.plan
                                     : param == TY_PARAM_PLACEMENT ? own.placement
                                                                   : task.round->params[param]);
    return differences && ty_is_from_member(header);
}

/* Copies a header into the tables, and returns whether it differs. */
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
    return header_differs(task, header, own);
}

/* By one warp, which has acquired the headers. */
DEVICE uint32_t read_headers(block_task task, names own)
{
    bool differs = false;
#pragma unroll 1
    for (int32_t peer = warp_lane(); peer < map(task)->ranks; peer += WARP) {
        ty_header header = *ty_header_at(own_lane(task), peer);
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
        task.block->round = round;
        task.block->call = call;
    }
    return findings;
}

/* Compares the headers with each other, not with this call, so all ranks find the same fault. */
COLD bool headers_disagree(block_task task)
{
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
    /* A kernel that starts early takes SMs, so none may while this one waits for rows. */
    if (task.block->chunked_ranks == 0 && !task.block->row_flags)
        launch_dependents();
    return true;
}

#endif
