/* Return, while the caller's kernel is still writing the rows: each leaves once its counter is up.
 *
 * A plan lists rows by arrival, and they are finished in an order of the caller's. So each thread
 * of a warp watches one row, and the warp sends whichever are ready. */
#ifndef TY_BACKEND_CUDA_EP_COUNTERS_CUH
#define TY_BACKEND_CUDA_EP_COUNTERS_CUH

#include "backend/cuda/ep/entries.cuh"
#include "backend/cuda/ep/return.cuh"

#define COUNTER_PAUSE_NS 200
#define PASS_ROWS 24 /* that a warp expects in a pass: a little under what it can watch */

/* The row that a thread watches. */
typedef struct watched {
    int32_t arrival; /* -1 for none */
    int32_t slot;
    const uint32_t *counter; /* NULL for a dropped row */
} watched;

/* By a whole warp. The threads whose rows it has acquired, with the caller's release. */
DEVICE uint32_t look_at_counters(const ty_combine_job *job, watched row)
{
    return __ballot_sync(
        ALL, row.arrival >= 0 &&
                 (!row.counter || load_acquire_device(row.counter) >= job->counters.target));
}

/* The same once there are some, or none if the group has failed. */
COLD uint32_t await_counters(block_task task, watched row)
{
    const ty_rank_context *ctx = task.ctx;
    ty_awaited signal =
        ty_awaited_of(TY_KIND_COMBINE, TY_WAIT_COUNTER, ctx->rank, task.block->round, NULL, 0);
    for (uint64_t since = clock_ns(), checked = since;;) {
        if (uint32_t ready = look_at_counters(task.combine, row))
            return ready;
        pause_ns(COUNTER_PAUSE_NS);
        uint64_t now = clock_ns();
        bool gives_up = false;
        if (warp_lane() == 0 && (now - checked) >> CHECK_PERIOD_SHIFT) {
            checked = now;
            track_stall(ctx, signal, since, 0);
            gives_up = aborted_or_timed_out(ctx, signal, since, 0);
        }
        if (__any_sync(ALL, gives_up))
            return 0;
    }
}

/* Sends at least one of the watched rows. False if the group has failed. */
DEVICE bool return_ready_rows(block_task task, mover *m, watched *row)
{
    ty_chunk batch = ty_whole_batch(task.block->round, 0);
    subwarp alone = subwarp_of(task, false);
    span whole = {0, task.round->row.bytes};
    uint32_t ready = await_counters(task, *row);
    __syncwarp(); /* each thread may now read what another has acquired */
    fence_tma(task);
    for (uint32_t left = ready; left; left &= left - 1) {
        record of =
            load_record(task, alone, __shfl_sync(ALL, row->arrival, lowest_bit(left)), true);
        of.stays = warp_lane() != __shfl_sync(ALL, row->slot, lowest_bit(left));
        if (!return_arrivals(task, m, alone, source_of(task, of.arrival), of, &batch, whole))
            return false;
    }
    row->arrival = ready >> warp_lane() & 1 ? -1 : row->arrival;
    return ready != 0;
}

/* A warp with more rows than threads takes them in passes, the first rows of the array first. */
typedef struct passes {
    int32_t count, rows;
} passes;

DEVICE passes passes_of(block_task task, warp_set workers)
{
    const ty_plan_view *plan = &task.round->plan;
    int32_t count = plan->head->slots / (PASS_ROWS * workers.size) + 1;
    int32_t last_home = (map(task)->ranks - 1) * map(task)->local_experts;
    passes result = {count, plan->bases[last_home + max(plan->local_experts, 1) - 1] / count + 1};
    return result;
}

/* By the whole grid, in place of return_batch. Each turn watches one more row, sends some, or finds
 * more. */
DEVICE bool return_as_counted(block_task task, mover *m)
{
    const ty_combine_job *job = task.combine;
    warp_set workers = whole_grid(task);
    passes all = passes_of(task, workers);
    token_tile s = token_tile_of(&job->round.plan);
    subwarp slots = {1, WARP, 0, s.slot};
    int32_t arrivals = firsts(task)[map(task)->ranks], next = workers.member, pass = 0;
    watched row = {-1, 0, NULL};
    record found = {};
    for (uint32_t wanted = 0;;) {
        uint32_t idle = __ballot_sync(ALL, row.arrival < 0);
        if (wanted && idle) {
            int32_t from = lowest_bit(wanted), number = __shfl_sync(ALL, found.row, from);
            watched taken = {__shfl_sync(ALL, found.arrival, from), __shfl_sync(ALL, s.slot, from),
                             number < 0 ? NULL : ty_counter_of(job, number)};
            row = warp_lane() == lowest_bit(idle) ? taken : row;
            wanted &= wanted - 1;
        } else if (!wanted && pass < all.count) {
            int32_t arrival = next + s.token * workers.size;
            found = load_record(task, slots, arrival, s.token < s.tokens && arrival < arrivals);
            wanted =
                __ballot_sync(ALL, found.row != TY_ROW_ELSEWHERE &&
                                       min(max(found.row, 0) / all.rows, all.count - 1) == pass);
            next += s.tokens * workers.size;
            pass += next >= arrivals;
            next = next < arrivals ? next : workers.member;
        } else if (idle == ALL || !return_ready_rows(task, m, &row)) {
            wait_for_stores(m);
            return idle == ALL;
        }
    }
}

#endif
