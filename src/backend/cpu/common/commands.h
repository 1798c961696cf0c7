/* Queueing commands for the proxy thread. */
#ifndef TY_BACKEND_CPU_COMMON_COMMANDS_H
#define TY_BACKEND_CPU_COMMON_COMMANDS_H

#include "backend/cpu/common/wait.h"

/* Waits until the queue has room for the command. False if the group has failed. */
bool ty_cpu_reserve(const ty_cpu_lane *lane, const ty_command *command);

/* Submits the command last reserved for. */
void ty_cpu_submit(const ty_cpu_lane *lane, ty_command command);

/* Both at once, for a command that has no row. */
void ty_cpu_command(const ty_cpu_lane *lane, ty_command command);

/* The queue position up to which the proxy has finished with the commands and their rows. */
uint64_t ty_cpu_drained(const ty_rank_context *ctx);

/* Wakes the proxy, and notes that this poll is waiting for it. Returns false. */
bool ty_cpu_miss_proxy(ty_cpu_poll *poll);

#endif
