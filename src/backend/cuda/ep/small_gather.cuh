/* Gather for small batches. A warp takes whole tokens, chosen without the counts. So it can load
 * its first token once the row flag is up, while the header warps work out where it goes. */
#ifndef TY_BACKEND_CUDA_EP_SMALL_GATHER_CUH
#define TY_BACKEND_CUDA_EP_SMALL_GATHER_CUH

#include "backend/cuda/device/row_flags.cuh"
#include "backend/cuda/ep/gather.cuh"

/* Entry `index` of `source`. Entry 0 of every source is numbered first, then entry 1, and so on. */
typedef struct entry_id {
    int32_t source, index;
} entry_id;

DEVICE entry_id entry_id_of(block_task task, int32_t number)
{
    int32_t index = ty_div_small(number, map(task)->ranks);
    entry_id result = {number - index * map(task)->ranks, index};
    return result;
}

DEVICE warp_set gatherers(void)
{
    return warp_set_of(0, warps() - HEADER_WARPS, 0);
}

/* A token on its way to the warp's stage, with two of its scales in each thread. */
typedef struct pull {
    bool started;
    int32_t source;
    received_entry entry;
    uint32_t scales[2];
} pull;

/* `lane` is the source's. Before the round is agreed the entry may be stale, so its token is kept
 * within the window. */
DEVICE pull start_pull(block_task task, mover *m, entry_id item, uint8_t *lane)
{
    const ty_round *round = task.round;
    pull p = {true,
              item.source,
              load_entry(task, subwarp_of(task, false), item.source, item.index, true),
              {}};
    int32_t token = (int32_t)min((uint32_t)p.entry.entry.token, (uint32_t)round->lane_tokens - 1);
    const uint8_t *from = ty_row_at(map(task), lane, round->row.pitch, token);
    stage_rows(m, 1, from, round->row.bytes);
#pragma unroll
    for (int i = 0; i < 2; i++)
        if (warp_lane() + i * WARP < round->row.num_scales)
            p.scales[i] =
                ((const uint32_t *)(from + round->row.scales_offset))[warp_lane() + i * WARP];
    return p;
}

/* A token that lies in the stage, and where it goes. A warp holds its last one back until the block
 * has ended its reads, so that the stores and the release of `done` overlap. */
typedef struct pulled {
    uint32_t targets; /* the threads with a row of the output to fill; zero if there is no token */
    uint8_t *row, *row_scales;
    uint32_t scales[2];
} pulled;

DEVICE pulled finish_pull(block_task task, mover *m, const pull *p)
{
    const ty_dispatch_job *job = task.dispatch;
    subwarp b = subwarp_of(task, false);
    arrival a = place_arrival(task, b, p->source, p->entry);
    record_arrival(task, b, &a);
    m->link_rows += p->source != task.ctx->rank;
    pulled token = {__ballot_sync(ALL, a.stores),
                    job->out.rows + (uint64_t)a.row * job->round.row.bytes,
                    ty_output_scales(job, a.expert, a.row),
                    {p->scales[0], p->scales[1]}};
    await_piece(m);
    return token;
}

DEVICE void store_pulled(block_task task, mover *m, pulled *token)
{
    const ty_dispatch_job *job = task.dispatch;
    if (!token->targets)
        return;
    store_staged(token->targets, token->row, m->stage, job->round.row.bytes);
    for (; token->targets; token->targets &= token->targets - 1) {
        uint32_t *to = (uint32_t *)pointer_of(lowest_bit(token->targets), token->row_scales);
#pragma unroll
        for (int i = 0; i < 2; i++)
            if (warp_lane() + i * WARP < job->round.row.num_scales)
                to[(warp_lane() + i * WARP) * job->out.scales.column_stride] = token->scales[i];
    }
}

/* By a gatherer, before check_agreement. */
DEVICE pull pull_ahead(block_task task, mover *m)
{
    pull p = {};
    entry_id item = entry_id_of(task, gatherers().member);
    if (!task.launch->simple_receive || item.index >= TY_MIN(map(task)->max_tokens, TY_SMALL_BATCH))
        return p;
    uint8_t *window = task.ctx->windows[item.source];
    free_stage(m);
    if (!row_flags_precede_headers(task, true, item.source, item.index))
        return p;
    fence_tma(task);
    return start_pull(task, m, item, ty_lane_at(map(task), window, task.round->lane));
}

/* By a gatherer. `p` is what pull_ahead returned. Returns the token that it holds back. */
DEVICE pulled gather_flagged(block_task task, mover *m, pull p)
{
    warp_set workers = gatherers();
    int32_t number = workers.member;
    int32_t end = min(task.block->most_tokens, TY_SMALL_BATCH) * map(task)->ranks;
    pulled token = {};
    if (p.started) {
        token = finish_pull(task, m, &p);
        number += workers.size;
    }
#pragma unroll 1
    for (; number < end; number += workers.size) {
        entry_id item = entry_id_of(task, number);
        if (!(flags(task)[item.source] & TY_HEADER_ROW_FLAGS) ||
            item.index >= arrivals(task)[item.source])
            continue;
        store_pulled(task, m, &token);
        if (!__all_sync(ALL, await_row_flag(task, true, item.source, item.index)))
            break;
        if (RARELY(!task.launch->simple_receive)) {
            subwarp b = subwarp_of(task, false);
            span whole = {0, task.round->row.bytes};
            gather_rows(task, m, b, item.source, load_entry(task, b, item.source, item.index, true),
                        0, whole);
            continue;
        }
        free_stage(m);
        p = start_pull(task, m, item, peer_lanes(task)[item.source]);
        token = finish_pull(task, m, &p);
    }
    return token;
}

#endif
