/* The state of a monitor, shared by the files of this folder. `lock` guards all of it. */
#ifndef TY_MONITOR_STATE_H
#define TY_MONITOR_STATE_H

#include "monitor/verdict.h"
#include "net/topology.h"
#include "os/log.h"
#include "protocol/job.h"

/* Milliseconds on the monitor's own clock, which stops while its process is stopped. So a rank that
 * was frozen does not conclude that all the others were silent. */
typedef uint64_t ty_time;

/* A rank on another host. It gets gossip tables if it is a partner, or while it asks for them. */
typedef struct ty_gossip_peer {
    int32_t rank;
    bool is_partner, is_witness;
    ty_key recv_buffer;
    ty_write write;
    bool posted;
    bool reached; /* a write to it has completed */
    bool landed;  /* a table from it has arrived, and is not yet merged */
    bool has_payloads;
    /* When its last table arrived, and since when writes to it have been failing; or 0. */
    ty_time heard, refused;
    uint64_t echoed_ns; /* the newest version of this rank's heartbeat in its tables */
    ty_time asked;      /* when it last wrote to this rank as its partner; or 0 */
    /* The monitor's two counters, when it last sent this peer a table, and one with payloads. */
    uint64_t changes, payload_changes;
    ty_time sent, payloads_sent;
} ty_gossip_peer;

/* The device's latest stall. */
typedef struct ty_own_wait {
    uint32_t device_ms; /* its length by the device's clock */
    ty_time waited;     /* and by the monitor's */
    ty_time renewed;    /* when the device last reported it */
    uint64_t renewed_ns;
    ty_time troubled; /* since when a late rank has not been enough to explain it, or 0 */
    bool is_logged;
} ty_own_wait;

typedef struct ty_monitor {
    pthread_mutex_t lock;
    ty_islands hosts;
    int32_t rank, ranks;
    uint64_t timeout_ns, patience_ns, warning_ns; /* as in ty_timeouts */
    ty_logger *logger;
    ty_report *report;
    ty_status_page *pages[TY_MAX_RANKS], *page;
    ty_gossip_table *table; /* on the status page */

    ty_time now, due; /* and when the next tick is due */
    uint64_t woke_ns; /* when this process last went on after a stop that made it silent */
    ty_time last_seen[TY_MAX_RANKS]; /* when each rank's heartbeat last changed */
    ty_time alarmed;                 /* since when some rank has been stalled or failed, or 0 */
    ty_time failed;                  /* since when one has failed, or 0 */
    ty_time hurried;                 /* since when this one has been hurrying, or 0 */
    ty_time urgent_until;            /* ticks and gossip run at full speed until then */
    /* Counters of changes worth sending at once: to flags, verdicts and members, and to
     * payloads. */
    uint64_t changes, payload_changes;
    ty_observations evidence;
    ty_heartbeat own;
    uint64_t stall; /* the device's last ty_stall */
    ty_own_wait wait;
    bool ignores_device;

    ty_member_set members;
    bool evicted;        /* a member has removed this rank from the set */
    bool is_outnumbered; /* it removed itself, for want of a quorum */
    bool allows_minority;
    bool has_agreed; /* it has finished an agreement since this epoch began */
    bool ignores_evictions;
    bool agreement_active;
    ty_member_set agreeing; /* the member set of the current agreements */
    uint64_t agreement, payloads;
    ty_time payloads_until; /* keep sending payloads until then, for slower ranks */
    ty_time asked;          /* when `gives_up` was last called */

    ty_transport *transport;
    ty_region source, recv_buffer;
    uint64_t secret;
    ty_gossip_peer *peers;
    int32_t num_peers;
    int32_t num_partners; /* at first, which sets the pace of gossip */
    ty_time sent;

    pthread_t thread;
    bool started, stopping;
    int doorbell; /* an eventfd that wakes the thread */
} ty_monitor;

static inline ty_gossip_peer *ty_end_of_peers(const ty_monitor *monitor)
{
    return monitor->peers + monitor->num_peers;
}

/* NULL for any number but that of a rank on another host. */
static inline ty_gossip_peer *ty_gossip_peer_of(const ty_monitor *monitor, int32_t rank)
{
    for (ty_gossip_peer *peer = monitor->peers; peer < ty_end_of_peers(monitor); peer++)
        if (peer->rank == rank)
            return peer;
    return NULL;
}

/* Updates the time at which a condition began, which is 0 while it does not hold. */
static inline ty_time ty_since(const ty_monitor *monitor, ty_time start, bool holds)
{
    return !holds ? 0 : start ? start : monitor->now;
}

#endif
