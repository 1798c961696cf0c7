/* A rank's monitor: a host thread that keeps its heartbeat, hears those of the others, and says why
 * the group has failed. It outlives that failure, so the survivors can meet through it. It has its
 * own endpoint on the rank's NIC, and like the proxy it makes no call to a GPU's driver. */
#ifndef TY_MONITOR_MONITOR_H
#define TY_MONITOR_MONITOR_H

#include "monitor/heartbeat.h"
#include "net/topology.h"
#include "net/transport/transport.h"
#include "protocol/job.h"

typedef struct ty_monitor ty_monitor;

typedef struct ty_monitor_setup {
    const ty_islands *hosts; /* the ranks that share the host's memory; it is copied */
    int32_t rank;
    uint32_t epoch;
    uint64_t timeout_ns;
    ty_report *report;
    ty_status_page *const
        *pages; /* [ranks]: its own and its neighbours', zeroed; the table is copied */
} ty_monitor_setup;

/* How to reach a monitor. It must travel by a way that only the group can read. */
typedef struct ty_monitor_address {
    ty_address address;
    ty_key recv_buffer;
    uint64_t secret, job;
    char host[TY_HOST_NAME_BYTES];
} ty_monitor_address;

/* Takes over the transport, even if it fails. With several hosts and NULL, it knows only its own.
 */
ty_status ty_monitor_create(const ty_monitor_setup *setup, ty_transport *transport,
                            ty_monitor_address *address_info, ty_monitor **made);

/* `address_infos` is [ranks]. Starts the thread, and waits until it has heard all its contacts. */
ty_status ty_monitor_start(ty_monitor *monitor, const ty_monitor_address *address_infos,
                           ty_interrupted_fn gives_up, void *context);

/* Tells the others that this rank has closed. NULL is allowed. */
void ty_monitor_destroy(ty_monitor *monitor);

/* From now on, what the device reports is this rank's own doing: it is about to close, or else to
 * recover. */
void ty_monitor_look_away(ty_monitor *monitor, bool recovers);

/* Once the device has failed: waits for the group's verdict, and fails with it. */
ty_status ty_monitor_explain(ty_monitor *monitor);

/* ---- meeting.c ---- */

/* Strikes off the member set the ranks given, and the root of a failure that it may repeat. */
void ty_monitor_evict(ty_monitor *monitor, const int32_t *ranks, int32_t count);

/* Before a monitor makes way for a new one: whoever still listens to it has been left behind. */
void ty_monitor_evict_all(ty_monitor *monitor);
/* False during an admission, when a rank that finishes first strikes off this one too. */
void ty_monitor_heed_member_sets(ty_monitor *monitor, bool heeds);

/* Whether a rank of the last agreement is gone, and this one can start again with the rest. */
bool ty_monitor_has_lost_ranks(ty_monitor *monitor);

typedef struct ty_agreement {
    const void *mine; /* TY_PAYLOAD_BYTES */
    void *all;        /* as many for each rank on the member set, in ascending order */
    uint64_t patience_ns;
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
