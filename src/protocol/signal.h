/* The flags, headers and routing entries that ranks write to each other. docs/design.md gives their
 * order. */
#ifndef TY_PROTOCOL_SIGNAL_H
#define TY_PROTOCOL_SIGNAL_H

#include "protocol/base.h"

/* A signal's value: 44 bits of round, a bit that a fresh window lacks, and the lap of the ring.
 * Waits compare tags for equality, so both counters may wrap. */
TY_INLINE uint64_t ty_tag(uint64_t round, uint32_t lap)
{
    return round << 20 | 1U << 19 | (lap & ((1U << 19) - 1));
}

/* The host writes this to an excluded rank's flags. It satisfies every wait. No ty_tag equals it.
 */
#define TY_TAG_GONE 1U

TY_INLINE bool ty_is_tagged(uint64_t signal, uint64_t tag)
{
    return signal == tag || signal == TY_TAG_GONE;
}

/* `done` words hold a bare round number, which may run ahead of the one awaited. */
TY_INLINE bool ty_reached(uint64_t done, uint64_t round)
{
    return (int64_t)(done - round) >= 0;
}

/* A plan is named after the round that resolved it, so the name is the same on every rank, even
 * when a graph replays that round. Never zero. */
enum { TY_PLAN_UNTAGGED = 1, TY_PLAN_TAGGED = 2 };

TY_INLINE uint32_t ty_plan_name(uint64_t round, int32_t lane, uint32_t tag)
{
    return (uint32_t)(round * TY_MAX_LANES + (uint32_t)lane) << 2 |
           (tag ? TY_PLAN_TAGGED : TY_PLAN_UNTAGGED);
}

enum { TY_KIND_DISPATCH = 0, TY_KIND_COMBINE = 1, TY_KINDS };

/* Transfers, which the wait statistics leave out. The first ones are rounds too. */
enum {
    TY_KIND_BARRIER = TY_KINDS,
    TY_KIND_ALL_GATHER,
    TY_KIND_REDUCE_SCATTER,
    TY_KIND_ALL_REDUCE,
    TY_KIND_WEIGHTS,
    TY_KIND_GRADIENTS,
    TY_ROUND_KINDS,
    TY_KIND_SEND = TY_ROUND_KINDS,
    TY_KIND_RECEIVE,
    TY_KIND_LOOKUP,
    /* Meetings, which only the hosts take part in. */
    TY_KIND_JOIN,
    TY_KIND_BUFFER,
    TY_KIND_STORAGE,
    TY_KIND_EXCHANGE,
    TY_KIND_SLEEP,
    TY_KIND_WAKE,
    TY_ALL_KINDS
};

#define TY_KIND_NAMES                                                                              \
    "dispatch", "combine", "barrier", "all-gather", "reduce-scatter", "all-reduce",                \
        "weight prefetch", "gradient reduction", "send", "receive", "lookup", "joining",           \
        "buffer creation", "storage creation", "exchange of data", "going to sleep", "waking"

/* What all ranks of a round must agree on, in the order that mismatches are reported. Parameters
 * that do not apply are zero. */
enum {
    TY_PARAM_KIND,
    TY_PARAM_PLAN,      /* the name of the plan reused; zero for a fresh routing */
    TY_PARAM_PLACEMENT, /* the name of a fresh routing's ty_placement */
    TY_PARAM_EXPERTS,   /* the plan's seats */
    TY_PARAM_TOP_K,
    TY_PARAM_LAYOUT,
    TY_PARAM_DTYPE,
    TY_PARAM_HIDDEN,
    TY_PARAM_CAST,
    TY_PARAM_SCALE_FORMAT, /* TY_SCALES_* with a cast, else the bytes of one scale */
    TY_PARAM_SCALES,
    TY_PARAM_SUM,
    TY_PARAM_BUFFER, /* the buffer's number, counting from 1 */
    TY_PARAM_PITCH,  /* follows from the others, and spares a proxy working it out */
    TY_PARAMS
};

/* A dispatch has no buffer, so its routing's tag takes that place, and adds no word to compare. In
 * a fault it has a number of its own, after those of the transfers' parameters. */
enum { TY_PARAM_TAG = TY_PARAM_BUFFER, TY_PARAM_TAG_IN_FAULT = 2 * TY_PARAMS };

/* Nor has it a sum. Within a whole layer's call that word holds, from its lowest bit up, whether
 * the layer is fused, its most_tokens, and the passes made so far. */
enum { TY_PARAM_LAYER = TY_PARAM_SUM, TY_PARAM_LAYER_IN_FAULT = TY_PARAM_TAG_IN_FAULT + 1 };
enum { TY_LAYER_PASS_SHIFT = 26 };

TY_INLINE uint32_t ty_layer_param(int32_t most_tokens, uint32_t passes, bool fused)
{
    return passes << TY_LAYER_PASS_SHIFT | (uint32_t)most_tokens << 1 | fused;
}

/* TY_PARAM_SUM of a combine whose rows have trailers. */
#define TY_SUM_WITH_TRAILERS (TY_SUM_PER_RANK + 1)

/* What a failed wait was waiting for. */
enum {
    TY_WAIT_DONE,
    TY_WAIT_HEADER,
    TY_WAIT_READY,
    TY_WAIT_FREED,
    TY_WAIT_SEND_RING,
    TY_WAIT_SENT, /* in a transfer: bytes to read, and room to write */
    TY_WAIT_TAKEN,
    TY_WAIT_ROW,     /* a row flag */
    TY_WAIT_COUNTER, /* the caller's, for rows that it is still writing */
};

#define TY_LATE_WAITS 2 /* the first two are for a rank that is late */

/* A signal that a rank waits for, with all that it takes to report the wait's failure. */
typedef struct ty_awaited {
    const uint64_t *word;
    uint64_t value;
    uint64_t round;
    int32_t what; /* TY_WAIT_* */
    int32_t peer;
    uint8_t kind;  /* TY_KIND_* */
    bool indirect; /* a healthy peer withholds this signal while it waits for a third rank */
    bool charged;  /* it is for a chunk, and the wait counts against the peer in the statistics */
} ty_awaited;

TY_INLINE bool ty_satisfies(uint64_t seen, ty_awaited signal)
{
    return signal.what == TY_WAIT_DONE ? ty_reached(seen, signal.value)
                                       : ty_is_tagged(seen, signal.value);
}

enum {
    TY_FAULT_NONE,
    /* Announced in a header. The round fails on every rank. */
    TY_FAULT_ARGUMENT,     /* the host refused the call, and has the message */
    TY_FAULT_ID,           /* token, slot, id */
    TY_FAULT_MASK,         /* token, ranks marked, top-k */
    TY_FAULT_TOKENS,       /* tokens, lane_tokens: too many for a split call */
    TY_FAULT_SPARE,        /* rank, spare, id */
    TY_FAULT_REMOTE_SPARE, /* likewise: the owner is on another island */
    TY_FAULT_AHEAD,        /* see ty_resume_is_ahead */
    TY_FAULT_FAILED_PLAN,  /* the plan's dispatch had failed on that rank */
    TY_FAULT_OLD_PLAN,     /* it came before a recovery */
    /* Found by comparing headers, by every rank alike. */
    TY_FAULT_MISMATCH, /* parameter, that rank's value, the others' value */
    /* This rank's own, in a receive half. It still signals, so the others succeed. */
    TY_FAULT_ROWS,        /* rows needed, capacity */
    TY_FAULT_EXPERT_ROWS, /* rows needed, expert stride, local expert */
    TY_FAULT_ARRIVALS,    /* tokens arriving, the plan's most_arrivals */
    /* Likewise, in a transfer that is not a round. */
    TY_FAULT_SIZE,       /* bytes sent, bytes expected */
    TY_FAULT_INDEX,      /* position, index, the table's rows */
    TY_FAULT_LOST_INDEX, /* position, index: that rank is excluded */
    TY_FAULT_NO_STORAGE,
    TY_FAULT_NO_PARTNER, /* a graph's message is for a rank that is excluded by now */
    /* The group has failed. */
    TY_FAULT_TIMEOUT,     /* TY_WAIT_*, round, the rank that was waiting */
    TY_FAULT_LEFT,        /* TY_WAIT_*, round: that rank destroyed or aborted its group */
    TY_FAULT_UNREACHABLE, /* TY_WAIT_*, round: a write to that rank failed */
    TY_FAULT_GARBLED,     /* TY_WAIT_*, round: what it sent made no sense */
    TY_FAULT_ABORTED,
    TY_FAULT_CLOSED, /* only in notices */
};

typedef struct ty_fault {
    int32_t code; /* TY_FAULT_* */
    int32_t rank; /* who is at fault */
    int64_t values[3];
} ty_fault;

TY_INLINE ty_fault ty_fault_of(int32_t code, int32_t rank, int64_t a, int64_t b, int64_t c)
{
    ty_fault fault = {code, rank, {a, b, c}};
    return fault;
}

TY_INLINE bool ty_fault_is_fatal(int32_t code)
{
    return code >= TY_FAULT_TIMEOUT;
}

/* Ranks that disagree on a layer's passes make different numbers of rounds, and would go on to pair
 * one layer's tokens with another's experts. All of them see that in the same round, and stop. */
TY_INLINE bool ty_is_out_of_step(const ty_fault *fault)
{
    return fault->code == TY_FAULT_MISMATCH && fault->values[0] == TY_PARAM_LAYER_IN_FAULT &&
           fault->values[1] >> 1 != fault->values[2] >> 1;
}

/* Unless a flag says that the rows follow, they came before the header. */
enum {
    TY_HEADER_CHUNKED = 1 << 0,   /* the rows follow in chunks */
    TY_HEADER_SIDE = 1 << 1,      /* combine: this rank returns side values */
    TY_HEADER_GONE = 1 << 2,      /* the reader's own host wrote this, for an excluded rank */
    TY_HEADER_ROW_FLAGS = 1 << 3, /* the rows follow token by token, each with a row flag */
};

/* The flags' bits from this one on are the size that a home has chosen for its chunks, or zero: see
 * protocol/links.h. */
#define TY_HEADER_CHUNK_SHIFT 8

/* The one message that every rank sends to every rank in every round. */
typedef struct ty_header {
    alignas(TY_LINE) uint64_t tag; /* ty_tag(round, 0), released after the rest */
    uint64_t buffer_offset;        /* combine in place: where the sender's rows start */
    uint32_t params[TY_PARAMS];
    int32_t tokens;   /* the sender's batch */
    int32_t arrivals; /* dispatch: how many of them go to the reader */
    uint32_t flags;   /* TY_HEADER_* */
    ty_fault fault;
} ty_header;

/* One chunk of a chunked call is in place. */
typedef struct ty_ready {
    alignas(16) uint64_t tag;
    int32_t entries; /* dispatch: how many of its tokens go to the reader */
    int32_t unused;
} ty_ready;

/* A dispatch lists each token for each of its ranks: a ty_entry, then a ty_entry_slot for each of
 * the top-k slots. Only the slots named in `slots` are written. */
typedef struct ty_entry {
    alignas(16) int32_t token;
    uint32_t slots;   /* bit k: the token's k-th choice is on the reader */
    int32_t position; /* among all that the sender has for the reader */
    int32_t row;      /* from another island: where in its receive buffer the token lies */
} ty_entry;

typedef struct ty_entry_slot {
    alignas(16) int32_t expert; /* the reader's local id */
    int32_t ordinal;            /* among all that the sender has for that expert */
    float side;
    int32_t first_choice; /* from another island: the choices on its link before the entry's */
} ty_entry_slot;

/* A rank that fails or closes writes a notice to every rank. A rank that finds one while it waits
 * for the writer fails too, and names the same culprit. Zero is no notice. */
TY_INLINE uint64_t ty_notice_of(int32_t code, int32_t culprit)
{
    return (uint64_t)code << 32 | (uint32_t)culprit;
}

/* The notice of a group that was destroyed without a failure. */
TY_INLINE uint64_t ty_notice_closed(int32_t rank)
{
    return ty_notice_of(TY_FAULT_CLOSED, rank);
}

/* The two kinds have a word each, so that closing never hides a failure. After reading rows in
 * place, a home looks at `failed`: such a rank no longer waits before it refills its buffer. */
typedef struct ty_notices {
    uint64_t failed, closed;
} ty_notices;

TY_INLINE uint64_t *ty_notice_word(ty_notices *notices, uint64_t notice)
{
    return notice >> 32 == TY_FAULT_CLOSED ? &notices->closed : &notices->failed;
}

TY_INLINE bool ty_is_from_member(const ty_header *header)
{
    return !(header->flags & TY_HEADER_GONE);
}

#endif
