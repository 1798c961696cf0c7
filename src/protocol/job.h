/* What the host code hands to a back end, checked and with every default filled in, and how the
 * back end answers. A job is also the argument of a kernel, so its pointers are the device's. */
#ifndef TY_PROTOCOL_JOB_H
#define TY_PROTOCOL_JOB_H

#include "protocol/format.h"
#include "protocol/links.h"
#include "protocol/state.h"

/* A rank, as its back end sees it. */
typedef struct ty_rank_context {
    ty_window_map map;
    int32_t rank;
    uint8_t *window;
    uint8_t *const *windows; /* [ranks]: a table on the device, so it can change under a graph */
    const ty_seat_table *seat_table; /* the group's or the call's; NULL for the default placement */
    ty_state *state;
    ty_report *report;
    uint64_t timeout_ns;
    ty_poll *polls; /* [TY_POLLS], on a GPU whose windows lie in the host's memory */
    /* With several islands. In the tables, as in `windows`, remote ranks are NULL. */
    const ty_peer *peers; /* [ranks] */
    uint8_t *nic_buffer, *inbox;
    ty_control_block *control;
    uint8_t *const *nic_buffers;
    ty_control_block *const *control_blocks;
    int proxy_doorbell; /* wakes the proxy */
} ty_rank_context;

/* TY_ROUTE_*, or zero for one island. */
TY_INLINE int32_t ty_route(const ty_rank_context *ctx)
{
    return TY_ONE_ISLAND ? 0 : ctx->map.remote.route;
}

TY_INLINE bool ty_is_remote(const ty_rank_context *ctx, int32_t rank)
{
    return ty_route(ctx) && ctx->peers[rank].relay >= 0;
}

/* Whether a relay stands between this rank and `rank` in a combine. */
TY_INLINE bool ty_is_relayed(const ty_rank_context *ctx, int32_t rank)
{
    return ty_route(ctx) == TY_ROUTE_RELAYED && ty_is_remote(ctx, rank);
}

/* What both kinds of call have in common. */
typedef struct ty_round {
    ty_rank_context ctx;
    int32_t lane;
    int32_t sms;       /* the budget asked for; 0 for all of this rank's share */
    bool has_budget;   /* the caller gave that, to the call or to the group */
    bool input_lent;   /* TY_LEND: the input stays valid until the receive half ends */
    bool fused;        /* the receive step runs the send half first: see ty_can_fuse */
    bool only_signals; /* a layer's fused kernel pulls its rows, or has pushed its results */
    bool reuses_plan;  /* a combine or a replay; the plan's name goes in TY_PARAM_PLAN */
    bool placed;       /* it has its own seat table, whose name goes in TY_PARAM_PLACEMENT */
    bool host_reports; /* receive half: the host reports this round's fault, so log none */
    bool skips_output; /* receive half: the output is unusable; only signal */
    uint32_t params[TY_PARAMS];
    /* The host refused the input. The send half announces this and touches no array. The receive
     * half marks the outputs as failed, as it does for any fault, and the plan if it has a head. */
    ty_fault refusal;
    ty_row_format row;   /* on the wire, and in the output */
    int32_t lane_tokens; /* how many of this call's tokens a lane holds at once */
    ty_plan_view plan;
    int64_t *waits; /* receive half: the caller's, or NULL */
} ty_round;

TY_INLINE int ty_kind(const ty_round *round)
{
    return (int)round->params[TY_PARAM_KIND];
}

TY_INLINE bool ty_casts_results(const ty_round *round)
{
    return ty_kind(round) == TY_KIND_COMBINE && ty_is_microscaled(&round->row);
}

/* Writes all of a header but its tag and `arrivals`. */
TY_INLINE void ty_fill_header(ty_header *header, const ty_round *round, uint32_t plan_name,
                              uint32_t flags, uint64_t buffer_offset, const ty_fault *fault)
{
    header->buffer_offset = buffer_offset;
    for (int param = 0; param < TY_PARAMS; param++)
        header->params[param] = param == TY_PARAM_PLAN ? plan_name : round->params[param];
    if (round->placed)
        header->params[TY_PARAM_PLACEMENT] = round->ctx.seat_table->name;
    header->tokens = round->plan.tokens;
    header->flags = flags;
    header->fault = *fault;
}

/* Ends dispatch round `number`: a plan that it resolved gets its name, or zero if it failed. */
TY_INLINE void ty_name_plan(const ty_round *round, uint64_t number, bool succeeded)
{
    if (round->reuses_plan || !round->plan.head)
        return;
    uint32_t tag = round->params[TY_PARAM_TAG];
    round->plan.head->name = succeeded ? ty_plan_name(number, round->lane, tag) : 0;
    round->plan.head->round = number;
}

#define TY_SCALE_BLOCK_ROWS 128

/* Scales in a caller's array. Strides count scales. */
typedef struct ty_scales {
    uint8_t *at;
    int64_t row_stride, column_stride, expert_stride;
} ty_scales;

typedef struct ty_dispatch_job {
    ty_round round;
    uint32_t input_row_bytes; /* differs from the wire's if the rows are cast */
    /* Send half. A chunked call reads the rows, scales and side in the receive half. */
    const void *ids; /* these two are NULL in a replay */
    const uint8_t *mask;
    const uint8_t *rows;
    ty_scales scales;
    const float *side;
    /* Counts step. */
    uint64_t ticket;
    bool counted; /* for the receive half: a counts step has run, and may have begun to publish */
    /* Receive half. */
    struct {
        int64_t capacity;
        uint8_t *rows;
        ty_scales scales;
        float *side;
        void *ids;
        ty_origin *origins;
        int32_t *counts, *offsets, *source_counts, *dropped;
        bool blocked_scales; /* their row stride then counts only for whole blocks of rows */
    } out;
    const float *global_scale; /* of the send half's cast to NVFP4, or NULL */
} ty_dispatch_job;

/* Writes one choice's expert id and side value to the output. `index` counts rows in layout expert,
 * and their top-k slots in layout rank. */
TY_INLINE void ty_write_metadata(const ty_dispatch_job *job, int64_t index, int32_t expert,
                                 float side)
{
    if (job->out.side)
        job->out.side[index] = side;
    if (job->out.ids && job->round.plan.id_type == TY_IDS_INT64)
        ((int64_t *)job->out.ids)[index] = expert;
    else if (job->out.ids)
        ((int32_t *)job->out.ids)[index] = expert;
}

typedef struct ty_combine_job {
    ty_round round;
    int32_t dtype;
    int32_t most_arrivals; /* the plan has room for the records of this many */
    /* If `presums`, a rank adds up its rows of a token before it returns them. Then, and in layout
     * rank, a token gets `one_per_rank`, in the slot of its last choice on that rank. Otherwise it
     * gets a row in every slot. Rows that go home `as_they_are`, which presummed, dropped and
     * counted ones do not, are read in place instead of being pushed: by all homes if there is a
     * `buffer`, and by their own rank if they are lent. With a cast, that rank rounds them as it
     * reads them. Side values are always pushed. */
    bool presums, one_per_rank, as_they_are;
    /* Send half. A chunked call reads these in the receive half. */
    const uint8_t *rows;
    const float *row_weights, *side;
    const float *trailers;   /* [rows][top_k], if the format has a trailer */
    ty_buffer_state *buffer; /* NULL unless `as_they_are` and not cast: other rows have to move */
    uint64_t buffer_offset;
    /* Receive half. */
    struct {
        uint8_t *rows;
        const float *weights;
        const uint8_t *bias[2];
        float *side;
        uint32_t *lost;
    } out;
    /* Send half: see ty_combine_input. */
    struct {
        const uint32_t *at; /* or NULL */
        int32_t rows, sms;
        uint32_t target;
    } counters;
} ty_combine_job;

typedef struct ty_acquire_job {
    ty_round round;          /* only its ctx, lane and kind */
    ty_buffer_state *buffer; /* NULL: waits until every rank has finished the lane's last round */
} ty_acquire_job;

#endif
