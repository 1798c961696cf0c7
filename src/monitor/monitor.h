/* A rank's monitor: a host thread that publishes its heartbeat, collects the others', and finds why
 * the group has failed. It keeps running after a failure, so the survivors can agree through it. It
 * has its own endpoint on the rank's NIC, and like the proxy it never calls a GPU's driver. */
#ifndef TY_MONITOR_MONITOR_H
#define TY_MONITOR_MONITOR_H

#include "monitor/heartbeat.h"
#include "net/topology.h"
#include "os/log.h"
#include "protocol/job.h"

typedef struct ty_monitor ty_monitor;

typedef struct ty_timeouts {
    uint64_t timeout_ns;
    uint64_t patience_ns; /* in its place, for a rank that is alive but late; never less */
    uint64_t warning_ns;  /* a wait this long is logged */
    uint64_t
        grace_ns; /* added in a recovery, since a survivor may first have to wait out the timeout */
} ty_timeouts;

typedef struct ty_monitor_setup {
    const ty_islands *hosts; /* the ranks that share the host's memory; it is copied */
    int32_t rank;
    uint32_t epoch;
    ty_timeouts timeouts;
    ty_logger *logger;
    ty_report *report;
    /* [ranks]: zeroed, for this host's ranks. The array is copied. */
    ty_status_page *const *pages;
} ty_monitor_setup;

/* Takes over the transport, even if it fails. With NULL it monitors only this host's ranks. */
ty_status ty_monitor_create(const ty_monitor_setup *setup, ty_transport *transport,
                            ty_monitor_address *contact, ty_monitor **made);

/* `contacts` is [ranks]. Starts the thread, and waits until it has heard from all its partners. */
ty_status ty_monitor_start(ty_monitor *monitor, const ty_monitor_address *contacts,
                           ty_interrupted_fn gives_up, void *context);

/* Tells the others that this rank has closed. NULL is allowed. */
void ty_monitor_destroy(ty_monitor *monitor);

/* Stops reading the device's report, because this rank is about to stop the device on purpose: to
 * close, or to recover. */
void ty_monitor_ignore_device(ty_monitor *monitor, bool recovers);

/* While it hurries, a wait for a rank that is silent ends as soon as that shows, and only one for a
 * rank that is late lasts. For a group that was given a timeout, which is then its patience.
 * All ranks are asked for heartbeats from the start, even excluded ones, so silence counts from
 * then. */
void ty_monitor_hurry(ty_monitor *monitor, bool hurries);

enum { TY_UNREACHABLE, TY_SILENT, TY_HEARD, TY_GONE };

/* While it hurries: waits until excluded ranks have sent a new heartbeat, or are overdue. `ranks`
 * is nonzero for those, and gets one of the above for each. A rank is unreachable if this one has
 * never written to it: a new connection to a lost host could hold the transport up. */
void ty_monitor_probe(ty_monitor *monitor, uint8_t *ranks);

/* Whether its heartbeat says that the group is asleep. A recovery ends that too. */
void ty_monitor_show_sleep(ty_monitor *monitor, bool asleep);

/* Once the device has failed: waits for the group's verdict, and fails with it. */
ty_status ty_monitor_explain(ty_monitor *monitor);

/* With the lock held: fails with the verdict, or because this rank has been evicted. */
ty_status ty_monitor_fail(const ty_monitor *monitor);

#endif
