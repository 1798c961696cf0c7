/* How many rows a routing puts on each kind of link. */
#include "rig/reference.h"
#include "rig/slots.h"

static void count_token(rig_traffic *rows, const rig_plan *plan, int32_t home, int32_t token,
                        int32_t wanted, bool each_slot)
{
    bool shared = plan->routing.route == TY_ROUTE_RELAYED && !each_slot;
    for (int32_t slot = 0; slot < plan->routing.top_k; slot++) {
        int32_t rank = rank_at(plan, token, slot);
        if (rank < 0 || (wanted != RIG_ANY_RANK && rank != wanted) ||
            (!each_slot && slot != last_slot_on(plan, token, rank)))
            continue;
        int32_t island = island_of(plan, rank);
        if (rank == home) {
            rows->own++;
        } else if (island == island_of(plan, home)) {
            rows->local++;
        } else {
            rows->remote++;
            rows->network += !shared || slot == last_slot_in(plan, token, island);
        }
    }
}

rig_traffic rig_count_rows(const rig_plan *plan, int32_t home, int32_t rank, bool each_slot)
{
    const int32_t *firsts = plan->routing.firsts;
    rig_traffic rows = {0};
    for (int32_t from = 0; from < plan->routing.ranks; from++) {
        if (home != RIG_ANY_RANK && from != home)
            continue;
        for (int32_t token = firsts[from]; token < firsts[from + 1]; token++)
            count_token(&rows, plan, from, token, rank, each_slot);
    }
    return rows;
}
