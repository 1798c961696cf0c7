/* Giving commands to the proxy. */
#ifndef TY_BACKEND_CPU_COMMON_COMMANDS_H
#define TY_BACKEND_CPU_COMMON_COMMANDS_H

#include "backend/cpu/common/wait.h"
#include "net/proxy/zero_copy.h"

/* Waits until the queue has room for the command, and returns where its row goes. NULL if the group
 * has failed. */
uint8_t *ty_cpu_reserve(const ty_cpu_lane *lane, const ty_command *command);

/* Hands over the command last reserved for. */
void ty_cpu_hand_over(const ty_cpu_lane *lane, ty_command command);

/* Both at once, for a command that has no row. */
void ty_cpu_command(const ty_cpu_lane *lane, ty_command command);

/* Whether the rows of this chunk can be lent. A batch's cannot: a send half waits for nobody. */
static inline bool ty_cpu_may_lend(const ty_cpu_lane *lane, const ty_chunk *chunk)
{
    return lane->cpu->device.may_lend && chunk->slot != TY_BATCH_SLOT;
}

/* Gives a command whose rows stay where they are, until ty_cpu_reclaim. */
void ty_cpu_lend(const ty_cpu_lane *lane, ty_command command, const ty_round *round,
                 const uint8_t *rows);

/* Waits until the proxy is through with all loans, even if the group has failed. */
void ty_cpu_reclaim(const ty_cpu_lane *lane);

#endif
