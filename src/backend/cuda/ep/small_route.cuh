/* Resolves a small batch's routing, with no block waiting for another.
 *
 * Each block takes a run of tokens. Its writers count the batch's choices for themselves, and its
 * signaller numbers the run's from there. */
#ifndef TY_BACKEND_CUDA_EP_SMALL_ROUTE_CUH
#define TY_BACKEND_CUDA_EP_SMALL_ROUTE_CUH

#include "backend/cuda/ep/route.cuh"

#define BATCH_WORDS (TY_SMALL_BATCH / 32)

/* They lie in the stages of the warps that move no rows, and start as zeros. */
typedef struct small_counters {
    uint32_t *listed;     /* [ranks][BATCH_WORDS]: a bit for each token that goes to the rank */
    uint32_t *totals;     /* [ranks][L]: the batch's choices of each expert */
    uint32_t *earlier;    /* [ranks][L]: those before the tile that is being numbered */
    int32_t *own_entries; /* [block_tokens]: one more than the token's position here, or zero */
} small_counters;

DEVICE small_counters small_counters_of(block_task task)
{
    uint32_t stage = (uint32_t)(warps() - TY_SMALL_DISPATCH_ROLES);
    uint32_t *listed = (uint32_t *)(stages(task) + stage * task.launch->stage_bytes);
    uint32_t *totals = listed + map(task)->ranks * BATCH_WORDS;
    int32_t seats = ty_rank_bin(map(task), 0);
    small_counters c = {listed, totals, totals + seats, (int32_t *)totals + 2 * seats};
    return c;
}

/* By the whole block, before prepare_small. */
DEVICE void clear_small_counters(block_task task)
{
    int32_t words = ty_small_counter_words(map(task), task.launch->block_tokens);
#pragma unroll 1
    for (int32_t i = (int32_t)threadIdx.x; i < words; i += (int32_t)blockDim.x)
        small_counters_of(task).listed[i] = 0;
}

DEVICE run run_of_block(block_task task)
{
    int32_t tokens = task.round->plan.tokens;
    int32_t first = min((int32_t)blockIdx.x * task.launch->block_tokens, tokens);
    run own = {first, min(first + task.launch->block_tokens, tokens)};
    return own;
}

/* ---- Counting, by the writers ---- */

/* The tokens before `earlier` count as such. */
DEVICE void count_seat(block_task task, int32_t token, ty_seat seat, int32_t earlier)
{
    small_counters c = small_counters_of(task);
    int32_t bin = ty_expert_bin(map(task), seat);
    atomicOr(&c.listed[seat.rank * BATCH_WORDS + (token >> 5)], 1U << (token & 31));
    atomicAdd(&c.totals[bin], 1U);
    if (token < earlier)
        atomicAdd(&c.earlier[bin], 1U);
}

DEVICE bool has_even_ids(block_task task)
{
    return task.launch->even_experts && !task.dispatch->mask;
}

/* Every `stride`-th choice in [first, end), given has_even_ids. */
DEVICE void count_even_choices(block_task task, int32_t first, int32_t end, int32_t stride,
                               int32_t earlier)
{
    enum { DEPTH = 5 };
    const ty_plan_view *plan = &task.round->plan;
#pragma unroll 1
    for (; first < end; first += DEPTH * stride) {
        int64_t ids[DEPTH];
#pragma unroll
        for (int i = 0; i < DEPTH; i++)
            ids[i] =
                ty_load_id(task.dispatch->ids, plan->id_type, min(first + i * stride, end - 1));
#pragma unroll
        for (int i = 0; i < DEPTH; i++) {
            int32_t index = first + i * stride;
            if (index >= end)
                break;
            if ((uint64_t)ids[i] < (uint32_t)plan->num_experts)
                count_seat(task, ty_div_small(index, plan->top_k),
                           even_seat(task, (uint32_t)ids[i]), earlier);
            else if (ids[i] != -1)
                note_bad_choice(task, index);
        }
    }
}

/* The same for any routing. */
COLD void count_any_choices(block_task task, int32_t first, int32_t end, int32_t stride,
                            int32_t earlier)
{
    int32_t top_k = task.round->plan.top_k;
    int64_t next = first < end ? ty_id_of(task.dispatch, 0, first) : -1;
    for (; first < end; first += stride) {
        int32_t token = ty_div_small(first, top_k);
        int64_t id = next;
        next = ty_id_of(task.dispatch, 0, min(first + stride, end - 1));
        ty_seat seat = seat_of(task, token, first - token * top_k, id);
        if (seat.rank >= 0)
            count_seat(task, token, seat, earlier);
    }
}

/* By the writers' thread `me` of `all`. A block that sends or reads headers needs the totals, and
 * has to see any bad id. Another needs only the tokens up to its `own`. */
DEVICE void count_small_batch(block_task task, run own, int32_t me, int32_t all)
{
    const ty_plan_view *plan = &task.round->plan;
    bool has_tokens = own.first < own.end;
    bool whole = is_header_block(task) || task.launch->simple_receive;
    int32_t end = (whole ? plan->tokens : has_tokens ? own.end : 0) * plan->top_k;
    if (has_even_ids(task))
        count_even_choices(task, me, end, all, has_tokens ? own.first : 0);
    else
        count_any_choices(task, me, end, all, has_tokens ? own.first : 0);
}

/* ---- After LANE_OPEN ---- */

/* How many of the tokens before `end` go to `rank`. */
DEVICE int32_t listed_before(block_task task, int32_t rank, int32_t end)
{
    const uint32_t *listed = small_counters_of(task).listed + rank * BATCH_WORDS;
    int32_t count = 0;
#pragma unroll 1
    for (; end > 0; end -= 32, listed++)
        count += __popc(end < 32 ? *listed & bits_below(end) : *listed);
    return count;
}

/* The batch's choices of an expert, by its bin, and its tokens for a rank. */
DEVICE int32_t choices_sent(block_task task, int32_t bin)
{
    return task.round->reuses_plan ? task.round->plan.sent[bin]
                                   : (int32_t)small_counters_of(task).totals[bin];
}

DEVICE int32_t tokens_sent(block_task task, int32_t rank)
{
    return task.round->reuses_plan ? task.round->plan.sent[ty_rank_bin(map(task), rank)]
                                   : listed_before(task, rank, task.round->plan.tokens);
}

/* ---- Numbering, by the signaller ---- */

/* This thread's part of a tile. Its loads can be in flight during a wait. */
typedef struct small_tile {
    bool exists;
    int32_t token;
    int64_t id;
    float side;
    ty_choice choice; /* from the plan in a replay, and otherwise filled in step by step */
} small_tile;

DEVICE small_tile load_small_tile(block_task task, token_tile s, int32_t first, int32_t end)
{
    int32_t token = first + s.token, index = token * task.round->plan.top_k + s.slot;
    small_tile t = {s.token < s.tokens && token < end, token, -1, 0.0F, {{-1, 0}, 0, 0, 0}};
    if (!t.exists)
        return t;
    t.side = side_at(task, 0, index);
    if (task.round->reuses_plan)
        t.choice = task.round->plan.choices[index];
    else
        t.id = ty_id_of(task.dispatch, 0, index);
    return t;
}

COLD ty_seat any_seat(block_task task, int32_t token, int32_t slot, int64_t id)
{
    return seat_of(task, token, slot, id);
}

/* All that needs no counts. The writers find any bad id. */
DEVICE void seat_tile(block_task task, token_tile s, small_tile *t)
{
    ty_choice *choice = &t->choice;
    if (RARELY(t->exists && !has_even_ids(task)))
        choice->seat = any_seat(task, t->token, s.slot, t->id);
    else if ((uint64_t)t->id < (uint32_t)task.round->plan.num_experts)
        choice->seat = even_seat(task, (uint32_t)t->id);
    uint32_t same_rank = __match_any_sync(ALL, (int32_t)choice->seat.rank);
    uint32_t same_expert = __match_any_sync(ALL, ty_expert_bin(map(task), choice->seat));
    if (choice->seat.rank < 0)
        return;
    choice->slots = same_rank >> (warp_lane() - s.slot) & ALL >> (WARP - task.round->plan.top_k);
    choice->ordinal = __popc(same_expert & bits_below(warp_lane()));
}

/* Completes the choice and the plan's record of it, and writes its entry. */
DEVICE void list_tile(block_task task, token_tile s, run own, small_tile *t)
{
    const ty_plan_view *plan = &task.round->plan;
    small_counters c = small_counters_of(task);
    ty_choice *choice = &t->choice;
    if (!task.round->reuses_plan && choice->seat.rank >= 0) {
        choice->ordinal += (int32_t)c.earlier[ty_expert_bin(map(task), choice->seat)];
        choice->position = listed_before(task, choice->seat.rank, t->token);
    }
    if (!task.round->reuses_plan && t->exists) {
        plan->choices[t->token * plan->top_k + s.slot] = *choice;
        ty_kept_sides(plan)[t->token * plan->top_k + s.slot] = t->side;
    }
    list_choice(task, *choice, t->token, s.slot, t->side, choice->position);
    if (choice->seat.rank == task.ctx->rank && s.slot == lowest_bit(choice->slots))
        c.own_entries[t->token - own.first] = choice->position + 1;
}

/* The rest of a run that is longer than a tile. `seat` is this thread's in the first. */
COLD void list_later_tiles(block_task task, run own, ty_seat seat)
{
    token_tile s = token_tile_of(&task.round->plan);
    for (int32_t first = own.first + s.tokens; first < own.end; first += s.tokens) {
        small_tile t = load_small_tile(task, s, first, own.end);
        __syncwarp();
        if (seat.rank >= 0)
            atomicAdd(&small_counters_of(task).earlier[ty_expert_bin(map(task), seat)], 1U);
        __syncwarp();
        if (!task.round->reuses_plan)
            seat_tile(task, s, &t);
        list_tile(task, s, own, &t);
        seat = t.choice.seat;
    }
}

#endif
