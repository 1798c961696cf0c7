/* The CPU back end. Every step runs to its end in the calling thread. */
#ifndef TY_BACKEND_CPU_COMMON_CPU_H
#define TY_BACKEND_CPU_COMMON_CPU_H

#include "backend/backend.h"
#include "backend/cpu/common/rows.h"
#include "protocol/address.h"

/* How far a receive half has come with one other rank. */
typedef struct ty_cpu_peer {
    ty_ring ring;      /* that rank's batch */
    int32_t chunk;     /* the next one to gather from it, or to return to it */
    int32_t forwarded; /* combine: the chunks that this rank has sent on as its relay */
    int32_t arrival;   /* combine: the next of its tokens to return */
    int32_t entries;   /* dispatch: listed for it in the chunk being published */
    int32_t packed;    /* rows of a chunk: for it as a home, or for the link of that turn */
    int32_t run_first,
        run_end;             /* dispatch: the tokens that the link of that turn spans in a chunk */
    bool is_zero_copy;       /* and it has them all, so they stay in the caller's array */
    bool has_tokens;         /* as a relay, it has some of this rank's */
    int32_t first_arrival;   /* dispatch: as the plan's `firsts`, which a replay must not write */
    const uint8_t *in_place; /* combine: its rows, if this rank reads them where they lie */
    uint64_t sent, taken;    /* a transfer: how far it is each way */
} ty_cpu_peer;

/* The waits for another rank's chunks in one receive half. */
typedef struct ty_cpu_charge {
    uint64_t pass;    /* the last one that missed a chunk of it */
    uint64_t longest; /* in nanoseconds */
} ty_cpu_charge;

typedef struct ty_cpu {
    ty_device device;
    const ty_cpu_path *path;
    ty_interrupted_fn interrupted;
    void *context;
    uint64_t spin_ns;                       /* how long a wait polls before it sleeps */
    uint64_t asked_ns;                      /* when `interrupted` was last called */
    bool zero_copy_pending;                 /* the proxy may still be reading a caller's rows */
    bool drives;                            /* it has taken over the proxy */
    uint64_t driven_ns;                     /* when its polling of the proxy last made progress */
    uint64_t passes;                        /* of all waits so far */
    ty_cpu_charge *charges;                 /* [ranks] */
    ty_call_stats open_calls[TY_MAX_LANES]; /* of the unfinished calls */
    /* Scratch, which no step expects to find as it left it. L is the map's local_experts. */
    ty_cpu_peer *peers; /* [ranks] */
    uint8_t **lanes;    /* [ranks] as protocol/address.h takes them */
    int64_t *totals;    /* [L] the rows arriving for each local expert */
    int32_t *bases;     /* [ranks][L] as the plan's */
} ty_cpu;

/* A lane in one round, as a step sees it. */
typedef struct ty_cpu_lane {
    ty_cpu *cpu;
    const ty_round *call;
    const ty_rank_context *ctx;
    const ty_window_map *map;
    int32_t kind, rank, ranks, index;
    uint64_t round;
    uint8_t *own; /* in this rank's window */
} ty_cpu_lane;

static inline ty_cpu_lane ty_cpu_lane_of(ty_cpu *cpu, const ty_round *call)
{
    const ty_rank_context *ctx = &call->ctx;
    for (int32_t rank = 0; rank < ctx->map.ranks; rank++)
        if (ctx->windows[rank])
            cpu->lanes[rank] = ty_lane_at(&ctx->map, ctx->windows[rank], call->lane);
    return (ty_cpu_lane){.cpu = cpu,
                         .call = call,
                         .ctx = ctx,
                         .map = &ctx->map,
                         .kind = ty_kind(call),
                         .rank = ctx->rank,
                         .ranks = ctx->map.ranks,
                         .index = call->lane,
                         .round = ctx->state->rounds[call->lane],
                         .own = ty_own_lane(call)};
}

/* Visits all ranks for turn = 0, 1, ..., so that no two ranks start at the same one (rule 1). */
static inline int32_t ty_cpu_in_turn(const ty_cpu_lane *lane, int32_t turn)
{
    int32_t rank = lane->rank + turn;
    return rank < lane->ranks ? rank : rank - lane->ranks;
}

static inline int32_t ty_cpu_last_slot(uint32_t slots)
{
    return 31 - __builtin_clz(slots);
}

void ty_cpu_dispatch_send(const ty_cpu_lane *lane, const ty_dispatch_job *job);
void ty_cpu_dispatch_counts(const ty_cpu_lane *lane, const ty_dispatch_job *job);
void ty_cpu_dispatch_receive(const ty_cpu_lane *lane, const ty_dispatch_job *job);
void ty_cpu_combine_send(const ty_cpu_lane *lane, const ty_combine_job *job);
void ty_cpu_combine_receive(const ty_cpu_lane *lane, const ty_combine_job *job);

#endif
