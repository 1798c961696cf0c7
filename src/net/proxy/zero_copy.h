/* A CPU can lend rows to its courier, which then sends them from where they lie, if its transport
 * reads memory that is not enrolled. That saves a copy into the dock. Such an order has
 * TY_HAS_LOAN, and one line of the tray, which holds a ty_loan.
 *
 * The rows are the lender's again when the queue has drained past the order. A courier sees to it
 * that this happens soon after its rank has failed, whatever its peers do. */
#ifndef TY_NET_PROXY_ZERO_COPY_H
#define TY_NET_PROXY_ZERO_COPY_H

#include "protocol/remote.h"

enum { TY_HAS_LOAN = 1 << 7 };

typedef struct ty_loan {
    const uint8_t *rows; /* a result's, or all of a dispatch's input */
    uint32_t row_bytes, pitch;
} ty_loan;

#endif
