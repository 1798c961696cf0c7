/* A count of where a batch of tokens would go, with experts in their default places. */
#ifndef TY_COMPAT_HISTOGRAM_H
#define TY_COMPAT_HISTOGRAM_H

#include "protocol/seats.h"

typedef struct ty_routing_histogram {
    int32_t tokens, top_k, id_type;
    int32_t num_experts, ranks, islands;
    const void *ids; /* [tokens][top_k]; one that names no expert counts as none */
    /* The choices of each expert, then the tokens of each rank, then those of each island. */
    int32_t *counts;
    uint8_t *in_rank; /* [tokens][ranks] */
    int16_t island_of[TY_MAX_RANKS];
} ty_routing_histogram;

TY_INLINE int32_t ty_histogram_counters(const ty_routing_histogram *c)
{
    return c->num_experts + c->ranks + c->islands;
}

/* Or -1. */
TY_INLINE int32_t ty_histogram_expert(const ty_routing_histogram *c, int32_t token, int32_t slot)
{
    int64_t id = ty_load_id(c->ids, c->id_type, (int64_t)token * c->top_k + slot);
    return id >= 0 && id < c->num_experts ? (int32_t)id : -1;
}

TY_INLINE int32_t ty_histogram_rank(const ty_routing_histogram *c, int32_t expert)
{
    return ty_contiguous_seat(c->num_experts, c->ranks, expert).rank;
}

/* Local, and needs no group. On a GPU it is queued in `stream`. */
ty_status ty_count_routing(int32_t device, int32_t index, const ty_routing_histogram *histogram,
                           void *stream);

#endif
