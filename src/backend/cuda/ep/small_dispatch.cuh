/* A small dispatch: its send half, its receive half, or both. */
#ifndef TY_BACKEND_CUDA_EP_SMALL_DISPATCH_CUH
#define TY_BACKEND_CUDA_EP_SMALL_DISPATCH_CUH

#include "backend/cuda/ep/dispatch.cuh"
#include "backend/cuda/ep/small_arrivals.cuh"
#include "backend/cuda/ep/small_gather.cuh"
#include "backend/cuda/ep/small_publish.cuh"

/* The roles follow, each from prepare_small on. They return whether the block has to
 * go on with the general receive half. */

DEVICE bool move_tokens(block_task task, small_roles roles, run own)
{
    const ty_launch *launch = task.launch;
    bool writes = launch->sends && roles.me >= roles.first_writer;
    share mine = {own.end, 1, {0, 0}};
    if (writes && own.first < own.end) {
        mine = share_of_run(task, roles, own);
        prefetch_tokens(task, mine, own.end);
    }
    piece_list list = piece_list_of(task, roles, own);
    piece_id first = first_listed_piece(task, roles, &list);
    if (launch->simple_receive && first.entry.index >= 0)
        prefetch_piece(task, first.entry);
    await_previous_kernel();

    if (writes)
        publish_run(task, roles, own, mine);
    if (!launch->simple_receive)
        return launch->receives;
    pull p;
    p.started = false;
    p.id = first;
    pull_ahead(task, &p, &list, own, first);
    if (!stays_short(task))
        return true;
    gather_pieces(task, &p, list);
    if (RARELY(has_padding(task.dispatch))) {
        pad_experts(task, list.workers);
        end_reading();
    }
    return false;
}

DEVICE bool signal_tokens(block_task task, small_roles roles, run own)
{
    token_tile s = token_tile_of(&task.round->plan);
    const uint64_t *done = first_done(task);
    await_previous_kernel();

    if (task.launch->sends)
        signal_run(task, roles, own, s, done);
    else
        pass_own_call(task, roles, await_lane(task, done));
    return task.launch->simple_receive ? !stayed_short(task) : task.launch->receives;
}

/* The warp that reads the counts also keeps the statistics. */
DEVICE bool count_tokens(block_task task, small_roles roles)
{
    const ty_header *header = first_header(task);
    await_previous_kernel();

    if (!task.launch->simple_receive)
        return task.launch->receives;
    lay_out_small_experts(task, roles, header);
    if (!stays_short(task))
        return true;
    write_counts_and_tail(task, 0);
    sync_warps(ROWS_READ, warps() - 1);
    if (is_stats_warp())
        record_call(task, TY_KIND_DISPATCH, task.block->row_failed);
    return false;
}

DEVICE bool check_tokens(block_task task, small_roles roles)
{
    const ty_header *header = first_header(task);
    start_timing(task);

    if (task.launch->receives)
        check_small_headers(task, TY_KIND_DISPATCH, roles, header);
    if (!task.launch->simple_receive)
        return task.launch->receives;
    lay_out_small_sources(task);
    if (!decides_short(task))
        return true;
    write_counts_and_tail(task, 1);
    await_readers();
    if (RARELY(close_round(task, TY_KIND_DISPATCH, task.block->row_failed, false)))
        mark_dispatch_failed(task);
    return false;
}

/* For a grid that has shrunk before it could send. */
COLD void send_tokens_alone(block_task task)
{
    mover m = fall_back(task, 0);
    dispatch_send(task, &m);
}

DEVICE void small_dispatch(block_task task)
{
    int32_t workers = warps() - TY_SMALL_DISPATCH_ROLES;
    small_roles roles = {warp_uniform(warp()), workers / 2, workers};
    run own = run_of_block(task);
    /* Before any branch. Where the first use of `map` lies in one, nvcc fetches the map's fields
     * from global memory instead of the constant cache, at a trip to L2 for each. */
    clear_small_counters(task);
    if (task.launch->sends)
        prefetch_routing(task);
    prepare_small(task);
    bool general = roles.me < roles.signaller    ? move_tokens(task, roles, own)
                   : roles.me == roles.signaller ? signal_tokens(task, roles, own)
                   : roles.me < warps() - 1      ? count_tokens(task, roles)
                                                 : check_tokens(task, roles);
    if (!task.launch->receives) {
        __syncthreads();
        general = has_shrunk(task);
    }
    if (!RARELY(general) || !stays_in_grid(&task))
        return;
    bool sends = task.block->shrunk_at == TY_WAIT_DONE && task.launch->sends;
    bool failed = task.block->group_failed && !task.alone;
    if (sends)
        send_tokens_alone(task);
    if (task.launch->receives) {
        mover m = fall_back(task, 1);
        receive_tokens(task, &m, failed);
    }
}

#endif
