/* Waiting for a signal, with a deadline. See rules 2, 10 and 11 in docs/design.md. */
#ifndef TY_BACKEND_CUDA_DEVICE_WAIT_CUH
#define TY_BACKEND_CUDA_DEVICE_WAIT_CUH

#include "backend/cuda/device/block.cuh"

#define POLL_PAUSE_NS 40
#define BRIEF_POLLS 12        /* a few microseconds */
#define CHECK_PERIOD_SHIFT 20 /* a wait looks for reasons to give up once every 2^20 ns */
#define HOST_POLL_SHIFT 11    /* a word in the host's memory is polled once every 2^11 ns */
#define STALL_LEASE 24        /* of those periods */
#define LEAST_CHARGE_NS 4000  /* shorter waits for chunks are too many to count */

/* Touching the memory of a host that is lost ends a GPU's context, so silent ranks get no notice.
 * But one that may yet read this rank's buffers has to learn that they are no longer kept for it.
 */
COLD void leave_notices(const ty_rank_context *ctx, uint64_t notice)
{
    bool tells_all = load_relaxed_system(&ctx->report->has_buffers);
    uint64_t silent = 0;
    fence_system(); /* with the acquire in should_give_up: our signals come before our notice */
    for (int32_t peer = 0; peer < ctx->map.ranks; peer++, silent >>= 8) {
        if (peer % 8 == 0 && !tells_all)
            silent = load_relaxed_system((const uint64_t *)(ctx->report->silent + peer));
        if (!ty_is_remote(ctx, peer) && !(silent & 0xFF))
            store_relaxed_system(
                ty_notice_word(ty_notices_at(ctx->windows[peer], ctx->rank), notice), notice);
    }
    fence_system(); /* with the fence in release_lane: the notice comes before any refill */
}

/* Only the proxy knows which rank holds up its queue. */
DEVICE int32_t awaited_rank(const ty_rank_context *ctx, ty_awaited signal)
{
    return signal.what == TY_WAIT_SEND_RING ? (int32_t)load_relaxed_system(&ctx->control->blocker)
                                            : signal.peer;
}

DEVICE void report_stall(const ty_rank_context *ctx, ty_awaited signal, uint64_t waited)
{
    int32_t peer = awaited_rank(ctx, signal);
    store_relaxed_system(&ctx->report->calls, load_relaxed_system(&ctx->state->calls));
    store_relaxed_system(&ctx->report->stall,
                         ty_stall_of(waited, peer, signal.what, signal.kind).word);
}

/* Fails the group. The first thread to do so tells the host and the peers why. */
COLD void fail_group(const ty_rank_context *ctx, ty_fault fault, ty_awaited signal, uint64_t waited)
{
    if (atomicExch(&ctx->state->failed, 1U) != 0)
        return;
    if (signal.peer != ctx->rank || signal.what == TY_WAIT_SEND_RING)
        report_stall(ctx, signal, waited);
    else
        ctx->report->calls = ctx->state->calls;
    ctx->report->failure = fault;
    fence_system(); /* with the host's acquire of `failed` */
    store_relaxed_system(&ctx->report->failed, 1U);
    uint64_t notice = ty_notice_of(fault.code, fault.rank);
    leave_notices(ctx, notice);
    if (ty_route(ctx)) /* leave_notices' fence pairs with the proxy's unannounced_failure */
        store_relaxed_system(&ctx->control->notice, notice);
}

/* The host fails the group for ranks that are out of step, but may have queued more calls. */
COLD void log_fault(const ty_rank_context *ctx, ty_fault fault)
{
    if (ty_is_out_of_step(&fault)) {
        ctx->state->failed = 1;
        ctx->report->failure = fault; /* for a host that waits for counts */
    }
    uint32_t number = ctx->state->faults++;
    ctx->report->log[number % TY_REPORT_FAULTS] = fault;
    fence_system(); /* with the host's acquire of `faults` */
    store_relaxed_system(&ctx->report->faults, number + 1);
}

/* Thousands of warps reading the host's memory would queue for milliseconds. This picks one to read
 * for all. */
DEVICE bool first_to_write(uint64_t *word, uint64_t value)
{
    return atomicExch((unsigned long long *)word, (unsigned long long)value) != value;
}

DEVICE uint64_t notice_of(const ty_rank_context *ctx, int32_t peer)
{
    const ty_notices *notices = ty_notices_from(ctx, peer);
    uint64_t failed = load_acquire_system(&notices->failed);
    return failed ? failed : load_acquire_system(&notices->closed);
}

/* Of all the waits that have lasted, the one most to blame reports, once a period. The state's
 * `stall_owner` holds that period and its ty_blame_order, and expires if it is not renewed. */
COLD void track_stall(const ty_rank_context *ctx, ty_awaited signal, uint64_t since, uint32_t hops)
{
    uint64_t now = clock_ns(), period = now >> CHECK_PERIOD_SHIFT;
    uint64_t blame_order = ty_blame_order(signal.peer, hops);
    uint64_t held = load_relaxed_system(&ctx->state->stall_owner);
    int64_t age = (int64_t)(period - (held >> 16));
    bool takes = age > STALL_LEASE || blame_order < (held & 0xFFFF) ||
                 (blame_order == (held & 0xFFFF) && age > 0);
    bool too_soon = hops > TY_MAX_HOPS && (now - since) >> CHECK_PERIOD_SHIFT < STALL_LEASE;
    if (takes && !too_soon &&
        atomicCAS((unsigned long long *)&ctx->state->stall_owner, (unsigned long long)held,
                  (unsigned long long)(period << 16 | blame_order)) == held)
        report_stall(ctx, signal, now - since);
}

/* Writes a notice on behalf of each rank whose process the host has seen exit. */
DEVICE void import_exits(const ty_rank_context *ctx)
{
    uint32_t exits_version = load_relaxed_system(&ctx->report->exits_version);
    if (exits_version == load_relaxed_system(&ctx->state->exits_version))
        return;
    fence_system(); /* with the host's release of `exits_version` */
    for (int32_t first = 0; first < ctx->map.ranks; first += 8) {
        uint64_t exited = load_relaxed_system((const uint64_t *)(ctx->report->exited + first));
        for (int32_t rank = first; exited; rank++, exited >>= 8)
            if (exited & 0xFF)
                store_relaxed_system((uint64_t *)&ty_notices_from(ctx, rank)->closed,
                                     ty_notice_closed(rank));
    }
    store_relaxed_system(&ctx->state->exits_version, exits_version);
}

/* Ends a wait that the host has aborted, or that has passed the monitor's limit. */
COLD bool aborted_or_timed_out(const ty_rank_context *ctx, ty_awaited signal, uint64_t since,
                               uint32_t hops)
{
    uint64_t now = clock_ns();
    bool looks = first_to_write(&ctx->state->abort_read_at, now >> CHECK_PERIOD_SHIFT);
    if (looks) {
        import_exits(ctx);
        store_relaxed_system(&ctx->state->wait_limit_ns,
                             load_relaxed_system(&ctx->report->wait_limit_ns));
    }
    uint64_t limit = load_relaxed_system(&ctx->state->wait_limit_ns);
    if (looks && load_relaxed_system(&ctx->report->abort)) {
        fail_group(ctx, ty_fault_of(TY_FAULT_ABORTED, ctx->rank, 0, 0, 0), signal, now - since);
    } else if (ty_has_timed_out(ctx, now - since, limit, hops)) {
        signal.peer = awaited_rank(ctx, signal);
        fail_group(ctx, ty_timeout_fault(ctx, signal), signal, now - since);
    }
    return load_relaxed_system(&ctx->state->failed);
}

COLD bool should_give_up(const ty_rank_context *ctx, ty_awaited signal, uint64_t since)
{
    if (load_relaxed_system(&ctx->state->failed))
        return true;
    int32_t via = ty_forwarder(ctx, signal);
    uint64_t notice = notice_of(ctx, signal.peer);
    if (!notice && via != signal.peer)
        notice = notice_of(ctx, via);
    if (ty_satisfies(load_acquire_system(signal.word), signal))
        return false;
    uint32_t hops = ty_hops(ctx, signal);
    if (!notice) {
        track_stall(ctx, signal, since, hops);
        return aborted_or_timed_out(ctx, signal, since, hops);
    }
    fail_group(ctx, ty_fault_from_notice(notice, signal.peer, signal.what, signal.round), signal,
               clock_ns() - since);
    return true;
}

/* Does not wait for the old value. */
DEVICE void raise_to(uint64_t *most, uint64_t value)
{
    atomicMax((unsigned long long *)most, (unsigned long long)value);
}

/* Whether a signal in the host's memory has come. Reads of one line there queue behind each other,
 * so one thread reads for all that wait, and leaves what it saw on the GPU as a hint. */
DEVICE bool has_come_to_host(ty_poll *polls, ty_awaited signal, uint64_t now)
{
    ty_poll *poll = &polls[(uintptr_t)signal.word / sizeof *signal.word % TY_POLLS];
    if (!first_to_write(&poll->period, now >> HOST_POLL_SHIFT) &&
        !ty_satisfies(load_relaxed_system(&poll->seen), signal))
        return false;
    uint64_t seen = load_relaxed_system(signal.word);
    store_relaxed_system(&poll->seen, seen);
    return ty_satisfies(seen, signal);
}

/* An acquire empties the SM's L1 cache, which other warps are using, so polls do without. `polls`
 * is the context's. Out of line, reading any of that takes a trip to memory. */
DEVICE bool poll_once(ty_poll *polls, ty_awaited signal, uint64_t now)
{
    return RARELY(polls) ? has_come_to_host(polls, signal, now)
                         : ty_satisfies(load_relaxed_system(signal.word), signal);
}

/* For a signal that poll_once has seen. */
DEVICE void end_wait(const ty_rank_context *ctx, ty_awaited signal, uint64_t waited)
{
    load_acquire_system(signal.word);
    if (signal.charged && waited >= LEAST_CHARGE_NS && signal.peer != ctx->rank)
        raise_to(&ctx->state->stats.chunk_waits[signal.peer], waited);
}

COLD bool keep_polling(const ty_rank_context *ctx, ty_poll *polls, ty_awaited signal)
{
    uint64_t since = clock_ns(), checked = since, now = since;
    while (!poll_once(polls, signal, now)) {
        pause_ns(POLL_PAUSE_NS);
        now = clock_ns();
        if ((now - checked) >> CHECK_PERIOD_SHIFT) {
            if (should_give_up(ctx, signal, since))
                return false;
            checked = now;
        }
    }
    end_wait(ctx, signal, now - since);
    return true;
}

/* Acquires a signal, with the fence_system that its writer put before it. False if the group has
 * failed instead. */
DEVICE bool await(const ty_rank_context *ctx, ty_awaited signal)
{
    return ty_satisfies(load_acquire_system(signal.word), signal) ||
           keep_polling(ctx, ctx->polls, signal);
}

/* The same by a whole warp, in which each thread that `waits` has a signal of its own. The threads
 * never branch apart for long, which matters in a loop that moves rows. */
DEVICE bool await_together(const ty_rank_context *ctx, bool waits, ty_awaited signal)
{
    uint64_t since = clock_ns(), checked = since, now = since, waited = 0;
    for (bool missing = waits;;) {
        missing = missing && !poll_once(ctx->polls, signal, now);
        if (!__any_sync(ALL, missing))
            break;
        pause_ns(POLL_PAUSE_NS);
        now = clock_ns();
        waited = missing ? now - since : waited;
        if (RARELY(__any_sync(ALL, (now - checked) >> CHECK_PERIOD_SHIFT != 0))) {
            if (__any_sync(ALL, missing && should_give_up(ctx, signal, since)))
                return false;
            checked = now;
        }
    }
    if (waits)
        end_wait(ctx, signal, waited);
    return true;
}

/* For a signal that is probably on its way, which this acquires sooner than keep_polling would. */
DEVICE bool poll_briefly(ty_awaited signal)
{
#pragma unroll 1
    for (int i = 0; i < BRIEF_POLLS; i++)
        if (ty_satisfies(load_acquire_system(signal.word), signal))
            return true;
    return false;
}

/* Orders TMA with this thread's signals: later copies see what it has acquired, and its next
 * release covers the copies that have finished. */
DEVICE void fence_tma(block_task task)
{
#if HAS_BULK
    if (task.launch->bulk)
        fence_proxy_global();
#else
    (void)task;
#endif
}

#endif
