/* A CPU can lend rows to its proxy, which then sends them from where they lie, if its transport
 * reads memory that is not registered. That saves a copy into the NIC buffer. Such a command has
 * TY_HAS_ZERO_COPY, and one line of the send ring, which holds a ty_zero_copy_source.
 *
 * The rows are the lender's again when the queue has drained past the command. A proxy sees to it
 * that this happens soon after its rank has failed, whatever its peers do. */
#ifndef TY_NET_PROXY_ZERO_COPY_H
#define TY_NET_PROXY_ZERO_COPY_H

#include "protocol/remote.h"

enum { TY_HAS_ZERO_COPY = 1 << 7 };

typedef struct ty_zero_copy_source {
    const uint8_t *rows; /* a result's, or all of a dispatch's input */
    uint32_t row_bytes, pitch;
} ty_zero_copy_source;

#endif
