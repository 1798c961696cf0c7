/* The steps of a round that both kinds of call share. The numbers are those in docs/design.md. */
#ifndef TY_BACKEND_CPU_COMMON_ROUND_H
#define TY_BACKEND_CPU_COMMON_ROUND_H

#include "backend/cpu/common/commands.h"

#define TY_CPU_NO_FAULT ty_fault_of(TY_FAULT_NONE, -1, 0, 0, 0)

/* Step 1. False if the group has failed. */
bool ty_cpu_await_lane(const ty_cpu_lane *lane);

/* Until the neighbours have finished the round that read a buffer. */
void ty_cpu_await_readers(const ty_cpu_lane *lane, uint64_t round);

/* Waits for every rank's `done` of the lane's previous round, outside any call. */
void ty_cpu_await_finishers(const ty_cpu_lane *lane);

/* The call's header, with the fault that ty_precheck_call finds, and a combine's flags. */
ty_header ty_cpu_make_header(const ty_cpu_lane *lane);

/* Step 3, for one neighbour, and for all remote ranks. */
void ty_cpu_send_header(const ty_cpu_lane *lane, int32_t reader, const ty_header *header);
void ty_cpu_queue_header(const ty_cpu_lane *lane, const ty_header *header);

/* Step 4. If the group has failed, that is the fault returned. */
ty_fault ty_cpu_await_headers(const ty_cpu_lane *lane);

/* Fails the group if a rank may have refilled its buffer while this one was reading it. */
void ty_cpu_check_buffers(const ty_cpu_lane *lane);

/* For a fault that is not fatal. */
void ty_cpu_log_fault(const ty_rank_context *ctx, ty_fault fault);

/* Step 6, and the report of `fault`. Returns whether the call succeeded. */
bool ty_cpu_finish_round(const ty_cpu_lane *lane, const ty_round *round, ty_fault fault);

static inline bool ty_cpu_is_chunked(const ty_cpu_lane *lane, int32_t rank)
{
    return ty_header_at(lane->own, rank)->flags & TY_HEADER_CHUNKED;
}

/* How `home` cuts its batch up, in a round that is agreed. */
static inline ty_ring ty_cpu_ring_of(const ty_cpu_lane *lane, int32_t home, int32_t capacity)
{
    const ty_header *header = ty_header_at(lane->own, home);
    return ty_home_ring(lane->map, lane->kind, capacity, header->tokens, header->flags);
}

/* Tells the proxy that a chunk of `home` has been published or returned. */
static inline void ty_cpu_queue_chunk(const ty_cpu_lane *lane, int what, int32_t home,
                                      const ty_chunk *chunk)
{
    uint32_t flags = ty_header_at(lane->own, home)->flags;
    ty_cpu_command(lane, ty_chunk_command(what, lane->index, home, chunk, flags));
}

/* The part of `capacity` that a chunked call should cycle through to stay in cache, if it writes
 * `token_bytes` for each token. The same on every rank. */
int32_t ty_cpu_cached_tokens(const ty_cpu_lane *lane, int32_t capacity, uint64_t token_bytes);

/* The signals of a chunk, with `what` as TY_WAIT_READY or TY_WAIT_FREED. This sends one, unless it
 * is not needed. False if it takes a command to the proxy instead. */
bool ty_cpu_signal_chunk(const ty_cpu_lane *lane, int32_t what, int32_t peer,
                         const ty_chunk *chunk);

/* Whether `peer` has made the chunk ready to read, or freed its slot to write. Does not wait. */
bool ty_cpu_test_chunk(ty_cpu_poll *poll, int32_t what, int32_t peer, const ty_chunk *chunk);

#endif
