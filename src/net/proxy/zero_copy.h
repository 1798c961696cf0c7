/* A link's rows may lie together in the caller's array already. If the transport can read
 * unregistered memory, a CPU rank then saves packing them, and tells its proxy where they are.
 *
 * The caller may reuse the rows once the queue has drained past the command that sends them. If the
 * rank fails, the proxy ensures that this happens soon, whatever its peers do. */
#ifndef TY_NET_PROXY_ZERO_COPY_H
#define TY_NET_PROXY_ZERO_COPY_H

#include <string.h>

#include "protocol/remote.h"

/* The packed rows of a batch or chunk for `peer` start at the address in its `result`. */
enum { TY_COMMAND_ZERO_COPY = UINT8_MAX };

static inline ty_command ty_zero_copy_command(int32_t lane, int32_t peer, const ty_chunk *chunk,
                                              const uint8_t *rows)
{
    ty_command command = ty_chunk_command(TY_COMMAND_ZERO_COPY, lane, peer, chunk, 0);
    memcpy(&command.result, &rows, sizeof rows);
    return command;
}

#endif
