/* The send half of a small combine. Arrivals are dealt out to blocks, each of which raises the row
 * flags of its own. They go to the last blocks first, since reduce starts with the first. */
#ifndef TY_BACKEND_CUDA_EP_SMALL_RETURN_CUH
#define TY_BACKEND_CUDA_EP_SMALL_RETURN_CUH

#include "backend/cuda/ep/entries.cuh"
#include "backend/cuda/ep/return.cuh"
#include "backend/cuda/ep/small_round.cuh"

/* A block's arrivals are every `stride`-th from `first` on. */
typedef struct returning {
    int32_t first, stride;
    int32_t end;            /* zero if the block returns nothing */
    int32_t own, own_count; /* those that stay on this rank, and need nothing */
} returning;

/* `end` is only the bound that the host knows, up to which the plan's records can be read. */
DEVICE returning plan_returning(block_task task)
{
    int32_t stride = ty_row_senders((int32_t)gridDim.x), first = stride - 1 - (int32_t)blockIdx.x;
    bool returns = first >= 0 && ty_pushes(task.combine);
    returning r = {max(first, 0), stride, returns ? task.combine->most_arrivals : 0, 0, 0};
    return r;
}

/* By the workers, before await_previous_kernel. Which rows the block returns is not known yet, but
 * the grid's blocks together can ask L2 for the first ones. */
DEVICE void prefetch_results(block_task task, const returning *r)
{
    uint32_t at = threadIdx.x * 32, bytes = task.round->row.bytes;
    int32_t likely = min(r->end, 2 * task.round->plan.tokens * task.round->plan.top_k);
#pragma unroll
    for (int i = 0; i < 2; i++)
        if (r->first + i * r->stride < likely && at < bytes)
            prefetch_l2(task.combine->rows + (uint64_t)(r->first + i * r->stride) * bytes + at);
}

/* What the plan says of all arrivals. Its loads can be in flight during a wait. */
typedef struct plan_totals {
    uint32_t name;
    int32_t most_tokens, own, own_end, all;
} plan_totals;

DEVICE plan_totals load_plan_totals(block_task task)
{
    const ty_plan_view *plan = &task.round->plan;
    plan_totals totals = {plan->head->name, plan->head->most_tokens, plan->firsts[task.ctx->rank],
                          plan->firsts[task.ctx->rank + 1], plan->firsts[map(task)->ranks]};
    return totals;
}

/* The plan is not checked yet, but one with a nonzero `name` is complete. */
DEVICE void count_arrivals(block_task task, returning *r, plan_totals totals)
{
    bool counts = totals.name != 0 && ty_is_small(task.round, totals.most_tokens);
    r->end = min(r->end, counts ? totals.all : 0);
    r->own = totals.own;
    r->own_count = skips_home(task, task.ctx->rank) ? totals.own_end - totals.own : 0;
}

DEVICE bool is_returned(const returning *r, int32_t arrival)
{
    return arrival < r->end && (uint32_t)(arrival - r->own) >= (uint32_t)r->own_count;
}

/* ---- With `simple_send`, each worker copies the same columns of all the block's rows ---- */

#define RETURN_ROWS 8    /* that it has in flight */
#define RETURN_VECTORS 2 /* of each */
#define RETURN_BYTES (RETURN_VECTORS * VECTOR_BYTES)

/* This thread's slot, in the tile of the block's arrivals that starts with arrival `first`. */
DEVICE record load_tile_record(block_task task, const returning *r, token_tile s, int32_t first)
{
    subwarp b = {1, WARP, 0, s.slot};
    int32_t arrival = first + s.token * r->stride;
    return load_record(task, b, arrival, s.token < s.tokens && arrival < r->end);
}

/* The threads of a tile that have a row to send. */
DEVICE uint32_t rows_to_return(block_task task, const returning *r, token_tile s, record of)
{
    uint32_t rows = __ballot_sync(ALL, of.row >= 0 && is_returned(r, of.arrival));
    if (!task.combine->one_per_rank)
        return rows;
    uint32_t from_here = rows >> warp_lane() & ALL >> (WARP - task.round->plan.top_k + s.slot);
    return __ballot_sync(ALL, from_here == 1);
}

typedef struct held_rows {
    uint4 vectors[RETURN_ROWS][RETURN_VECTORS];
} held_rows;

/* The columns from byte `at` on, of the first RETURN_ROWS threads in `rows`. */
DEVICE void load_results(block_task task, held_rows *held, uint32_t rows, record of, uint32_t at)
{
    uint32_t bytes = task.round->row.bytes;
#pragma unroll
    for (int i = 0; i < RETURN_ROWS; i++, rows &= rows - 1) {
        if (!rows)
            break;
        uint32_t row = (uint32_t)__shfl_sync(ALL, of.row, lowest_bit(rows));
        const uint4 *from = (const uint4 *)(task.combine->rows + at + (uint64_t)row * bytes);
#pragma unroll
        for (int v = 0; v < RETURN_VECTORS; v++)
            if (at + v * VECTOR_BYTES < bytes)
                held->vectors[i][v] = __ldcs(from + v * WARP);
    }
}

/* Stores those at each thread's `to`. Returns the threads whose rows are left. */
DEVICE uint32_t store_results(block_task task, const held_rows *held, uint32_t rows, uint8_t *to,
                              uint32_t at)
{
#pragma unroll
    for (int i = 0; i < RETURN_ROWS; i++, rows &= rows - 1) {
        if (!rows)
            break;
        uint4 *slot = (uint4 *)(pointer_of(lowest_bit(rows), to) + at);
#pragma unroll
        for (int v = 0; v < RETURN_VECTORS; v++)
            if (at + v * VECTOR_BYTES < task.round->row.bytes)
                store_global(slot + v * WARP, held->vectors[i][v]);
    }
    return rows;
}

/* `of` is the first tile's record. The first rows are loaded before the lane is open. */
DEVICE void copy_results(block_task task, small_roles roles, const returning *r, token_tile s,
                         record of)
{
    uint32_t column = (uint32_t)roles.me * RETURN_BYTES, lane_at = (uint32_t)warp_lane() * 16;
    uint32_t rows = rows_to_return(task, r, s, of), left = rows, base = column;
    int32_t first = r->first, home = 0;
    uint8_t *to = NULL;
    record next = {};
    held_rows held;
#pragma unroll 1
    for (bool open = false, fresh = true;;) {
        load_results(task, &held, left, of, base + lane_at);
        if (!open) {
            sync_warps(LANE_OPEN, writers(roles) + 1);
            if (!task.block->writes_rows)
                return;
            open = true;
        }
        if (fresh) {
            home = source_of(task, of.arrival);
            to = ty_return_slot(task.round, peer_lanes(task), home,
                                of.token * task.round->plan.top_k + s.slot);
            first += s.tokens * r->stride;
            if (first < r->end)
                next = load_tile_record(task, r, s, first);
        }
        left = store_results(task, &held, left, to, base + lane_at);
        if (fresh && column == 0)
            add_link_rows(task,
                          (uint32_t)__popc(rows & __ballot_sync(ALL, home != task.ctx->rank)));
        fresh = false;
        if (left)
            continue;
        base += (uint32_t)writers(roles) * RETURN_BYTES;
        if (base >= task.round->row.bytes) {
            if (first >= r->end)
                return;
            of = next;
            rows = rows_to_return(task, r, s, of);
            base = column;
            fresh = true;
        }
        left = rows;
    }
}

/* ---- Either way ---- */

/* Rows that are summed or misaligned, or that have side values. */
COLD void return_each_arrival(block_task task, small_roles roles, returning arrivals)
{
    const returning *r = &arrivals;
    warp_set workers = {roles.me, writers(roles)};
    int32_t count = ty_div_small(r->end - r->first + r->stride - 1, r->stride);
    share mine = share_of(workers, count, task.round->row.bytes, VECTOR_BYTES);
    mover m = start_mover(task);
    m.evict_loads = true; /* each result is read once */
    fence_tma(task);
    for (int32_t i = mine.first; i < count; i += mine.stride)
        if (is_returned(r, r->first + i * r->stride))
            return_arrival(task, &m, r->first + i * r->stride, mine.part);
    report_link_rows(task, &m);
    wait_for_stores(&m);
    fence_tma(task);
}

/* By a worker, after count_arrivals. If it `copies`, `of` is its record in the first tile. */
DEVICE void return_small(block_task task, small_roles roles, returning r, bool copies, token_tile s,
                         record of)
{
    bool has_arrivals = r.first < r.end;
    bool has_first_rows = is_header_block(task) && task.combine->buffer;
    if (copies && has_arrivals && (uint32_t)roles.me * RETURN_BYTES < task.round->row.bytes) {
        copy_results(task, roles, &r, s, of);
    } else if (has_first_rows || (!copies && has_arrivals)) {
        sync_warps(LANE_OPEN, writers(roles) + 1);
        if (!copies && has_arrivals && task.block->writes_rows)
            return_each_arrival(task, roles, r);
        if (has_first_rows && !task.block->group_failed)
            send_first_rows(task, writers(roles) * WARP);
    } else {
        arrive_at(LANE_OPEN, writers(roles) + 1);
    }
    arrive_at(ROWS_WRITTEN, writers(roles) + 1);
}

/* Without `simple_send`. It goes before all other loads, which would be spilled around its call. */
DEVICE void return_with_mover(block_task task, small_roles roles, returning r)
{
    count_arrivals(task, &r, load_plan_totals(task));
    return_small(task, roles, r, false, {}, {});
}

/* By the signaller. `token` is that of this thread's first arrival. */
DEVICE void flag_arrivals(block_task task, const returning *r, int32_t home, int32_t token)
{
#pragma unroll 1
    for (int32_t arrival = r->first + warp_lane() * r->stride;;) {
        if (is_returned(r, arrival))
            raise_row_flag(task, home, token);
        arrival += WARP * r->stride;
        if (!RARELY(arrival < r->end))
            return;
        home = source_of(task, arrival);
        token = task.round->plan.arrival_tokens[arrival];
    }
}

/* By the signaller. A split call whose other homes have large batches is left to
 * combine_send. */
DEVICE void signal_arrivals(block_task task, small_roles roles, returning r, const uint64_t *done)
{
    const ty_combine_job *job = task.combine;
    const ty_plan_view *plan = &job->round.plan;
    int32_t ranks = map(task)->ranks, arrival = r.first + warp_lane() * r.stride;
    int32_t token = arrival < r.end ? plan->arrival_tokens[arrival] : 0;
    int32_t first = plan->firsts[min(warp_lane(), ranks)];
    plan_totals totals = load_plan_totals(task);
    ty_plan_head head = *plan->head;
    uint64_t oldest = task.ctx->state->oldest_plan[TY_KIND_COMBINE];
    bool group_ok = await_lane(task, done);
    ty_precheck checked = ty_precheck_plan(task.round, head, oldest);
#pragma unroll 1
    for (int32_t home = warp_lane(); home <= ranks; home += WARP)
        firsts(task)[home] = home < WARP ? first : plan->firsts[home];

    uint32_t header_flags = ty_combine_flags(job, checked.most_tokens);
    bool usual = checked.fault.code == TY_FAULT_NONE && !(header_flags & TY_HEADER_CHUNKED);
    bool has_batch = usual && ty_pushes(job);
    /* Blocks may differ in `group_ok`, but all or none must count themselves in close_send. */
    bool is_large = has_batch && !ty_is_small(task.round, checked.most_tokens);
    bool writes_rows = group_ok && has_batch && !is_large;
    header_flags |= writes_rows ? TY_HEADER_ROW_FLAGS : 0;
    if (warp_lane() == 0) {
        task.block->writes_rows = writes_rows;
        task.block->plan_name = checked.plan_name;
        task.block->most_tokens = checked.most_tokens;
        flags(task)[task.ctx->rank] = header_flags;
    }
    arrive_at(LANE_OPEN, writers(roles) + 1);
    pass_own_call(task, roles, group_ok && usual);
    if (!task.launch->receives)
        launch_dependents();

    bool sends_headers = is_header_block(task) && group_ok && !is_large;
    if (RARELY(is_large))
        task.block->falls_back = true;
    if (sends_headers)
        fill_headers(task, checked.plan_name, header_flags, job->buffer_offset, &checked.fault);
    __syncwarp();
    count_arrivals(task, &r, totals);
    int32_t home = source_of(task, arrival);
    sync_warps(ROWS_WRITTEN, writers(roles) + 1);
    bool has_flags = writes_rows && r.first < r.end;
    if (sends_headers || has_flags)
        release_small(task);
    if (has_flags)
        flag_arrivals(task, &r, home, token);
}

#endif
