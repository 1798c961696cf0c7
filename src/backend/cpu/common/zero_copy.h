/* Two ways in which a CPU saves copies and network writes. A GPU uses neither. */
#ifndef TY_BACKEND_CPU_COMMON_ZERO_COPY_H
#define TY_BACKEND_CPU_COMMON_ZERO_COPY_H

#include "backend/cpu/common/commands.h"

/* Whether the proxy can send this chunk's rows straight from the caller's array. */
bool ty_cpu_can_zero_copy(const ty_cpu_lane *lane, const ty_chunk *chunk);

/* Queues such a command. The proxy reads `rows` until ty_cpu_await_zero_copy returns. */
void ty_cpu_zero_copy(const ty_cpu_lane *lane, ty_command command, const uint8_t *rows);

/* Waits until the proxy has read all such rows, even if the group has failed. */
void ty_cpu_await_zero_copy(const ty_cpu_lane *lane);

/* Whether remote results go to their sender's receive buffer instead of the return slots. There the
 * rows of consecutive tokens are contiguous, and travel in one write. */
bool ty_cpu_returns_to_recv_buffer(const ty_cpu_lane *lane, const ty_combine_job *job);

#endif
