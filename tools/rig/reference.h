/* What dispatch and combine must produce, in plain C that shares no code with the library.
 *
 * Every input is a function of a seed and of a token's number in the whole group's batch, so each
 * rank checks its own outputs with no communication, and the numbers do not depend on how the batch
 * is divided among ranks. All memory here is the host's, and no field has a default. */
#ifndef RIG_REFERENCE_H
#define RIG_REFERENCE_H

#include "rig/calls.h"

/* ---- Routing -------------------------------------------------------------------------------- */

void rig_plan_create(rig_plan *plan, const rig_routing *routing, int32_t rank);
void rig_plan_destroy(rig_plan *plan);

/* ---- Traffic -------------------------------------------------------------------------------- */

/* Rows that one call moves. */
typedef struct rig_traffic {
    uint64_t own;     /* that stay on their rank */
    uint64_t local;   /* between two ranks of an island */
    uint64_t remote;  /* between ranks of different islands */
    uint64_t network; /* that cross for those: as many, or fewer if relayed */
} rig_traffic;

#define RIG_ANY_RANK (-1)

/* Between `home` and `rank`, either of which may be RIG_ANY_RANK. A row that crosses for a whole
 * island counts for the rank in the token's last slot there. A combine whose sum is exact moves a
 * row for `each_slot` in layout expert; every other call moves one for each token and rank. */
rig_traffic rig_count_rows(const rig_plan *plan, int32_t home, int32_t rank, bool each_slot);

/* ---- Verdicts ------------------------------------------------------------------------------- */

/* Checks add to a verdict, which starts zeroed. */
typedef struct rig_verdict {
    uint64_t wrong;  /* elements */
    char first[256]; /* the first of them: array, row, column, both values and the seed */
} rig_verdict;

/* ---- Dispatch ------------------------------------------------------------------------------- */

/* The shape of a row and its scales, as they arrive. */
size_t rig_row_bytes(const rig_dispatch *dispatch);
int32_t rig_row_scales(const rig_dispatch *dispatch);
size_t rig_scale_bytes(const rig_dispatch *dispatch);

/* Writes this rank's input through those of `rows`, `scales` and `side` that are not NULL. Of the
 * other fields, only the scales' strides count. */
void rig_dispatch_fill(const rig_plan *plan, const rig_dispatch *dispatch,
                       const ty_dispatch_input *input);

/* Checks a host copy of the output: each array that is not NULL, up to the capacity. */
void rig_dispatch_check(const rig_plan *plan, const rig_dispatch *dispatch,
                        const ty_dispatch_output *output, rig_verdict *verdict);

/* ---- Combine -------------------------------------------------------------------------------- */

/* Writes this rank's inputs through those of these that are not NULL: input's `rows`, `row_weights`
 * and `side`, of plan->rows rows, and output's `weights` and `bias`. Rows that hold no token are
 * left as they are. */
void rig_combine_fill(const rig_plan *plan, const rig_combine *combine,
                      const ty_combine_input *input, const ty_combine_output *output);

/* Checks a host copy of the output's `rows` and `side`, if not NULL. */
void rig_combine_check(const rig_plan *plan, const rig_combine *combine,
                       const ty_combine_output *output, rig_verdict *verdict);

#endif
