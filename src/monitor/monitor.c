#include "monitor/monitor.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <unistd.h>

#include "monitor/gossip.h"
#include "monitor/merge.h"
#include "monitor/thread.h"
#include "monitor/verdict_text.h"
#include "os/clock.h"
#include "os/error.h"
#include "os/thread.h"

#define HURRIED_TIMEOUT (300 * TY_MILLISECOND)
/* A busy machine can keep a thread waiting for some tenths of a second. */
#define MIN_STALE_MS 600
#define MAX_STALE_MS 5000

static void set_up_page(ty_monitor *monitor)
{
    ty_status_page *page = monitor->page;
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&page->alive_lock, &attributes);
    pthread_mutexattr_destroy(&attributes);
    page->rank = monitor->rank;
    page->ranks = monitor->ranks;
    page->pid = getpid();
    for (int32_t rank = 0; rank < monitor->ranks; rank++) {
        ty_rank_infos(page)[rank].island = monitor->hosts.of[rank];
        monitor->members.bits[rank / 64] |= (uint64_t)(monitor->hosts.of[rank] >= 0) << rank % 64;
    }
}

static ty_observations evidence_of(const ty_monitor *monitor, uint32_t epoch)
{
    uint64_t timeout_ms = monitor->timeout_ns / TY_MILLISECOND;
    uint64_t stale_ms = TY_MIN(TY_MAX(timeout_ms / 2, MIN_STALE_MS), MAX_STALE_MS);
    return (ty_observations){.ranks = monitor->ranks,
                             .rank = monitor->rank,
                             .epoch = epoch,
                             .heartbeats = ty_heartbeat_in(monitor->table, 0),
                             .known = ty_rank_infos(monitor->page),
                             .stale_ms = (uint32_t)TY_MAX(stale_ms, 8 * ty_gossip_period(monitor)),
                             .stuck_ms = (uint32_t)TY_MIN(timeout_ms / 2, UINT32_MAX),
                             .no_network = monitor->hosts.count > 1 && !monitor->transport};
}

/* With the lock held. */
static void show_flag(ty_monitor *monitor, uint32_t flag, bool holds)
{
    monitor->own.flags = (monitor->own.flags & ~flag) | (holds ? flag : 0);
    eventfd_write(monitor->doorbell, 1);
}

void ty_monitor_hurry(ty_monitor *monitor, bool hurries)
{
    pthread_mutex_lock(&monitor->lock);
    monitor->timeout_ns = TY_MIN(monitor->patience_ns, hurries ? HURRIED_TIMEOUT : UINT64_MAX);
    monitor->evidence.stale_ms = evidence_of(monitor, 0).stale_ms;
    monitor->hurried = 0; /* the next tick has the time */
    show_flag(monitor, TY_HEARTBEAT_HURRYING, hurries);
    pthread_mutex_unlock(&monitor->lock);
}

ty_status ty_monitor_create(const ty_monitor_setup *setup, ty_transport *transport,
                            ty_monitor_address *contact, ty_monitor **made)
{
    ty_monitor *monitor = *made = calloc(1, sizeof *monitor);
    if (!monitor) {
        if (transport)
            transport->close(transport);
        return ty_fail(TY_NO_MEMORY, -1, "no host memory for a monitor");
    }
    pthread_mutex_init(&monitor->lock, NULL);
    monitor->hosts = *setup->hosts;
    monitor->rank = setup->rank;
    monitor->ranks = setup->hosts->ranks;
    monitor->timeout_ns = setup->timeouts.timeout_ns;
    monitor->patience_ns = setup->timeouts.patience_ns;
    monitor->warning_ns = setup->timeouts.warning_ns;
    monitor->logger = setup->logger;
    monitor->report = setup->report;
    memcpy(monitor->pages, setup->pages, (size_t)monitor->ranks * sizeof(ty_status_page *));
    monitor->page = monitor->pages[monitor->rank];
    monitor->table = ty_gossip_table_on(monitor->page, monitor->ranks);
    monitor->now = 1;
    monitor->own.epoch = setup->epoch;
    monitor->ignores_device = true;
    monitor->transport = transport;
    set_up_page(monitor);

    monitor->doorbell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    uint64_t secrets[2];
    if (monitor->doorbell < 0 || getrandom(secrets, sizeof secrets, 0) < 0)
        return ty_fail(TY_SYSTEM, -1, "cannot set up a monitor: %s", strerror(errno));
    *contact = (ty_monitor_address){.secret = secrets[0], .job = secrets[1]};
    gethostname(contact->host, sizeof contact->host - 1); /* a long name is cut short */
    if (transport)
        TY_TRY(ty_gossip_open(monitor, contact));
    monitor->evidence = evidence_of(monitor, setup->epoch);
    return TY_OK;
}

static ty_status await_peers(ty_monitor *monitor, ty_interrupted_fn gives_up, void *context)
{
    ty_time since = 0;
    for (int32_t last = -1, unconnected; (unconnected = ty_gossip_unconnected(monitor)) >= 0;
         last = unconnected) {
        since = unconnected == last ? since : monitor->now;
        if (monitor->now - since > monitor->timeout_ns / TY_MILLISECOND)
            return ty_fail_peer(TY_CAUSE_LINK, unconnected,
                                "no heartbeat came from rank %d within %g s, over %s on %s",
                                unconnected, (double)monitor->timeout_ns / TY_SECOND,
                                monitor->transport->provider, monitor->transport->nic);
        if (ty_monitor_gives_up(monitor, gives_up, context))
            return ty_fail(TY_ABORTED, -1, "interrupted while connecting to other hosts");
        ty_monitor_pause(monitor, false);
    }
    return TY_OK;
}

ty_status ty_monitor_start(ty_monitor *monitor, const ty_monitor_address *contacts,
                           ty_interrupted_fn gives_up, void *context)
{
    ty_status_page *page = monitor->page;
    for (int32_t rank = 0; rank < monitor->ranks; rank++)
        memcpy(ty_rank_infos(page)[rank].host, contacts[rank].host, TY_HOST_NAME_BYTES - 1);
    page->job = contacts[monitor->hosts.members[0]].job;
    page->stale_ms = monitor->evidence.stale_ms;
    page->tick_ns = ty_clock_now();
    page->magic = TY_STATUS_PAGE_MAGIC;
    if (monitor->transport)
        TY_TRY(ty_gossip_connect(monitor, contacts));
    TY_TRY(ty_thread_start(&monitor->thread, "ty-monitor", ty_monitor_run, monitor));
    monitor->started = true;

    pthread_mutex_lock(&monitor->lock);
    while (!monitor->last_seen[monitor->rank]) { /* only then does it hold `alive_lock` */
        pthread_mutex_unlock(&monitor->lock);
        ty_clock_sleep(TY_MILLISECOND / 10);
        pthread_mutex_lock(&monitor->lock);
    }
    ty_status status = await_peers(monitor, gives_up, context);
    pthread_mutex_unlock(&monitor->lock);
    return status;
}

void ty_monitor_destroy(ty_monitor *monitor)
{
    if (!monitor)
        return;
    if (monitor->started) {
        pthread_mutex_lock(&monitor->lock);
        monitor->stopping = true;
        pthread_mutex_unlock(&monitor->lock);
        eventfd_write(monitor->doorbell, 1);
        pthread_join(monitor->thread, NULL);
    }
    monitor->page->magic = 0;
    ty_gossip_close(monitor);
    if (monitor->doorbell >= 0)
        close(monitor->doorbell);
    pthread_mutex_destroy(&monitor->lock);
    free(monitor);
}

/* Peers may see the device's notice before this heartbeat, but their verdict waits for both. */
void ty_monitor_ignore_device(ty_monitor *monitor, bool recovers)
{
    pthread_mutex_lock(&monitor->lock);
    if (!monitor->ignores_device)
        ty_monitor_read_report(monitor);
    monitor->ignores_device = true;
    monitor->own.flags &= ~TY_HEARTBEAT_WAITING;
    monitor->own.flags |= recovers ? TY_HEARTBEAT_RECOVERING : 0;
    eventfd_write(monitor->doorbell, 1);
    pthread_mutex_unlock(&monitor->lock);
}

/* Returns whether an answer may still come. */
static bool probe(const ty_monitor *monitor, int32_t rank, ty_time since, uint8_t *found)
{
    const ty_gossip_peer *peer = ty_gossip_peer_of(monitor, rank);
    ty_time last = peer ? peer->heard : monitor->last_seen[rank]; /* not what others pass on */
    if (ty_heartbeat_in(monitor->table, rank)->flags & (TY_HEARTBEAT_CLOSED | TY_HEARTBEAT_EXITED))
        *found = TY_GONE;
    else if (!monitor->pages[rank] && !(peer && peer->reached))
        *found = TY_UNREACHABLE;
    else if (last > since)
        *found = TY_HEARD;
    ty_time quiet_since = monitor->hurried ? TY_MAX(monitor->hurried, last) : since;
    return *found == TY_SILENT &&
           monitor->now - quiet_since < TY_MAX(MIN_STALE_MS, 2 * ty_gossip_period(monitor));
}

void ty_monitor_probe(ty_monitor *monitor, uint8_t *ranks)
{
    pthread_mutex_lock(&monitor->lock);
    ty_merge_neighbours(monitor); /* or an old heartbeat could pass for an answer */
    ty_time since = monitor->now;
    for (int32_t rank = 0; rank < monitor->ranks; rank++)
        ranks[rank] = ranks[rank] ? TY_SILENT : TY_UNREACHABLE;
    for (bool waits = true; waits;) {
        waits = false;
        for (int32_t rank = 0; rank < monitor->ranks; rank++)
            waits |= ranks[rank] == TY_SILENT && probe(monitor, rank, since, &ranks[rank]);
        if (waits) {
            monitor->urgent_until = monitor->now + TY_TICK / TY_MILLISECOND;
            ty_monitor_pause(monitor, true);
        }
    }
    pthread_mutex_unlock(&monitor->lock);
}

void ty_monitor_show_sleep(ty_monitor *monitor, bool asleep)
{
    pthread_mutex_lock(&monitor->lock);
    show_flag(monitor, TY_HEARTBEAT_ASLEEP, asleep);
    pthread_mutex_unlock(&monitor->lock);
}

ty_status ty_monitor_fail(const ty_monitor *monitor)
{
    const ty_verdict *verdict = &monitor->own.verdict;
    char words[TY_MESSAGE_BYTES] = "";
    bool judged = ty_has_verdict(&monitor->own, monitor->evidence.epoch);
    if (judged)
        ty_format_verdict(verdict, monitor->evidence.known, words, sizeof words);
    uint64_t limit =
        verdict->finding == TY_FOUND_ABSENT ? monitor->patience_ns : monitor->timeout_ns;
    if (!monitor->evicted && ty_cause_of(verdict) == TY_CAUSE_ABSENT)
        return ty_fail_peer(TY_CAUSE_ABSENT, verdict->root, "%s (the timeout is %g s)", words,
                            (double)limit / TY_SECOND);
    if (!monitor->evicted)
        return ty_fail_peer(ty_cause_of(verdict), verdict->root, "%s", words);
    bool is_blamed = judged && verdict->root == monitor->rank;
    ty_cause otherwise = monitor->is_outnumbered ? TY_CAUSE_LINK : TY_CAUSE_ABSENT;
    return ty_fail_peer(is_blamed ? ty_cause_of(verdict) : otherwise, monitor->rank,
                        "rank %d has been left out of the group%s%s%s", monitor->rank,
                        monitor->is_outnumbered
                            ? ", as its side has no majority and allow_minority is not set"
                            : "",
                        judged ? ", after " : "", words);
}

/* This ends: the monitor thread finds a verdict itself if no other rank's comes in time. */
ty_status ty_monitor_explain(ty_monitor *monitor)
{
    pthread_mutex_lock(&monitor->lock);
    ty_monitor_pause(monitor, true);
    while (!ty_has_verdict(&monitor->own, monitor->evidence.epoch) && !monitor->evicted)
        ty_monitor_pause(monitor, false);
    ty_status status = ty_monitor_fail(monitor);
    pthread_mutex_unlock(&monitor->lock);
    return status;
}
