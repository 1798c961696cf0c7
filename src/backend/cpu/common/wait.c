/* A wait polls for a while and then sleeps on its window's doorbell, a futex that names the rank
 * whose signal is worth waking up for. Were every signal to wake it, a round among R sleeping ranks
 * would take R * R trips through the scheduler. */
#include "backend/cpu/common/wait.h"

#include <linux/futex.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "backend/cpu/common/progress.h"
#include "os/clock.h"
#include "os/cores.h"

#define NAP_NS 20000000U     /* between looks at the report */
#define LEAST_NAP_NS 500000U /* of a wait that wakes up only to time its peers */
#define SPIN_NS 50000U       /* about what it costs to sleep and be woken */

#define AWAKE 0U /* a doorbell holds one of these, or a rank plus one */
#define ANYONE UINT32_MAX

static uint32_t *doorbell_of(uint8_t *window)
{
    return (uint32_t *)window;
}

uint64_t ty_cpu_spin_ns(int32_t threads)
{
    /* With too few cores, a rank that polls holds up the one it waits for. */
    return threads > ty_cores() ? 0 : SPIN_NS;
}

/* Wakes the window's owner if it sleeps on `caller`. ANYONE wakes it whoever it sleeps on. */
static void ring(uint8_t *window, uint32_t caller)
{
    /* Pairs with the fence in `arm`: the sleeper sees the signal, or this sees the sleeper. */
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    uint32_t *doorbell = doorbell_of(window);
    uint32_t awaited = __atomic_load_n(doorbell, __ATOMIC_RELAXED);
    if (awaited == AWAKE || (awaited != caller && awaited != ANYONE && caller != ANYONE))
        return;
    /* Of several callers, only the one that clears the doorbell pays for the system call. */
    if (__atomic_exchange_n(doorbell, AWAKE, __ATOMIC_SEQ_CST) != AWAKE)
        syscall(SYS_futex, doorbell, FUTEX_WAKE, 1, NULL, NULL, 0);
}

void ty_cpu_wake(uint8_t *window, int32_t writer)
{
    ring(window, writer == TY_WAKE_FOR_ANY ? ANYONE : (uint32_t)writer + 1);
}

void ty_cpu_wake_proxy(const ty_rank_context *ctx)
{
    __atomic_thread_fence(__ATOMIC_SEQ_CST); /* with the fence in the proxy's wait_for_work */
    if (__atomic_exchange_n(&ctx->control->asleep, 0, __ATOMIC_RELAXED))
        eventfd_write(ctx->proxy_doorbell, 1);
}

static void arm(uint32_t *doorbell, uint32_t awaited)
{
    __atomic_store_n(doorbell, awaited, __ATOMIC_RELAXED);
    __atomic_thread_fence(__ATOMIC_SEQ_CST); /* pairs with the fence in `ring` */
}

// NOLINTNEXTLINE(readability-non-const-parameter): the store is a builtin
void ty_cpu_signal(const ty_cpu_lane *lane, int32_t reader, uint64_t *word, uint64_t value)
{
    /* Pairs with the load in `has_come`, or with the proxy's in is_freed and net/proxy/pipes.c. */
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
    if (ty_is_remote(lane->ctx, reader))
        ty_cpu_wake_proxy(lane->ctx);
    else
        ring(lane->ctx->windows[reader], (uint32_t)lane->rank + 1);
}

void ty_cpu_leave_notice(const ty_rank_context *ctx, uint64_t notice)
{
    for (int32_t rank = 0; rank < ctx->map.ranks; rank++) {
        if (ty_is_remote(ctx, rank))
            continue;
        /* Pairs with the load in notice_of: whoever finds the notice finds all earlier signals.
         * The fence in `ring` also keeps later writes to a buffer behind it. */
        ty_notices *notices = ty_notices_at(ctx->windows[rank], ctx->rank);
        __atomic_store_n(ty_notice_word(notices, notice), notice, __ATOMIC_RELEASE);
        ring(ctx->windows[rank], ANYONE);
    }
}

void ty_cpu_report_stall(const ty_rank_context *ctx, ty_stall stall)
{
    __atomic_store_n(&ctx->report->calls, ctx->state->calls, __ATOMIC_RELAXED);
    __atomic_store_n(&ctx->report->stall, stall.word, __ATOMIC_RELAXED);
}

void ty_cpu_fail(const ty_rank_context *ctx, ty_fault fault)
{
    __atomic_store_n(&ctx->report->calls, ctx->state->calls, __ATOMIC_RELAXED);
    ctx->state->failed = 1;
    ctx->report->failure = fault;
    __atomic_store_n(&ctx->report->failed, 1, __ATOMIC_RELEASE); /* the host code acquires it */
    uint64_t notice = ty_notice_of(fault.code, fault.rank);
    ty_cpu_leave_notice(ctx, notice);
    if (ty_route(ctx)) {
        __atomic_store_n(&ctx->control->notice, notice,
                         __ATOMIC_RELEASE); /* with unannounced_failure */
        ty_cpu_wake_proxy(ctx);
    }
}

static ty_fault aborted(const ty_rank_context *ctx)
{
    return ty_fault_of(TY_FAULT_ABORTED, ctx->rank, 0, 0, 0);
}

bool ty_cpu_has_failed(const ty_rank_context *ctx)
{
    if (!ctx->state->failed && __atomic_load_n(&ctx->report->abort, __ATOMIC_RELAXED))
        ty_cpu_fail(ctx, aborted(ctx));
    return ctx->state->failed;
}

static bool has_come(ty_awaited signal)
{
    /* Pairs with the store in ty_cpu_signal. */
    return ty_satisfies(__atomic_load_n(signal.word, __ATOMIC_ACQUIRE), signal);
}

static uint64_t notice_of(const ty_rank_context *ctx, int32_t writer)
{
    const ty_notices *notices = ty_notices_from(ctx, writer);
    uint64_t failed = __atomic_load_n(&notices->failed, __ATOMIC_ACQUIRE);
    return failed ? failed : __atomic_load_n(&notices->closed, __ATOMIC_ACQUIRE);
}

static void note_miss(ty_cpu_poll *poll, ty_awaited signal, uint64_t notice)
{
    const ty_cpu_lane *lane = poll->lane;
    uint32_t hops = ty_hops(lane->ctx, signal);
    if (notice && poll->peer_failure.code == TY_FAULT_NONE)
        poll->peer_failure = ty_fault_from_notice(notice, signal.peer, signal.what, signal.round);
    if (poll->timeout_fault.code == TY_FAULT_NONE ||
        ty_blame_order(signal.peer, hops) < ty_blame_order(poll->timeout_fault.rank, poll->hops)) {
        poll->timeout_fault = ty_timeout_fault(lane->ctx, signal);
        poll->hops = hops;
    }
    if (signal.charged && signal.peer != lane->rank) {
        lane->cpu->charges[signal.peer].pass = lane->cpu->passes;
        poll->charged++;
    }
    poll->last = signal.peer;
}

void ty_cpu_miss(ty_cpu_poll *poll, int32_t what, int32_t writer)
{
    note_miss(poll, ty_awaited_of(poll->lane->kind, what, writer, poll->lane->round, NULL, 0), 0);
}

bool ty_cpu_test(ty_cpu_poll *poll, ty_awaited signal)
{
    const ty_rank_context *ctx = poll->lane->ctx;
    if (has_come(signal))
        return true;
    uint64_t notice = notice_of(ctx, signal.peer);
    notice = notice ? notice : notice_of(ctx, ty_forwarder(ctx, signal));
    if (notice && has_come(signal)) /* the peer has signalled and left since the first load */
        return true;
    note_miss(poll, signal, notice);
    return false;
}

static bool is_interrupted(ty_cpu *cpu, uint64_t now)
{
    if (!cpu->interrupted || now - cpu->asked_ns < TY_TICK)
        return false;
    cpu->asked_ns = now;
    ty_cpu_stop_driving(cpu); /* the callback may take any time */
    return cpu->interrupted(cpu->context) != 0;
}

/* Writes a notice on behalf of each rank that has exited. False if no more have. */
static bool import_exits(const ty_rank_context *ctx)
{
    uint32_t exits_version =
        __atomic_load_n(&ctx->report->exits_version, __ATOMIC_ACQUIRE); /* with the host's */
    if (exits_version == ctx->state->exits_version)
        return false;
    ctx->state->exits_version = exits_version;
    for (int32_t rank = 0; rank < ctx->map.ranks; rank++)
        if (__atomic_load_n(&ctx->report->exited[rank], __ATOMIC_RELAXED))
            __atomic_store_n((uint64_t *)&ty_notices_from(ctx, rank)->closed,
                             ty_notice_closed(rank), __ATOMIC_RELAXED);
    return true;
}

/* The chunks that the last pass missed have been missing this long: all of them, or `only` one's.
 */
static void charge(const ty_cpu_poll *poll, int32_t only, uint64_t waited)
{
    const ty_cpu *cpu = poll->lane->cpu;
    for (int32_t peer = 0; poll->charged && peer < poll->lane->ranks; peer++)
        if (cpu->charges[peer].pass == cpu->passes && (only < 0 || peer == only))
            cpu->charges[peer].longest = TY_MAX(cpu->charges[peer].longest, waited);
}

/* A wait since its last progress. */
typedef struct stall {
    uint64_t since_ns;
    uint32_t armed; /* what the doorbell was set to before the last pass */
} stall;

/* Sleeps only if the doorbell was already armed during the pass that missed the signal. */
static void doze(const ty_cpu_poll *poll, stall *stalled)
{
    uint32_t *doorbell = doorbell_of(poll->lane->ctx->window);
    uint32_t awaited = poll->wakes_for_any ? ANYONE : (uint32_t)poll->last + 1;
    if (stalled->armed == awaited) {
        uint64_t most_ns = NAP_NS;
        if (poll->charged > 1 && !poll->wakes_for_any)
            most_ns = TY_MIN(most_ns, TY_MAX(LEAST_NAP_NS, ty_clock_now() - stalled->since_ns));
        struct timespec nap = {.tv_nsec = (long)most_ns};
        syscall(SYS_futex, doorbell, FUTEX_WAIT, awaited, &nap, NULL, 0);
        charge(poll, poll->wakes_for_any ? -1 : poll->last, ty_clock_now() - stalled->since_ns);
    }
    stalled->armed = awaited;
    arm(doorbell, awaited);
}

/* Spins or sleeps after a pass that made no progress, unless the wait must end. */
static void idle(const ty_cpu_poll *poll, stall *stalled)
{
    const ty_rank_context *ctx = poll->lane->ctx;
    ty_cpu *cpu = poll->lane->cpu;
    uint64_t now = ty_clock_now();
    if (!stalled->since_ns)
        stalled->since_ns = now;
    uint64_t waited = now - stalled->since_ns;
    uint64_t limit = __atomic_load_n(&ctx->report->wait_limit_ns, __ATOMIC_RELAXED);

    bool is_hopeless = poll->peer_failure.code != TY_FAULT_NONE;
    charge(poll, -1, waited);
    if (is_hopeless || waited >= TY_MILLISECOND) {
        const ty_fault *fault = is_hopeless ? &poll->peer_failure : &poll->timeout_fault;
        int32_t peer = is_hopeless ? (int32_t)fault->values[2] : fault->rank;
        ty_cpu_report_stall(ctx,
                            ty_stall_of(waited, peer, (int32_t)fault->values[0], poll->lane->kind));
    }

    if (is_hopeless)
        ty_cpu_fail(ctx, poll->peer_failure);
    else if (ty_has_timed_out(ctx, waited, limit, poll->hops))
        ty_cpu_fail(ctx, poll->timeout_fault);
    else if (waited < cpu->spin_ns)
        ty_relax();
    else if (is_interrupted(cpu, now))
        ty_cpu_fail(ctx, aborted(ctx));
    else if (poll->is_unsignalled)
        ty_clock_sleep(LEAST_NAP_NS);
    else if (!import_exits(ctx) && !cpu->drives)
        doze(poll, stalled);
}

static void end_stall(const ty_rank_context *ctx, stall *stalled)
{
    if (stalled->armed != AWAKE)
        __atomic_store_n(doorbell_of(ctx->window), AWAKE, __ATOMIC_RELAXED);
    *stalled = (stall){0};
}

bool ty_cpu_wait(const ty_cpu_lane *lane, ty_cpu_pass pass, void *context)
{
    stall stalled = {0};
    bool finished = false;
    while (!finished && !ty_cpu_has_failed(lane->ctx)) {
        ty_cpu_poll poll = {.lane = lane};
        lane->cpu->passes++;
        finished = pass(&poll, context);
        if (!finished)
            ty_cpu_drive(lane, poll.moved || !stalled.since_ns);
        if (poll.moved)
            end_stall(lane->ctx, &stalled);
        else if (!finished)
            idle(&poll, &stalled);
    }
    end_stall(lane->ctx, &stalled);
    return finished;
}
