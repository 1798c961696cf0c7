/* The send half of a small dispatch, in which no block waits for another.
 *
 * Each block takes a run of tokens. It counts the choices of all earlier tokens for itself, numbers
 * its own from there, publishes their rows, and raises their row flags. The header block comes
 * last, so its counters end as the totals, which it sends with the headers.
 *
 * A block's last warp waits for the lane, the one before it numbers the choices, and the others
 * count and publish. */
#ifndef TY_BACKEND_CUDA_EP_SMALL_PUBLISH_CUH
#define TY_BACKEND_CUDA_EP_SMALL_PUBLISH_CUH

#include "backend/cuda/device/row_flags.cuh"
#include "backend/cuda/ep/publish.cuh"
#include "backend/cuda/ep/route.cuh"

/* The bins of ty_plan_view's `sent`. They borrow `bases` and `arrivals`, which are adjacent, and
 * which only a receive half needs. */
DEVICE uint32_t *small_counters(block_task task)
{
    return (uint32_t *)bases(task);
}

DEVICE int32_t numbering_warp(void)
{
    return warps() - 2;
}

typedef struct small_batch {
    run own;    /* the block's tokens */
    share mine; /* and this warp's rows among them; `first` is a token */
    token_tile s;
} small_batch;

/* Before prepare_block. */
DEVICE small_batch prepare_small_batch(block_task task)
{
    int32_t tokens = task.round->plan.tokens, me = warp_uniform(warp());
    int32_t first = min((int32_t)blockIdx.x * task.launch->block_tokens, tokens);
    small_batch batch = {{first, min(first + task.launch->block_tokens, tokens)},
                         {tokens, 1, {0, 0}},
                         token_tile_of(&task.round->plan)};
    if (first == tokens && !is_header_block())
        return batch;
    if (first < tokens && me < numbering_warp()) {
        warp_set publishers = {me, numbering_warp()};
        batch.mine =
            share_of(publishers, batch.own.end - first, task.dispatch->input_row_bytes, CAST_TILE);
        batch.mine.first += first;
        prefetch_tokens(task, batch.mine, batch.own.end);
    }
    prefetch_routing(task);
#pragma unroll 1
    for (int32_t bin = (int32_t)threadIdx.x; bin < ty_bins(map(task)); bin += (int32_t)blockDim.x)
        small_counters(task)[bin] = 0;
    return batch;
}

/* This thread's choice in the tile from token `first` on, from a plan that has it. */
DEVICE ty_choice planned_choice(block_task task, token_tile s, int32_t first, int32_t end)
{
    ty_choice choice = {{-1, 0}, 0, 0, 0};
    if (s.token < s.tokens && first + s.token < end)
        choice = task.round->plan.choices[(first + s.token) * task.round->plan.top_k + s.slot];
    return choice;
}

DEVICE loaded_tile load_run_tile(block_task task, token_tile s, int32_t first, int32_t end)
{
    if (!task.round->reuses_plan)
        return load_tile(task, s, first, end);
    loaded_tile o = {{planned_choice(task, s, first, end), 0, false},
                     side_at(task, min(first + s.token, end - 1), s.slot),
                     0,
                     0};
    return o;
}

/* Writes the entries of the block's tokens. Returns this thread's choice in the first tile. */
DEVICE ty_choice list_run(block_task task, token_tile s, run own, loaded_tile o)
{
    ty_choice in_first_tile = {};
#pragma unroll 1
    for (int32_t first = own.first;;) {
        ty_choice choice = o.d.choice;
        if (task.round->reuses_plan)
            list_choice(task, choice, first + s.token, s.slot, o.side, choice.position);
        else
            choice = number_tile(task, small_counters(task), s, o, first, own.end, true);
        if (first == own.first)
            in_first_tile = choice;
        first += s.tokens;
        if (first >= own.end)
            return in_first_tile;
        o = load_run_tile(task, s, first, own.end);
    }
}

/* A token's first slot on a rank raises the flag there. */
DEVICE void flag_run(block_task task, token_tile s, run own, ty_choice choice)
{
#pragma unroll 1
    for (int32_t first = own.first; first < own.end; first += s.tokens) {
        if (first > own.first)
            choice = planned_choice(task, s, first, own.end);
        if (choice.seat.rank >= 0 && s.slot == lowest_bit(choice.slots))
            raise_row_flag(task, choice.seat.rank, choice.position);
    }
}

/* What a publishing warp does before the lane is free: it casts the first tile of its share into
 * registers, given `simple_send`, and starts to load the rest. */
typedef struct head_start {
    bool has_cast, has_reading;
    cast_result cast;
    reading rest;
} head_start;

DEVICE span rest_of(block_task task, span part)
{
    span rest = {task.launch->simple_send ? min(part.begin + CAST_TILE, part.end) : part.begin,
                 part.end};
    return rest;
}

DEVICE void publish_run(block_task task, mover *m, small_batch batch, head_start *ahead)
{
    share mine = batch.mine;
    if (ahead->has_cast)
        store_cast(&task.round->row, ty_own_row(task.round, mine.first), mine.part, ahead->cast);
    if (ahead->has_reading)
        finish_publishing(task, m, mine.first, mine.first, ahead->rest);
    mine.first += mine.stride;
    if (mine.first < batch.own.end)
        publish_tokens(task, m, mine, 0, batch.own.end, 0);
}

/* By the header block. */
DEVICE void send_counts_and_headers(block_task task)
{
    int32_t *sent = task.round->plan.sent, *counters = (int32_t *)small_counters(task);
    if (task.round->reuses_plan || task.block->first_bad) {
        for (int32_t bin = (int32_t)threadIdx.x;
             task.round->reuses_plan && bin < ty_bins(map(task)); bin += (int32_t)blockDim.x)
            counters[bin] = sent[bin];
        if (threadIdx.x == 0 && task.block->first_bad)
            task.block->fault = bad_input_fault(task, task.block->first_bad);
        __syncthreads();
    }
    copy_headers(task, TY_HEADER_ROW_FLAGS, true);
#pragma unroll 1
    for (int32_t bin = (int32_t)(blockDim.x - 1 - threadIdx.x);
         !task.round->reuses_plan && bin < ty_bins(map(task)); bin += (int32_t)blockDim.x)
        sent[bin] = counters[bin];
    send_headers_early(task);
}

/* By the whole grid, after prepare_block. False if the group has failed. */
DEVICE bool send_small_batch(block_task task, mover *m, small_batch batch)
{
    int32_t me = warp_uniform(warp());
    run own = batch.own;
    bool has_tokens = own.first < own.end, numbers = has_tokens && me == numbering_warp();
    bool publishes = batch.mine.first < own.end;
    token_tile s = batch.s;
    loaded_tile o = {};
    head_start ahead = {};
    channels loaded = {};
    if (publishes) {
        span part = batch.mine.part, rest = rest_of(task, part);
        ahead.has_cast = rest.begin > part.begin;
        ahead.has_reading = rest.begin < rest.end;
        if (ahead.has_cast)
            loaded = load_whole_channels(input_row(task, batch.mine.first), part);
        if (ahead.has_reading)
            ahead.rest = start_publishing(task, m, batch.mine.first, rest);
    }
    if (numbers)
        o = load_run_tile(task, s, own.first, own.end);
    /* Tiles are dealt from the highest warp down, because warp 1 also prepares the header. */
    int32_t counted = (numbering_warp() - 1 - me) * s.tokens;
    if ((has_tokens || is_header_block()) && !task.round->reuses_plan && me < numbering_warp() &&
        counted < own.first)
        count_choices(task, small_counters(task), counted, own.first, numbering_warp());
    if (ahead.has_cast)
        ahead.cast = cast_tile(&task.round->row, &loaded);
    if (is_header_block())
        prepare_header(task, 0);
    bool group_ok = open_send(task);
    if (!is_fused(task))
        launch_dependents();

    if (has_tokens && group_ok && round_ok(task)) {
        ty_choice choice = {};
        if (numbers)
            choice = list_run(task, s, own, o);
        if (publishes)
            publish_run(task, m, batch, &ahead);
        release_rows(task, m, numbers);
        if (numbers)
            flag_run(task, s, own, choice);
    } else if (ahead.rest.piece_bytes) {
        await_piece(m);
    }
    if (group_ok && is_header_block())
        send_counts_and_headers(task);
    return group_ok;
}

#endif
