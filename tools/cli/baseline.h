/* The same workload over MPI, in the program that cli/launch.h describes. */
#ifndef TY_CLI_BASELINE_H
#define TY_CLI_BASELINE_H

#include "cli/timing.h"
#include "cli/workload.h"

/* The file that the program maps: its input, and room for its results. */
typedef struct cli_baseline_job {
    cli_options options; /* its pointers mean nothing to the program */
    cli_times times[2];  /* dispatch, combine */
    uint64_t wrong;
    int32_t routing[]; /* all ranks' ids, then their weights */
} cli_baseline_job;

static inline size_t cli_baseline_slots(const cli_options *options)
{
    return (size_t)options->ranks * (size_t)options->tokens * (size_t)options->top_k;
}

/* Whether the program was built. If not, says what to install. */
bool cli_baseline_exists(void);

/* Fails, with a message, unless the program ran and all its outputs were right. */
bool cli_baseline_run(const cli_workload *workload, cli_times times[2]);

#endif
