/* How survivors agree on who they are, with no leader and no all-gather from the caller.
 *
 * Each rank has a member set. It evicts the ranks that it will not wait for, and those that another
 * member has evicted. Member sets only shrink, so they converge. An agreement is an all-gather over
 * the gossip tables, which ends when every member has published a payload for the same member set.
 * If the set shrinks meanwhile, all ranks start again from the recovery's first agreement. */
#ifndef TY_MONITOR_AGREEMENT_H
#define TY_MONITOR_AGREEMENT_H

#include "monitor/monitor.h"

/* Strikes off the member set the ranks given, and the root of a failure that it may repeat. */
void ty_monitor_evict(ty_monitor *monitor, const int32_t *ranks, int32_t count);

/* Before a monitor makes way for a new one: whoever still listens to it has been left behind. */
void ty_monitor_evict_all(ty_monitor *monitor);
/* False during an admission, when a rank that finishes first strikes off this one too. */
void ty_monitor_accept_evictions(ty_monitor *monitor, bool accepts);

/* Whether a rank of the last agreement is gone, and this one can start again with the rest. */
bool ty_monitor_has_lost_ranks(ty_monitor *monitor);

typedef struct ty_agreement {
    const void *mine; /* TY_PAYLOAD_BYTES */
    void *all;        /* as many for each rank on the member set, in ascending order */
    uint64_t timeout_ns;
    ty_interrupted_fn gives_up;
    void *context;
    bool is_first; /* of a recovery: it goes by the latest member set, and the others by the same */
} ty_agreement;

/* An all-gather among the ranks on the member set. Whoever cannot come is struck off. */
ty_status ty_monitor_agree(ty_monitor *monitor, ty_agreement *agreement);

/* Ends a creation or a recovery. The ranks of the last agreement, if there was one, are the group,
 * and the report counts again. */
void ty_monitor_renew(ty_monitor *monitor, uint32_t epoch);

#endif
