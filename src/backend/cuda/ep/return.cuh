/* Return: an expert's rank pushes results from the caller's array to their homes' slots. */
#ifndef TY_BACKEND_CUDA_EP_RETURN_CUH
#define TY_BACKEND_CUDA_EP_RETURN_CUH

#include "backend/cuda/device/commands.cuh"
#include "backend/cuda/ep/cast_results.cuh"
#include "backend/cuda/ep/schedule.cuh"
#include "backend/cuda/ep/trailers.cuh"

/* By the whole block, with a barrier to follow. */
DEVICE void load_firsts(block_task task)
{
    int32_t first = (int32_t)threadIdx.x - WARP; /* the first warp has the most rows */
#pragma unroll 1
    for (int32_t home = first; first >= 0 && home <= map(task)->ranks;
         home += (int32_t)blockDim.x - WARP)
        firsts(task)[home] = task.round->plan.firsts[home];
}

/* The rank that an arrival came from, once `firsts` is filled in. */
DEVICE int32_t source_of(block_task task, int32_t arrival)
{
    int32_t source = 0;
#pragma unroll 1
    for (int32_t step = 1 << highest_bit((uint32_t)map(task)->ranks); step; step /= 2)
        if (source + step < map(task)->ranks && firsts(task)[source + step] <= arrival)
            source += step;
    return source;
}

/* Element `i` of all that homes need to find this rank's rows where they lie: see ty_counts_at. */
DEVICE int32_t first_row(block_task task, int32_t i)
{
    const ty_plan_view *plan = &task.round->plan;
    return *(plan->layout == TY_LAYOUT_EXPERT
                 ? plan->bases + i
                 : plan->firsts + ty_div_small(i, map(task)->local_experts));
}

/* By one warp of a receive half: only this rank's own part, which it sends only with a buffer. */
DEVICE void load_own_first_rows(block_task task)
{
    int32_t each = map(task)->local_experts, first = task.ctx->rank * each;
#pragma unroll 1
    for (int32_t i = first + warp_lane(); i < first + each; i += WARP)
        bases(task)[i] = first_row(task, i);
}

/* By the first `threads` of the header block, before the headers are released. */
DEVICE void send_first_rows(block_task task, int32_t threads)
{
    int32_t rank = task.ctx->rank, stride = map(task)->local_experts;
#pragma unroll 1
    for (int32_t i = (int32_t)threadIdx.x; i < map(task)->ranks * stride; i += threads) {
        int32_t home = ty_div_small(i, stride);
        if (ty_reads_in_place(task.combine, rank, home))
            ty_counts_at(map(task), peer_lanes(task)[home], rank)[i - home * stride] =
                first_row(task, i);
    }
}

/* What a thread holds of one token's results: those of its top-k slot. */
typedef struct result {
    const uint8_t *row; /* or NULL, which travels as zeros if the flag has a row */
    float weight, trailer;
    ty_slot_flag flag; /* what travels in this slot */
    bool is_forwarded; /* so its row lies as on the wire, and not in the caller's array */
} result;

/* write_results for a combine that casts. A relay casts again only what it has added up. */
DEVICE void write_cast_results(block_task task, mover *m, const result *r, uint8_t *to, bool sums,
                               span part)
{
    const ty_row_format *format = &task.round->row;
    uint32_t senders = __ballot_sync(ALL, r->flag.has & TY_HAS_ROW);
    sum s = {r->row, r->weight, {NULL, NULL}, pointer_of(max(highest_bit(senders), 0), to), false};
    if (r->is_forwarded && sums && __popc(__ballot_sync(ALL, r->row != NULL)) > 1) {
        sum_and_cast<cast_term>(format, &s, part);
    } else if (r->is_forwarded) {
        span wire = {0, format->pitch};
        reading rows = start_copy(m, r->row, r->row ? to : NULL, wire);
        finish_copy(m, &rows, r->row ? to : NULL, warp_lane());
    } else if (sums) {
        sum_and_cast<plain_term>(format, &s, part);
    } else {
        for (; senders; senders &= senders - 1)
            cast_result_row(format, pointer_of(lowest_bit(senders), r->row),
                            pointer_of(lowest_bit(senders), to), part);
    }
}

/* By the whole warp, for each thread that has a `to`. */
COLD void zero_dropped_rows(uint8_t *to, span part)
{
    for (uint32_t left = __ballot_sync(ALL, to != NULL); left; left &= left - 1)
        zero_bytes(pointer_of(lowest_bit(left), to) + part.begin, part.end - part.begin,
                   (uint32_t)warp_lane(), WARP);
}

/* Each row goes to its thread's `to`; or their sum, to that of the one thread that has a row to
 * send. */
DEVICE void write_results(block_task task, mover *m, const result *r, uint8_t *to, bool sums,
                          span part)
{
    bool sends = r->flag.has & TY_HAS_ROW;
    if (task.casts) {
        write_cast_results(task, m, r, to, sums, part);
    } else if (sums) {
        uint8_t *sole = pointer_of(highest_bit(__ballot_sync(ALL, sends)), to);
        sum s = {r->row, r->weight, {NULL, NULL}, sole, false};
        finish_sum(m, task.combine->dtype, &s, start_sum(m, &s, part));
    } else {
        uint8_t *target = sends && r->row ? to : NULL;
        reading rows = start_copy(m, sends ? r->row : NULL, target, part);
        finish_copy(m, &rows, target, warp_lane());
        if (RARELY(task.round->plan.most_arrivals))
            zero_dropped_rows(sends && !r->row ? to : NULL, part);
    }
}

DEVICE uint32_t *packed_counter(block_task task, int32_t home, int32_t slot)
{
    return task.launch->packed + slot * map(task)->ranks + home;
}

/* Whole rows, by way of the proxy. Warps take a chunk's packed rows in any order, since the control
 * message says where each lies. False if the group has failed. */
DEVICE bool queue_results(block_task task, mover *m, const result *r, int32_t home,
                          const ty_chunk *chunk, int32_t place, bool sums)
{
    const ty_round *round = task.round;
    uint32_t rows = __ballot_sync(ALL, r->flag.has & TY_HAS_ROW), earlier = 0;
    if (warp_lane() == 0)
        earlier = atomicAdd(packed_counter(task, home, chunk->slot), (uint32_t)__popc(rows));
    earlier = __shfl_sync(ALL, earlier, 0) + (uint32_t)__popc(rows & bits_below(warp_lane()));
    ty_command command = ty_result_command(&map(task)->remote, round->lane, home, chunk,
                                           place * round->plan.top_k + warp_lane(), r->flag,
                                           round->row.pitch, earlier);
    reservation queued = reserve(task, &command, r->flag.has);
    if (!queued.granted)
        return false;
    span whole = {0, round->row.bytes};
    uint8_t *to = ty_outgoing_result(task.ctx, &command, queued.start);
    write_results(task, m, r, to, sums, whole);
    if (task.combine->round.row.trailer_bytes)
        write_trailer(task, subwarp_of(task, false), r->trailer, r->flag.has & TY_HAS_ROW, to);
    wait_for_stores(m);
    submit(task, &command, queued);
    return true;
}

/* By the last warp to queue results for a chunk. False if the group has failed. */
DEVICE bool end_results(block_task task, int32_t home, const ty_chunk *chunk)
{
    if (warp_lane() == 0)
        *packed_counter(task, home, chunk->slot) = 0;
    return submit_chunk(task, TY_COMMAND_RETURNED, home, chunk);
}

/* Whether results for `home` go straight to this rank's proxy. */
DEVICE bool goes_to_proxy(block_task task, int32_t home)
{
    return ty_route(task.ctx) == TY_ROUTE_DIRECT && ty_is_remote(task.ctx, home);
}

/* Writes a slot's side value in the window of its home. Returns where its row goes there. */
DEVICE uint8_t *prepare_result(block_task task, const result *r, int32_t home, int32_t place,
                               int32_t slot, bool writes_metadata)
{
    if (writes_metadata && r->flag.has & TY_HAS_SIDE)
        ty_sides_at(map(task), peer_lanes(task)[home], place)[slot] = r->flag.side;
    return ty_return_slot(task.round, peer_lanes(task), home,
                          place * task.round->plan.top_k + slot);
}

/* What the plan says of one slot of an arrival. */
typedef struct record {
    int32_t arrival, token, row; /* or a TY_ROW_* */
    bool stays;                  /* the slot goes at another time */
} record;

/* As prepare_result, in the window of a remote home's relay. */
DEVICE uint8_t *prepare_relayed(block_task task, subwarp b, const result *r, int32_t home,
                                int32_t place, record of, bool writes_metadata)
{
    const ty_plan_view *plan = &task.round->plan;
    int32_t earlier = __popc(ballot_in(b, of.row != TY_ROW_ELSEWHERE) & bits_below(b.slot));
    if (!r->flag.has)
        return NULL;
    return ty_relay_result(task.round, peer_lanes(task), home, place * plan->top_k + b.slot,
                           r->flag, plan->first_choices[of.arrival] + earlier, writes_metadata);
}

DEVICE record load_record(block_task task, subwarp b, int32_t arrival, bool exists)
{
    const ty_plan_view *plan = &task.round->plan;
    record made = {arrival, 0, TY_ROW_ELSEWHERE, false};
    if (exists)
        made.token = plan->arrival_tokens[arrival];
    if (exists && b.slot < plan->top_k)
        made.row = plan->arrival_rows[(int64_t)arrival * plan->top_k + b.slot];
    return made;
}

DEVICE result load_result(block_task task, subwarp b, record of, uint64_t tag, bool with_side)
{
    const ty_combine_job *job = task.combine;
    const ty_plan_view *plan = &job->round.plan;
    int32_t last = highest_bit(ballot_in(b, of.row != TY_ROW_ELSEWHERE));
    result r = {NULL, 1.0F, 0.0F, {tag, 0.0F, 0}, false};
    if (job->round.row.trailer_bytes && with_side && last >= 0 && b.slot < plan->top_k)
        r.trailer = ty_input_trailer(job, of.arrival)[b.slot];
    if (of.row == TY_ROW_ELSEWHERE || of.stays)
        return r;
    if (!job->one_per_rank || b.slot == last)
        r.flag.has = TY_HAS_ROW;
    if (job->side && with_side)
        r.flag.has |= TY_HAS_SIDE;
    if (of.row == TY_ROW_DROPPED)
        return r;
    r.row = job->rows + (uint64_t)of.row * job->round.row.bytes;
    if (job->row_weights)
        r.weight = job->row_weights[of.row];
    if (r.flag.has & TY_HAS_SIDE)
        r.flag.side = *ty_input_side(job, of.arrival, b.slot, of.row);
    return r;
}

/* Side values and flags go with a row's first slice. False if the group has failed. */
DEVICE bool return_arrivals(block_task task, mover *m, subwarp b, int32_t home, record of,
                            const ty_chunk *chunk, span part)
{
    const ty_combine_job *job = task.combine;
    int32_t place = of.token - chunk->shift;
    bool leads = part.begin == 0;
    bool moves = !job->round.only_signals && !ty_reads_in_place(job, task.ctx->rank, home);
    result r = load_result(task, b, of, chunk->tag, leads);
    if (leads && moves && home != task.ctx->rank)
        m->link_rows += (uint32_t)__popc(__ballot_sync(ALL, r.flag.has & TY_HAS_ROW));
    if (goes_to_proxy(task, home))
        return queue_results(task, m, &r, home, chunk, place, job->presums);
    uint8_t *to = ty_is_remote(task.ctx, home)
                      ? prepare_relayed(task, b, &r, home, place, of, leads)
                      : prepare_result(task, &r, home, place, b.slot, leads);
    if (moves)
        write_results(task, m, &r, to, job->presums, part);
    if (moves && leads && job->round.row.trailer_bytes)
        write_trailer(task, b, r.trailer, r.flag.has & TY_HAS_ROW, to);
    return true;
}

/* A command covers a whole row, so rows that may go to the proxy are not sliced. */
DEVICE share share_of_results(block_task task, warp_set workers, int32_t rows)
{
    share whole = {workers.member, workers.size, {0, task.round->row.bytes}};
    return ty_route(task.ctx) == TY_ROUTE_DIRECT
               ? whole
               : share_of(workers, rows, task.round->row.bytes, result_grain(task));
}

/* Whether a home needs nothing from this rank but its signals. */
DEVICE bool skips_home(block_task task, int32_t home)
{
    return ty_reads_in_place(task.combine, task.ctx->rank, home) && !task.combine->side;
}

/* Asks L2 for the records that return_batch starts with, whose number it does not know yet. */
DEVICE void prefetch_arrivals(block_task task)
{
    const ty_plan_view *plan = &task.round->plan;
    uint64_t at = (uint64_t)(threadIdx.x * gridDim.x + blockIdx.x) * TY_LINE;
    uint64_t tokens_bytes =
        (uint64_t)((uint8_t *)plan->arrival_rows - (uint8_t *)plan->arrival_tokens);
    uint64_t likely = 2 * (uint64_t)plan->tokens * (uint64_t)plan->top_k * sizeof(int32_t);
    if (threadIdx.x == 0) {
        prefetch_l2(plan->head);
        prefetch_l2(plan->firsts);
    }
    if (is_header_block(task) && (int32_t)threadIdx.x * WARP < ty_rank_bin(map(task), 0))
        prefetch_l2(plan->bases + threadIdx.x * WARP);
    if (warp() == 0 && at < TY_MIN(tokens_bytes, likely))
        prefetch_l2((const uint8_t *)plan->arrival_tokens + at);
    if (warp() == 0 && at < TY_MIN(tokens_bytes, likely) * (uint64_t)plan->top_k)
        prefetch_l2((const uint8_t *)plan->arrival_rows + at);
}

/* The arrivals of a batch that need anything from this rank. They start with those of the next
 * rank, so that the ranks do not all turn to rank 0 first, and so this rank's own come last. */
typedef struct rotation {
    int32_t start, total, count;
} rotation;

DEVICE rotation rotation_of(block_task task)
{
    int32_t rank = task.ctx->rank, own = firsts(task)[rank];
    rotation r = {firsts(task)[rank + 1], firsts(task)[map(task)->ranks], 0};
    r.count = r.total - (skips_home(task, rank) ? r.start - own : 0);
    return r;
}

DEVICE int32_t arrival_in(rotation r, int32_t i)
{
    return i < r.total - r.start ? i + r.start : i - (r.total - r.start);
}

/* False if the group has failed. */
DEVICE bool return_arrival(block_task task, mover *m, int32_t arrival, span part)
{
    ty_chunk batch = ty_whole_batch(task.block->round, 0);
    subwarp alone = subwarp_of(task, false);
    record of = load_record(task, alone, arrival, true);
    return return_arrivals(task, m, alone, source_of(task, arrival), of, &batch, part);
}

/* By the whole grid, for a batch that the headers wait for. False if the group has failed. */
DEVICE bool return_batch(block_task task, mover *m)
{
    rotation all = rotation_of(task);
    share mine = share_of_results(task, whole_grid(task), all.count);
    bool group_ok = true;
    for (int32_t i = mine.first; group_ok && i < all.count; i += mine.stride)
        group_ok = return_arrival(task, m, arrival_in(all, i), mine.part);
    wait_for_stores(m);
    return group_ok;
}

/* Each record is loaded while the rows of the one before it are on their way. Rows that are summed
 * or queued for the proxy take a whole warp. */
DEVICE bool return_range(block_task task, mover *m, warp_set workers, int32_t home,
                         const ty_chunk *chunk, int32_t first, int32_t end)
{
    share mine = share_of_results(task, workers, end - first);
    bool copies =
        task.combine->one_per_rank && !task.combine->presums && !goes_to_proxy(task, home);
    subwarp b = subwarp_of(task, copies && end - first > workers.size);
    int32_t own = b.row * mine.stride, stride = b.rows * mine.stride;
    first += mine.first;
    record next = load_record(task, b, first + own, first + own < end);
    for (int32_t i = first; i < end; i += stride) {
        record of = next;
        next = load_record(task, b, i + stride + own, i + stride + own < end);
        if (!return_arrivals(task, m, b, home, of, chunk, mine.part))
            return false;
    }
    wait_for_stores(m);
    return true;
}

DEVICE bool return_chunk(block_task task, mover *m, warp_set workers, int32_t home, int32_t index)
{
    ty_ring ring = ring_of(task, TY_KIND_COMBINE, home, token_counts(task)[home]);
    if (index >= ring.chunks)
        return true;
    ty_chunk chunk = ty_chunk_of(&ring, task.block->round, index);
    const int32_t *tokens = task.round->plan.arrival_tokens;
    int32_t first = 0, end = 0;
    if (!skips_home(task, home)) {
        end = firsts(task)[home + 1];
        first = lower_bound(tokens, firsts(task)[home], end, chunk.first);
        end = lower_bound(tokens, first, first + min(end - first, ring.chunk_tokens), chunk.end);
    }
    if (!await_chunk(task, TY_WAIT_FREED, only(home), &chunk) ||
        !return_range(task, m, workers, home, &chunk, first, end))
        return false;
    bool last = signal_chunk(task, TY_WAIT_READY, only(home), &chunk, workers,
                             peer_counter(task, home, &chunk));
    return !last || !goes_to_proxy(task, home) || end_results(task, home, &chunk);
}

DEVICE bool return_chunked(block_task task, mover *m, warp_set senders)
{
    uint32_t chunks = most_chunks(task, TY_KIND_COMBINE);
    warp_subset c = warp_subset_of(senders, task.launch->depth * map(task)->ranks);
    for (item i = first_item(task, c); i.chunk < chunks; i = next_item(task, c, i))
        if (!return_chunk(task, m, c.workers, peer_of(task, i), (int32_t)i.chunk))
            return false;
    return true;
}

#endif
