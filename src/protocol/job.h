/* What the host code hands to a back end, checked and with every default filled in, and how the
 * back end answers. A job is also the argument of a kernel, so its pointers are the device's. */
#ifndef TY_PROTOCOL_JOB_H
#define TY_PROTOCOL_JOB_H

#include "protocol/format.h"
#include "protocol/remote.h"
#include "protocol/wait_stats.h"

/* A rank's own memory on the device. Counters live here so that graphs can replay calls. */
typedef struct ty_state {
    uint64_t rounds[TY_MAX_LANES]; /* each lane's current round; its receive half advances it */
    uint64_t calls;                /* receive halves finished */
    uint32_t failed;               /* a fatal fault has been reported */
    uint32_t faults;               /* the device's copy of the report's count */
    uint64_t link_rows[TY_KINDS];
    uint64_t oldest_plan[TY_KINDS]; /* the first round whose plan such a call may follow */
    uint64_t queued;                /* the end of its proxy's queue */
    uint64_t drained,
        asked;         /* a GPU's copy of the control block's `drained`, and when it was made */
    uint64_t looked;   /* when a GPU last read the report's `abort`, which is slow to reach */
    uint64_t stalling; /* which of a GPU's waits writes the report's `stall`: see wait.cuh */
    uint32_t news;     /* the report's, when it was last acted on */
    ty_wait_stats stats;
} ty_state;

/* The device's part of a ty_buffer. The address of each rank's memory follows it. */
typedef struct ty_buffer_state {
    uint64_t round; /* of the last receive half to read it; its `done` covers the earlier ones */
    int32_t lane;
    uint32_t used;
} ty_buffer_state;

TY_INLINE uint8_t **ty_buffer_memories(ty_buffer_state *buffer)
{
    return (uint8_t **)(buffer + 1);
}

/* The answer to a counts step. */
typedef struct ty_counts_result {
    uint64_t ticket; /* the job's, released after the rest */
    ty_fault fault;
    int64_t rows, tokens;
    int32_t counts[TY_MAX_EXPERTS];
} ty_counts_result;

#define TY_REPORT_FAULTS 64

/* A wait that has lasted a millisecond or more. The device writes one such word over and over while
 * it waits, so the host knows that the wait is over when the word stops changing. */
typedef union ty_stall {
    struct {
        uint32_t milliseconds; /* so far */
        int16_t peer;
        uint8_t what; /* TY_WAIT_* */
        uint8_t kind; /* TY_KIND_* */
    } wait;
    uint64_t word;
} ty_stall;

TY_INLINE ty_stall ty_stall_of(uint64_t waited_ns, int32_t peer, int32_t what, int kind)
{
    ty_stall stall = {
        {(uint32_t)(waited_ns / 1000000), (int16_t)peer, (uint8_t)what, (uint8_t)kind}};
    return stall;
}

/* Host memory that the device writes and the host reads without waiting. */
typedef struct ty_report {
    /* Written by the host. */
    uint32_t abort;               /* end all waits */
    uint32_t news;                /* changes, with a release, after `exited` has */
    uint8_t exited[TY_MAX_RANKS]; /* the device leaves itself ty_notice_closed from these */
    /* Written by the device. */
    uint64_t stall;                 /* a ty_stall */
    uint64_t calls;                 /* how many it had finished when it last stalled or failed */
    uint32_t failed;                /* released after `failure` */
    ty_fault failure;               /* the first fatal fault */
    uint32_t faults;                /* how many others so far, released after each */
    ty_fault log[TY_REPORT_FAULTS]; /* fault n lies at n % TY_REPORT_FAULTS */
    ty_counts_result counts_results[TY_MAX_LANES];
} ty_report;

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
    /* With several islands. In the tables, as in `windows`, remote ranks are NULL. */
    const ty_peer *peers; /* [ranks] */
    uint8_t *nic_buffer, *inbox;
    ty_control_block *control;
    uint8_t *const *nic_buffers;
    ty_control_block *const *control_blocks;
    int proxy_doorbell; /* wakes the proxy */
} ty_rank_context;

/* Kernels are compiled twice, so that one island pays nothing for the network. */
#ifndef TY_ONE_ISLAND
#define TY_ONE_ISLAND 0
#endif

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

/* The rank whose leaving or silence stops a signal of `writer` on its way here: its relay, or else
 * itself. A relay passes on all but the signals that answer for this rank's own tokens. */
TY_INLINE int32_t ty_passes_through(const ty_rank_context *ctx, int32_t writer, int32_t what,
                                    bool indirect)
{
    bool passed = ty_is_remote(ctx, writer) && (what == TY_WAIT_HEADER || indirect);
    return passed && ctx->peers[writer].relay != ctx->rank ? ctx->peers[writer].relay : writer;
}

/* Where the notices of `writer` come. */
TY_INLINE const ty_notices *ty_notices_from(const ty_rank_context *ctx, int32_t writer)
{
    return ty_notices_at(ty_is_remote(ctx, writer) ? ctx->inbox : ctx->window, writer);
}

/* The lane that the signals of `writer` come to. */
TY_INLINE uint8_t *ty_lane_from(const ty_rank_context *ctx, int32_t lane, int32_t writer)
{
    return ty_is_remote(ctx, writer) ? ty_inbox_lane_at(&ctx->map, ctx->inbox, lane)
                                     : ty_lane_at(&ctx->map, ctx->window, lane);
}

/* The word in which this rank frees a chunk of the remote rank `writer`. */
TY_INLINE uint64_t *ty_freed_for(const ty_rank_context *ctx, int32_t lane, int kind, int32_t writer,
                                 int32_t slot)
{
    if (kind == TY_KIND_COMBINE)
        return ty_remote_freed_at(&ctx->map, ctx->control, lane, writer, slot);
    return ty_remote_freed_at(&ctx->map, ctx->control_blocks[ctx->peers[writer].relay], lane,
                              writer, slot) +
           ctx->peers[ctx->rank].number;
}

/* Where a token of the remote rank `source` has landed. */
TY_INLINE const uint8_t *ty_landed_row(const ty_rank_context *ctx, int32_t lane, int32_t source,
                                       uint64_t pitch, int32_t row)
{
    ty_peer peer = ctx->peers[source];
    return ctx->nic_buffers[peer.relay] +
           ty_recv_buffer_offset(&ctx->map.remote, lane, peer.number, pitch, row);
}

#define TY_MAX_HOPS 3

/* How many ranks may stand between a wait and its cause. A relay's results wait for its
 * neighbours', and whoever waits for a home may be waiting for that. */
TY_INLINE uint32_t ty_hops(const ty_rank_context *ctx, int32_t writer, int32_t what, bool indirect)
{
    bool for_a_relay = indirect ? ty_route(ctx) == TY_ROUTE_RELAYED
                                : what == TY_WAIT_READY && ty_is_relayed(ctx, writer);
    bool passed = ty_passes_through(ctx, writer, what, indirect) != writer;
    return (uint32_t)indirect + for_a_relay + passed;
}

/* A wait lasts a little longer for each rank that may stand between it and the culprit, so that the
 * notice of a direct wait reaches it in time. */
TY_INLINE uint64_t ty_wait_limit_ns(const ty_rank_context *ctx, uint32_t hops)
{
    return ctx->timeout_ns + hops * TY_MIN(ctx->timeout_ns / 8, 500000000U);
}

/* Where a valid expert id of a token goes. */
TY_INLINE ty_seat ty_seat_for(const ty_rank_context *ctx, const ty_plan_view *plan, int32_t token,
                              int32_t id)
{
    if (!ctx->seat_table)
        return ty_contiguous_seat(plan->num_experts, ctx->map.ranks, id);
    return ty_seat_in(ctx->seat_table, id,
                      (uint32_t)token * (uint32_t)ctx->map.ranks + (uint32_t)ctx->rank);
}

/* What both kinds of call have in common. */
typedef struct ty_round {
    ty_rank_context ctx;
    int32_t lane;
    int32_t sms;   /* the budget asked for; 0 for all of this rank's share */
    bool lent;     /* TY_LEND */
    bool reuses;   /* the plan is resolved: the back end puts its name in TY_PARAM_PLAN */
    bool placed;   /* the rank context's seating is the call's: likewise, for TY_PARAM_PLACEMENT */
    bool quiet;    /* receive half: the host reports this round's fault itself, so log none */
    bool discards; /* receive half: there is no usable output; play the part, write nothing */
    uint32_t params[TY_PARAMS];
    /* The host refused the input. The send half announces this and touches no array. The receive
     * half marks the outputs as failed, as it does for any fault, and the plan if it has a head. */
    ty_fault refusal;
    ty_row_format row; /* on the wire, and in the output */
    int32_t room;      /* ty_room, for this call's rows */
    ty_plan_view plan;
    int64_t *waits; /* receive half: the caller's, or NULL */
} ty_round;

/* What is wrong with the plan that a call is to follow, as a TY_FAULT_*. */
TY_INLINE int32_t ty_plan_fault(ty_plan_head head, uint64_t oldest)
{
    return head.name == 0                    ? TY_FAULT_FAILED_PLAN
           : !ty_reached(head.round, oldest) ? TY_FAULT_OLD_PLAN
                                             : TY_FAULT_NONE;
}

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
        int32_t *counts, *offsets, *source_counts;
    } out;
} ty_dispatch_job;

TY_INLINE bool ty_dispatch_is_chunked(const ty_round *round)
{
    return round->lent && ty_is_chunked(&round->ctx.map, round->room, round->plan.tokens);
}

/* The first scale of output row `row`, which belongs to local expert `expert`. */
TY_INLINE uint8_t *ty_output_scales(const ty_dispatch_job *job, int32_t expert, int64_t row)
{
    const ty_scales *scales = &job->out.scales;
    int64_t stride = job->round.plan.expert_stride;
    int64_t index = (row - expert * stride) * scales->row_stride;
    return scales->at +
           (index + (stride ? expert * scales->expert_stride : 0)) * job->round.row.scale_bytes;
}

typedef struct ty_combine_job {
    ty_round round;
    int32_t dtype;
    /* How rows come home. If `presums`, a rank adds its rows of a token up on the way. With that,
     * or in layout rank, a token gets `one_per_rank`, in its last slot there; else one in every
     * slot. Rows that are not presummed may be read where they lie: by all homes if there is a
     * `buffer`, and by their own rank if they are lent. Such rows are not pushed; side values
     * always are. */
    bool presums, one_per_rank;
    /* Send half. A chunked call reads these in the receive half. */
    const uint8_t *rows;
    const float *row_weights, *side;
    const float *trailers;   /* [rows][top_k], if the format has a trailer */
    ty_buffer_state *buffer; /* NULL if `presums`: those rows have to move anyway */
    uint64_t buffer_offset;
    /* Receive half. */
    struct {
        uint8_t *rows;
        const float *weights;
        const uint8_t *bias[2];
        float *side;
        uint32_t *lost;
    } out;
} ty_combine_job;

/* Whether `home` reads the rows of `source` where they lie. One of the two is this rank. */
TY_INLINE bool ty_reads_in_place(const ty_combine_job *job, int32_t source, int32_t home)
{
    const ty_rank_context *ctx = &job->round.ctx;
    if (source == home)
        return job->buffer || (job->round.lent && !job->presums);
    return job->buffer && !ty_is_remote(ctx, source) && !ty_is_remote(ctx, home);
}

/* The trailer of the caller's row number `row`. */
TY_INLINE const float *ty_input_trailer(const ty_combine_job *job, int64_t row)
{
    return job->trailers + row * job->round.plan.top_k;
}

/* Whether this rank has anything to push in a combine, apart from its header. */
TY_INLINE bool ty_pushes(const ty_combine_job *job)
{
    return !job->buffer || job->side || ty_route(&job->round.ctx);
}

/* Whether chunks of this rank's results come from `source`, whose header has these flags. A relay
 * sends its island's in chunks, however they came to it. */
TY_INLINE bool ty_returns_chunks(const ty_rank_context *ctx, int32_t source, uint32_t flags)
{
    return ty_is_relayed(ctx, source) ? ctx->peers[source].answers != 0
                                      : (flags & TY_HEADER_CHUNKED) != 0;
}

typedef struct ty_acquire_job {
    ty_rank_context ctx;
    ty_buffer_state *buffer;
} ty_acquire_job;

#endif
