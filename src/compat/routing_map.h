/* HybridEP gives a routing a column for each expert, where a dispatch takes one for each slot. */
#ifndef TY_COMPAT_ROUTING_MAP_H
#define TY_COMPAT_ROUTING_MAP_H

#include "protocol/seats.h"

/* Packing reads `given_ids`, or else `map`, and `probs`. Unpacking reads `ids` and `weights`. */
typedef struct ty_routing_map {
    int32_t tokens, experts, top_k, id_bytes;
    const void *given_ids; /* [tokens][top_k] of 2, 4 or 8 bytes; a repeat becomes -1 */
    uint8_t *map;          /* [tokens][experts], optional */
    float *probs;          /* [tokens][experts], optional */
    /* [tokens][top_k]. A token of a map with too many experts gets their number, negated, as its
     * first id. A dispatch refuses that, as it does a given id that is out of range. */
    int32_t *ids;
    float *weights; /* [tokens][top_k], if there are probs */
} ty_routing_map;

/* Local, and needs no group. On a GPU it is queued in `stream`. */
ty_status ty_convert_routing(int32_t device, int32_t index, const ty_routing_map *routing,
                             bool packs, void *stream);

TY_INLINE bool ty_map_has(const ty_routing_map *r, int32_t id)
{
    return id >= 0 && id < r->experts;
}

TY_INLINE void ty_map_set_slot(const ty_routing_map *r, int64_t token, int32_t slot, int32_t id)
{
    r->ids[token * r->top_k + slot] = id;
    if (r->weights)
        r->weights[token * r->top_k + slot] =
            ty_map_has(r, id) ? r->probs[token * r->experts + id] : 0.0F;
}

/* Once the token's `chosen` experts have taken their slots. */
TY_INLINE void ty_map_close_slot(const ty_routing_map *r, int64_t token, int32_t slot,
                                 int32_t chosen)
{
    if (slot >= chosen || (slot == 0 && chosen > r->top_k))
        ty_map_set_slot(r, token, slot, slot >= chosen ? -1 : -chosen);
}

TY_INLINE int32_t ty_map_given_id(const ty_routing_map *r, int64_t at)
{
    if (r->id_bytes == 2)
        return ((const int16_t *)r->given_ids)[at];
    int64_t id = ty_load_id(r->given_ids, r->id_bytes == 8 ? TY_IDS_INT64 : TY_IDS_INT32, at);
    return (int32_t)TY_MAX(INT32_MIN, TY_MIN(id, INT32_MAX));
}

TY_INLINE void ty_map_copy_slot(const ty_routing_map *r, int64_t token, int32_t slot)
{
    int32_t id = ty_map_given_id(r, token * r->top_k + slot);
    bool repeats = false;
    for (int32_t earlier = 0; earlier < slot; earlier++)
        repeats |= ty_map_given_id(r, token * r->top_k + earlier) == id;
    ty_map_set_slot(r, token, slot, repeats ? -1 : id);
}

TY_INLINE void ty_map_set_expert(const ty_routing_map *r, int64_t token, int32_t expert,
                                 bool chosen, float weight)
{
    if (r->map)
        r->map[token * r->experts + expert] = chosen;
    if (r->probs)
        r->probs[token * r->experts + expert] = weight;
}

/* Once the token's columns have been cleared. */
TY_INLINE void ty_map_unpack_slot(const ty_routing_map *r, int64_t token, int32_t slot)
{
    int64_t at = token * r->top_k + slot;
    if (ty_map_has(r, r->ids[at]))
        ty_map_set_expert(r, token, r->ids[at], true, r->weights ? r->weights[at] : 0.0F);
}

#endif
