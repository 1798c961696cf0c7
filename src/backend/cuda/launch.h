/* The argument of every kernel: a job, and how the host has shaped the grid for it. */
#ifndef TY_BACKEND_CUDA_LAUNCH_H
#define TY_BACKEND_CUDA_LAUNCH_H

#include "protocol/address.h"

#define TY_MAX_WARPS 16
#define TY_MAX_SCAN_BLOCKS 32
#define TY_PIECE_VECTORS 14 /* the most that a thread holds of a small batch's row, of 16 bytes */
#define TY_PIECE_SCALES 4   /* and of its scales; half as many in a call that is ty_is_basic */
#define TY_SMALL_DISPATCH_ROLES 3 /* a block's last warps, which move no rows */

/* What the blocks of a kernel tell each other. A rank's kernels run one after another, so one of
 * these serves all lanes. Whoever completes a counter resets it. */
typedef struct ty_scratch {
    uint32_t blocks;    /* that have finished */
    uint32_t first_bad; /* the complement of the lowest bad token * top_k + slot; else zero */
    uint32_t votes[TY_LATE_WAITS]; /* for the grid to shrink: see shrink.cuh */
    uint32_t shortening; /* by how much some warp has had to divide ty_own_longest_chunk */
    uint64_t summing;    /* blocks of a small combine that may have sums yet to store */
    int64_t scale_tiles; /* that the last receive half has left to be transposed */
    uint64_t totals_ready[TY_MAX_SCAN_BLOCKS]; /* a tag, released after that scan block's totals */
} ty_scratch;

/* The start of a block's shared memory. Its tables follow, then a stage for each warp. */
typedef struct ty_block {
    uint64_t barriers[2][TY_MAX_WARPS]; /* a kernel for small batches has a mover for each half */
    ty_fault fault;
    uint64_t round;
    uint64_t call,
        started; /* for the wait statistics: the state's `calls`, and block 0's first moment */
    int64_t arrivals, rows; /* in a dispatch: the tokens that come, and the rows that they need */
    uint32_t plan_name;
    int32_t most_tokens;
    int32_t chunked_ranks; /* ranks whose header says that they go in chunks */
    int32_t relayed_ranks; /* remote ranks that this one forwards results to */
    uint32_t link_rows;
    int32_t dropped;    /* choices, in a dispatch whose plan drops */
    uint32_t first_bad; /* as in ty_scratch, among the choices that this block has read */
    bool plain_batches; /* in a dispatch, some rank's tokens came before its header */
    bool row_flags;     /* some rank's header has TY_HEADER_ROW_FLAGS */
    bool row_was_late, row_failed; /* a wait for a row flag was timed, or failed */
    /* In the kernels for small batches. */
    bool group_failed; /* as the wait for the lane found it */
    bool writes_rows;  /* the send half has rows to write, with row flags */
    bool headers_read; /* or given up on; warps that poll for rows ahead of them stop */
    bool falls_back;   /* the round needs the general steps */
    int8_t shrunk_at;  /* the TY_WAIT_* in which the grid has shrunk, or -1 */
} ty_block;

typedef struct ty_launch {
    ty_scratch *scratch;
    uint32_t *totals;    /* [TY_MAX_SCAN_BLOCKS][bins]: what each scan block counted */
    uint32_t *own_done;  /* [TY_RING_SLOTS]: warps that have finished a chunk of this home */
    uint32_t *peer_done; /* [TY_RING_SLOTS][ranks]: the same for each peer's chunks */
    uint32_t *link_done; /* [TY_RING_SLOTS][links]: and for those that it forwards */
    uint32_t *packed;    /* [TY_BATCH_SLOT + 1][ranks]: a chunk's rows so far for a remote home */
    uint64_t *claims;    /* one for each word of a lane's signals: see inbox.cuh */
    struct {             /* offsets in shared memory; block.cuh says what each holds */
        uint32_t peer_lanes, places, buffer_offsets, firsts, arrivals, token_counts, flags, counts,
            offsets, bases, relayed_ranks, stages;
    } at;
    uint32_t stage_bytes;

    bool bulk;                        /* copy with TMA */
    bool sends, receives;             /* the halves that a kernel for small batches runs */
    bool simple_send, simple_receive; /* and whether each may take its short path */
    bool has_gpu;                     /* no other rank of the group runs beside this one */
    bool follows_gate, ends_as_gate;  /* a send half's: see late_ranks.cuh */
    uint8_t patience_shift; /* a small call's grid shrinks after once to twice 2^this ns */
    bool tiles_scales;      /* scales are written in tiles: see scales.cuh */
    bool blocks_scales;     /* or row by row, to be put in blocks afterwards */
    bool wide_scales;       /* they can be copied 16 bytes at a time */
    bool drops;          /* a chunked call's home drops results from L2 once it has summed them */
    int32_t scan_blocks; /* the first blocks of a dispatch's send half: see route.cuh */
    int32_t scan_warps;  /* with this many warps each, as their counters fit */
    int32_t scan_tokens; /* and this many tokens for each of those */
    int32_t first_publisher; /* the blocks from this one on publish a batch */
    int32_t block_tokens;    /* of a small batch, for each block that publishes some */
    int32_t pieces;          /* of each of its rows, for a warp to gather in registers */
    uint32_t piece_bytes;
    int32_t summing_blocks; /* the first blocks of a small combine */
    /* If experts lie evenly, in order: how many each rank has, and 2^31 over that, rounded up. */
    uint32_t even_experts, even_inverse;
    bool counts_alone;     /* a scan block counts all earlier tokens too, and waits for none */
    int32_t subwarp_shift; /* log2 of the rows that a warp can gather at once */
    int32_t senders, forwarders; /* of each block's warps in a chunked call; the others receive */
    int32_t depth;               /* chunks that each of the three works on at once */
    uint32_t grain;  /* transfers: what a warp takes at a time, in bytes or a lookup's rows */
    int32_t helpers; /* lookups: warps that request rows of one remote rank, a power of two */
} ty_launch;

typedef struct ty_task {
    ty_launch launch;
    union { /* every job starts with a rank context, and those of calls with a round */
        ty_rank_context ctx;
        ty_round round;
        ty_dispatch_job dispatch;
        ty_combine_job combine;
        ty_acquire_job acquire;
    };
} ty_task;

/* The shared memory that a block of so many warps needs. */
TY_INLINE uint32_t ty_shared_bytes(const ty_launch *launch, int32_t warps)
{
    return launch->at.stages + (uint32_t)warps * launch->stage_bytes;
}

/* The blocks that send the rows of a small batch. The last block sends the headers, and in all but
 * a small grid nothing else. */
TY_INLINE int32_t ty_row_senders(int32_t blocks)
{
    return blocks < 8 ? blocks : blocks - 1;
}

/* The words in which a block counts a small dispatch's choices: see small_route.cuh. */
TY_INLINE int32_t ty_small_counter_words(const ty_window_map *map, int32_t block_tokens)
{
    return map->ranks * (TY_SMALL_BATCH / 32 + 2 * map->local_experts) + block_tokens;
}

/* Most dispatches need none of these features, and have a kernel that lacks their code. */
TY_INLINE bool ty_is_basic(const ty_dispatch_job *job)
{
    return !ty_is_microscaled(&job->round.row) && !job->out.blocked_scales &&
           !job->round.only_signals && job->round.row.num_scales <= 16 * TY_PIECE_SCALES &&
           !job->round.plan.most_arrivals;
}

/* Whether a counts step starts on a chunked call's first lap. A chunk of a round that then fails is
 * harmless in a window, but a proxy would wait for the rest. */
TY_INLINE bool ty_publishes_early(const ty_rank_context *ctx)
{
    return !ty_route(ctx);
}

/* In the order of ty_step, and then the back end's own. */
#define TY_KERNELS(X)                                                                              \
    X(tokenyard_dispatch_send)                                                                     \
    X(tokenyard_dispatch_counts)                                                                   \
    X(tokenyard_dispatch)                                                                          \
    X(tokenyard_combine_send)                                                                      \
    X(tokenyard_combine)                                                                           \
    X(tokenyard_acquire)                                                                           \
    X(tokenyard_gate)                                                                              \
    X(tokenyard_notify_close)                                                                      \
    X(tokenyard_transpose_scales)                                                                  \
    X(tokenyard_dispatch_extended)                                                                 \
    X(tokenyard_combine_send_extended)                                                             \
    X(tokenyard_combine_cast)

/* By TY_KIND_*, and then for the dispatches that are not ty_is_basic. */
#define TY_SMALL_KERNELS(X)                                                                        \
    X(tokenyard_small_dispatch)                                                                    \
    X(tokenyard_small_combine)                                                                     \
    X(tokenyard_small_dispatch_extended)

#endif
