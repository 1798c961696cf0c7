/* Gather for small batches, through registers. A worker takes pieces of tokens, chosen without the
 * counts. So it can load its first once the row flag is up, while the header warps work out where
 * it goes. In a fused call, a block's writers take the tokens that it has sent to its own rank,
 * for which they need no flag. */
#ifndef TY_BACKEND_CUDA_EP_SMALL_GATHER_CUH
#define TY_BACKEND_CUDA_EP_SMALL_GATHER_CUH

#include "backend/cuda/ep/gather.cuh"
#include "backend/cuda/ep/small_round.cuh"
#include "backend/cuda/ep/small_route.cuh"

typedef struct piece_id {
    entry_id entry; /* its index is negative if there is no such piece */
    int32_t piece;
} piece_id;

/* The pieces of an entry are numbered together. */
DEVICE piece_id listed_piece(block_task task, int32_t number)
{
    int32_t entry = ty_div_small(number, task.launch->pieces);
    piece_id id = {entry_id_of(task, entry), number - entry * task.launch->pieces};
    if (id.entry.source == known_rank(task))
        id.entry.index = -1;
    return id;
}

/* The same among the block's run, after ROWS_WRITTEN. `place` is the token's in the run. */
DEVICE piece_id own_piece(block_task task, int32_t number, int32_t *place)
{
    *place = ty_div_small(number, task.launch->pieces);
    piece_id id = {{task.ctx->rank, small_counters_of(task).own_entries[*place] - 1},
                   number - *place * task.launch->pieces};
    return id;
}

/* A worker's pieces: those of the block's run, from the last writer down, and then the peers'. */
typedef struct piece_list {
    int32_t own, own_stride, own_end;
    warp_set workers;
    int32_t listed;
} piece_list;

DEVICE piece_list piece_list_of(block_task task, small_roles roles, run own)
{
    bool has_own = task.launch->sends && roles.me >= roles.first_writer;
    warp_set workers = warp_set_of(task, 0, roles.signaller, 0);
    piece_list list = {roles.signaller - 1 - roles.me, writers(roles),
                       has_own ? (own.end - own.first) * task.launch->pieces : 0, workers,
                       workers.member};
    return list;
}

/* A piece on its way to the warp's registers. A row's first piece brings its scales. */
typedef struct pull {
    bool started;
    piece_id id;
    received_entry entry;
    uint4 held[TY_PIECE_VECTORS];
    uint32_t scales[TY_PIECE_SCALES];
} pull;

DEVICE int32_t held_scales(block_task task)
{
    return task.is_basic ? TY_PIECE_SCALES / 2 : TY_PIECE_SCALES;
}

/* This thread's bytes of a piece are 16 of every VECTOR_BYTES in this span. */
DEVICE span span_of_piece(block_task task, int32_t piece)
{
    uint32_t begin = (uint32_t)piece * task.launch->piece_bytes;
    span part = {begin + (uint32_t)warp_lane() * 16,
                 min(begin + task.launch->piece_bytes, task.round->row.bytes)};
    return part;
}

DEVICE void pull_entry(block_task task, pull *p, piece_id id)
{
    p->started = true;
    p->id = id;
    p->entry = load_entry(task, subwarp_of(task, false), id.entry.source, id.entry.index, true);
}

/* `lane` is the source's. Before the round is agreed the entry may be stale, so the token is kept
 * within the window. */
DEVICE void pull_row(block_task task, pull *p, uint8_t *lane, int32_t token)
{
    const ty_row_format *format = &task.round->row;
    token = (int32_t)min((uint32_t)token, (uint32_t)task.round->lane_tokens - 1);
    const uint8_t *from = ty_row_at(map(task), lane, format->pitch, token);
    span part = span_of_piece(task, p->id.piece);
    int32_t left = (int32_t)(part.end - part.begin);
#pragma unroll
    for (int i = 0; i < TY_PIECE_VECTORS; i++)
        p->held[i] = i * VECTOR_BYTES < left ? __ldcg((const uint4 *)(from + part.begin) + i * WARP)
                                             : make_uint4(0, 0, 0, 0);
#pragma unroll
    for (int i = 0; i < held_scales(task); i++)
        p->scales[i] =
            p->id.piece == 0 && warp_lane() + i * WARP < format->num_scales
                ? __ldcg((const uint32_t *)(from + format->scales_offset) + warp_lane() + i * WARP)
                : 0;
}

/* Finds the piece's rows in the output, and writes their metadata. */
DEVICE arrival place_pull(block_task task, const pull *p)
{
    subwarp b = subwarp_of(task, false);
    arrival a = place_arrival(task, b, p->id.entry.source, p->entry);
    if (p->id.piece == 0) {
        record_arrival(task, b, &a);
        add_link_rows(task, a.source != task.ctx->rank);
    }
    return a;
}

DEVICE void store_pull(block_task task, const pull *p, const arrival *a)
{
    const ty_dispatch_job *job = task.dispatch;
    span part = span_of_piece(task, p->id.piece);
    int32_t left = (int32_t)(part.end - part.begin);
    uint8_t *row = job->out.rows + (uint64_t)a->row * job->round.row.bytes;
    uint8_t *row_scales = ty_output_scales(job, a->expert, a->row, has_blocked_scales(task));
#pragma unroll 1
    for (uint32_t targets = __ballot_sync(ALL, a->stores); targets; targets &= targets - 1) {
        uint4 *to = (uint4 *)(pointer_of(lowest_bit(targets), row) + part.begin);
        uint32_t *scales = (uint32_t *)pointer_of(lowest_bit(targets), row_scales);
#pragma unroll
        for (int i = 0; i < TY_PIECE_VECTORS; i++)
            if (i * VECTOR_BYTES < left)
                store_global(to + i * WARP, p->held[i]);
#pragma unroll
        for (int i = 0; i < held_scales(task); i++)
            if (p->id.piece == 0 && warp_lane() + i * WARP < job->round.row.num_scales)
                store_global(scales + (warp_lane() + i * WARP) * job->out.scales.column_stride,
                             p->scales[i]);
    }
}

/* The piece that a worker polls for while the headers are being read. Peers' batches are mostly
 * like this rank's, and a poll for an entry that is not coming only delays the block. */
DEVICE piece_id first_listed_piece(block_task task, small_roles roles, const piece_list *list)
{
    int32_t likely = min(2 * task.round->plan.tokens + 2, TY_SMALL_BATCH);
    piece_id id = listed_piece(task, list->listed);
    bool writes = task.launch->sends && roles.me >= roles.first_writer;
    if (writes || id.entry.index >= min(likely, map(task)->max_tokens))
        id.entry.index = -1;
    return id;
}

/* Before await_previous_kernel. */
DEVICE void prefetch_piece(block_task task, entry_id id)
{
    const uint8_t *entry = (uint8_t *)ty_entry_at(map(task), own_lane(task), id.source, id.index);
    uint32_t at = (uint32_t)warp_lane() * 32;
    if (at < map(task)->entry_bytes)
        prefetch_l2(entry + at);
    prefetch_l2(row_flag_from(task, id.source, id.index));
}

/* By a worker, before the round is agreed. `first` is from first_listed_piece. */
DEVICE void pull_ahead(block_task task, pull *p, piece_list *list, run own, piece_id first)
{
    uint8_t *window = task.ctx->window;
    int32_t token = 0;
    if (first.entry.index >= 0) {
        window = task.ctx->windows[first.entry.source];
        if (!flags_precede_headers(task, true,
                                   row_flag_from(task, first.entry.source, first.entry.index)))
            return;
        list->listed += list->workers.size;
        pull_entry(task, p, first);
        token = p->entry.entry.token;
    } else if (list->own < list->own_end) {
        piece_id id = own_piece(task, list->own, &token);
        list->own += list->own_stride;
        if (id.entry.index < 0)
            return;
        pull_entry(task, p, id);
        token += own.first;
    } else {
        return;
    }
    pull_row(task, p, ty_lane_at(map(task), window, task.round->lane), token);
}

/* The worker's next piece that exists, if any. */
DEVICE piece_id next_listed(block_task task, piece_list *list, int32_t end)
{
    piece_id id = {{0, -1}, 0};
    int32_t place = 0;
#pragma unroll 1
    for (; id.entry.index < 0 && list->own < list->own_end; list->own += list->own_stride)
        id = own_piece(task, list->own, &place);
#pragma unroll 1
    for (; id.entry.index < 0 && list->listed < end; list->listed += list->workers.size) {
        id = listed_piece(task, list->listed);
        if (id.entry.index >= arrivals(task)[id.entry.source])
            id.entry.index = -1;
    }
    return id;
}

/* By a worker, in a round that is agreed. Unless it has padding to write as well, it calls
 * end_reading before it stores its last piece, so that this and the release of `done` overlap. */
DEVICE void gather_pieces(block_task task, pull *p, piece_list list)
{
    int32_t most = min(task.block->most_tokens, TY_SMALL_BATCH);
    int32_t end = most * map(task)->ranks * task.launch->pieces;
#pragma unroll 1
    for (;;) {
        arrival a = {};
        if (p->started)
            a = place_pull(task, p);
        piece_id id = next_listed(task, &list, end);
        if (id.entry.index < 0 && !has_padding(task.dispatch))
            end_reading();
        if (p->started)
            store_pull(task, p, &a);
        if (id.entry.index < 0)
            return;
        bool waits = id.entry.source != known_rank(task);
        if (!__all_sync(ALL, await_row_flag(task, waits, id.entry.source, id.entry.index))) {
            if (!has_padding(task.dispatch))
                end_reading();
            return;
        }
        pull_entry(task, p, id);
        pull_row(task, p, peer_lanes(task)[id.entry.source], p->entry.entry.token);
    }
}

#endif
