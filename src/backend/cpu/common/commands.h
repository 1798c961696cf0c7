/* Giving orders to the courier. */
#ifndef TY_BACKEND_CPU_COMMON_COMMANDS_H
#define TY_BACKEND_CPU_COMMON_COMMANDS_H

#include "backend/cpu/common/wait.h"
#include "net/proxy/zero_copy.h"

/* Waits until the queue has room for the order, and returns where its row goes. NULL if the group
 * has failed. */
uint8_t *ty_cpu_reserve(const ty_cpu_lane *lane, const ty_order *order);

/* Hands over the order last reserved for. */
void ty_cpu_hand_over(const ty_cpu_lane *lane, ty_order order);

/* Both at once, for an order that has no row. */
void ty_cpu_order(const ty_cpu_lane *lane, ty_order order);

/* Whether the rows of this chunk can be lent. A batch's cannot: a send half waits for nobody. */
static inline bool ty_cpu_may_lend(const ty_cpu_lane *lane, const ty_chunk *chunk)
{
    return lane->cpu->device.may_lend && chunk->slot != TY_BATCH_SLOT;
}

/* Gives an order whose rows stay where they are, until ty_cpu_reclaim. */
void ty_cpu_lend(const ty_cpu_lane *lane, ty_order order, const ty_round *round,
                 const uint8_t *rows);

/* Waits until the courier is through with all loans, even if the group has failed. */
void ty_cpu_reclaim(const ty_cpu_lane *lane);

#endif
