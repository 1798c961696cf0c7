#include "cli/status_job.h"

#include <stdio.h>

#include "monitor/verdict_text.h"
#include "os/clock.h"

#define STUCK_MS 1000 /* a shorter wait is no stall */

double cli_seconds_since(const cli_snapshot *seen, uint64_t then)
{
    return seen->when > then ? (double)(seen->when - then) / TY_SECOND : 0;
}

/* Takes all ranks' heartbeats from the first page, then each local rank's from its own. */
static void merge_snapshots(cli_job *j, const cli_snapshot *first, const cli_snapshot *end)
{
    const ty_status_page *best = first->page;
    int32_t ranks = best->ranks;
    memcpy(j->known, ty_rank_infos(best), (size_t)ranks * sizeof *j->known);
    for (const cli_snapshot *seen = first; seen < end; seen++) {
        const cli_snapshot **local = &j->local[seen->page->rank];
        if (seen->page->ranks == ranks && (!*local || seen->pid == seen->page->pid))
            *local = seen; /* a forked child has its parent's status page too */
    }
    for (int32_t rank = 0; rank < ranks; rank++) {
        const cli_snapshot *own = j->local[rank];
        ty_heartbeat *heartbeat = &j->heartbeats[rank];
        if (!ty_copy_heartbeat(best->job, ranks, rank, heartbeat, ty_gossip_table_on(best, ranks)))
            *heartbeat = (ty_heartbeat){0};
        if (!own || heartbeat->flags & TY_HEARTBEAT_EXITED)
            continue;
        *heartbeat = *ty_heartbeat_in(ty_gossip_table_on(own->page, ranks), rank);
        j->known[rank].quiet_ms = (uint32_t)(1000 * cli_seconds_since(own, own->page->tick_ns));
    }
    j->evidence = (ty_observations){.ranks = ranks,
                                    .rank = best->rank,
                                    .epoch = j->heartbeats[best->rank].epoch,
                                    .heartbeats = j->heartbeats,
                                    .known = j->known,
                                    .stale_ms = TY_MIN(best->stale_ms, 2 * STUCK_MS),
                                    .stuck_ms = STUCK_MS,
                                    .settled = true,
                                    .overdue = true};
}

static cli_state state_of(const cli_job *j, int32_t rank)
{
    const ty_observations *e = &j->evidence;
    if (j->known[rank].island < 0)
        return CLI_EXCLUDED;
    if (ty_has_flags(e, rank, TY_HEARTBEAT_EXITED | TY_HEARTBEAT_CLOSED))
        return ty_has_flags(e, rank, TY_HEARTBEAT_CLOSED) ? CLI_CLOSED : CLI_EXITED;
    if (!ty_is_responsive(e, rank))
        return j->local[rank] ? CLI_FROZEN : CLI_SILENT;
    if (ty_has_flags(e, rank, TY_HEARTBEAT_RECOVERING))
        return CLI_RECOVERING;
    if (ty_has_flags(e, rank, TY_HEARTBEAT_FAILED))
        return j->heartbeats[rank].fault == TY_FAULT_ABORTED ? CLI_ABORTED : CLI_HAS_FAILED;
    if (ty_has_flags(e, rank, TY_HEARTBEAT_WAITING))
        return CLI_WAITING;
    return ty_has_flags(e, rank, TY_HEARTBEAT_ASLEEP) ? CLI_ASLEEP : CLI_RUNNING;
}

/* The group's own verdict, or else the one that it would reach if its long waits ran out now. */
static ty_verdict verdict_on(cli_job *j)
{
    const ty_observations *e = &j->evidence;
    for (int32_t rank = 0; rank < e->ranks; rank++) {
        ty_heartbeat *heartbeat = &j->heartbeats[rank];
        if (j->known[rank].island >= 0 && ty_has_verdict(heartbeat, e->epoch))
            return heartbeat->verdict;
        if (ty_is_responsive(e, rank) && ty_has_flags(e, rank, TY_HEARTBEAT_WAITING) &&
            heartbeat->waited_ms >= STUCK_MS) {
            heartbeat->flags |= TY_HEARTBEAT_FAILED;
            heartbeat->fault = TY_FAULT_TIMEOUT;
            heartbeat->culprit = heartbeat->awaited;
        }
    }
    return ty_find_verdict(e);
}

const char *cli_state_name(cli_state state)
{
    static const char *const names[CLI_STATES] = {"running", "waiting", "asleep",  "recovering",
                                                  "failed",  "aborted", "frozen",  "silent",
                                                  "exited",  "closed",  "excluded"};
    return names[state];
}

cli_job *cli_job_of(const cli_snapshot *first, const cli_snapshot *end)
{
    cli_job *j = cli_allocate(1, sizeof *j);
    merge_snapshots(j, first, end);
    j->name = first->page->job;
    j->ranks = j->evidence.ranks;
    for (int32_t rank = 0; rank < j->ranks; rank++) {
        j->known[rank].host[TY_HOST_NAME_BYTES - 1] = '\0';
        j->states[rank] = state_of(j, rank);
    }
    j->verdict = verdict_on(j);
    if (j->verdict.finding)
        ty_format_verdict(&j->verdict, j->known, j->stall, sizeof j->stall);
    for (int32_t rank = 0; !j->verdict.finding && rank < j->ranks; rank++)
        if (j->states[rank] == CLI_FROZEN) { /* and nobody is waiting for it, or all are frozen */
            j->verdict = (ty_verdict){.finding = TY_FOUND_FROZEN, .root = (int16_t)rank};
            snprintf(j->stall, sizeof j->stall, "rank %d is frozen", rank);
        }
    return j;
}
