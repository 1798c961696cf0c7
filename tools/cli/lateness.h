/* What the ranks' profiles say about an operation's timed runs. */
#ifndef TY_CLI_LATENESS_H
#define TY_CLI_LATENESS_H

#include "cli/rank.h"

/* Seconds are medians over the runs. */
typedef struct cli_lateness {
    double skew;                /* from the first rank's call to the last one's */
    double longest_wait;        /* of any rank for another, as the library measured it */
    bool is_late[TY_MAX_RANKS]; /* by ty_diagnose */
} cli_lateness;

/* Collective. Since its profile was reset, each rank has made runs of a barrier (an empty dispatch)
 * and a call of this TY_KIND_*. Only rank 0 gets the answer. */
void cli_lateness_find(cli_rank *rank, int kind, cli_lateness *lateness);

#endif
