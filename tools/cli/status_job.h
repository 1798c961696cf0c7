/* One group, as its ranks on this host see it. */
#ifndef TY_CLI_STATUS_JOB_H
#define TY_CLI_STATUS_JOB_H

#include "cli/status_pages.h"
#include "monitor/verdict.h"

typedef enum cli_state {
    CLI_RUNNING,
    CLI_WAITING,
    CLI_ASLEEP,
    CLI_RECOVERING,
    CLI_HAS_FAILED,
    CLI_ABORTED,
    CLI_FROZEN,
    CLI_SILENT,
    CLI_EXITED,
    CLI_CLOSED,
    CLI_EXCLUDED,
    CLI_STATES
} cli_state;

typedef struct cli_job {
    uint64_t name;
    int32_t ranks;
    const cli_snapshot *local[TY_MAX_RANKS]; /* NULL for a rank that was not looked into */
    cli_state states[TY_MAX_RANKS];
    ty_heartbeat heartbeats[TY_MAX_RANKS];
    ty_rank_info known[TY_MAX_RANKS];
    ty_observations evidence;
    ty_verdict verdict;
    char stall[TY_MESSAGE_BYTES]; /* the verdict in words, or empty */
} cli_job;

/* From the snapshots of one group, which it refers to. The caller frees it. */
cli_job *cli_job_of(const cli_snapshot *first, const cli_snapshot *end);

/* Since its creation. NULL for a rank that is elsewhere, has not answered or has been left out. */
static inline const ty_metrics *cli_metrics_of(const cli_job *job, int32_t rank)
{
    return job->local[rank] && job->states[rank] != CLI_EXCLUDED ? job->local[rank]->metrics : NULL;
}

const char *cli_state_name(cli_state state);
double cli_seconds_since(const cli_snapshot *seen, uint64_t then);

#endif
