/* The exchange of headers, which are steps 3 and 4 of a round in docs/design.md. */
#ifndef TY_BACKEND_CUDA_DEVICE_HEADERS_CUH
#define TY_BACKEND_CUDA_DEVICE_HEADERS_CUH

#include <stddef.h>

#include "backend/cuda/device/commands.cuh"
#include "backend/cuda/device/wait_stats.cuh"

#define HEADER_WORD(field) ((int32_t)(offsetof(ty_header, field) / sizeof(uint32_t)))
static_assert(sizeof(ty_header) == WARP * sizeof(uint32_t), "a warp reads a header in one load");

/* A header goes to each neighbour. One more, on the control block, stands for those of all remote
 * ranks. */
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
    return ty_is_remote(ctx, peer) ? NULL : ty_header_at(lanes(task)[peer], ctx->rank);
}

/* One warp writes the headers early, all but their tags and `arrivals`. */
DEVICE void write_headers(block_task task, uint32_t header_flags, uint64_t buffer_offset)
{
    if (blockIdx.x != gridDim.x - 1 || warp() != warps() - 1)
        return;
    for (int32_t peer = lane_id(); peer < headers(task); peer += WARP) {
        ty_header *header = header_for(task, peer);
        if (header)
            ty_fill_header(header, task.round, task.block->plan_name, header_flags, buffer_offset,
                           &task.block->fault);
    }
}

/* By one warp of a send half's last block: all that the half wrote goes out with this. */
DEVICE void release_headers(block_task task)
{
    if (ty_route(task.ctx) &&
        !submit_command(task, ty_command_of(TY_COMMAND_HEADER, task.round->lane)))
        return;
    fence_system(); /* with the acquire in read_header */
    for (int32_t peer = lane_id(); peer < map(task)->ranks; peer += WARP)
        if (!ty_is_remote(task.ctx, peer))
            store_relaxed_system(&header_for(task, peer)->tag, ty_tag(task.block->round, 0));
}

enum { HEADERS_DIFFER = 1, GROUP_FAILED = 2 };

/* One warp awaits one rank's header, then copies it and the counts that came with it into the
 * tables. */
DEVICE uint32_t read_header(block_task task, int32_t peer, bool with_counts, bool *timed)
{
    const ty_rank_context *ctx = task.ctx;
    const ty_header *header = ty_header_at(own_lane(task), peer);
    uint64_t round = ctx->state->rounds[task.round->lane];
    uint8_t *window = ctx->windows[peer];
    uint32_t failed = ctx->state->failed;
    uint64_t call = ctx->state->calls;
    uint32_t ours = ((const uint32_t *)ty_header_at(own_lane(task), ctx->rank))[lane_id()];
    uint64_t seen = load_acquire_system(&header->tag); /* with the fence in release_headers */

    ty_awaited signal = late_signal(task, TY_WAIT_HEADER, peer, round);
    if (__any_sync(ALL, failed || !ty_satisfies(seen, signal))) {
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
            task.block->round = round;
            task.block->call = call;
        }
    } else if (lane_id() / 2 == HEADER_WORD(buffer_offset) / 2) {
        ((uint32_t *)&buffer_offsets(task)[peer])[lane_id() % 2] = word;
    } else if (lane_id() == HEADER_WORD(tokens)) {
        batches(task)[peer] = (int32_t)word;
    } else if (lane_id() == HEADER_WORD(arrivals)) {
        arrivals(task)[peer] = (int32_t)word;
    } else if (lane_id() == HEADER_WORD(flags)) {
        bool chunked = ty_kind(task.round) == TY_KIND_COMBINE ? ty_returns_chunks(ctx, peer, word)
                                                              : word & TY_HEADER_CHUNKED;
        flags(task)[peer] = (word & ~TY_HEADER_CHUNKED) | (chunked ? TY_HEADER_CHUNKED : 0);
        if (chunked)
            atomicAdd(&task.block->chunked_ranks, 1);
    }
    bool is_param = (uint32_t)(lane_id() - HEADER_WORD(params)) < TY_PARAMS;
    bool differs =
        is_param ? word != ours : lane_id() == HEADER_WORD(fault) && word != TY_FAULT_NONE;
    return differs && seen != TY_TAG_GONE ? HEADERS_DIFFER : 0;
}

COLD void compare_headers(block_task task)
{
    task.block->fault = ty_compare_headers(ty_header_at(own_lane(task), 0), map(task)->ranks);
}

/* Awaits every rank's header. If the round is not to go on, the block's fault says why. */
DEVICE bool open_receive(block_task task, bool with_counts)
{
    uint32_t findings = 0;
    bool timed = false;
    /* Blocks start at different ranks, and so fetch different remote headers at once. */
    int32_t ranks = map(task)->ranks, start = (int32_t)blockIdx.x * warps();
    for (int32_t sweep = 0; sweep < sweeps(task); sweep++)
        for (int32_t i = warp_uniform(warp()); i < ranks; i += warps()) {
            int32_t peer = sweep ? (start + i) % ranks : i;
            if (in_sweep(task, sweep, peer))
                findings |= read_header(task, peer, with_counts, &timed);
        }
    if (__syncthreads_or((int)findings)) {
        bool failed = __syncthreads_or((int)(findings & GROUP_FAILED));
        if (threadIdx.x == 0 && failed)
            task.block->fault.code = TY_FAULT_ABORTED; /* the report has the real cause */
        else if (threadIdx.x == 0)
            compare_headers(task);
        __syncthreads();
        return false;
    }
    fence_engine(task);
    /* A kernel that starts early takes SMs, which a rank must not hold while it waits for others.
     */
    if (task.block->chunked_ranks == 0)
        admit_next_kernel();
    return true;
}

#endif
