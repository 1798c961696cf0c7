/* A rank's watch: a host thread that keeps its pulse, hears those of the others, and says why the
 * group has failed. It outlives that failure, so the survivors can meet through it. It has its own
 * endpoint on the rank's NIC, and like the courier it makes no call to a GPU's driver. */
#ifndef TY_MONITOR_MONITOR_H
#define TY_MONITOR_MONITOR_H

#include "monitor/heartbeat.h"
#include "net/topology.h"
#include "net/transport/transport.h"
#include "protocol/job.h"

typedef struct ty_watch ty_watch;

typedef struct ty_watch_setup {
    const ty_islands *hosts; /* the ranks that share the host's memory; it is copied */
    int32_t rank;
    uint32_t epoch;
    uint64_t timeout_ns;
    ty_report *report;
    ty_board *const *boards; /* [ranks]: its own and its neighbours', zeroed; the table is copied */
} ty_watch_setup;

/* How to reach a watch. It must travel by a way that only the group can read. */
typedef struct ty_watch_greeting {
    ty_address address;
    ty_key landing;
    uint64_t secret, job;
    char host[TY_HOST_NAME_BYTES];
} ty_watch_greeting;

/* Takes over the transport, even if it fails. With several hosts and NULL, it knows only its own.
 */
ty_status ty_watch_create(const ty_watch_setup *setup, ty_transport *transport,
                          ty_watch_greeting *greeting, ty_watch **made);

/* `greetings` is [ranks]. Starts the thread, and waits until it has heard all its contacts. */
ty_status ty_watch_start(ty_watch *watch, const ty_watch_greeting *greetings,
                         ty_interrupted_fn gives_up, void *context);

/* Tells the others that this rank has closed. NULL is allowed. */
void ty_watch_destroy(ty_watch *watch);

/* From now on, what the device reports is this rank's own doing: it is about to close, or else to
 * recover. */
void ty_watch_look_away(ty_watch *watch, bool recovers);

/* Once the device has failed: waits for the group's verdict, and fails with it. */
ty_status ty_watch_explain(ty_watch *watch);

/* ---- meeting.c ---- */

/* Strikes off the roll the ranks given, and the root of a failure that it may repeat. */
void ty_watch_strike(ty_watch *watch, const int32_t *ranks, int32_t count);

/* Before a watch makes way for a new one: whoever still listens to it has been left behind. */
void ty_watch_strike_all(ty_watch *watch);
/* False during an admission, when a rank that finishes first strikes off this one too. */
void ty_watch_heed_rolls(ty_watch *watch, bool heeds);

/* Whether a rank of the last meeting is gone, and this one can start again with the rest. */
bool ty_watch_has_lost_ranks(ty_watch *watch);

typedef struct ty_meeting {
    const void *mine; /* TY_NOTE_BYTES */
    void *all;        /* as many for each rank on the roll, in ascending order */
    uint64_t patience_ns;
    ty_interrupted_fn gives_up;
    void *context;
    bool is_first; /* of a recovery: it goes by the latest roll, and the others by the same */
} ty_meeting;

/* An all-gather among the ranks on the roll. Whoever cannot come is struck off. */
ty_status ty_watch_meet(ty_watch *watch, ty_meeting *meeting);

/* Ends a creation or a recovery. The ranks of the last meeting, if there was one, are the group,
 * and the report counts again. */
void ty_watch_renew(ty_watch *watch, uint32_t epoch);

#endif
