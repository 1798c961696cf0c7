/* How the kernels for small batches divide a block. Their time is that of a chain of dependent
 * loads and fences, so each kind of chain has warps of its own, and they meet only where they must.
 *
 * - The first warps are workers, which move rows. Those that also send are the writers.
 * - The signaller comes next. It waits for the lane, and makes the fence before the block's flags.
 * - The header warps come last. They check the headers, and close the round.
 *
 * Anything unusual, such as a fault or a peer that sends chunks, makes the whole block fall back on
 * the general receive half, before it has stored anything. So does a grid that shrinks, and if it
 * does so before it has sent, the block that stays falls back on the general send half too. */
#ifndef TY_BACKEND_CUDA_EP_SMALL_ROUND_CUH
#define TY_BACKEND_CUDA_EP_SMALL_ROUND_CUH

#include "backend/cuda/device/mover.cuh"
#include "backend/cuda/device/round.cuh"
#include "backend/cuda/device/row_flags.cuh"

typedef struct small_roles {
    int32_t me; /* this warp */
    int32_t first_writer, signaller;
} small_roles;

/* A block's barriers, each with the warps that meet there. */
enum {
    LANE_OPEN = 1,   /* the writers and the signaller */
    ROWS_WRITTEN,    /* the same */
    SUMS_STORED,     /* the same, in a combine */
    HEADERS_CHECKED, /* all but the signaller, which may be in its fence */
    ROWS_READ,       /* the same */
    PATH_KNOWN,      /* the last warp and the signaller */
    CALL_CHECKED,    /* from here on, one for each header warp and the signaller */
};

DEVICE int32_t writers(small_roles roles)
{
    return roles.signaller - roles.first_writer;
}

/* A fused call's own header would tell its blocks nothing new, so they do not wait for it. */
DEVICE int32_t known_rank(block_task task)
{
    return task.launch->sends ? task.ctx->rank : NO_RANK;
}

/* A warp deals the ranks out among its threads. Spare threads repeat the last. */
DEVICE int32_t first_peer(block_task task)
{
    return min(warp_lane(), map(task)->ranks - 1);
}

/* By the whole block, while the previous kernel may still be running. Headers that came early may
 * have left L2 by now. */
DEVICE void prepare_small(block_task task)
{
    enum { SECTOR = 32 };
    int32_t at = (int32_t)threadIdx.x * SECTOR;
    if (blockIdx.x == 0 && at < map(task)->ranks * (int32_t)sizeof(ty_header))
        prefetch_l2(own_lane(task) + at);
    if (blockIdx.x == 0 && at < ty_rank_bin(map(task), 0) * (int32_t)sizeof(int32_t))
        prefetch_l2((uint8_t *)ty_counts_at(map(task), own_lane(task), 0) + at);
    clear_block(task);
}

/* Each warp awaits the previous kernel once it has worked out all that it can without touching
 * memory. The last warp does that here. */
DEVICE void start_timing(block_task task)
{
    await_previous_kernel();
    start_clock(task);
    if (!task.launch->receives && blockIdx.x == 0 && threadIdx.x == blockDim.x - 1)
        open_call(task)->start = task.block->started;
}

/* ---- The signaller ---- */

/* Before await_previous_kernel: the first of the `done` words that this thread takes. */
DEVICE const uint64_t *first_done(block_task task)
{
    return ty_done_at(map(task), own_lane(task), first_peer(task));
}

/* Waits until the lane's previous round is over everywhere, and fills in `peer_lanes`. False if the
 * group has failed, or the grid has shrunk, in which case the block goes on as if it had failed. */
DEVICE bool await_lane(block_task task, const uint64_t *done)
{
    uint64_t round = task.ctx->state->rounds[task.round->lane];
    bool open = !task.ctx->state->failed;
    int32_t peer = first_peer(task);
#pragma unroll 1
    do {
        uint8_t *window = task.ctx->windows[peer];
        open &=
            ty_reached(load_acquire_system(done), round - 1); /* with the fence in release_lane */
        if (peer >= warp_lane())
            find_lane(task, peer, window);
        done += WARP;
    } while ((peer += WARP) < map(task)->ranks);
    open = __all_sync(ALL, open);
    if (RARELY(!open))
        open = await_late_ranks(task, TY_WAIT_DONE, round, true);
    if (warp_lane() == 0) {
        task.block->round = round;
        task.block->group_failed = !open;
    }
    __syncwarp();
    return open;
}

/* Lets the header warps go on. `usual` is false if this rank's call rules the short path out. */
DEVICE void pass_own_call(block_task task, small_roles roles, bool usual)
{
    if (!task.launch->receives)
        return;
    if (RARELY(!usual))
        task.block->falls_back = true;
    arrive_at(CALL_CHECKED, 2);
    if (roles.signaller + 2 < warps() && task.launch->simple_receive)
        arrive_at(CALL_CHECKED + 1, 2);
}

/* After ROWS_WRITTEN: releases what the block has written, and in the header block the headers.
 * Row flags may be raised afterwards. */
DEVICE void release_small(block_task task)
{
    __syncwarp();
    /* With the acquires in row_flags.cuh, look_for_results, headers_have_come, await_headers and
     * await_late_ranks. */
    fence_system();
    if (!is_header_block(task))
        return;
    tag_headers(task);
    if (!task.launch->receives && warp_lane() == 0)
        open_call(task)->sent = clock_ns();
}

/* ---- The header warps ---- */

/* Before await_previous_kernel: the first of the headers that this thread takes. */
DEVICE const ty_header *first_header(block_task task)
{
    return ty_header_at(own_lane(task), first_peer(task));
}

/* One look at each header. */
DEVICE bool headers_have_come(block_task task, const ty_header *header, uint64_t round)
{
    bool came = true;
    int32_t peer = first_peer(task);
#pragma unroll 1
    do {
        uint64_t tag = load_acquire_system(&header->tag); /* with the fence before tag_headers */
        came &= ty_is_tagged(tag, ty_tag(round, 0)) || peer == known_rank(task);
        header += WARP;
    } while ((peer += WARP) < map(task)->ranks);
    __syncwarp(); /* each thread may now read what another has acquired */
    return __all_sync(ALL, came);
}

/* By the last warp. Fills in the tables, and returns whether these calls suit the short path. */
DEVICE bool read_usual_headers(block_task task, int kind, const ty_header *at, names own)
{
    bool unusual = false;
#pragma unroll 1
    for (int32_t peer = warp_lane(); peer < map(task)->ranks; peer += WARP, at += WARP) {
        if (peer == known_rank(task))
            continue;
        ty_header header = *at;
        unusual |= header_differs(task, &header, own) | ((header.flags & TY_HEADER_CHUNKED) != 0);
        if (kind == TY_KIND_DISPATCH) {
            token_counts(task)[peer] = header.tokens;
            arrivals(task)[peer] = header.arrivals;
            unusual |= header.arrivals && !(header.flags & TY_HEADER_ROW_FLAGS);
        } else {
            buffer_offsets(task)[peer] = header.buffer_offset;
            flags(task)[peer] = header.flags;
            unusual |= header.buffer_offset % 16 != 0;
        }
    }
    return !__any_sync(ALL, unusual);
}

/* A wait for a header starts only once the lane is open, since a peer that is still in the previous
 * round is not to blame for its header. The last warp times it. False as for await_lane.
 * `waited` says whether the warp has passed CALL_CHECKED. */
DEVICE bool acquire_small_headers(block_task task, small_roles roles, const ty_header *header,
                                  bool *waited)
{
    uint64_t round = task.ctx->state->rounds[task.round->lane];
    *waited = !headers_have_come(task, header, round);
    if (!RARELY(*waited))
        return true;
    sync_warps(CALL_CHECKED + warps() - 1 - roles.me, 2);
    return !task.block->group_failed &&
           await_late_ranks(task, TY_WAIT_HEADER, round, roles.me == warps() - 1);
}

DEVICE void await_own_call(small_roles roles, bool waited)
{
    if (!waited)
        sync_warps(CALL_CHECKED + warps() - 1 - roles.me, 2);
}

/* By the last warp. Returns after CALL_CHECKED. A kernel that starts early takes SMs, so none may
 * while this one waits for a late rank, or for chunks. */
DEVICE void check_small_headers(block_task task, int kind, small_roles roles,
                                const ty_header *header)
{
    uint64_t call = task.ctx->state->calls;
    names own = own_names(task);
    bool waited = false;
    if (RARELY(!acquire_small_headers(task, roles, header, &waited) ||
               !read_usual_headers(task, kind, header, own)))
        task.block->falls_back = true;
    if (warp_lane() == 0) {
        task.block->call = call;
        *(volatile bool *)&task.block->headers_read = true;
    }
    await_own_call(roles, waited);
    __syncwarp();
    if (task.launch->has_gpu && !*(volatile bool *)&task.block->falls_back)
        launch_dependents();
}

/* ---- All warps ---- */

DEVICE bool is_usual(block_task task)
{
    return !RARELY(task.block->falls_back || !round_ok(task));
}

/* Whether the block goes on with the short path: for a worker, and any header warp but the last. */
DEVICE bool stays_short(block_task task)
{
    sync_warps(HEADERS_CHECKED, warps() - 1);
    return is_usual(task);
}

/* The same for the last warp. */
DEVICE bool decides_short(block_task task)
{
    bool stays = stays_short(task);
    if (!stays)
        arrive_at(PATH_KNOWN, 2);
    return stays;
}

/* And for the signaller, which learns it at the short path's end. */
DEVICE bool stayed_short(block_task task)
{
    sync_warps(PATH_KNOWN, 2);
    return is_usual(task);
}

/* By a worker, once it has read all that it will, and written all that a failure must undo. A
 * combine's sums are the exception: see begin_summing. */
DEVICE void end_reading(void)
{
    arrive_at(ROWS_READ, warps() - 1);
}

/* By the last warp, before close_round. On a GPU that ranks share, the next kernel may start only
 * now. It could otherwise take the SMs of a peer's blocks that still owe this one rows. */
DEVICE void await_readers(void)
{
    sync_warps(ROWS_READ, warps() - 1);
    launch_dependents();
    arrive_at(PATH_KNOWN, 2);
}

/* By the whole block, before a general half. It gets the `set` of barriers that nothing has used.
 */
DEVICE mover fall_back(block_task task, int32_t set)
{
    fence_stages(task); /* they may have held counters, or rows that were cast or summed */
    __syncthreads();
    if (threadIdx.x == 0)
        task.block->fault.code = TY_FAULT_NONE;
    __syncthreads();
    return start_mover(task, set);
}

#endif
