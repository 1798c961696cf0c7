/* The send half of a small dispatch. A block's writers publish its run of tokens, and its signaller
 * lists them and raises their row flags. The header block sends the counts and the headers. */
#ifndef TY_BACKEND_CUDA_EP_SMALL_PUBLISH_CUH
#define TY_BACKEND_CUDA_EP_SMALL_PUBLISH_CUH

#include "backend/cuda/ep/publish.cuh"
#include "backend/cuda/ep/small_round.cuh"
#include "backend/cuda/ep/small_route.cuh"

/* A writer's part of the block's run; `first` is a token. With `simple_send`, every writer has the
 * same slice of each token, which it casts or copies in registers. */
DEVICE share share_of_run(block_task task, small_roles roles, run own)
{
    warp_set all = {roles.me - roles.first_writer, writers(roles)};
    bool simple = task.launch->simple_send;
    share mine =
        share_of(all, simple ? 1 : own.end - own.first, task.dispatch->input_row_bytes, CAST_TILE);
    bool idle = simple && mine.first > 0;
    mine.first = idle ? own.end : mine.first + own.first;
    mine.stride = simple ? 1 : mine.stride;
    return mine;
}

/* What a writer holds at once. */
#define HELD_TILES 2

typedef struct held_tiles {
    channels loaded[HELD_TILES];
    cast_result cast[HELD_TILES];
    float global_scale;
} held_tiles;

/* These three take the first tiles of `part`. */
DEVICE void load_tiles(block_task task, held_tiles *held, int32_t token, span part)
{
#pragma unroll
    for (uint32_t i = 0; i < HELD_TILES; i++)
        held->loaded[i] = load_whole_channels(input_row(task, token), from_tile(part, i));
    if (microscales(task))
        held->global_scale = load_global_scale(task);
}

/* This cast is long, and fetching an instruction takes longer than running it again. Tiles move
 * down a place in each turn, since registers cannot be indexed. */
DEVICE void cast_nvfp4_tiles(held_tiles *held)
{
    static_assert(HELD_TILES == 2, "one move shifts them all");
#pragma unroll 1
    for (int i = 0; i < HELD_TILES; i++) {
        held->cast[0] = held->cast[1];
        held->cast[1] = nvfp4_tile(&held->loaded[0], held->global_scale);
        held->loaded[0] = held->loaded[1];
    }
}

DEVICE void cast_tiles(block_task task, held_tiles *held)
{
    if (!task.is_basic && task.round->row.scale_type == TY_SCALES_NVFP4) {
        cast_nvfp4_tiles(held);
        return;
    }
#pragma unroll
    for (int i = 0; task.round->row.scale_group && i < HELD_TILES; i++)
        held->cast[i] = microscales(task) ? mxfp8_tile(&held->loaded[i])
                                          : cast_tile(&task.round->row, &held->loaded[i]);
}

DEVICE void store_tiles(block_task task, const held_tiles *held, int32_t token, span part)
{
    uint8_t *row = ty_own_row(task.round, token);
#pragma unroll
    for (uint32_t i = 0; i < HELD_TILES; i++) {
        span tile = from_tile(part, i);
        if (!task.round->row.scale_group)
            store_whole_channels(row, tile, &held->loaded[i]);
        else if (tile.begin < tile.end && microscales(task))
            store_microscaled(&task.round->row, row, tile, held->cast[i]);
        else if (tile.begin < tile.end)
            store_cast(&task.round->row, row, tile, held->cast[i]);
    }
}

/* By the writers' thread `me` of `all`: the scales that came with the run's tokens, of 4 bytes. */
DEVICE void copy_scales(block_task task, run own, int32_t me, int32_t all)
{
    const ty_scales *scales = &task.dispatch->scales;
#pragma unroll 1
    for (int32_t token = own.first; token < own.end; token++)
#pragma unroll 1
        for (int32_t i = me; i < task.round->row.num_scales; i += all)
            ((uint32_t *)(ty_own_row(task.round, token) + task.round->row.scales_offset))[i] =
                ((const uint32_t *)
                     scales->at)[token * scales->row_stride + i * scales->column_stride];
}

/* Any rows, and longer runs. */
COLD void publish_with_mover(block_task task, share mine, int32_t end)
{
    mover m = start_mover(task);
    fence_tma(task);
    publish_tokens(task, &m, mine, 0, end, 0);
    fence_tma(task);
}

/* By thread `me` of `all` in the header block. */
DEVICE void send_small_counts(block_task task, int32_t me, int32_t all)
{
#pragma unroll 1
    for (int32_t bin = me; bin < ty_bins(map(task)); bin += all) {
        int32_t rank = bin - ty_rank_bin(map(task), 0);
        int32_t count = rank < 0 ? choices_sent(task, bin) : tokens_sent(task, rank);
        send_count(task, bin, count);
        if (!task.round->reuses_plan)
            task.round->plan.sent[bin] = count;
    }
}

/* By a writer. Before the lane is open it touches no window. */
DEVICE void publish_run(block_task task, small_roles roles, run own, share mine)
{
    int32_t me = (int32_t)threadIdx.x - roles.first_writer * WARP, all = writers(roles) * WARP;
    bool simple = task.launch->simple_send, holds = simple && mine.first < own.end;
    int32_t token = mine.first;
    span part = mine.part;
    held_tiles held = {};
#pragma unroll 1
    for (bool open = false;; open = true) { /* the first tiles are cast before the lane is open */
        if (holds)
            load_tiles(task, &held, token, part);
        if (!open && !task.round->reuses_plan)
            count_small_batch(task, own, me, all);
        if (holds)
            cast_tiles(task, &held);
        if (!open)
            sync_warps(LANE_OPEN, writers(roles) + 1);
        if (!holds || !task.block->writes_rows)
            break;
        store_tiles(task, &held, token, part);
        part = from_tile(part, HELD_TILES);
        if (part.begin >= part.end) {
            part = mine.part;
            token++;
        }
        if (token == own.end)
            break;
    }
    if (simple && task.dispatch->scales.at && task.block->writes_rows)
        copy_scales(task, own, me, all);
    if (RARELY(!simple && mine.first < own.end && task.block->writes_rows))
        publish_with_mover(task, mine, own.end);
    if (is_header_block(task) && !task.block->group_failed)
        send_small_counts(task, me, all);
    sync_warps(ROWS_WRITTEN, writers(roles) + 1);
}

/* A token's first slot on a rank raises the flag there. */
DEVICE void flag_choice(block_task task, token_tile s, ty_choice choice)
{
    if (choice.seat.rank >= 0 && s.slot == lowest_bit(choice.slots))
        raise_row_flag(task, choice.seat.rank, choice.position);
}

COLD void flag_later_tiles(block_task task, run own)
{
    const ty_plan_view *plan = &task.round->plan;
    token_tile s = token_tile_of(plan);
    for (int32_t token = own.first + s.tokens + s.token; s.token < s.tokens && token < own.end;
         token += s.tokens)
        flag_choice(task, s, plan->choices[token * plan->top_k + s.slot]);
}

/* By the signaller. */
DEVICE void signal_run(block_task task, small_roles roles, run own, token_tile s,
                       const uint64_t *done)
{
    bool has_tokens = own.first < own.end;
    small_tile tile = load_small_tile(task, s, own.first, own.end);
    bool group_ok = await_lane(task, done);
    ty_precheck checked = ty_precheck_call(task.round);
    bool writes_rows = group_ok && checked.fault.code == TY_FAULT_NONE;
    if (warp_lane() == 0)
        task.block->writes_rows = writes_rows;
    if (has_tokens && !task.round->reuses_plan)
        seat_tile(task, s, &tile);
    sync_warps(LANE_OPEN, writers(roles) + 1);
    uint32_t first_bad = task.block->first_bad;
    pass_own_call(task, roles, writes_rows && !first_bad);
    if (!task.launch->receives)
        launch_dependents();

    bool has_later_tiles = writes_rows && own.first + s.tokens < own.end;
    if (has_tokens && writes_rows)
        list_tile(task, s, own, &tile);
    if (RARELY(has_later_tiles))
        list_later_tiles(task, own, tile.choice.seat);
    bool sends_headers = is_header_block(task) && group_ok;
    if (sends_headers)
        fill_headers(task, checked.plan_name, TY_HEADER_ROW_FLAGS, 0, &checked.fault);
    if (RARELY(sends_headers && first_bad))
        announce_bad_input(task, first_bad);
    sync_warps(ROWS_WRITTEN, writers(roles) + 1);
    if (sends_headers || (has_tokens && writes_rows))
        release_small(task);
    if (writes_rows)
        flag_choice(task, s, tile.choice);
    if (RARELY(has_later_tiles))
        flag_later_tiles(task, own);
}

#endif
