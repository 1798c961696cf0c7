/* Follows the wait-for graph from each failed rank. If the rank at the end has exited or is silent,
 * it is the root cause. One that is running is blamed last, because a fault elsewhere can explain
 * that: its rows may have been lost on a dead link, or at a frozen relay. */
#include "monitor/verdict.h"

#define GONE (TY_HEARTBEAT_CLOSED | TY_HEARTBEAT_EXITED)

static bool is_member(const ty_observations *e, int32_t rank)
{
    return e->known[rank].island >= 0;
}

static bool are_neighbours(const ty_observations *e, int32_t a, int32_t b)
{
    return e->known[a].island == e->known[b].island;
}

bool ty_has_flags(const ty_observations *e, int32_t rank, uint32_t flags)
{
    const ty_heartbeat *heartbeat = &e->heartbeats[rank];
    return is_member(e, rank) &&
           heartbeat->flags & flags & (heartbeat->epoch == e->epoch ? ~0U : GONE);
}

bool ty_is_silent(const ty_observations *e, int32_t rank)
{
    return is_member(e, rank) && !ty_has_flags(e, rank, GONE) &&
           e->known[rank].quiet_ms > e->stale_ms;
}

bool ty_is_responsive(const ty_observations *e, int32_t rank)
{
    return is_member(e, rank) && !ty_has_flags(e, rank, GONE) && !ty_is_silent(e, rank);
}

/* Whether the host of `rank` has a responsive rank with none of these TY_HEARTBEAT_*. */
static bool has_live_neighbour(const ty_observations *e, int32_t rank, uint32_t flags)
{
    for (int32_t other = 0; other < e->ranks; other++)
        if (are_neighbours(e, rank, other) && ty_is_responsive(e, other) &&
            !ty_has_flags(e, other, flags))
            return true;
    return false;
}

/* Whether most members, of those not known to be gone, are on hosts that have fallen silent. */
static bool is_in_minority(const ty_observations *e)
{
    int32_t lead = 0;
    for (int32_t rank = 0; rank < e->ranks; rank++)
        if (is_member(e, rank) && !ty_has_flags(e, rank, GONE))
            lead += has_live_neighbour(e, rank, 0) ? 1 : -1;
    return lead < 0;
}

static bool has_failed_waiting(const ty_observations *e, int32_t rank)
{
    return ty_has_flags(e, rank, TY_HEARTBEAT_FAILED) &&
           e->heartbeats[rank].fault != TY_FAULT_ABORTED;
}

/* Whether a rank is itself blocked on another. A late rank that failed at once on finding a notice
 * that blames it is not. */
static bool is_blocked(const ty_observations *e, int32_t rank)
{
    const ty_heartbeat *heartbeat = &e->heartbeats[rank];
    bool is_stuck = heartbeat->waited_ms >= e->stuck_ms;
    if (heartbeat->awaited == rank || !is_member(e, heartbeat->awaited))
        return false;
    if (has_failed_waiting(e, rank))
        return is_stuck || heartbeat->culprit != rank;
    return ty_has_flags(e, rank, TY_HEARTBEAT_WAITING) && is_stuck && ty_is_responsive(e, rank) &&
           !ty_has_flags(e, rank, TY_HEARTBEAT_FAILED | TY_HEARTBEAT_RECOVERING);
}

/* What is plainly wrong with a rank, whoever waits for it. */
static uint8_t defect_of(const ty_observations *e, int32_t rank)
{
    if (ty_has_flags(e, rank, TY_HEARTBEAT_EXITED) && !has_failed_waiting(e, rank))
        return TY_FOUND_EXITED;
    if (ty_is_silent(e, rank) && e->no_network && !are_neighbours(e, rank, e->rank))
        return TY_FOUND_NOTHING;
    if (ty_is_silent(e, rank))
        return has_live_neighbour(e, rank, 0) ? TY_FOUND_FROZEN : TY_FOUND_HOST_SILENT;
    if (ty_is_responsive(e, rank) && ty_has_flags(e, rank, TY_HEARTBEAT_ISOLATED) &&
        has_live_neighbour(e, rank, TY_HEARTBEAT_ISOLATED))
        return TY_FOUND_LINK_DOWN;
    return TY_FOUND_NOTHING;
}

/* The finding for the rank at the end of a chain, which `waiter` was waiting for. */
static uint8_t finding_at(const ty_observations *e, int32_t rank, int32_t waiter)
{
    const ty_heartbeat *its = &e->heartbeats[rank], *theirs = &e->heartbeats[waiter];
    uint8_t fault = has_failed_waiting(e, waiter) && theirs->culprit == rank ? theirs->fault : 0;
    bool aborted = ty_has_flags(e, rank, TY_HEARTBEAT_FAILED) && its->fault == TY_FAULT_ABORTED;
    bool was_there = fault == TY_FAULT_TIMEOUT; /* so it had not left during the wait */
    if (ty_has_flags(e, rank, TY_HEARTBEAT_RECOVERING) && !was_there &&
        !has_failed_waiting(e, rank))
        return TY_FOUND_RECOVERING;
    if (aborted || (ty_has_flags(e, rank, TY_HEARTBEAT_CLOSED) && !was_there))
        return TY_FOUND_LEFT;
    if (defect_of(e, rank))
        return defect_of(e, rank);
    bool unknown = e->no_network && !are_neighbours(e, rank, e->rank);
    switch (fault) {
    case TY_FAULT_LEFT: /* its heartbeat has yet to say how */
        return e->overdue || unknown ? TY_FOUND_LEFT : TY_FOUND_NOTHING;
    case TY_FAULT_UNREACHABLE: return TY_FOUND_BROKEN;
    case TY_FAULT_GARBLED: return TY_FOUND_GARBLED;
    default: return unknown ? TY_FOUND_UNKNOWN : TY_FOUND_ABSENT;
    }
}

static void add_to_chain(ty_verdict *verdict, int32_t rank)
{
    verdict->length -= verdict->length == TY_CHAIN; /* a long chain keeps its two ends */
    verdict->chain[verdict->length++] = (int16_t)rank;
}

static ty_verdict follow_waits(const ty_observations *e, int32_t first)
{
    const ty_heartbeat *heartbeat = &e->heartbeats[first];
    ty_verdict verdict = {.call = heartbeat->calls + 1, .epoch = e->epoch, .kind = heartbeat->kind};
    bool passed[TY_MAX_RANKS] = {0};
    int32_t rank = first, waiter = first;
    do {
        add_to_chain(&verdict, rank);
        verdict.what = e->heartbeats[rank].what;
        passed[rank] = true;
        waiter = rank;
        rank = e->heartbeats[rank].awaited;
    } while (!passed[rank] && is_blocked(e, rank) && defect_of(e, rank) != TY_FOUND_LINK_DOWN);
    bool is_cycle = passed[rank] && rank != waiter;
    if (is_cycle && has_failed_waiting(e, first) && heartbeat->fault != TY_FAULT_TIMEOUT) {
        /* No deadlock: notices passed on by relays ended these waits, and they name the culprit. */
        verdict.length = 1;
        waiter = first;
        rank = heartbeat->culprit;
        is_cycle = false;
    }
    verdict.root = (int16_t)rank;
    verdict.other = (int16_t)waiter;
    verdict.finding = is_cycle ? TY_FOUND_DEADLOCK : finding_at(e, rank, waiter);
    return verdict;
}

/* A finding with a higher weight is reported in preference. */
static int weight_of(uint8_t finding)
{
    switch (finding) {
    case TY_FOUND_EXITED: return 8;
    case TY_FOUND_LEFT: return 7;
    case TY_FOUND_RECOVERING: return 6;
    case TY_FOUND_FROZEN: return 5;
    case TY_FOUND_HOST_SILENT: return 4;
    case TY_FOUND_LINK_DOWN: return 3;
    case TY_FOUND_DEADLOCK: return 1;
    case TY_FOUND_NOTHING: return 0;
    default: return 2;
    }
}

static ty_verdict best_chain(const ty_observations *e, bool *complete)
{
    ty_verdict best = {0};
    for (int32_t rank = 0; rank < e->ranks; rank++) {
        if (!has_failed_waiting(e, rank))
            continue;
        ty_verdict found = follow_waits(e, rank);
        int more = weight_of(found.finding) - weight_of(best.finding);
        *complete &= found.finding != TY_FOUND_NOTHING;
        if (more > 0 || (more == 0 && found.length > best.length))
            best = found;
    }
    return best;
}

static void blame_any_defect(const ty_observations *e, ty_verdict *verdict)
{
    for (int32_t rank = 0; rank < e->ranks; rank++) {
        uint8_t defect = defect_of(e, rank);
        if (weight_of(defect) > weight_of(verdict->finding)) {
            verdict->other = verdict->root;
            verdict->root = (int16_t)rank;
            verdict->finding = defect;
            verdict->length = 1;
        }
    }
}

static bool awaits_chunk(const ty_heartbeat *heartbeat)
{
    return heartbeat->what == TY_WAIT_READY || heartbeat->what == TY_WAIT_FREED ||
           heartbeat->what == TY_WAIT_ROW;
}

/* Whether a blocked rank is in a call that needs every rank, as all but messages may. */
static bool is_everyone_needed(const ty_observations *e)
{
    for (int32_t rank = 0; rank < e->ranks; rank++) {
        uint8_t kind = e->heartbeats[rank].kind;
        if (is_blocked(e, rank) && kind != TY_KIND_SEND && kind != TY_KIND_RECEIVE)
            return true;
    }
    return false;
}

/* Whom a blocked rank really waits for. Remote ranks may not need a `done` that neighbours do (see
 * ty_needs_remote_done), so they go on to miss the header of a rank that is in the same call. */
static int32_t held_up_by(const ty_observations *e, int32_t rank)
{
    const ty_heartbeat *its = &e->heartbeats[rank], *theirs = &e->heartbeats[its->awaited];
    bool is_ahead = its->what == TY_WAIT_HEADER && theirs->what == TY_WAIT_DONE &&
                    its->kind == theirs->kind && its->calls == theirs->calls;
    return is_ahead && !are_neighbours(e, rank, its->awaited) && is_blocked(e, its->awaited)
               ? theirs->awaited
               : its->awaited;
}

/* Picks the rank to blame for a cycle. A heartbeat names only one of the ranks awaited, so the
 * first choice is a needed rank that runs and is not waiting at all. The next is one that has gone
 * on to another call while it owes a chunk. The last is the rank that most others wait for. */
static void resolve_cycle(const ty_observations *e, ty_verdict *verdict)
{
    int32_t votes[TY_MAX_RANKS] = {0}, most = verdict->root;
    bool is_needed = is_everyone_needed(e);
    for (int32_t rank = 0; rank < e->ranks; rank++) {
        if (is_needed && ty_is_responsive(e, rank) &&
            !ty_has_flags(e, rank, TY_HEARTBEAT_WAITING | TY_HEARTBEAT_FAILED)) {
            verdict->root = (int16_t)rank;
            verdict->finding = TY_FOUND_ABSENT;
            return;
        }
        if (!is_member(e, rank) || !is_blocked(e, rank))
            continue;
        int32_t awaited = held_up_by(e, rank);
        bool has_moved_on =
            awaits_chunk(&e->heartbeats[rank]) && !awaits_chunk(&e->heartbeats[awaited]);
        votes[awaited] += has_moved_on ? e->ranks : 1;
        if (votes[awaited] > votes[most])
            most = awaited;
    }
    verdict->root = (int16_t)most;
    verdict->other = e->heartbeats[most].awaited;
    verdict->length = 0;
}

static int32_t first_on_host_of(const ty_observations *e, int32_t rank)
{
    int32_t first = 0;
    while (!are_neighbours(e, first, rank))
        first++;
    return first;
}

/* Both sides of a network partition should report the same, so both blame the smaller. */
static void resolve_partition(const ty_observations *e, ty_verdict *verdict)
{
    bool hears_others = false;
    for (int32_t rank = 0; rank < e->ranks; rank++)
        hears_others |= !are_neighbours(e, rank, e->rank) && ty_is_responsive(e, rank);
    verdict->other = verdict->root;
    if (!hears_others && is_in_minority(e))
        verdict->finding = TY_FOUND_CUT_OFF;
    verdict->root = (int16_t)first_on_host_of(
        e, verdict->finding == TY_FOUND_HOST_SILENT ? verdict->root : e->rank);
}

/* The others miss its header or its rows, but only its own heartbeat says why. */
static bool awaits_own_counters(const ty_observations *e, int32_t rank)
{
    return e->heartbeats[rank].what == TY_WAIT_COUNTER &&
           (ty_has_flags(e, rank, TY_HEARTBEAT_WAITING) || has_failed_waiting(e, rank));
}

static ty_verdict with_details(const ty_observations *e, ty_verdict verdict)
{
    const ty_heartbeat *root = &e->heartbeats[verdict.root];
    switch (verdict.finding) {
    case TY_FOUND_LINK_DOWN:
        verdict.milliseconds = root->silent_ms;
        verdict.other = is_blocked(e, verdict.root) ? root->awaited : verdict.root;
        break;
    case TY_FOUND_FROZEN: verdict.milliseconds = e->known[verdict.root].quiet_ms; break;
    case TY_FOUND_HOST_SILENT:
        verdict.milliseconds = e->known[verdict.root].quiet_ms;
        resolve_partition(e, &verdict);
        break;
    default:
        verdict.milliseconds = e->heartbeats[verdict.chain[verdict.length - 1]].waited_ms;
        if (verdict.finding == TY_FOUND_DEADLOCK)
            resolve_cycle(e, &verdict);
        if (verdict.finding == TY_FOUND_ABSENT && awaits_own_counters(e, verdict.root))
            verdict.what = TY_WAIT_COUNTER;
    }
    return verdict;
}

ty_verdict ty_find_verdict(const ty_observations *e)
{
    bool complete = true;
    ty_verdict verdict = best_chain(e, &complete);
    if (weight_of(verdict.finding) >= weight_of(TY_FOUND_RECOVERING))
        return verdict;
    bool is_final = verdict.finding && (e->overdue || (e->settled && complete));
    if (verdict.length)
        blame_any_defect(e, &verdict);
    if (!is_final && verdict.finding != TY_FOUND_EXITED) /* nothing could outweigh that */
        return (ty_verdict){0};
    return with_details(e, verdict);
}

ty_verdict ty_forecast_verdict(const ty_observations *e)
{
    ty_verdict verdict = follow_waits(e, e->rank);
    blame_any_defect(e, &verdict);
    return with_details(e, verdict);
}
