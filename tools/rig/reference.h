/* What dispatch and combine must produce, in plain C that shares no code with the library.
 *
 * Every input is a function of a seed and of a token's number in the whole group's batch, so each
 * rank checks its own outputs with no communication, and the numbers do not depend on how the batch
 * is divided among ranks. All memory here is the host's, and no field has a default. */
#ifndef RIG_REFERENCE_H
#define RIG_REFERENCE_H

#include <stdbool.h>

#include "rig/numbers.h"

/* ---- Routing -------------------------------------------------------------------------------- */

/* Every rank's choices. A mask is written as the first expert of each marked rank, ascending. */
typedef struct rig_routing {
    int32_t ranks, top_k, num_experts;
    int32_t layout, alignment, expert_stride; /* as in ty_routing; the last two may be 0 */
    const int32_t *placement;                 /* or NULL */
    const int32_t *firsts;    /* [ranks + 1]: rank r has tokens firsts[r] up to firsts[r + 1] */
    const int32_t *ids;       /* [firsts[ranks]][top_k] */
    const float *weights;     /* like `ids`, optional: dispatch's side and combine's weights */
    const int32_t *island_of; /* [ranks], or NULL for one island */
    int32_t route;            /* TY_ROUTE_*, if there are several */
} rig_routing;

/* A routing as one rank sees it. It borrows the routing's arrays. */
typedef struct rig_plan {
    rig_routing routing;
    int32_t rank, tokens, local_experts;
    int32_t *expert_rank, *expert_local;       /* [num_experts] */
    int64_t rows;                              /* the exact capacity */
    int64_t arrivals;                          /* tokens arriving, each counted once */
    int32_t *counts, *offsets, *source_counts; /* as in ty_dispatch_output */
    ty_origin *origins;                        /* [rows]; all -1 where no token lies */
} rig_plan;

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

typedef struct rig_dispatch {
    uint64_t seed;
    int32_t hidden, dtype, cast, scale_format;
    int32_t num_scales, scale_bytes; /* without a cast; both may be 0 */
    int32_t id_type;
    bool side;   /* the input has side values; if not, the output's are zero */
    bool exotic; /* some rows hold zeros, 448, denormals, the largest numbers, Inf and NaN */
} rig_dispatch;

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

typedef struct rig_combine {
    uint64_t seed;
    int32_t hidden, dtype, sum;
    bool weights, row_weights, bias[2], side; /* which inputs the call has */
    bool adds_side; /* in layout rank: all of a row's side values count, and are summed */
    bool exotic;
    /* Experts return a token as a dispatch with this seed, hidden, dtype and `exotic` brought it,
     * so that dispatch's output can be the input. Otherwise each row has numbers of its own. */
    bool echo;
} rig_combine;

/* Writes this rank's inputs through those of these that are not NULL: input's `rows`, `row_weights`
 * and `side`, of plan->rows rows, and output's `weights` and `bias`. Rows that hold no token are
 * left as they are. */
void rig_combine_fill(const rig_plan *plan, const rig_combine *combine,
                      const ty_combine_input *input, const ty_combine_output *output);

/* Checks a host copy of the output's `rows` and `side`, if not NULL. */
void rig_combine_check(const rig_plan *plan, const rig_combine *combine,
                       const ty_combine_output *output, rig_verdict *verdict);

#endif
