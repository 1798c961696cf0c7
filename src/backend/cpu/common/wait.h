/* Signals, the waits for them, and the ways in which a wait fails (rules 2, 10 and 11). */
#ifndef TY_BACKEND_CPU_COMMON_WAIT_H
#define TY_BACKEND_CPU_COMMON_WAIT_H

#include "backend/cpu/common/cpu.h"

/* Releases `value` into `word`, and wakes `reader`, or the proxy if that rank is remote. */
void ty_cpu_signal(const ty_cpu_lane *lane, int32_t reader, uint64_t *word, uint64_t value);

/* The back end's `wake`. */
void ty_cpu_wake(uint8_t *window, int32_t writer);

/* After a command, a release or a notice in this rank's control block. */
void ty_cpu_wake_proxy(const ty_rank_context *ctx);

/* What one pass over the awaited signals found. */
typedef struct ty_cpu_poll {
    const ty_cpu_lane *lane;
    bool moved; /* set by the pass if it did some work: the deadline starts again */
    /* Set by the pass if a peer may be waiting for what one missed signal would let it do.
     * Otherwise this rank sleeps until the last one comes. */
    bool wakes_for_any;
    bool is_unsignalled;    /* set by the pass if nobody will wake this rank for what it missed */
    int32_t last;           /* the writer of the last signal missed */
    int32_t charged;        /* how many of those misses go into the wait statistics */
    ty_fault timeout_fault; /* the fault to report if the deadline has passed */
    uint32_t hops;          /* and its ty_hops */
    ty_fault peer_failure;  /* a signal that will never come */
} ty_cpu_poll;

/* Acquires the signal if it has come, and otherwise notes the miss. */
bool ty_cpu_test(ty_cpu_poll *poll, ty_awaited signal);

/* The same for `value` from `writer` in `word`. `what` is a TY_WAIT_*. */
static inline bool ty_cpu_has(ty_cpu_poll *poll, int32_t what, int32_t writer, const uint64_t *word,
                              uint64_t value)
{
    return ty_cpu_test(
        poll, ty_awaited_of(poll->lane->kind, what, writer, poll->lane->round, word, value));
}

/* Notes a miss that does not depend on the writer's notices. */
void ty_cpu_miss(ty_cpu_poll *poll, int32_t what, int32_t writer);

/* Does what it can without waiting, and says whether that was all. */
typedef bool (*ty_cpu_pass)(ty_cpu_poll *poll, void *context);

/* Repeats `pass` until it is finished. False if the group failed first. */
bool ty_cpu_wait(const ty_cpu_lane *lane, ty_cpu_pass pass, void *context);

/* Whether the group has failed. It has if the host has asked to abort. */
bool ty_cpu_has_failed(const ty_rank_context *ctx);

void ty_cpu_report_stall(const ty_rank_context *ctx, ty_stall stall);

/* Fails the group with a fatal fault, and tells the host and all ranks. */
void ty_cpu_fail(const ty_rank_context *ctx, ty_fault fault);

void ty_cpu_leave_notice(const ty_rank_context *ctx, uint64_t notice);

/* How long waits should poll before they sleep, if the group has so many threads on this host. */
uint64_t ty_cpu_spin_ns(int32_t threads);

#endif
