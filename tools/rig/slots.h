/* What the parts of the reference ask about a token's slots. */
#ifndef RIG_SLOTS_H
#define RIG_SLOTS_H

#include "rig/inputs.h"

static inline int32_t id_at(const rig_plan *plan, int32_t token, int32_t slot)
{
    return plan->routing.ids[(int64_t)token * plan->routing.top_k + slot];
}

static inline float weight_at(const rig_plan *plan, uint64_t seed, int32_t token, int32_t slot)
{
    const float *given = plan->routing.weights;
    return given ? given[(int64_t)token * plan->routing.top_k + slot]
                 : rig_weight(seed, token, slot);
}

static inline bool is_dropped(const rig_plan *plan, int32_t token, int32_t slot)
{
    return plan->is_dropped[(int64_t)token * plan->routing.top_k + slot];
}

/* The rank that a slot names, or -1. */
static inline int32_t rank_at(const rig_plan *plan, int32_t token, int32_t slot)
{
    int32_t id = id_at(plan, token, slot);
    return id < 0 ? -1 : plan->expert_rank[id];
}

/* The token's last slot on `rank`, or -1. */
static inline int32_t last_slot_on(const rig_plan *plan, int32_t token, int32_t rank)
{
    int32_t slot = plan->routing.top_k - 1;
    while (slot >= 0 && rank_at(plan, token, slot) != rank)
        slot--;
    return slot;
}

static inline int32_t island_of(const rig_plan *plan, int32_t rank)
{
    return plan->routing.island_of ? plan->routing.island_of[rank] : 0;
}

/* The token's last slot on `island`, or -1. */
static inline int32_t last_slot_in(const rig_plan *plan, int32_t token, int32_t island)
{
    int32_t slot = plan->routing.top_k - 1;
    while (slot >= 0 && (rank_at(plan, token, slot) < 0 ||
                         island_of(plan, rank_at(plan, token, slot)) != island))
        slot--;
    return slot;
}

/* Whether each slot's row travels home by itself. If not, a rank makes one row of a token. */
static inline bool returns_every_slot(const rig_plan *plan, int32_t sum)
{
    return plan->routing.layout == TY_LAYOUT_EXPERT && sum == TY_SUM_EXACT;
}

#endif
