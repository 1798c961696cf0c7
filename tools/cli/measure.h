/* Runs a workload: starts its ranks, times their calls and checks what comes out. */
#ifndef TY_CLI_MEASURE_H
#define TY_CLI_MEASURE_H

#include "cli/lateness.h"
#include "cli/timing.h"
#include "cli/workload.h"
#include "rig/ranks.h"

enum { CLI_DISPATCH, CLI_COMBINE, CLI_DISPATCH_COPY, CLI_COMBINE_COPY, CLI_OPERATIONS };

/* What one call moves. */
typedef struct cli_traffic {
    uint64_t bytes; /* that a dispatch writes, or that a combine reads */
    uint64_t link_rows, network_rows, network_writes; /* as the library counts them */
    /* Of rows that stay on their rank, that stay in their island, and that cross the network. */
    uint64_t own_bytes, island_bytes, network_bytes;
} cli_traffic;

/* One rank's link to its neighbours, where each has a GPU of its own. */
typedef struct cli_link {
    int32_t rank;
    double peak;       /* bytes a second, by the copy engine */
    uint64_t bytes[2]; /* of a dispatch and of a combine */
} cli_link;

/* The pairs are for CLI_DISPATCH and CLI_COMBINE. Under a launcher, only rank 0 has a result. */
typedef struct cli_result {
    cli_times times[CLI_OPERATIONS];
    cli_times on_time[2];     /* without --late */
    double moving[2];         /* seconds from the last rank's call, in runs with no delay */
    cli_lateness lateness[2]; /* zero in turns */
    cli_traffic traffic[2];   /* of all ranks together */
    rig_verdict verdict;
    ty_group_info group; /* rank 0's */
    cli_times baseline[2];
    int32_t num_links;
    cli_link links[TY_MAX_RANKS];
} cli_result;

/* False, with a message, if the ranks could not finish. Wrong outputs are only counted. */
bool cli_measure(const cli_workload *workload, cli_result *result, char message[RIG_MESSAGE_BYTES]);

#endif
