/* A small combine: its send half, its receive half, or both. Its roles are called like those of
 * small_dispatch.cuh. */
#ifndef TY_BACKEND_CUDA_EP_SMALL_COMBINE_CUH
#define TY_BACKEND_CUDA_EP_SMALL_COMBINE_CUH

#include "backend/cuda/ep/combine.cuh"
#include "backend/cuda/ep/small_reduce.cuh"
#include "backend/cuda/ep/small_return.cuh"

DEVICE bool is_summing_block(block_task task)
{
    return (int32_t)blockIdx.x < task.launch->summing_blocks;
}

DEVICE bool move_results(block_task task, small_roles roles)
{
    const ty_launch *launch = task.launch;
    const ty_plan_view *plan = &task.round->plan;
    returning arrivals = plan_returning(task);
    token_tile s = token_tile_of(plan);
    warp_set summers = {roles.me * launch->summing_blocks + (int32_t)blockIdx.x,
                        roles.signaller * launch->summing_blocks};
    reduction r = {};
    if (is_summing_block(task))
        r = plan_reduction(task, summers, 0, plan->tokens);
    bool sums = r.mine.first < r.end;
    if (sums)
        prefetch_sum(task, r.mine);
    if (launch->sends)
        prefetch_results(task, &arrivals);
    await_previous_kernel();

    bool copies = launch->sends && launch->simple_send;
    if (RARELY(launch->sends && !copies))
        return_with_mover(task, roles, arrivals);
    record of = {};
    plan_totals totals = load_plan_totals(task);
    uint32_t seen = 0;
    if (copies)
        of = load_tile_record(task, &arrivals, s, arrivals.first);
    if (sums)
        start_reduction(task, &r);
    if (sums && !task.combine->buffer)
        seen = look_for_results(task, r.mine.first);
    count_arrivals(task, &arrivals, totals);
    if (copies)
        return_small(task, roles, arrivals, true, s, of);
    if (!launch->simple_receive)
        return launch->receives;
    small_sum e;
    e.loaded = false;
    if (sums && !task.combine->buffer && totals.name != 0)
        start_small_sum(task, &e, &r, seen);
    if (!stays_short(task))
        return true;
    if (sums)
        finish_small_sums(task, &e, r);
    if (!sums)
        end_reading();
    if (is_summing_block(task))
        arrive_at(SUMS_STORED, writers(roles) + 1);
    return false;
}

/* The signaller is also the warp that keeps the statistics. */
DEVICE bool signal_results(block_task task, small_roles roles)
{
    returning arrivals = plan_returning(task);
    const uint64_t *done = first_done(task);
    await_previous_kernel();

    if (is_summing_block(task))
        begin_summing(task);
    if (task.launch->sends)
        signal_arrivals(task, roles, arrivals, done);
    else
        pass_own_call(task, roles, await_lane(task, done));
    if (!task.launch->simple_receive)
        return task.launch->receives;
    bool stayed = stayed_short(task);
    if (stayed && is_stats_warp())
        record_call(task, TY_KIND_COMBINE, task.block->row_failed);
    if (stayed && is_summing_block(task))
        sync_warps(SUMS_STORED, writers(roles) + 1);
    if (is_summing_block(task))
        end_summing(task);
    return !stayed;
}

DEVICE bool check_results(block_task task, small_roles roles)
{
    const ty_header *header = first_header(task);
    start_timing(task);

    if (task.launch->receives)
        check_small_headers(task, TY_KIND_COMBINE, roles, header);
    if (!task.launch->simple_receive)
        return task.launch->receives;
    if (!decides_short(task))
        return true;
    if (task.combine->buffer && blockIdx.x == 0 && warp_lane() == 0)
        note_buffer_read(task);
    await_readers();
    if (RARELY(close_round(task, TY_KIND_COMBINE, task.block->row_failed, task.combine->buffer)))
        mark_combine_failed(task);
    return false;
}

/* For other homes' large batches, and for a grid that has shrunk before it could send. */
COLD void send_results_generally(block_task task)
{
    mover m = fall_back(task, 0);
    combine_send(task, &m);
    if (threadIdx.x == 0)
        task.block->link_rows = 0; /* it has counted them */
}

DEVICE void small_combine(block_task task)
{
    small_roles roles = {warp_uniform(warp()), 0, warps() - 2};
    prefetch_arrivals(task);
    prepare_small(task);
    bool general = roles.me < roles.signaller    ? move_results(task, roles)
                   : roles.me == roles.signaller ? signal_results(task, roles)
                                                 : check_results(task, roles);
    if (!task.launch->receives) {
        __syncthreads();
        general = task.block->falls_back || has_shrunk(task);
        if (threadIdx.x == 0 && !general)
            count_link_rows(task, TY_KIND_COMBINE, task.block->link_rows);
    }
    if (!RARELY(general) || !stays_in_grid(&task))
        return;
    bool sends =
        !task.launch->receives || (task.block->shrunk_at == TY_WAIT_DONE && task.launch->sends);
    bool failed = task.block->group_failed && !task.alone;
    if (sends)
        send_results_generally(task);
    if (task.launch->receives) {
        mover m = fall_back(task, 1);
        m.evict_loads = true;
        receive_results(task, &m, failed);
    }
}

#endif
