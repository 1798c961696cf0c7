/* Opening and closing a transfer's round, and choosing the step. */
#include "backend/cpu/transfer/transfer.h"

#include "backend/cpu/common/progress.h"
#include "backend/cpu/transfer/steps.h"

static void check_map(const ty_cpu_lane *lane, const ty_transfer *transfer, ty_header *header)
{
    const ty_replicas_job *job = &transfer->replicas;
    for (int32_t spare = 0; spare < job->spares * lane->ranks && !header->fault.code; spare++) {
        header->params[TY_PARAM_MAP] += ty_spare_checksum(spare, job->map[spare]);
        header->fault = ty_check_spare(transfer, lane->ctx, spare);
    }
}

static void open_round(const ty_cpu_lane *lane, const ty_transfer_job *job)
{
    if (!ty_cpu_await_lane(lane))
        return;
    ty_header header = ty_cpu_make_header(lane);
    if (ty_has_map(lane->kind))
        check_map(lane, &job->transfer, &header);
    ty_cpu_queue_header(lane, &header);
    for (int32_t turn = 0; turn < lane->ranks && !lane->ctx->state->failed; turn++)
        if (!ty_is_remote(lane->ctx, ty_cpu_in_turn(lane, turn)))
            ty_cpu_send_header(lane, ty_cpu_in_turn(lane, turn), &header);
    job->transfer.link_table->round_fault = ty_transfer_fault(ty_cpu_await_headers(lane));
}

static bool all_have_met(ty_cpu_poll *poll, void *links)
{
    const ty_cpu_lane *lane = poll->lane;
    bool all = true;
    for (int32_t rank = 0; rank < lane->ranks; rank++)
        if (ty_is_neighbour(links, lane->rank, rank))
            all &= ty_cpu_test(poll, ty_sync_signal(lane->call, lane->round, rank));
    return all;
}

static void sync_neighbours(const ty_cpu_lane *lane, const ty_transfer *transfer)
{
    ty_link *links = ty_links(transfer->link_table);
    const ty_chunk whole = {.tag = ty_tag(lane->round, 0)};
    for (int32_t turn = 0; turn < lane->ranks; turn++)
        if (ty_is_neighbour(links, lane->rank, ty_cpu_in_turn(lane, turn)))
            ty_cpu_signal_chunk(lane, TY_WAIT_READY, ty_cpu_in_turn(lane, turn), &whole);
    ty_cpu_wait(lane, all_have_met, links);
}

static void close_round(const ty_cpu_lane *lane, const ty_transfer_job *job)
{
    ty_fault round_fault = job->transfer.link_table->round_fault;
    bool has_shared = job->transfer.storages && round_fault.code == TY_FAULT_NONE;
    if (has_shared)
        ty_cpu_check_buffers(lane);
    if (ty_cpu_finish_round(lane, &job->round, round_fault) && has_shared)
        ty_cpu_await_readers(lane, lane->round);
}

static void work(const ty_cpu_lane *lane, ty_transfer_step step, const ty_transfer *transfer)
{
    switch (step) {
    case TY_STEP_SUM: ty_cpu_sum_shard(lane, transfer); break;
    case TY_STEP_SPREAD: ty_cpu_spread_shard(lane, transfer); break;
    case TY_STEP_SYNC: sync_neighbours(lane, transfer); break;
    case TY_STEP_PULL: ty_cpu_pull_shards(lane, transfer); break;
    case TY_STEP_PUSH: ty_cpu_push_weights(lane, transfer); break;
    default: ty_cpu_add_gradients(lane, transfer); break;
    }
}

void ty_cpu_transfer(ty_cpu *cpu, ty_transfer_step step, const ty_transfer_job *job)
{
    const ty_transfer *transfer = &job->transfer;
    ty_cpu_lane lane = ty_cpu_lane_of(cpu, &job->round);
    if (ty_cpu_has_failed(lane.ctx))
        return;
    if (step == TY_STEP_OPEN || step == TY_STEP_CLOSE)
        ty_cpu_start_driving(&lane);
    if (step == TY_STEP_OPEN)
        open_round(&lane, job);
    else if (step == TY_STEP_CLOSE)
        close_round(&lane, job);
    else if (step == TY_STEP_PASS)
        ty_cpu_pass_messages(&lane, transfer);
    else if (step == TY_STEP_LOOKUP)
        ty_cpu_look_up(&lane, transfer);
    else if (transfer->link_table->round_fault.code == TY_FAULT_NONE)
        work(&lane, step, transfer);
    cpu->path->drain();
}
