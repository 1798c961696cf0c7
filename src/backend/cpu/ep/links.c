#include "backend/cpu/ep/links.h"

int32_t ty_cpu_links_of(const ty_cpu_lane *lane, int32_t token, int32_t links[TY_MAX_TOP_K])
{
    const ty_plan_view *plan = &lane->call->plan;
    int32_t count = 0;
    for (int32_t slot = 0; slot < plan->top_k; slot++) {
        int32_t link =
            ty_link_to(lane->ctx, plan->choices[(int64_t)token * plan->top_k + slot].seat.rank);
        bool is_new = link != 0;
        for (int32_t i = 0; i < count && lane->kind == TY_KIND_DISPATCH; i++)
            is_new &= links[i] != link;
        if (is_new)
            links[count++] = link;
    }
    return count;
}

/* Counts those tokens' rows in each link's `packed`, and returns the largest count. */
static int32_t count_rows(const ty_cpu_lane *lane, int32_t first, int32_t end)
{
    int32_t most = 0, links[TY_MAX_TOP_K];
    for (int32_t link = 0; link < lane->ranks; link++)
        lane->cpu->peers[link].packed = 0;
    for (int32_t token = first; token < end; token++) {
        for (int32_t i = ty_cpu_links_of(lane, token, links) - 1; i >= 0; i--) {
            ty_cpu_peer *link = &lane->cpu->peers[links[i]];
            link->run_first = link->packed++ ? link->run_first : token;
            link->run_end = token + 1;
            most = TY_MAX(most, link->packed);
        }
    }
    return most;
}

void ty_cpu_place_links(const ty_cpu_lane *lane, const ty_dispatch_job *job, const ty_chunk *chunk)
{
    bool can_zero_copy = ty_cpu_can_zero_copy(lane);
    count_rows(lane, chunk->first, chunk->end);
    for (int32_t turn = 0, first = 0; turn < lane->ranks; turn++) {
        ty_cpu_peer *link = &lane->cpu->peers[turn];
        int32_t rows = link->packed;
        link->packed = first;
        link->is_zero_copy = can_zero_copy && rows && link->run_end - link->run_first == rows;
        if (link->is_zero_copy)
            ty_cpu_zero_copy(lane, ty_cpu_in_turn(lane, turn), chunk,
                             job->rows + (size_t)link->run_first * job->round.row.bytes);
        else
            first += rows;
    }
}

void ty_cpu_find_busy_links(const ty_cpu_lane *lane)
{
    for (int32_t rank = 0; rank < lane->ranks; rank++)
        lane->cpu->peers[rank].has_tokens = false;
    for (int32_t rank = 0; rank < lane->ranks; rank++)
        if (ty_is_remote(lane->ctx, rank) && lane->call->plan.sent[ty_rank_bin(lane->map, rank)])
            lane->cpu->peers[lane->ctx->peers[rank].our_relay].has_tokens = true;
}

uint32_t ty_cpu_choose_chunks(const ty_cpu_lane *lane)
{
    const ty_round *round = lane->call;
    int32_t size = ty_own_longest_chunk(round), tokens = round->plan.tokens;
    for (int32_t first = 0; size > 1 && first < tokens;) {
        if (count_rows(lane, first, TY_MIN(first + size, tokens)) <= ty_link_room(round, size))
            first += size;
        else
            size /= 2;
    }
    return (uint32_t)size << TY_HEADER_CHUNK_SHIFT;
}
