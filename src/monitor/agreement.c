#include "monitor/agreement.h"

#include <string.h>

#include "monitor/gossip.h"
#include "monitor/merge.h"
#include "monitor/partners.h"
#include "monitor/quorum.h"
#include "monitor/thread.h"
#include "monitor/verdict_text.h"
#include "os/clock.h"
#include "os/error.h"

static bool may_recur(const ty_verdict *verdict)
{
    ty_cause cause = ty_cause_of(verdict);
    return cause == TY_CAUSE_FROZEN || cause == TY_CAUSE_ABSENT || cause == TY_CAUSE_LINK;
}

void ty_monitor_allow_minority(ty_monitor *monitor, bool allows)
{
    pthread_mutex_lock(&monitor->lock);
    monitor->allows_minority = allows;
    pthread_mutex_unlock(&monitor->lock);
}

static void yield_to_majority(ty_monitor *monitor)
{
    monitor->is_outnumbered |= !monitor->evicted;
    ty_remove_member(monitor, monitor->rank);
}

/* A side that cannot go on evicts no others, who would leave too if the link came back. */
static void evict_or_yield(ty_monitor *monitor, int32_t rank)
{
    if (rank == monitor->rank || monitor->allows_minority ||
        ty_may_reach_quorum(&monitor->evidence, &monitor->members))
        ty_remove_member(monitor, rank);
    else
        yield_to_majority(monitor);
}

static void evict_root(ty_monitor *monitor, const ty_verdict *verdict)
{
    const int32_t *host_of = monitor->hosts.of;
    if (verdict->finding != TY_FOUND_CUT_OFF || host_of[verdict->root] != host_of[monitor->rank])
        evict_or_yield(monitor, verdict->root);
    else if (!monitor->allows_minority)
        yield_to_majority(monitor);
}

void ty_monitor_evict(ty_monitor *monitor, const int32_t *ranks, int32_t count)
{
    pthread_mutex_lock(&monitor->lock);
    ty_merge_neighbours(monitor); /* a rank that has just woken may have been evicted itself */
    if (ty_has_verdict(&monitor->own, monitor->evidence.epoch) && may_recur(&monitor->own.verdict))
        evict_root(monitor, &monitor->own.verdict);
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

void ty_publish_payload(ty_monitor *monitor, const void *bytes)
{
    ty_payload payload = {.members =
                              ty_checksum(1, monitor->agreeing.bits, sizeof monitor->agreeing.bits),
                          .agreement = ++monitor->agreement};
    memcpy(payload.bytes, bytes, sizeof payload.bytes);
    ty_checksum_record(monitor->page->job, monitor->rank, ++monitor->payloads, &payload,
                       sizeof payload);
    *ty_payload_in(monitor->table, monitor->ranks, monitor->rank, monitor->payloads) = payload;
    monitor->payload_changes++;
}

/* A rank writes its two slots in turn, so its last payload outlasts the start of a recovery. */
const ty_payload *ty_payload_of(const ty_monitor *monitor, int32_t rank, uint64_t agreement)
{
    uint64_t members = ty_checksum(1, monitor->agreeing.bits, sizeof monitor->agreeing.bits);
    for (uint64_t slot = 0; slot < 2; slot++) {
        const ty_payload *its = ty_payload_in(monitor->table, monitor->ranks, rank, slot);
        if (its->members == members && its->agreement == agreement)
            return its;
    }
    return NULL;
}

void ty_collect_payloads(const ty_monitor *monitor, void *all)
{
    for (int32_t rank = 0; rank < monitor->ranks; rank++) {
        const ty_payload *its = ty_payload_of(monitor, rank, monitor->agreement);
        if (its && ty_is_member(&monitor->agreeing, rank))
            all = mempcpy(all, its->bytes, TY_PAYLOAD_BYTES);
    }
}

/* A rank that is in another agreement only has an older member set, and will catch up. */
static bool is_still_expected(const ty_monitor *monitor, int32_t rank, bool in_time)
{
    return ty_is_responsive(&monitor->evidence, rank) &&
           (in_time || monitor->evidence.heartbeats[rank].flags & TY_HEARTBEAT_AGREEING);
}

/* The rank at fault gets no patience. If it has only aborted, it may still join in time. */
static ty_time limit_for(const ty_monitor *monitor, const ty_agreement *agreement, int32_t rank)
{
    bool is_named =
        ty_has_verdict(&monitor->own, monitor->evidence.epoch) && monitor->own.verdict.root == rank;
    uint64_t more =
        agreement->is_patient && !is_named ? monitor->patience_ns - monitor->timeout_ns : 0;
    return (agreement->timeout_ns + more) / TY_MILLISECOND;
}

/* Returns the first member whose payload is missing, or -1. Evicts those that will not send one. */
static int32_t check_members(ty_monitor *monitor, const ty_agreement *agreement, ty_time waited)
{
    int32_t missing = -1;
    for (int32_t rank = monitor->ranks - 1; rank >= 0; rank--) {
        if (!ty_is_member(&monitor->agreeing, rank) ||
            ty_payload_of(monitor, rank, monitor->agreement))
            continue;
        missing = rank;
        ty_time limit = limit_for(monitor, agreement, rank);
        if (!is_still_expected(monitor, rank, waited < limit) || waited > 2 * limit)
            evict_or_yield(monitor, rank);
    }
    return missing;
}

/* Before its first agreement, a rank can find a later epoch only if that began without it. */
static void leave_if_behind(ty_monitor *monitor)
{
    const ty_observations *evidence = &monitor->evidence;
    for (int32_t rank = 0; rank < monitor->ranks && !monitor->has_agreed; rank++)
        if (evidence->known[rank].island >= 0 && evidence->heartbeats[rank].epoch > evidence->epoch)
            ty_remove_member(monitor, monitor->rank);
}

static void warn_of(const ty_monitor *monitor, const ty_agreement *agreement, int32_t missing)
{
    ty_log(monitor->logger, TY_LOG_WARNING,
           "rank %d waits for rank %d (host %.*s), which is alive, but after %.1f s has not joined "
           "the recovery; waiting for up to %g s",
           monitor->rank, missing, TY_HOST_NAME_BYTES, monitor->evidence.known[missing].host,
           (double)monitor->warning_ns / TY_SECOND,
           (double)limit_for(monitor, agreement, missing) / 1000);
}

/* Its payload is already published, but it will not join the next agreement. So it leaves. */
static bool is_interrupted(ty_monitor *monitor, const ty_agreement *agreement)
{
    bool gives_up = ty_monitor_gives_up(monitor, agreement->gives_up, agreement->context);
    if (gives_up)
        ty_remove_member(monitor, monitor->rank);
    return gives_up;
}

/* Evicted ranks that still run are rivals until they have heard of it, so this tells them and
 * waits. One that has evicted this rank in turn never yields, and then only one side has a quorum.
 */
static ty_status await_quorum(ty_monitor *monitor, const ty_agreement *agreement)
{
    const ty_observations *evidence = &monitor->evidence;
    ty_time end = monitor->now + 2 * (ty_time)evidence->stale_ms;
    for (leave_if_behind(monitor); !monitor->evicted; leave_if_behind(monitor)) {
        if (monitor->allows_minority || ty_has_quorum(evidence, &monitor->agreeing))
            return TY_OK;
        if (monitor->now > end || !ty_may_reach_quorum(evidence, &monitor->agreeing))
            yield_to_majority(monitor);
        for (int32_t rank = 0; rank < monitor->ranks; rank++)
            if (!ty_is_member(&monitor->agreeing, rank) && ty_may_yield(evidence, rank))
                ty_add_partner(monitor, rank);
        if (is_interrupted(monitor, agreement))
            return ty_fail(TY_ABORTED, -1, "interrupted while waiting for a majority");
        ty_monitor_pause(monitor, false);
    }
    return ty_monitor_fail(monitor);
}

static ty_status run_agreement(ty_monitor *monitor, ty_agreement *agreement)
{
    ty_time began = monitor->now;
    bool has_warned = false;
    ty_publish_payload(monitor, agreement->mine);
    ty_monitor_pause(monitor, true);
    for (int32_t missing;
         (missing = check_members(monitor, agreement, monitor->now - began)) >= 0;) {
        leave_if_behind(monitor);
        if (monitor->evicted)
            return ty_monitor_fail(monitor);
        if (has_shrunk(monitor))
            return ty_fail_peer(TY_CAUSE_ABSENT, missing, "rank %d did not join the recovery",
                                missing);
        if (is_interrupted(monitor, agreement))
            return ty_fail(TY_ABORTED, -1, "interrupted while waiting for rank %d", missing);
        if (!has_warned && monitor->now - began >= monitor->warning_ns / TY_MILLISECOND) {
            warn_of(monitor, agreement, missing);
            has_warned = true;
        }
        ty_monitor_pause(monitor, false);
    }
    ty_collect_payloads(monitor, agreement->all);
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
            /* Now, so that they are connected when the recovery ends. */
            ty_choose_partners(monitor, &monitor->members);
        }
        monitor->own.flags |= TY_HEARTBEAT_AGREEING;
        status = run_agreement(monitor, agreement);
        if (status == TY_OK && agreement->is_first)
            status = await_quorum(monitor, agreement);
        monitor->has_agreed |= status == TY_OK;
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
    if (monitor->has_agreed)
        ty_replace_partners(monitor, &monitor->agreeing);
    monitor->has_agreed = false;
    monitor->evidence.epoch = epoch;
    monitor->own = (ty_heartbeat){.header = monitor->own.header,
                                  .epoch = epoch,
                                  .flags = monitor->own.flags & TY_HEARTBEAT_HURRYING,
                                  .met = monitor->own.epoch == epoch ? monitor->own.met : 0,
                                  .verdict = monitor->own.verdict};
    monitor->stall = 0;
    monitor->wait = (ty_own_wait){0};
    monitor->failed = 0;
    monitor->ignores_device = false;
    pthread_mutex_unlock(&monitor->lock);
}
