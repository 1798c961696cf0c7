#include "monitor/thread.h"

#include <poll.h>
#include <sys/eventfd.h>

#include "monitor/gossip.h"
#include "monitor/merge.h"
#include "monitor/partners.h"
#include "monitor/patience.h"
#include "os/clock.h"

#define IDLE_TICK_MS 100
#define ALARM_TICK_MS 50
#define URGENT_TICK_MS 4
#define ALARM_MS 150       /* a wait this long is reported as a stall */
#define STALL_LAPSE_MS 250 /* a stall that has not been renewed for so long is over */
#define MARGIN_MS 100      /* for gossip still in flight */
#define CLOSE_MS 100
#define WAKE_MS 300 /* of quick gossip after a stop, to get in touch again */

/* ---- This rank ------------------------------------------------------------------------------ */

/* If another rank's notice ended the wait, that rank is the one that was awaited. */
static void record_failure(ty_monitor *monitor, const ty_fault *fault)
{
    bool own_wait = fault->code == TY_FAULT_ABORTED ||
                    (fault->code == TY_FAULT_TIMEOUT && fault->values[2] == monitor->rank);
    monitor->own.flags |= TY_HEARTBEAT_FAILED;
    monitor->own.fault = (uint8_t)fault->code;
    monitor->own.what = (uint8_t)fault->values[0];
    monitor->own.culprit = (int16_t)fault->rank;
    monitor->own.awaited = (int16_t)(own_wait ? fault->rank : fault->values[2]);
}

void ty_monitor_read_report(ty_monitor *monitor)
{
    const ty_report *report = monitor->report;
    ty_heartbeat *own = &monitor->own;
    /* Pairs with the back end's release of `failed`, which follows the failure and its stall. */
    bool failed = __atomic_load_n(&report->failed, __ATOMIC_ACQUIRE);
    ty_stall stall = {.word = __atomic_load_n(&report->stall, __ATOMIC_RELAXED)};
    if (stall.word != monitor->stall)
        ty_time_wait(monitor, stall.wait.milliseconds);
    monitor->stall = stall.word;
    bool waits = stall.wait.milliseconds >= ALARM_MS &&
                 monitor->now - monitor->wait.renewed < STALL_LAPSE_MS;
    own->flags =
        (own->flags & ~TY_HEARTBEAT_WAITING) | (waits && !failed ? TY_HEARTBEAT_WAITING : 0);
    own->calls = __atomic_load_n(&report->calls, __ATOMIC_RELAXED);
    own->waited_ms = (uint32_t)monitor->wait.waited;
    own->awaited = stall.wait.peer;
    own->what = stall.wait.what;
    own->kind = stall.wait.kind;
    if (failed)
        record_failure(monitor, &report->failure);
    else if (__atomic_load_n(&report->abort, __ATOMIC_RELAXED))
        record_failure(monitor, &(ty_fault){.code = TY_FAULT_ABORTED, .rank = monitor->rank});
}

/* A version is the real time, so a heartbeat that comes back shows its age. */
static void publish(ty_monitor *monitor)
{
    uint64_t job = monitor->page->job,
             version = TY_MAX(monitor->own.header.version + 1, monitor->page->tick_ns);
    monitor->own.flags |= monitor->evicted ? TY_HEARTBEAT_EVICTED : 0;
    ty_checksum_record(job, monitor->rank, version, &monitor->own, sizeof monitor->own);
    ty_checksum_record(job, monitor->rank, version, &monitor->members, sizeof monitor->members);
    ty_keep_heartbeat(monitor, monitor->rank, &monitor->own);
    monitor->changes += !ty_same_members(&monitor->table->members, &monitor->members);
    monitor->table->members = monitor->members;
}

/* A remote rank's exit is reported after a delay, since its last rows may still be in flight. */
static void tell_device_of_exits(ty_monitor *monitor)
{
    ty_report *report = monitor->report;
    for (int32_t rank = 0; rank < monitor->ranks; rank++) {
        bool is_due = monitor->pages[rank] || monitor->now - monitor->last_seen[rank] >= MARGIN_MS;
        if (report->exited[rank] || !ty_has_flags(&monitor->evidence, rank, TY_HEARTBEAT_EXITED) ||
            !is_due)
            continue;
        __atomic_store_n(&report->exited[rank], 1, __ATOMIC_RELAXED);
        /* Pairs with the acquire in the slow path of the device's wait. */
        __atomic_store_n(&report->exits_version, report->exits_version + 1, __ATOMIC_RELEASE);
    }
}

static void tell_device_of_silence(ty_monitor *monitor)
{
    const ty_observations *evidence = &monitor->evidence;
    for (int32_t rank = 0; !evidence->no_network && rank < monitor->ranks; rank++)
        __atomic_store_n(&monitor->report->silent[rank],
                         !monitor->pages[rank] && !ty_is_responsive(evidence, rank),
                         __ATOMIC_RELAXED);
}

/* ---- The group ------------------------------------------------------------------------------ */

/* Gossip is rare while all is well, so a remote rank's silence counts only from the first stall. */
static void update_alarms(ty_monitor *monitor)
{
    const ty_observations *evidence = &monitor->evidence;
    bool trouble = monitor->now < monitor->urgent_until, failure = false;
    monitor->hurried =
        ty_since(monitor, monitor->hurried, monitor->own.flags & TY_HEARTBEAT_HURRYING);
    monitor->agreement_active = monitor->now < monitor->payloads_until;
    for (int32_t rank = 0; rank < monitor->ranks; rank++) {
        ty_time overdue = monitor->pages[rank] ? monitor->last_seen[rank]
                          : monitor->alarmed   ? TY_MAX(monitor->last_seen[rank], monitor->alarmed)
                                               : monitor->now;
        ty_rank_infos(monitor->page)[rank].quiet_ms = (uint32_t)(monitor->now - overdue);
        bool responsive = ty_is_responsive(evidence, rank);
        failure |= ty_has_flags(evidence, rank, TY_HEARTBEAT_FAILED);
        trouble |= responsive && ty_has_flags(evidence, rank,
                                              TY_HEARTBEAT_WAITING | TY_HEARTBEAT_RECOVERING |
                                                  TY_HEARTBEAT_HURRYING);
        monitor->agreement_active |=
            responsive && evidence->heartbeats[rank].flags & TY_HEARTBEAT_AGREEING;
    }
    monitor->alarmed =
        ty_since(monitor, monitor->alarmed, trouble || failure || monitor->agreement_active);
    monitor->failed = ty_since(monitor, monitor->failed, failure);

    ty_time silence = ty_gossip_silence(monitor);
    ty_time unheard = monitor->alarmed ? TY_MIN(silence, monitor->now - monitor->alarmed) : 0;
    bool isolated = unheard > evidence->stale_ms;
    if (!monitor->alarmed || (unheard > evidence->stale_ms / 4 && !monitor->evicted))
        ty_seek_witnesses(monitor, monitor->alarmed != 0);
    monitor->own.silent_ms = (uint32_t)silence;
    monitor->own.flags =
        (monitor->own.flags & ~TY_HEARTBEAT_ISOLATED) | (isolated ? TY_HEARTBEAT_ISOLATED : 0);
}

static bool is_settled(const ty_monitor *monitor)
{
    /* Later news could only give a better reason: a recovery leaves a silent rank out anyway. */
    for (int32_t rank = 0; monitor->hurried && rank < monitor->ranks; rank++)
        if (ty_is_silent(&monitor->evidence, rank))
            return true;
    ty_time margin = MARGIN_MS + (monitor->transport ? 2 * ty_gossip_period(monitor) : 0);
    if (monitor->transport && monitor->now - monitor->alarmed < monitor->evidence.stale_ms + margin)
        return false; /* a dead link would not show yet */
    for (int32_t rank = 0; rank < monitor->ranks; rank++)
        if (ty_is_responsive(&monitor->evidence, rank) &&
            monitor->last_seen[rank] < monitor->failed + margin)
            return false;
    return true;
}

/* The lowest responsive rank finds the verdict, and the others copy it, so that all get one answer.
 * Another rank finds its own only if that answer is long overdue. */
static void judge(ty_monitor *monitor)
{
    ty_observations *evidence = &monitor->evidence;
    int32_t judge = -1;
    for (int32_t rank = 0; rank < monitor->ranks; rank++) {
        const ty_heartbeat *heartbeat = &evidence->heartbeats[rank];
        if (evidence->known[rank].island >= 0 && ty_has_verdict(heartbeat, evidence->epoch)) {
            monitor->own.verdict = heartbeat->verdict;
            return;
        }
        if (judge < 0 && ty_is_responsive(evidence, rank) && heartbeat->epoch == evidence->epoch)
            judge = rank;
    }
    if (!monitor->failed)
        return;
    ty_time waited = monitor->now - monitor->failed, limit = 2 * (ty_time)evidence->stale_ms;
    evidence->settled = is_settled(monitor);
    evidence->overdue = waited > limit;
    if (judge == monitor->rank || waited > 2 * limit) {
        ty_verdict verdict = ty_find_verdict(evidence);
        monitor->own.verdict = verdict.finding ? verdict : monitor->own.verdict;
    }
}

/* Whether somebody is waiting for a verdict or an agreement. */
static bool is_urgent(const ty_monitor *monitor)
{
    bool awaits_verdict = monitor->failed &&
                          !ty_has_verdict(&monitor->own, monitor->evidence.epoch) &&
                          monitor->now - monitor->failed <= 5 * (ty_time)monitor->evidence.stale_ms;
    return monitor->now < monitor->urgent_until || awaits_verdict || monitor->agreement_active;
}

static void tick(ty_monitor *monitor)
{
    ty_gossip_receive(monitor);
    ty_merge_neighbours(monitor);
    if (!monitor->ignores_device) {
        ty_monitor_read_report(monitor);
        tell_device_of_exits(monitor);
    }
    publish(monitor);
    update_alarms(monitor);
    ty_seek_partners(monitor);
    if (!monitor->ignores_device) {
        tell_device_of_silence(monitor);
        ty_limit_wait(monitor);
    }
    if (!ty_has_verdict(&monitor->own, monitor->evidence.epoch)) {
        judge(monitor);
        if (ty_has_verdict(&monitor->own, monitor->evidence.epoch))
            monitor->urgent_until = monitor->now + MARGIN_MS;
    }
    publish(monitor);
    ty_time period = ty_gossip_period(monitor) * (monitor->alarmed ? 1 : TY_IDLE_PERIODS);
    ty_gossip_send(monitor, monitor->now - monitor->sent >= period);
}

/* ---- The thread ----------------------------------------------------------------------------- */

/* A wait ends at a tick, so a short timeout needs short ticks. */
static ty_time tick_of(const ty_monitor *monitor)
{
    ty_time shortest = URGENT_TICK_MS + (ty_time)monitor->ranks / 16;
    int32_t unconnected = ty_gossip_unconnected(monitor);
    if (is_urgent(monitor) ||
        (unconnected >= 0 && ty_is_responsive(&monitor->evidence, unconnected)))
        return shortest;
    ty_time longest = TY_MAX(monitor->timeout_ns / TY_MILLISECOND / 8, shortest);
    return TY_MIN(monitor->alarmed ? ALARM_TICK_MS : IDLE_TICK_MS, longest);
}

/* Without the lock: only this thread uses the transport. */
static void wait_for_work(ty_monitor *monitor, ty_time milliseconds)
{
    pthread_mutex_unlock(&monitor->lock);
    if (monitor->transport)
        monitor->transport->sleep(monitor->transport, monitor->doorbell,
                                  milliseconds * TY_MILLISECOND);
    else
        poll(&(struct pollfd){.fd = monitor->doorbell, .events = POLLIN}, 1, (int)milliseconds);
    eventfd_t rings = 0;
    bool rung = eventfd_read(monitor->doorbell, &rings) == 0;
    pthread_mutex_lock(&monitor->lock);
    monitor->due = rung ? 0 : monitor->due;

    uint64_t now = ty_clock_now(), before = monitor->page->tick_ns;
    monitor->now +=
        TY_MIN(now / TY_MILLISECOND - before / TY_MILLISECOND, TY_LONGEST_STEP / TY_MILLISECOND);
    monitor->page->tick_ns = now;
    if (now - before > monitor->evidence.stale_ms * TY_MILLISECOND) {
        monitor->woke_ns = now - 1; /* before the next heartbeat's version */
        monitor->urgent_until = monitor->now + WAKE_MS;
    }
}

static void announce_close(ty_monitor *monitor)
{
    ty_time end = monitor->now + CLOSE_MS;
    monitor->own.flags |= TY_HEARTBEAT_CLOSED;
    publish(monitor);
    for (int attempt = 0; attempt < 2; attempt++) {
        /* Twice, because the first attempt skips peers with a write still in flight. */
        ty_gossip_send(monitor, true);
        for (ty_gossip_receive(monitor); ty_gossip_is_busy(monitor) && monitor->now < end;
             ty_gossip_receive(monitor))
            wait_for_work(monitor, 1);
    }
}

void *ty_monitor_run(void *argument)
{
    ty_monitor *monitor = argument;
    pthread_mutex_lock(&monitor->page->alive_lock);
    pthread_mutex_lock(&monitor->lock);
    while (!monitor->stopping) {
        if (monitor->now >= monitor->due) {
            tick(monitor);
            monitor->due = monitor->now + tick_of(monitor);
        } else if (monitor->transport) {
            uint64_t changes = monitor->changes;
            ty_gossip_receive(monitor);
            if (monitor->now < monitor->urgent_until || monitor->changes != changes)
                monitor->due = TY_MIN(monitor->due, monitor->now + URGENT_TICK_MS);
        }
        wait_for_work(monitor, monitor->due - monitor->now);
    }
    announce_close(monitor);
    pthread_mutex_unlock(&monitor->lock);
    pthread_mutex_unlock(&monitor->page->alive_lock);
    return NULL;
}

void ty_monitor_pause(ty_monitor *monitor, bool ring)
{
    if (ring)
        eventfd_write(monitor->doorbell, 1);
    pthread_mutex_unlock(&monitor->lock);
    ty_clock_sleep(TY_MILLISECOND * (1 + (uint64_t)monitor->ranks / 16));
    pthread_mutex_lock(&monitor->lock);
}

bool ty_monitor_gives_up(ty_monitor *monitor, ty_interrupted_fn gives_up, void *context)
{
    if (monitor->now - monitor->asked < TY_TICK / TY_MILLISECOND)
        return false;
    monitor->asked = monitor->now;
    pthread_mutex_unlock(&monitor->lock);
    bool answer = gives_up(context);
    pthread_mutex_lock(&monitor->lock);
    return answer;
}
