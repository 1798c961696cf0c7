/* How the reference describes a routing, a dispatch and a combine. */
#ifndef RIG_CALLS_H
#define RIG_CALLS_H

#include <stdbool.h>

#include "rig/numbers.h"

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
    /* If it drops, all ranks have this capacity, and the same alignment and expert_stride. */
    bool drops;
    int64_t capacity;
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
    bool *is_dropped;                          /* like the routing's `ids` */
    int32_t dropped;                           /* by this rank */
} rig_plan;

typedef struct rig_dispatch {
    uint64_t seed;
    int32_t hidden, dtype, cast, scale_format;
    int32_t num_scales, scale_bytes; /* without a cast; both may be 0 */
    int32_t id_type;
    float global_scale; /* for NVFP4 */
    bool side;          /* the input has side values; if not, the output's are zero */
    bool exotic;        /* some rows hold zeros, 448, denormals, the largest numbers, Inf and NaN */
} rig_dispatch;

typedef struct rig_combine {
    uint64_t seed;
    int32_t hidden, dtype, sum;
    int32_t cast;
    bool weights, row_weights, bias[2], side; /* which inputs the call has */
    bool adds_side; /* in layout rank: all of a row's side values count, and are summed */
    bool exotic;
    /* Experts return a token as a dispatch with this seed, hidden, dtype and `exotic` brought it,
     * so that dispatch's output can be the input. Otherwise each row has numbers of its own. */
    bool echo;
} rig_combine;

#endif
