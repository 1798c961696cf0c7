#include "monitor/agreement.h"

#include <string.h>

#include "monitor/gossip.h"
#include "monitor/merge.h"
#include "monitor/thread.h"
#include "monitor/verdict_text.h"
#include "os/clock.h"
#include "os/error.h"

static bool may_recur(const ty_verdict *verdict)
{
    ty_cause cause = ty_cause_of(verdict);
    return cause == TY_CAUSE_FROZEN || cause == TY_CAUSE_ABSENT || cause == TY_CAUSE_LINK;
}

void ty_monitor_evict(ty_monitor *monitor, const int32_t *ranks, int32_t count)
{
    pthread_mutex_lock(&monitor->lock);
    const ty_verdict *verdict = &monitor->own.verdict;
    const int32_t *host_of = monitor->hosts.of;
    bool is_cut_off =
        verdict->finding == TY_FOUND_CUT_OFF && host_of[verdict->root] == host_of[monitor->rank];
    if (ty_has_verdict(&monitor->own, monitor->evidence.epoch) && may_recur(verdict))
        ty_remove_member(monitor, is_cut_off ? monitor->rank : verdict->root);
    for (int32_t i = 0; i < count && !monitor->evicted; i++)
        ty_remove_member(monitor, ranks[i]);
    pthread_mutex_unlock(&monitor->lock);
}

static bool has_shrunk(const ty_monitor *monitor)
{
    return !ty_same_members(&monitor->members, &monitor->agreeing);
}

bool ty_monitor_has_lost_ranks(ty_monitor *monitor)
{
    pthread_mutex_lock(&monitor->lock);
    for (int32_t rank = 0; rank < monitor->ranks; rank++)
        if (ty_has_flags(&monitor->evidence, rank, TY_HEARTBEAT_EXITED))
            ty_remove_member(monitor, rank);
    bool has_lost = monitor->agreement && !monitor->evicted && has_shrunk(monitor);
    pthread_mutex_unlock(&monitor->lock);
    return has_lost;
}

void ty_monitor_evict_all(ty_monitor *monitor)
{
    pthread_mutex_lock(&monitor->lock);
    for (int32_t rank = 0; rank < monitor->ranks; rank++)
        if (rank != monitor->rank)
            ty_remove_member(monitor, rank);
    pthread_mutex_unlock(&monitor->lock);
}

void ty_monitor_accept_evictions(ty_monitor *monitor, bool accepts)
{
    pthread_mutex_lock(&monitor->lock);
    monitor->ignores_evictions = !accepts;
    pthread_mutex_unlock(&monitor->lock);
}

static void publish_payload(ty_monitor *monitor, const void *bytes)
{
    ty_payload payload = {.members =
                              ty_checksum(1, monitor->agreeing.bits, sizeof monitor->agreeing.bits),
                          .agreement = ++monitor->agreement};
    memcpy(payload.bytes, bytes, sizeof payload.bytes);
    ty_checksum_record(monitor->page->job, monitor->rank, ++monitor->payloads, &payload,
                       sizeof payload);
    *ty_payload_in(monitor->table, monitor->ranks, monitor->rank, payload.agreement) = payload;
    monitor->payload_changes++;
}

static const ty_payload *payload_of(const ty_monitor *monitor, int32_t rank)
{
    const ty_payload *own =
        ty_payload_in(monitor->table, monitor->ranks, monitor->rank, monitor->agreement);
    const ty_payload *its = ty_payload_in(monitor->table, monitor->ranks, rank, monitor->agreement);
    return its->members == own->members && its->agreement == own->agreement ? its : NULL;
}

/* A rank that is in another agreement only has an older member set, and will catch up. */
static bool is_still_expected(const ty_monitor *monitor, int32_t rank, bool in_time)
{
    return ty_is_responsive(&monitor->evidence, rank) &&
           (in_time || monitor->evidence.heartbeats[rank].flags & TY_HEARTBEAT_AGREEING);
}

/* Returns the first member whose payload is missing, or -1. Evicts those that will not send one. */
static int32_t check_members(ty_monitor *monitor, ty_time waited, ty_time limit)
{
    int32_t missing = -1;
    for (int32_t rank = monitor->ranks - 1; rank >= 0; rank--) {
        if (!ty_is_member(&monitor->agreeing, rank) || payload_of(monitor, rank))
            continue;
        missing = rank;
        if (!is_still_expected(monitor, rank, waited < limit) || waited > 2 * limit)
            ty_remove_member(monitor, ty_is_in_minority(&monitor->evidence) ? monitor->rank : rank);
    }
    return missing;
}

static ty_status run_agreement(ty_monitor *monitor, ty_agreement *agreement)
{
    ty_time began = monitor->now;
    publish_payload(monitor, agreement->mine);
    ty_monitor_pause(monitor, true);
    for (int32_t missing; (missing = check_members(monitor, monitor->now - began,
                                                   agreement->timeout_ns / TY_MILLISECOND)) >= 0;) {
        if (monitor->evicted)
            return ty_monitor_fail(monitor);
        if (has_shrunk(monitor))
            return ty_fail_peer(TY_CAUSE_ABSENT, missing, "rank %d did not join the recovery",
                                missing);
        if (ty_monitor_gives_up(monitor, agreement->gives_up, agreement->context)) {
            /* Its payload is already published, but it will not join the next agreement. */
            ty_remove_member(monitor, monitor->rank);
            return ty_fail(TY_ABORTED, -1, "interrupted while waiting for rank %d", missing);
        }
        ty_monitor_pause(monitor, false);
    }
    uint8_t *to = agreement->all;
    for (int32_t rank = 0; rank < monitor->ranks; rank++)
        if (ty_is_member(&monitor->agreeing, rank))
            to = mempcpy(
                to, ty_payload_in(monitor->table, monitor->ranks, rank, monitor->agreement)->bytes,
                TY_PAYLOAD_BYTES);
    return TY_OK;
}

ty_status ty_monitor_agree(ty_monitor *monitor, ty_agreement *agreement)
{
    pthread_mutex_lock(&monitor->lock);
    ty_status status = TY_OK;
    if (monitor->evidence.no_network) {
        status = ty_fail(TY_UNAVAILABLE, -1,
                         "these hosts share only NVLink, and need libfabric to agree without an "
                         "all-gather: install it, or use ty_group_admit");
    } else if (monitor->evicted) {
        status = ty_monitor_fail(monitor);
    } else {
        if (agreement->is_first && has_shrunk(monitor)) {
            monitor->agreeing = monitor->members;
            monitor->agreement = 0;
        }
        monitor->own.flags |= TY_HEARTBEAT_AGREEING;
        status = run_agreement(monitor, agreement);
        monitor->own.flags &= ~TY_HEARTBEAT_AGREEING;
        monitor->payloads_until = monitor->now + 4 * ty_gossip_period(monitor);
    }
    pthread_mutex_unlock(&monitor->lock);
    return status;
}

void ty_monitor_renew(ty_monitor *monitor, uint32_t epoch)
{
    pthread_mutex_lock(&monitor->lock);
    for (int32_t rank = 0; rank < monitor->ranks; rank++)
        if (monitor->agreement && !ty_is_member(&monitor->agreeing, rank))
            ty_rank_infos(monitor->page)[rank].island = -1;
    monitor->evidence.epoch = epoch;
    monitor->own = (ty_heartbeat){
        .header = monitor->own.header, .epoch = epoch, .verdict = monitor->own.verdict};
    monitor->stall = 0;
    monitor->failed = 0;
    monitor->ignores_device = false;
    pthread_mutex_unlock(&monitor->lock);
}
