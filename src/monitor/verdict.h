/* From all ranks' heartbeats to the root of a failure, and from there to words. No state, no clock.
 */
#ifndef TY_MONITOR_VERDICT_H
#define TY_MONITOR_VERDICT_H

#include "monitor/heartbeat.h"

typedef struct ty_observations {
    int32_t ranks, rank; /* the second is the one who looks */
    uint32_t epoch;
    const ty_heartbeat *heartbeats; /* [ranks] */
    const ty_rank_info *known;      /* [ranks] */
    uint32_t stale_ms;              /* the quiet that counts as silence */
    uint32_t stuck_ms;              /* the wait that counts as being held up */
    bool no_network;                /* no network brings the heartbeats of other hosts */
    /* Since the failure, every rank has either been heard from or fallen silent. */
    bool settled;
    bool overdue; /* there must be an answer now */
} ty_observations;

/* Whether a rank can be relied on to find a verdict, or to come to an agreement. */
bool ty_is_responsive(const ty_observations *evidence, int32_t rank);

/* Whether most members, of those not known to be gone, are on hosts that have fallen silent. */
bool ty_is_outnumbered(const ty_observations *evidence);

/* Whether a rank's heartbeat has any of these TY_HEARTBEAT_* in this epoch. */
bool ty_has_flags(const ty_observations *evidence, int32_t rank, uint32_t flags);

/* Finds nothing if no rank has failed, or if it is too early to say. */
ty_verdict ty_find_verdict(const ty_observations *evidence);

#endif
