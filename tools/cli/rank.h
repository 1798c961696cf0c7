/* One rank of a benchmark: its group, its arrays and the arguments of its calls. */
#ifndef TY_CLI_RANK_H
#define TY_CLI_RANK_H

#include "cli/workload.h"
#include "rig/device.h"
#include "rig/ranks.h"

#define CLI_RANK_ALLOCATIONS 16

/* All that a call writes, in one piece, so that it can be poisoned and fetched in one go. */
typedef struct cli_output {
    uint8_t *memory;
    uint64_t bytes;
    uint8_t *approved; /* a host copy that the reference found right, or NULL */
} cli_output;

typedef struct cli_dispatch_call {
    ty_plan *plan;
    ty_routing routing;
    ty_dispatch_input input;
    ty_dispatch_output output;
} cli_dispatch_call;

typedef struct cli_rank {
    rig_rank *self;
    const cli_workload *workload;
    const rig_device *device;
    void *stream;
    rig_event *start, *end;
    void *allocations[CLI_RANK_ALLOCATIONS];
    int allocated;

    ty_group *group;
    ty_group_info info;
    cli_dispatch_call dispatch;
    cli_dispatch_call barrier_call; /* of no tokens: it lines the ranks up on the device */
    ty_combine_input combine_input;
    ty_combine_output combine_output;
    ty_call *call; /* between halves */

    rig_plan expected;
    cli_output received, combined;
    /* The rows and scales that arrive, and the rows that the experts give back. The dispatch's
     * output and the combine's input each have room for either, to serve the bare copies. */
    uint64_t dispatch_bytes, combine_bytes;
    uint64_t row_bytes[TY_KINDS]; /* one row on its way, with its scales */
    uint8_t *staging;             /* on the host, and as large as any array */
} cli_rank;

/* Collective. Both begin and end with the devices idle. */
void cli_rank_create(cli_rank *rank, rig_rank *self, const cli_workload *workload);
void cli_rank_destroy(cli_rank *rank);

/* These wait for the rank's stream. `output` is its `received` or its `combined`. */
void cli_rank_poison(cli_rank *rank, const cli_output *output);
void cli_rank_check(cli_rank *rank, cli_output *output, rig_verdict *verdict);

#endif
