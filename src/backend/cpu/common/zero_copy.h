/* Rows that the proxy sends from the caller's array: see net/proxy/zero_copy.h. */
#ifndef TY_BACKEND_CPU_COMMON_ZERO_COPY_H
#define TY_BACKEND_CPU_COMMON_ZERO_COPY_H

#include "backend/cpu/common/commands.h"

/* Whether this call's input stays long enough, and has its rows as they go on the wire. */
bool ty_cpu_can_zero_copy(const ty_cpu_lane *lane);

/* Before the command that sends them. The proxy reads `rows` until ty_cpu_await_zero_copy returns.
 */
void ty_cpu_zero_copy(const ty_cpu_lane *lane, int32_t peer, const ty_chunk *chunk,
                      const uint8_t *rows);

/* Waits until the proxy has read all such rows, even if the group has failed. */
void ty_cpu_await_zero_copy(const ty_cpu_lane *lane);

#endif
