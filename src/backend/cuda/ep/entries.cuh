/* What a home writes to its readers' windows in a dispatch: its counts, and for each reader a list
 * of the tokens to pull. */
#ifndef TY_BACKEND_CUDA_EP_ENTRIES_CUH
#define TY_BACKEND_CUDA_EP_ENTRIES_CUH

#include "backend/cuda/device/block.cuh"

/* The tokens that a warp handles at once: as many as fit, with one thread for each top-k slot. */
typedef struct token_tile {
    int32_t tokens;      /* in a tile */
    int32_t token, slot; /* this thread's; the token counts from the tile's first */
} token_tile;

DEVICE token_tile token_tile_of(const ty_plan_view *plan)
{
    int32_t token = ty_div_small(warp_lane(), plan->top_k);
    token_tile result = {ty_div_small(WARP, plan->top_k), token, warp_lane() - token * plan->top_k};
    return result;
}

DEVICE float side_at(block_task task, int32_t token, int32_t slot)
{
    const float *side = task.dispatch->side;
    return side ? side[token * task.round->plan.top_k + slot] : 0.0F;
}

/* Copies a choice to the control block, for the proxy to send. `index` is place * top_k + slot. */
DEVICE void list_for_proxy(block_task task, ty_choice choice, float side, int32_t index)
{
    ty_route_entry route_entry = {choice.seat, side};
    if (ty_route(task.ctx))
        ty_route_entries_at(&map(task)->remote, task.ctx->control, task.round->lane)[index] =
            route_entry;
}

/* Lists one slot of one token with its rank, if that is a neighbour, as entry number `index` of
 * those from its first place on. */
DEVICE void list_choice(block_task task, ty_choice choice, int32_t token, int32_t slot, float side,
                        int32_t index)
{
    if (choice.seat.rank < 0 || ty_is_remote(task.ctx, choice.seat.rank))
        return;
    ty_chunk batch = ty_whole_batch(0, 0);
    ty_entry *entry = ty_entry_at(map(task), peer_lanes(task)[choice.seat.rank], task.ctx->rank,
                                  ty_first_entry(task.ctx, task.ctx->rank, &batch) + index);
    ty_entry_slot entry_slot = {choice.seat.local, choice.ordinal, side, 0};
    ty_entry_slots(entry)[slot] = entry_slot;
    if (slot == lowest_bit(choice.slots)) {
        ty_entry head = {token, choice.slots, choice.position, 0};
        *entry = head;
    }
}

DEVICE void send_count(block_task task, int32_t bin, int32_t count)
{
    int32_t local_experts = map(task)->local_experts, rank_bins = ty_rank_bin(map(task), 0);
    int32_t rank = ty_div_small(bin, local_experts);
    if (ty_is_remote(task.ctx, bin < rank_bins ? rank : bin - rank_bins))
        ty_remote_sent_at(&map(task)->remote, task.ctx->control, task.round->lane,
                          task.block->round)[bin] = count;
    else if (bin < rank_bins)
        ty_counts_at(map(task), peer_lanes(task)[rank],
                     task.ctx->rank)[bin - rank * local_experts] = count;
    else
        ty_header_at(peer_lanes(task)[bin - rank_bins], task.ctx->rank)->arrivals = count;
}

/* For a replay: sends the counts that the plan holds, and if it `lists`, the entries too. */
DEVICE void replay_routing(block_task task, bool lists)
{
    const ty_plan_view *plan = &task.round->plan;
    int32_t me = (int32_t)(blockIdx.x * blockDim.x + threadIdx.x);
    int32_t all = task.launch->scan_blocks * (int32_t)blockDim.x;
    for (int32_t bin = me; bin < ty_bins(map(task)); bin += all)
        send_count(task, bin, plan->sent[bin]);
    for (int32_t i = me; lists && i < plan->tokens * plan->top_k; i += all) {
        ty_choice choice = plan->choices[i];
        float side = side_at(task, 0, i);
        list_choice(task, choice, i / plan->top_k, i % plan->top_k, side, choice.position);
        list_for_proxy(task, choice, side, i);
    }
}

/* One warp lists a chunk's tokens, counting each rank's in `listed`, [ranks] of shared memory. */
DEVICE void list_chunk(block_task task, const ty_ring *ring, const ty_chunk *chunk, int32_t *listed)
{
    const ty_plan_view *plan = &task.round->plan;
    token_tile s = token_tile_of(plan);
    for (int32_t peer = warp_lane(); peer < map(task)->ranks; peer += WARP)
        listed[peer] = 0;
    __syncwarp();
    for (int32_t first = chunk->first; first < chunk->end; first += s.tokens) {
        int32_t token = first + s.token, index = 0;
        float side = side_at(task, min(token, chunk->end - 1), s.slot);
        ty_choice choice = {{-1, 0}, 0, 0, 0};
        if (s.token < s.tokens && token < chunk->end) {
            choice = plan->choices[token * plan->top_k + s.slot];
            list_for_proxy(task, choice, side, (token - chunk->shift) * plan->top_k + s.slot);
        }
        int32_t leader = choice.slots ? warp_lane() - s.slot + lowest_bit(choice.slots) : 0;
        if (choice.slots && warp_lane() == leader)
            index = atomicAdd(&listed[choice.seat.rank], 1);
        index = __shfl_sync(ALL, index, leader);
        list_choice(task, choice, token, s.slot, side, chunk->slot * ring->chunk_tokens + index);
    }
    __syncwarp();
    for (int32_t peer = warp_lane(); peer < map(task)->ranks; peer += WARP)
        if (!ty_is_remote(task.ctx, peer))
            ty_ready_at(map(task), peer_lanes(task)[peer], task.ctx->rank, chunk->slot)->entries =
                listed[peer];
}

#endif
