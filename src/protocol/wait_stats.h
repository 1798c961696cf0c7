/* Where a rank's time goes. Its device keeps these statistics, so graphs are counted too. No other
 * rank reads them. Times are nanoseconds on the device's clock. */
#ifndef TY_PROTOCOL_WAIT_STATS_H
#define TY_PROTOCOL_WAIT_STATS_H

#include "protocol/plan.h"

/* Call n lies at n % TY_CALL_RECORDS. The spare records are for calls made while the host reads. */
#define TY_CALL_RECORDS (2 * TY_MAX_RECORDS)

typedef struct ty_call_stats {
    uint64_t start, end;
    uint64_t idle; /* of the time between them: outside the call's steps, or waiting for a peer */
    uint64_t late, bytes;
    int32_t kind, latest;
} ty_call_stats;

/* A call's times between its steps. */
typedef struct ty_open_call {
    uint64_t start, sent; /* on a GPU: the two ends of its send half */
    uint64_t between_ns;  /* and the time that a counts step or a gate has taken since */
    uint64_t late[TY_LATE_WAITS][TY_MAX_RANKS];
} ty_open_call;

/* What ty_group_reset_profile zeroes. */
typedef struct ty_totals {
    uint64_t calls[TY_KINDS];
    ty_wait waits[TY_KINDS][TY_MAX_RANKS];
    uint64_t expert_rows[TY_MAX_EXPERTS];
} ty_totals;

typedef struct ty_wait_stats {
    ty_totals totals;
    uint64_t first_call; /* since the last reset; the host's alone */
    ty_call_stats lines[TY_CALL_RECORDS];
    ty_open_call open[TY_MAX_LANES];
    uint64_t chunk_waits[TY_MAX_RANKS]; /* a GPU's longest in the running chunked call */
} ty_wait_stats;

/* The rows that a rank's experts get in a dispatch, or give back in a combine. */
TY_INLINE uint64_t ty_rows_moved(const ty_plan_head *head, bool each_slot)
{
    return (uint64_t)(each_slot ? head->slots : head->arrivals);
}

#endif
