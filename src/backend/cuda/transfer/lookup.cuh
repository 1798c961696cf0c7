/* Neighbours' rows are read where they lie. For each remote owner a few warps go through all
 * indices, and take turns at asking for as many of its rows as an answer holds. */
#ifndef TY_BACKEND_CUDA_TRANSFER_LOOKUP_CUH
#define TY_BACKEND_CUDA_TRANSFER_LOOKUP_CUH

#include "backend/cuda/transfer/pipes.cuh"

/* The first `rows` threads each name a row, which is skipped without a `to`, and is zeros without a
 * `from`. The warp takes their words as one run, so short rows keep as many loads in flight as long
 * ones. */
template <typename word>
DEVICE void gather_words(const uint8_t *from, uint8_t *to, int32_t rows, int32_t words,
                         int64_t stride)
{
    enum { DEPTH = 8 };
    int32_t total = rows * words;
    for (int32_t base = 0; base < total; base += DEPTH * WARP) {
        word held[DEPTH] = {};
#pragma unroll
        for (int32_t i = 0; i < DEPTH; i++) {
            int32_t at = base + i * WARP + warp_lane(),
                    row = ty_div_small(min(at, total - 1), words);
            const word *source = (const word *)pointer_of(row, from);
            if (source && at < total)
                held[i] = __ldcg(source + (at - row * words));
        }
#pragma unroll
        for (int32_t i = 0; i < DEPTH; i++) {
            int32_t at = base + i * WARP + warp_lane(),
                    row = ty_div_small(min(at, total - 1), words);
            word *target = (word *)pointer_of(row, to);
            if (target && at < total)
                target[(at - row * words) * stride] = held[i];
        }
    }
}

/* As above, for the rows of the threads that `want` one. */
DEVICE void deliver_rows(const ty_lookup_job *job, const uint8_t *from, uint32_t position,
                         bool wants, int32_t rows)
{
    uint8_t *to = wants ? job->rows + (uint64_t)position * job->row_bytes : NULL;
    uint32_t bits = __reduce_or_sync(ALL, (uint32_t)((uintptr_t)from | (uintptr_t)to));
    int32_t bytes = (int32_t)job->row_bytes;
    if ((bits | job->row_bytes) % 16 == 0)
        gather_words<uint4>(from, to, rows, bytes / 16, 1);
    else if ((bits | job->row_bytes) % 4 == 0)
        gather_words<uint32_t>(from, to, rows, bytes / 4, 1);
    else
        gather_words<uint8_t>(from, to, rows, bytes, 1);
    if (job->num_scales)
        gather_words<uint32_t>(from ? from + bytes : NULL,
                               wants ? (uint8_t *)ty_scales_at(job, position) : NULL, rows,
                               (int32_t)job->num_scales, job->scales.column_stride);
}

DEVICE void read_island_rows(block_task task)
{
    const ty_lookup_job *job = &task.transfer->lookup;
    round_robin r = round_robin_of(whole_grid(task));
    for (uint64_t piece; take_piece(&r, ty_div_up(job->count, task.launch->grain), &piece);) {
        int32_t rows = (int32_t)ty_piece_bytes(job->count, task.launch->grain, piece);
        uint32_t position =
            (uint32_t)piece * task.launch->grain + (uint32_t)min(warp_lane(), rows - 1);
        int64_t index = ty_index_at(job, position);
        int32_t owner = ty_owner_of(job, all_ranks(task), index);
        const uint8_t *storage = owner < 0 ? NULL : task.transfer->storages[owner];
        bool is_remote =
            !storage && owner >= 0 && ty_is_remote_link(links(task), own_rank(task), owner);
        if (!storage && !is_remote)
            raise_to(&task.transfer->link_table->first_bad, ~(uint64_t)position);
        deliver_rows(job, storage ? storage + ty_row_offset(job, owner, index) : NULL, position,
                     !is_remote, rows);
    }
}

/* ---- Remote rows ---- */

/* Those of the ask that this warp is filling. */
DEVICE uint32_t *asked_positions(block_task task)
{
    return (uint32_t *)(stages(task) + (uint32_t)warp() * task.launch->stage_bytes);
}

DEVICE bool ask_for_rows(block_task task, int32_t owner, uint64_t number, uint32_t rows)
{
    const ty_lookup_job *job = &task.transfer->lookup;
    const ty_pipe *pipe = &links(task)[owner].out[TY_PIPE_ASKS];
    ty_ask *ask = (ty_ask *)await_slot(task, owner, pipe, number);
    if (!ask)
        return false;
    for (uint32_t row = (uint32_t)warp_lane(); row < rows; row += WARP)
        ask->offsets[row] = ty_row_offset(job, owner, ty_index_at(job, asked_positions(task)[row]));
    label_chunk(task, pipe, number, warp_lane() == 0 ? ty_fill_ask(ask, job, rows) : 0, 0);
    return true;
}

DEVICE bool fetch_rows(block_task task, int32_t owner, uint64_t number, uint32_t rows)
{
    const ty_lookup_job *job = &task.transfer->lookup;
    const ty_pipe *pipe = &links(task)[owner].in[TY_PIPE_ANSWERS];
    __syncwarp();
    if (!ask_for_rows(task, owner, number, rows) ||
        !await_for_warp(task, label_signal(task, owner, pipe, number)))
        return false;
    bool served = __any_sync(ALL, warp_lane() == 0 && label_of(pipe, number)->total);
    if (!served && warp_lane() == 0)
        atomicMax(&task.transfer->link_table->refuser, (uint32_t)owner + 1);
    for (uint32_t first = 0; first < rows; first += WARP) {
        uint32_t row = min(first + (uint32_t)warp_lane(), rows - 1);
        const uint8_t *from = chunk_in(pipe, number) + row * ty_answer_pitch(ty_stored_bytes(job));
        deliver_rows(job, served ? from : NULL, asked_positions(task)[row], true,
                     (int32_t)min(rows - first, (uint32_t)WARP));
    }
    free_slot(task, pipe, number);
    return true;
}

/* This warp makes the asks whose number modulo the helpers is `helper`. */
DEVICE bool fetch_from(block_task task, int32_t owner, uint32_t helper)
{
    const ty_lookup_job *job = &task.transfer->lookup;
    uint32_t most = ty_answer_rows(ty_stored_bytes(job)), number = 0, rows = 0;
    uint32_t turns = (uint32_t)task.launch->helpers - 1;
    for (uint32_t first = 0; first < job->count; first += WARP) {
        uint32_t position = first + (uint32_t)warp_lane();
        uint32_t left = __ballot_sync(ALL, position < job->count &&
                                               ty_owns(job, owner, ty_index_at(job, position)));
        while (left) {
            uint32_t row = rows + (uint32_t)__popc(left & bits_below(warp_lane()));
            bool fits = left >> warp_lane() & 1 && row < most, is_mine = (number & turns) == helper;
            if (fits && is_mine)
                asked_positions(task)[row] = position;
            rows = min(rows + (uint32_t)__popc(left), most);
            left &= ~__ballot_sync(ALL, fits);
            if (rows < most)
                break;
            if (is_mine && !fetch_rows(task, owner, number, rows))
                return false;
            number++;
            rows = 0;
        }
    }
    if (helper == 0 && warp_lane() == 0)
        links(task)[owner].asks = number + (rows != 0);
    return !rows || (number & turns) != helper || fetch_rows(task, owner, number, rows);
}

/* A proxy sends asks in their order, so an owner's helpers have to be at work together. */
DEVICE bool fetch_remote_rows(block_task task)
{
    warp_set grid = whole_grid(task);
    int32_t subsets = grid.size / task.launch->helpers,
            subset_index = grid.member / task.launch->helpers;
    for (int32_t turn = subset_index; subset_index < subsets && turn < all_ranks(task);
         turn += subsets) {
        int32_t owner = (own_rank(task) + turn) % all_ranks(task);
        if (ty_is_remote_link(links(task), own_rank(task), owner) &&
            !fetch_from(task, owner, (uint32_t)(grid.member % task.launch->helpers)))
            return false;
    }
    return true;
}

/* By one warp of the last block. */
DEVICE void end_lookup(block_task task)
{
    ty_link_table *link_table = task.transfer->link_table;
    for (int32_t peer = warp_lane(); ty_route(task.ctx) && peer < all_ranks(task); peer += WARP) {
        uint64_t asks = load_relaxed_system(&links(task)[peer].asks);
        links(task)[peer].out[TY_PIPE_ASKS].next += asks;
        links(task)[peer].in[TY_PIPE_ANSWERS].next += asks;
    }
    if (warp_lane() != 0)
        return;
    uint64_t first_bad = load_relaxed_system(&link_table->first_bad);
    uint32_t refuser = load_relaxed_system(&link_table->refuser);
    link_table->first_bad = link_table->refuser = 0;
    if (first_bad)
        log_fault(task.ctx, ty_index_fault(&task.transfer->lookup, task.ctx, (uint32_t)~first_bad));
    else if (refuser)
        log_fault(task.ctx, ty_fault_of(TY_FAULT_NO_STORAGE, (int32_t)refuser - 1, 0, 0, 0));
}

#endif
