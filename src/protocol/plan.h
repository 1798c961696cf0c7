/* A plan, which is a resolved routing, in the device's memory. No other rank reads it.
 *
 * The home's side says where each choice of each token goes. The expert's side says which rows each
 * arriving token took. Both follow from prefix sums alone, which is why order is deterministic. */
#ifndef TY_PROTOCOL_PLAN_H
#define TY_PROTOCOL_PLAN_H

#include "protocol/seats.h"
#include "protocol/window.h"

/* One top-k slot of one token. Python's Group.destinations reads the seats in these, so
 * they have to start at the same place in a routing's memory for any number of tokens. */
typedef struct ty_choice {
    alignas(16) ty_seat seat;
    uint32_t slots;   /* the token's slots that go to the same rank, this one included */
    int32_t ordinal;  /* earlier choices of the same expert on this home */
    int32_t position; /* earlier tokens that go to the same rank */
} ty_choice;

typedef struct ty_plan_head {
    uint32_t name;           /* zero if its dispatch failed here */
    int32_t most_tokens;     /* the largest batch of any rank */
    int32_t arrivals, slots; /* the tokens that came, and their choices of this rank's experts */
    uint64_t round;          /* of its dispatch */
} ty_plan_head;

/* In `arrival_rows`: a slot that went to another rank, and one that this rank had no room for. */
enum { TY_ROW_ELSEWHERE = -1, TY_ROW_DROPPED = -2 };

/* A plan's shape, and its arrays. L is the map's local_experts. */
typedef struct ty_plan_view {
    int32_t tokens, top_k, num_experts;
    int32_t seats;         /* on all ranks: num_experts, and with a placement the spares */
    int32_t local_experts; /* this rank's own number */
    int32_t layout, alignment, expert_stride, id_type;
    int32_t most_arrivals; /* that it has records for, if it drops what overflows; else zero */
    /* In the routing's memory. */
    ty_plan_head *head;
    int32_t *sent;   /* [ranks][L] choices of each expert, then [ranks] tokens for each rank */
    int32_t *firsts; /* [ranks + 1] the first arrival from each source, then their total */
    int32_t *token_counts; /* [ranks] each source's token count */
    int32_t *bases;        /* [ranks][L] each source's first row of each local expert */
    ty_choice *choices;    /* [tokens][top_k], followed by ty_kept_sides */
    /* In the output's memory, by arrival: source rank, then token. */
    int32_t *arrival_tokens; /* [arrivals] */
    int32_t *arrival_rows;   /* [arrivals][top_k]: the slot's row, or a TY_ROW_* */
    int32_t *first_choices;  /* [arrivals], on the relayed route: as in a remote one's entry */
} ty_plan_view;

/* [tokens][top_k]: the side values of the dispatch that resolved the plan, if it had any. A combine
 * can apply these, whatever has become of the caller's array. A replay leaves them alone. */
TY_INLINE float *ty_kept_sides(const ty_plan_view *plan)
{
    return (float *)(plan->choices + (int64_t)plan->tokens * plan->top_k);
}

/* A bin is one counter of the histogram `sent`: there is one for each seat, then each rank. */
TY_INLINE int32_t ty_bins(const ty_window_map *map)
{
    return map->ranks * (map->local_experts + 1);
}

TY_INLINE int32_t ty_expert_bin(const ty_window_map *map, ty_seat seat)
{
    return seat.rank * map->local_experts + seat.local;
}

TY_INLINE int32_t ty_rank_bin(const ty_window_map *map, int32_t rank)
{
    return map->ranks * map->local_experts + rank;
}

/* Each points the view into one of the plan's two memories, and returns the bytes needed. */
TY_INLINE uint64_t ty_plan_lay_out_routing(const ty_window_map *map, int32_t tokens,
                                           uintptr_t memory, ty_plan_view *view)
{
    uint64_t ranks = (uint64_t)map->ranks, word = sizeof(int32_t), end = 0;
    uint64_t choices = (uint64_t)tokens * (uint64_t)map->top_k;
    view->head = (ty_plan_head *)(memory + ty_carve(&end, sizeof(ty_plan_head)));
    view->sent = (int32_t *)(memory + ty_carve(&end, (uint64_t)ty_bins(map) * word));
    view->firsts = (int32_t *)(memory + ty_carve(&end, (ranks + 1) * word));
    view->token_counts = (int32_t *)(memory + ty_carve(&end, ranks * word));
    view->bases = (int32_t *)(memory + ty_carve(&end, ranks * (uint64_t)map->local_experts * word));
    view->choices =
        (ty_choice *)(memory + ty_carve(&end, choices * (sizeof(ty_choice) + sizeof(float))));
    return end;
}

/* Every arrival takes a row, so the capacity bounds their number, unless the plan drops. */
TY_INLINE uint64_t ty_plan_lay_out_arrivals(const ty_window_map *map, int64_t capacity,
                                            uintptr_t memory, ty_plan_view *view)
{
    uint64_t column = (uint64_t)capacity * sizeof(int32_t), end = 0;
    view->arrival_tokens = (int32_t *)(memory + ty_carve(&end, column));
    view->arrival_rows = (int32_t *)(memory + ty_carve(&end, column * (uint64_t)map->top_k));
    view->first_choices =
        (int32_t *)(memory + ty_carve(&end, map->remote.route == TY_ROUTE_RELAYED ? column : 0));
    return end;
}

#endif
