/* A monitor's state, and what its files ask of each other. Its lock guards all of it. */
#ifndef TY_MONITOR_STATE_H
#define TY_MONITOR_STATE_H

#include "monitor/monitor.h"
#include "monitor/verdict.h"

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
    bool greeted; /* a gossip table has gone to it */
    bool landed;  /* one from it has not been read yet */
    bool has_payloads;
    ty_time heard,
        refused; /* when its last gossip table came, and since when it takes none; or 0 */
    uint64_t news, payload_news; /* the monitor's, when a gossip table last went to it; and one with
                                    payloads */
    ty_time sent, payloads_sent;
} ty_gossip_peer;

struct ty_monitor {
    pthread_mutex_t lock;
    ty_islands hosts;
    int32_t rank, ranks;
    uint64_t timeout_ns;
    ty_report *report;
    ty_status_page *pages[TY_MAX_RANKS], *page;
    ty_gossip_table *table; /* on the status page */

    ty_time now, due;              /* the second is that of its next turn */
    ty_time stirred[TY_MAX_RANKS]; /* when each rank's heartbeat last changed */
    ty_time alarmed;               /* since when some rank has been in trouble, or 0 */
    ty_time failed;                /* since when one has failed, or 0 */
    ty_time hurry;                 /* news spreads at full speed until then */
    uint64_t news,
        payload_news; /* count the gossip table's changes, heartbeats apart, and its payloads' */
    ty_observations evidence;
    ty_heartbeat own;
    uint64_t stall; /* the report's, and when it last changed */
    ty_time stalled;
    bool looks_away;

    ty_member_set members;
    bool evicted; /* some rank on the member set has struck this one off */
    bool ignores_member_sets;
    bool anyone_meets;
    ty_member_set sitting; /* the member set that `agreement` counts the agreements of */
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
    int doorbell;
};

/* ---- watch.c ---- */

/* Fails with the verdict, or says that this rank has been left out. */
ty_status ty_monitor_fail(const ty_monitor *monitor);

/* Asks the callback now and then, without the lock. */
bool ty_monitor_gives_up(ty_monitor *monitor, ty_interrupted_fn gives_up, void *context);

/* ---- thread.c ---- */

void *ty_monitor_run(void *argument);

/* Brings this rank's heartbeat up to date with the device's report. */
void ty_monitor_look(ty_monitor *monitor);

/* With the lock held: has the thread take a turn, and waits a moment without the lock. */
void ty_monitor_pause(ty_monitor *monitor, bool ring);

/* ---- hearsay.c ---- */

/* Takes what is newer from the gossip table of `teller`: all of it, or only its own records. */
void ty_hear(ty_monitor *monitor, int32_t teller, const ty_gossip_table *table, bool all,
             bool payloads);
/* Puts a newer heartbeat in the gossip table. */
void ty_keep_heartbeat(ty_monitor *monitor, int32_t rank, const ty_heartbeat *heartbeat);
void ty_hear_neighbours(ty_monitor *monitor);
void ty_pronounce_exited(ty_monitor *monitor, int32_t rank);
/* Leaves `rank` off this rank's member set, and so in the end off everybody's. */
void ty_evict_off(ty_monitor *monitor, int32_t rank);

/* ---- post.c: gossip tables between hosts ---- */

ty_status ty_post_open(ty_monitor *monitor, ty_monitor_address *address_info);
ty_status ty_post_introduce(ty_monitor *monitor, const ty_monitor_address *address_infos);
void ty_post_close(ty_monitor *monitor);

/* The time between gossip tables while some rank is in trouble. It grows with their size. */
ty_time ty_post_period(const ty_monitor *monitor);
void ty_post_receive(ty_monitor *monitor);
/* To all, or only to those that have not had the news. */
void ty_post_send(ty_monitor *monitor, bool to_all);
/* For how long no member among the gossip peers has been heard; 0 if there is none. */
ty_time ty_post_silence(const ty_monitor *monitor);
/* A gossip peer that has not been both heard and written to, or -1. */
int32_t ty_post_stranger(const ty_monitor *monitor);
bool ty_post_is_busy(const ty_monitor *monitor);

#endif
