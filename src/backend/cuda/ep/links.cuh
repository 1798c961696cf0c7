/* A home's tokens by link: see protocol/links.h. A warp counts them in its stage, and needs no
 * other warp's work. */
#ifndef TY_BACKEND_CUDA_EP_LINKS_CUH
#define TY_BACKEND_CUDA_EP_LINKS_CUH

#include "backend/cuda/device/headers.cuh"
#include "backend/cuda/device/mover.cuh"
#include "backend/cuda/ep/entries.cuh"

/* Tokens of this rank's batch. Until they are `resolved`, their seats come from the caller's ids.
 */
typedef struct token_run {
    int32_t first, end;
    bool resolved;
} token_run;

/* This thread's ty_link_to, in the tile that starts the run. */
DEVICE int32_t load_link(block_task task, token_tile s, token_run run)
{
    const ty_plan_view *plan = &task.round->plan;
    int32_t token = run.first + s.token;
    ty_seat seat = {-1, 0};
    if (s.token >= s.tokens || token >= run.end)
        return 0;
    if (run.resolved)
        seat = plan->choices[token * plan->top_k + s.slot].seat;
    else
        ty_choose_seat(task.dispatch, token, s.slot, ty_id_of(task.dispatch, token, s.slot), &seat);
    return ty_link_to(task.ctx, seat.rank);
}

/* The threads of a tile that have a row for this one's link. In a dispatch only one of a token's
 * threads has. */
DEVICE uint32_t rows_on_link(block_task task, token_tile s, int32_t link)
{
    uint32_t same = threads_matching((uint32_t)link, (uint32_t)map(task)->ranks);
    bool repeats = ty_kind(task.round) == TY_KIND_DISPATCH &&
                   (same & bits_below(warp_lane())) >> (warp_lane() - s.slot);
    return same & __ballot_sync(ALL, link && !repeats);
}

/* [ranks], all zero. */
DEVICE int32_t *clear_link_counts(block_task task, mover *m)
{
    int32_t *rows = (int32_t *)m->stage;
    free_stage(m);
    m->touched = true;
    for (int32_t link = warp_lane(); link < map(task)->ranks; link += WARP)
        rows[link] = 0;
    __syncwarp();
    return rows;
}

/* Each tile's links are loaded while the one before it is counted. */
DEVICE void count_by_link(block_task task, int32_t *rows, token_run run)
{
    token_tile s = token_tile_of(&task.round->plan);
#pragma unroll 1
    for (int32_t next = load_link(task, s, run); run.first < run.end;) {
        int32_t link = next;
        run.first += s.tokens;
        next = load_link(task, s, run);
        uint32_t same = rows_on_link(task, s, link);
        if (warp_lane() == lowest_bit(same))
            rows[link] += __popc(same);
        __syncwarp();
    }
}

/* Where this thread's slot of a tile of the chunk goes in the NIC buffer, or NULL. */
DEVICE uint8_t *place_on_link(block_task task, mover *m, const ty_chunk *chunk, token_run tile)
{
    token_tile s = token_tile_of(&task.round->plan);
    int32_t link = load_link(task, s, tile), *rows = clear_link_counts(task, m);
    uint32_t same = rows_on_link(task, s, link);
    if (!__any_sync(ALL, link))
        return NULL;
    count_by_link(task, rows, {chunk->first, tile.first, tile.resolved});
    int32_t row = rows[link] + __popc(same & bits_below(warp_lane()));
    __syncwarp();
    count_by_link(task, rows, {tile.first, chunk->end, tile.resolved});
#pragma unroll 1
    for (int32_t first = 0, before = 0; first < map(task)->ranks; first += WARP) {
        int32_t own = first + warp_lane() < map(task)->ranks ? rows[first + warp_lane()] : 0;
        int32_t through = before + running_sum(own);
        int32_t its = __shfl_sync(ALL, through - own, link % WARP);
        row += link / WARP * WARP == first ? its : 0;
        before = __shfl_sync(ALL, through, WARP - 1);
    }
    return same >> warp_lane() & 1 ? ty_packed_token(task.round, chunk, row) : NULL;
}

/* By the whole grid, in the send half of a call that is in order. Each warp tries some of the
 * longest chunks. */
DEVICE void shorten_chunks(block_task task, mover *m, bool resolved)
{
    int32_t longest = ty_own_longest_chunk(task.round), size = longest;
    int32_t tokens = task.round->plan.tokens;
    warp_set grid = whole_grid(task);
    for (int32_t first = grid.member * longest; size > 1 && first < tokens;) {
        int32_t most = 0, *rows = clear_link_counts(task, m);
        count_by_link(task, rows, {first, min(first + size, tokens), resolved});
        for (int32_t link = warp_lane(); link < map(task)->ranks; link += WARP)
            most = max(most, rows[link]);
        if (__any_sync(ALL, most > ty_link_room(task.round, size)))
            size /= 2;
        else if ((first += size) % longest == 0)
            first += (grid.size - 1) * longest;
    }
    if (size < longest && warp_lane() == 0)
        atomicMax(&task.launch->scratch->shortening, (uint32_t)(longest / size));
}

/* After that, by the warp that sends the headers: amends those that write_headers wrote. */
DEVICE void announce_chunks(block_task task, uint32_t header_flags)
{
    uint32_t longest = (uint32_t)ty_own_longest_chunk(task.round);
    uint32_t *shortening = &task.launch->scratch->shortening;
    if (!longest)
        return;
    header_flags |= longest / max(1U, *shortening) << TY_HEADER_CHUNK_SHIFT;
    for (int32_t peer = warp_lane(); peer < headers(task); peer += WARP)
        if (header_for(task, peer))
            header_for(task, peer)->flags = header_flags;
    __syncwarp();
    if (warp_lane() == 0)
        *shortening = 0;
}

#endif
