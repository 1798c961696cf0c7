/* A rank's state on its device, and the report that the device shares with its host. */
#ifndef TY_PROTOCOL_STATE_H
#define TY_PROTOCOL_STATE_H

#include "protocol/wait_stats.h"

/* Added to a combine's `oldest_plan` on a rank that is ahead (see group/resume.h), so that graphs
 * find that out with no load of their own. No two rounds of a group are nearly as far apart. */
#define TY_AHEAD (1ULL << 62)

/* A rank's own memory on the device. Counters live here so that graphs can replay calls. */
typedef struct ty_state {
    uint64_t rounds[TY_MAX_LANES]; /* each lane's current round; its receive half advances it */
    uint64_t calls;                /* receive halves finished */
    uint32_t failed;               /* a fatal fault has been reported */
    uint32_t faults;               /* the device's copy of the report's count */
    uint64_t link_rows[TY_KINDS];
    uint64_t oldest_plan[TY_KINDS]; /* the first round whose plan such a call may follow */
    uint8_t kinds[TY_MAX_LANES];    /* between islands, that of each lane's last round */
    uint64_t queued;                /* the end of its proxy's queue */
    uint64_t drained;               /* a GPU's copy of the control block's `drained` */
    uint64_t drained_at;            /* when that copy was made */
    uint64_t abort_read_at; /* when a GPU last read the report's `abort`, which is slow to reach */
    uint64_t wait_limit_ns; /* the report's, as of then */
    uint64_t stall_owner;   /* which of a GPU's waits writes the report's `stall`: see wait.cuh */
    uint32_t exits_version; /* the report's, when it was last acted on */
    uint32_t has_failed_calls; /* a GPU has ended one because of `failed` */
    ty_wait_stats stats;
} ty_state;

/* What a GPU last saw of a signal in the host's memory, and when: see wait.cuh. */
typedef struct ty_poll {
    uint64_t period, seen;
} ty_poll;

#define TY_POLLS 2048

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

/* An `abort` that the device has set: a block of the experts' kernels gave up on its own grid. */
#define TY_ABORT_STALLED 2

/* Host memory that the device writes and the host reads without waiting. */
typedef struct ty_report {
    /* Written by the host. */
    uint32_t abort;               /* end all waits */
    uint32_t exits_version;       /* changes, with a release, after `exited` has */
    uint8_t exited[TY_MAX_RANKS]; /* the device treats these ranks as closed */
    uint8_t silent[TY_MAX_RANKS]; /* ranks on other hosts that are not heard: see leave_notices */
    uint32_t has_buffers;         /* peers may read memory that this rank's caller writes */
    uint64_t wait_limit_ns;       /* waits this long have timed out; zero while none has */
    /* Written by the device. */
    uint64_t stall;                 /* a ty_stall */
    uint64_t calls;                 /* how many it had finished when it last stalled or failed */
    uint32_t failed;                /* released after `failure` */
    ty_fault failure;               /* the first fatal fault */
    uint32_t faults;                /* how many others so far, released after each */
    ty_fault log[TY_REPORT_FAULTS]; /* fault n lies at n % TY_REPORT_FAULTS */
    ty_counts_result counts_results[TY_MAX_LANES];
} ty_report;

#endif
