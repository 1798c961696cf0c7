/* A monitor's state, and what its files ask of each other. Its lock guards all of it. */
#ifndef TY_MONITOR_STATE_H
#define TY_MONITOR_STATE_H

#include "monitor/verdict.h"
#include "net/topology.h"
#include "protocol/job.h"

/* Times are milliseconds on the monitor's own clock, which stands still while its process does. So
 * a rank that was frozen does not take all the others for silent. */
typedef uint64_t ty_time;

/* A rank on another host that this one trades gossip tables with. */
typedef struct ty_gossip_peer {
    int32_t rank;
    int32_t slot; /* this rank's, in its receive buffer */
    ty_key recv_buffer;
    ty_write write;
    bool posted;
    bool reached; /* a gossip table has gone to it */
    bool landed;  /* one from it has not been read yet */
    bool has_payloads;
    ty_time heard,
        refused; /* when its last gossip table came, and since when it takes none; or 0 */
    uint64_t news, payload_news; /* the monitor's, when a gossip table last went to it; and one with
                                    payloads */
    ty_time sent, payloads_sent;
} ty_gossip_peer;

typedef struct ty_monitor {
    pthread_mutex_t lock;
    ty_islands hosts;
    int32_t rank, ranks;
    uint64_t timeout_ns;
    ty_report *report;
    ty_status_page *pages[TY_MAX_RANKS], *page;
    ty_gossip_table *table; /* on the status page */

    ty_time now, due;                /* the second is that of its next turn */
    ty_time last_seen[TY_MAX_RANKS]; /* when each rank's heartbeat last changed */
    ty_time alarmed;                 /* since when some rank has been in trouble, or 0 */
    ty_time failed;                  /* since when one has failed, or 0 */
    ty_time urgent_until;            /* news spreads at full speed until then */
    uint64_t news,
        payload_news; /* count the gossip table's changes, heartbeats apart, and its payloads' */
    ty_observations evidence;
    ty_heartbeat own;
    uint64_t stall; /* the report's, and when it last changed */
    ty_time stalled;
    bool ignores_device;

    ty_member_set members;
    bool evicted; /* some rank on the member set has struck this one off */
    bool ignores_evictions;
    bool anyone_agrees;
    ty_member_set agreeing; /* the member set that `agreement` counts the agreements of */
    uint64_t agreement, payloads;
    ty_time payloads_until; /* this rank's last payload may not have reached all before then */
    ty_time asked;          /* when the caller's callback last was */

    ty_transport *transport;
    ty_region source, recv_buffer;
    uint64_t secret;
    ty_gossip_peer *peers;
    int32_t num_peers;
    ty_time sent;

    pthread_t thread;
    bool started, stops;
    int doorbell; /* an eventfd that wakes the thread */
} ty_monitor;

#endif
