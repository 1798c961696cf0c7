/* `tokenyard status`: reads the status pages of this user's ranks from outside. It needs nothing
 * from the ranks themselves, so it works on one that is frozen. */
#include <fcntl.h>
#include <glob.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/cli.h"
#include "monitor/verdict_text.h"
#include "os/clock.h"
#include "os/error.h"

#define STUCK_MS 1000 /* a shorter wait is no stall */

/* A copy of a status page. */
typedef struct snapshot {
    ty_status_page *page;
    long pid;
    uint64_t when;
} snapshot;

/* One group, as its ranks on this host see it. */
typedef struct job {
    const snapshot *local[TY_MAX_RANKS];
    ty_heartbeat heartbeats[TY_MAX_RANKS];
    ty_rank_info known[TY_MAX_RANKS];
    ty_observations evidence;
} job;

static ty_status_page *read_page(int file)
{
    ty_status_page head;
    if (pread(file, &head, sizeof head, 0) != sizeof head || head.magic != TY_STATUS_PAGE_MAGIC ||
        head.ranks > TY_MAX_RANKS || head.rank < 0 || head.rank >= head.ranks)
        return NULL;
    size_t bytes = ty_status_page_bytes(head.ranks);
    ty_status_page *page = cli_allocate(1, bytes);
    ty_heartbeat own;
    for (int attempt = 0; attempt < 3 && pread(file, page, bytes, 0) == (ssize_t)bytes; attempt++) {
        page->rank = head.rank;
        page->ranks = head.ranks;
        if (ty_copy_heartbeat(head.job, head.ranks, head.rank, &own,
                              ty_gossip_table_on(page, head.ranks)))
            return page;
    }
    free(page);
    return NULL;
}

static bool take_snapshot(const char *descriptor, snapshot *seen)
{
    char target[64] = "";
    if (readlink(descriptor, target, sizeof target - 1) < 0 ||
        strcmp(target, "/memfd:tokenyard (deleted)") != 0)
        return false;
    int file = open(descriptor, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return false;
    *seen = (snapshot){read_page(file), strtol(descriptor + strlen("/proc/"), NULL, 10), 0};
    seen->when = ty_clock_now();
    close(file);
    return seen->page != NULL;
}

/* By job, then the most recent tick first. */
static int compare_snapshots(const void *left, const void *right)
{
    const snapshot *a = left, *b = right;
    if (a->page->job != b->page->job)
        return a->page->job < b->page->job ? -1 : 1;
    return (a->page->tick_ns < b->page->tick_ns) - (a->page->tick_ns > b->page->tick_ns);
}

static double seconds_since(const snapshot *seen, uint64_t then)
{
    return seen->when > then ? (double)(seen->when - then) / TY_SECOND : 0;
}

/* Takes all ranks' heartbeats from the most recent page, then each local rank's from its own. */
static void merge_snapshots(job *j, const snapshot *first, const snapshot *end)
{
    const ty_status_page *best = first->page;
    int32_t ranks = best->ranks;
    memcpy(j->known, ty_rank_infos(best), (size_t)ranks * sizeof *j->known);
    for (const snapshot *seen = first; seen < end; seen++) {
        const snapshot **local = &j->local[seen->page->rank];
        if (seen->page->ranks == ranks && (!*local || seen->pid == seen->page->pid))
            *local = seen; /* a forked child has its parent's status page too */
    }
    for (int32_t rank = 0; rank < ranks; rank++) {
        const snapshot *own = j->local[rank];
        ty_heartbeat *heartbeat = &j->heartbeats[rank];
        if (!ty_copy_heartbeat(best->job, ranks, rank, heartbeat, ty_gossip_table_on(best, ranks)))
            *heartbeat = (ty_heartbeat){0};
        if (!own || heartbeat->flags & TY_HEARTBEAT_EXITED)
            continue;
        *heartbeat = *ty_heartbeat_in(ty_gossip_table_on(own->page, ranks), rank);
        j->known[rank].quiet_ms = (uint32_t)(1000 * seconds_since(own, own->page->tick_ns));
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

static void print_wait(const ty_heartbeat *heartbeat)
{
    printf("in %s", ty_kind_name(heartbeat->kind));
    if (heartbeat->kind < TY_KINDS)
        printf(" %" PRIu64, heartbeat->calls + 1);
    printf(", has waited %.1f s for rank %d (%s)", heartbeat->waited_ms / 1e3, heartbeat->awaited,
           ty_wait_name(heartbeat->what));
}

static void print_state(const job *j, int32_t rank)
{
    const ty_observations *e = &j->evidence;
    const ty_heartbeat *heartbeat = &j->heartbeats[rank];
    if (j->known[rank].island < 0)
        printf("excluded");
    else if (ty_has_flags(e, rank, TY_HEARTBEAT_EXITED | TY_HEARTBEAT_CLOSED))
        printf(ty_has_flags(e, rank, TY_HEARTBEAT_CLOSED) ? "closed" : "exited");
    else if (!ty_is_responsive(e, rank))
        printf("%s for %.1f s", j->local[rank] ? "frozen" : "silent",
               j->known[rank].quiet_ms / 1e3);
    else if (ty_has_flags(e, rank, TY_HEARTBEAT_RECOVERING))
        printf("recovering");
    else if (ty_has_flags(e, rank, TY_HEARTBEAT_FAILED))
        printf(heartbeat->fault == TY_FAULT_ABORTED ? "aborted" : "failed");
    else if (ty_has_flags(e, rank, TY_HEARTBEAT_WAITING))
        print_wait(heartbeat);
    else
        printf("running");
    printf(ty_is_responsive(e, rank) && ty_has_flags(e, rank, TY_HEARTBEAT_ISOLATED)
               ? "; hears no other host\n"
               : "\n");
}

static void print_calls(const snapshot *seen)
{
    const ty_status_page *page = seen->page;
    if (!page->listed)
        printf("      no calls yet\n");
    for (uint64_t n = page->listed - TY_MIN(page->listed, TY_LISTED_CALLS); n < page->listed; n++) {
        const ty_listed_call *call = &page->calls[n % TY_LISTED_CALLS];
        printf("      %9.3f s ago  %-8s", seconds_since(seen, call->began_ns),
               ty_kind_name((uint32_t)call->kind));
        if (call->kind < TY_KINDS)
            printf(" of %d tokens", call->tokens);
        printf(call->has_returned ? "\n" : ", unfinished\n");
    }
}

/* The group's own verdict, or else the one that it would reach if its long waits ran out now. */
static ty_verdict verdict_on(job *j)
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

/* Returns whether it is stalled. */
static bool print_job(const snapshot *first, const snapshot *end)
{
    job *j = cli_allocate(1, sizeof *j);
    merge_snapshots(j, first, end);
    int32_t ranks = j->evidence.ranks;
    printf("Group %08" PRIx32 ", of %d ranks\n", (uint32_t)first->page->job, ranks);
    for (int32_t rank = 0; rank < ranks; rank++) {
        const snapshot *own = j->local[rank];
        printf("  rank %d, on %.*s", rank, TY_HOST_NAME_BYTES, j->known[rank].host);
        if (own)
            printf(", process %ld", own->pid);
        printf(": ");
        print_state(j, rank);
        if (own)
            print_calls(own);
    }
    char words[TY_MESSAGE_BYTES] = "no stall";
    ty_verdict verdict = verdict_on(j);
    if (verdict.finding)
        ty_format_verdict(&verdict, j->known, words, sizeof words);
    printf("  -> %s\n", words);
    free(j);
    return verdict.finding;
}

static bool find_descriptors(int argc, char **argv, glob_t *found)
{
    if (argc == 1)
        glob("/proc/[0-9]*/fd/*", 0, NULL, found);
    for (int i = 1; i < argc; i++) {
        char pattern[64];
        size_t digits = strspn(argv[i], "0123456789");
        if (digits == 0 || digits > 10 || argv[i][digits])
            return cli_error("'%s' is not a process id; usage: tokenyard status [PID ...]",
                             argv[i]);
        snprintf(pattern, sizeof pattern, "/proc/%s/fd/*", argv[i]);
        if (glob(pattern, i > 1 ? GLOB_APPEND : 0, NULL, found) != 0)
            return cli_error("there is no process %s, or it is another user's", argv[i]);
    }
    return true;
}

int cli_status(int argc, char **argv)
{
    glob_t found = {0};
    if (!find_descriptors(argc, argv, &found)) {
        globfree(&found);
        return CLI_USAGE;
    }
    snapshot *seen = cli_allocate(found.gl_pathc + 1, sizeof *seen), *end = seen;
    for (size_t i = 0; i < found.gl_pathc; i++)
        end += take_snapshot(found.gl_pathv[i], end);
    globfree(&found);
    qsort(seen, (size_t)(end - seen), sizeof *seen, compare_snapshots);

    bool stalled = false;
    if (end == seen)
        puts(argc > 1 ? "No group is running there."
                      : "No group of this user's is running on this host.");
    for (const snapshot *first = seen, *next = seen; first < end; first = next) {
        while (next < end && next->page->job == first->page->job)
            next++;
        stalled |= print_job(first, next);
    }
    while (end > seen)
        free((--end)->page);
    free(seen);
    return stalled ? CLI_FAILED : CLI_OK;
}
