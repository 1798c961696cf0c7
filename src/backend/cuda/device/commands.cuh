/* Queueing commands for the proxy thread. A warp reserves places in the queue, one for each of its
 * threads that has a command, fills their rows in the send ring, and submits them. The proxy takes
 * them in the order of their places, so a warp must wait for nothing else in between. */
#ifndef TY_BACKEND_CUDA_DEVICE_COMMANDS_CUH
#define TY_BACKEND_CUDA_DEVICE_COMMANDS_CUH

#include <string.h>

#include "backend/cuda/device/wait.cuh"

#define DRAIN_PERIOD_SHIFT 11 /* a full queue is looked at once every 2^11 ns */

DEVICE void refresh_drained(const ty_rank_context *ctx, uint64_t now)
{
    if (!first_to_write(&ctx->state->drained_at, now >> DRAIN_PERIOD_SHIFT))
        return;
    uint64_t drained = load_acquire_system(&ctx->control->drained); /* with ty_requests_report */
    fence_device(); /* with the acquire in reserve */
    store_relaxed_system(&ctx->state->drained, drained);
}

/* Waits, for as long as the queue keeps moving, until it has room for all up to `end`. */
COLD bool await_room(const ty_rank_context *ctx, int kind, uint64_t round, uint64_t end)
{
    uint64_t since = clock_ns(), checked = since, before = 0, drained;
    while (drained = load_relaxed_system(&ctx->state->drained),
           !ty_queue_holds(&ctx->map.remote, drained, end)) {
        pause_ns(POLL_PAUSE_NS);
        uint64_t now = clock_ns();
        refresh_drained(ctx, now);
        since = drained == before ? since : now;
        before = drained;
        if (!((now - checked) >> CHECK_PERIOD_SHIFT))
            continue;
        checked = now;
        ty_awaited signal = ty_awaited_of(kind, TY_WAIT_SEND_RING, ctx->rank, round, NULL, 0);
        if ((now - since) >> CHECK_PERIOD_SHIFT)
            track_stall(ctx, signal, since, 0);
        if (aborted_or_timed_out(ctx, signal, since, 0))
            return false;
    }
    fence_system(); /* acquires what refresh_drained released */
    return true;
}

/* A thread's place in the queue. */
typedef struct reservation {
    uint64_t start, end; /* equal if it has no command */
    bool granted;        /* false in all threads if the group has failed */
} reservation;

DEVICE reservation reserve(block_task task, const ty_command *command, bool has_command)
{
    const ty_rank_context *ctx = task.ctx;
    uint64_t size = has_command ? ty_command_size(command->lines) : 0;
    uint64_t through = (uint64_t)running_sum((int64_t)size), base = 0;
    bool granted = true;
    if (warp_lane() == WARP - 1) {
        base = atomicAdd((unsigned long long *)&ctx->state->queued, (unsigned long long)through);
        uint64_t drained = load_acquire_system(&ctx->state->drained); /* with refresh_drained */
        granted = ty_queue_holds(&ctx->map.remote, drained, base + through) ||
                  await_room(ctx, ty_kind(task.round), ctx->state->rounds[task.round->lane],
                             base + through);
    }
    __syncwarp();
    fence_tma(task);
    base = __shfl_sync(ALL, (unsigned long long)base, WARP - 1);
    reservation place = {base + through - size, base + through, (bool)__all_sync(ALL, granted)};
    return place;
}

/* All that the warp has written or acquired goes out with its commands. */
DEVICE void submit(block_task task, const ty_command *command, reservation place)
{
    fence_tma(task);
    __syncwarp();
    if (place.start == place.end)
        return;
    uint64_t *to = &ty_command_at(&map(task)->remote, task.ctx->control, place.start)->end;
    uint64_t words[sizeof *command / sizeof *to];
    memcpy(words, command, sizeof words);
    for (size_t i = 1; i < sizeof words / sizeof *words; i++)
        to[i] = words[i];
    fence_system(); /* with the acquire in the proxy's ty_next_command */
    store_relaxed_system(to, place.end);
}

/* One command without a row, from a whole warp. False if the group has failed. */
DEVICE bool submit_command(block_task task, ty_command command)
{
    reservation place = reserve(task, &command, warp_lane() == 0);
    if (place.granted)
        submit(task, &command, place);
    return place.granted;
}

/* The same, for a chunk of `home` that has been published or returned. */
DEVICE bool submit_chunk(block_task task, int what, int32_t home, const ty_chunk *chunk)
{
    return submit_command(task,
                          ty_chunk_command(what, task.round->lane, home, chunk, flags(task)[home]));
}

#endif
