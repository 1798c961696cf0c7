/* Finds the root cause of a failure from all ranks' heartbeats. It has no state and no clock. */
#ifndef TY_MONITOR_VERDICT_H
#define TY_MONITOR_VERDICT_H

#include "monitor/heartbeat.h"

typedef struct ty_observations {
    int32_t ranks, rank; /* `rank` is the observer */
    uint32_t epoch;
    const ty_heartbeat *heartbeats; /* [ranks] */
    const ty_rank_info *known;      /* [ranks] */
    uint32_t stale_ms;              /* a heartbeat this overdue means silence */
    uint32_t stuck_ms;              /* a wait this long means that a rank is blocked */
    bool no_network;                /* no network brings the heartbeats of other hosts */
    /* Since the failure, every rank has either been heard from or fallen silent. */
    bool settled;
    bool overdue; /* there must be an answer now */
} ty_observations;

/* Whether a rank is a member whose heartbeat is overdue, and that is not known to be gone. */
bool ty_is_silent(const ty_observations *evidence, int32_t rank);

/* Whether a rank is a member that is neither gone nor silent. */
bool ty_is_responsive(const ty_observations *evidence, int32_t rank);

/* Whether a rank's heartbeat has any of these TY_HEARTBEAT_* in this epoch. */
bool ty_has_flags(const ty_observations *evidence, int32_t rank, uint32_t flags);

/* Finds nothing if no rank has failed, or if it is too early to say. */
ty_verdict ty_find_verdict(const ty_observations *evidence);

/* What the verdict would be if the observer's present wait failed now. */
ty_verdict ty_forecast_verdict(const ty_observations *evidence);

#endif
