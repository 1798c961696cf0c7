/* If the transport can read unregistered memory, a CPU rank has its proxy send rows straight from
 * the caller's array, which saves a copy into the NIC buffer. Such a command has TY_HAS_ZERO_COPY,
 * and a ty_zero_copy_source in one line of the send ring.
 *
 * The caller may reuse the rows once the queue has drained past the command. If the rank fails, the
 * proxy ensures that this happens soon, whatever its peers do. */
#ifndef TY_NET_PROXY_ZERO_COPY_H
#define TY_NET_PROXY_ZERO_COPY_H

#include "protocol/remote.h"

enum { TY_HAS_ZERO_COPY = 1 << 7 };

typedef struct ty_zero_copy_source {
    const uint8_t *rows; /* a result's, or all of a dispatch's input */
    uint32_t row_bytes, pitch;
} ty_zero_copy_source;

#endif
