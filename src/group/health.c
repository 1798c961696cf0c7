#include "group/health.h"

#include <sched.h>

#include "os/clock.h"
#include "os/cores.h"

/* Most waits end within this, and a sleep would add the scheduler's latency to them. */
#define SPIN TY_MILLISECOND
/* A GPU idles from its counts until the host has seen them, so that wait spins for longer. */
#define SPIN_FOR_COUNTS (100 * SPIN)
/* And at first it makes no system call, which in a sandbox takes as long as the wait itself. */
#define KEEP_CORE (SPIN / 10)

ty_status ty_health_check_open(const ty_group *group)
{
    TY_TRY(ty_check_given("group", group));
    return group->device ? TY_OK : TY_REFUSE("the group has been destroyed");
}

bool ty_health_is_aborted(const ty_group *group)
{
    return __atomic_load_n(&group->ctx.report->abort, __ATOMIC_RELAXED);
}

static ty_status fail_aborted(const ty_group *group, const ty_fault *fault)
{
    if (__atomic_load_n(&group->ctx.report->abort, __ATOMIC_RELAXED) == TY_ABORT_STALLED)
        return ty_fail(TY_SYSTEM, group->ctx.rank,
                       "rank %d: the experts' kernel gave up waiting for its own blocks; the group "
                       "has failed",
                       group->ctx.rank);
    __atomic_thread_fence(__ATOMIC_ACQUIRE); /* with the fence in ty_health_abort_for_storage */
    if (!__atomic_load_n(&group->storage_moved, __ATOMIC_RELAXED))
        return ty_fail_fault(&group->ctx, fault);
    return ty_fail_peer(TY_CAUSE_MISMATCH, group->ctx.rank,
                        "the recovery of another group has moved a storage that this one shares "
                        "on rank %d; recover this group too",
                        group->ctx.rank);
}

ty_status ty_health_check(ty_group *group)
{
    TY_TRY(ty_health_check_open(group));
    if (group->failure.status != TY_OK)
        return ty_error_raise(&group->failure);
    const ty_report *report = group->ctx.report;
    ty_fault fault = {.code = TY_FAULT_ABORTED};
    /* Pairs with the back end's release of `failed`, which follows `failure`. */
    if (__atomic_load_n(&report->failed, __ATOMIC_ACQUIRE))
        fault = report->failure;
    else if (!ty_health_is_aborted(group))
        return TY_OK;
    ty_error_keep(&group->failure, fault.code == TY_FAULT_ABORTED
                                       ? fail_aborted(group, &fault)
                                       : ty_monitor_explain(group->monitoring.monitor));
    return group->failure.status;
}

ty_status ty_health_check_awake(ty_group *group)
{
    TY_TRY(ty_health_check(group));
    return group->info.asleep ? TY_REFUSE("the group is asleep: wake it first, on every rank")
                              : TY_OK;
}

static ty_status fail_group(ty_group *group, ty_status status, int32_t culprit)
{
    if (ty_health_check(group) == TY_OK) {
        ty_fail(status, culprit, "%s; the group has failed", ty_error_message());
        ty_error_keep(&group->failure, status);
        ty_group_abort(group);
    }
    return group->failure.status;
}

ty_status ty_health_fail(ty_group *group, ty_status status)
{
    return fail_group(group, status, group->ctx.rank);
}

ty_status ty_health_fail_round(ty_group *group, const ty_fault *fault)
{
    ty_status status = ty_fail_fault(&group->ctx, fault);
    return ty_is_out_of_step(fault) ? fail_group(group, status, fault->rank) : status;
}

void ty_group_abort(ty_group *group)
{
    /* The word orders nothing else: every wait polls it. */
    if (group)
        __atomic_store_n(&group->ctx.report->abort, 1, __ATOMIC_RELAXED);
}

void ty_health_abort_for_storage(ty_group *group)
{
    __atomic_store_n(&group->storage_moved, true, __ATOMIC_RELAXED);
    __atomic_thread_fence(__ATOMIC_RELEASE); /* with the fence in fail_aborted */
    ty_group_abort(group);
}

int ty_health_interrupted(void *context)
{
    ty_group *group = context;
    const ty_group_options *options = &group->options;
    if (!ty_health_is_aborted(group) && options->interrupted &&
        options->interrupted(options->context))
        ty_group_abort(group);
    return ty_health_is_aborted(group);
}

int ty_health_should_restart(void *context)
{
    ty_group *group = context;
    if (ty_health_interrupted(group))
        return true;
    if (group->meeting.monitor)
        return ty_monitor_is_meeting_lost(&group->meeting);
    return group->bootstrap.exchange && ty_monitor_has_lost_ranks(group->monitoring.monitor);
}

ty_status ty_health_disable_device(ty_group *group)
{
    const uint32_t failed = 1;
    return ty_group_copy(group, &group->ctx.state->failed, &failed, sizeof failed);
}

ty_status ty_health_notify_neighbours(ty_group *group, uint64_t notice)
{
    for (int32_t rank = 0; rank < group->options.ranks; rank++) {
        uint8_t *window = group->windows.pieces[rank].address;
        /* A rank that has exited reads nothing, and on another host its memory may fault. */
        bool has_exited = __atomic_load_n(&group->ctx.report->exited[rank], __ATOMIC_RELAXED);
        if (window && rank != group->ctx.rank && !has_exited)
            TY_TRY(ty_group_copy(group, &ty_notices_at(window, group->ctx.rank)->failed, &notice,
                                 sizeof notice));
    }
    return TY_OK;
}

/* Pairs with the back end's release of `faults`, which follows each entry of the log. */
static uint32_t faults_waiting(const ty_group *group)
{
    return __atomic_load_n(&group->ctx.report->faults, __ATOMIC_ACQUIRE) - group->faults_taken;
}

/* Takes the oldest intact fault. In a full log the device may be overwriting the oldest entry. */
static ty_fault take_fault(ty_group *group, uint32_t *lost)
{
    for (;; ++*lost) {
        ty_fault fault = group->ctx.report->log[group->faults_taken % TY_REPORT_FAULTS];
        __atomic_thread_fence(__ATOMIC_ACQUIRE); /* orders the copy before the check below */
        bool whole = faults_waiting(group) < TY_REPORT_FAULTS;
        group->faults_taken++;
        if (whole)
            return fault;
    }
}

ty_status ty_group_check(ty_group *group)
{
    TY_TRY(ty_health_check(group));
    if (faults_waiting(group) == 0)
        return TY_OK;
    uint32_t lost = 0;
    ty_fault fault = take_fault(group, &lost);
    ty_status status = ty_health_fail_round(group, &fault);
    if (lost == 0)
        return status;
    return ty_fail(status, ty_error_rank(),
                   "%s (%u earlier errors were lost, as only the last %d are kept)",
                   ty_error_message(), lost, TY_REPORT_FAULTS - 1);
}

/* A synchronous back end's log is emptied after every step, so a fault in it is this step's. */
ty_status ty_health_after_step(ty_group *group)
{
    return group->backend->synchronous ? ty_group_check(group) : ty_health_check(group);
}

ty_status ty_health_check_eager(ty_group *group, void *stream, const char *what)
{
    bool capturing = false;
    TY_TRY(group->backend->is_capturing(group->device, stream, &capturing));
    return capturing ? TY_REFUSE("cannot %s during the capture of a graph", what) : TY_OK;
}

/* Pairs with the back end's release of the ticket, which follows its writing of the counts. */
static bool has_ticket(const uint64_t *word, uint64_t ticket)
{
    return word && __atomic_load_n(word, __ATOMIC_ACQUIRE) == ticket;
}

/* The monitor ends the kernels' waits, and the caller's own work in the stream may take any time.
 * So the host sets a deadline only after an abort, when the kernels should be ending. */
ty_status ty_health_wait(ty_group *group, void *stream, const uint64_t *word, uint64_t ticket)
{
    ty_stopwatch watch = {0};
    uint64_t start = ty_stopwatch_read(&watch), asked = start, wanted = start;
    while (!has_ticket(word, ticket)) {
        uint64_t now = ty_stopwatch_read(&watch);
        bool spins = now - start < (word ? SPIN_FOR_COUNTS : SPIN), idle = false;
        if (!word || !spins)
            TY_TRY(group->backend->is_idle(group->device, stream, &idle));
        if (idle && word && !has_ticket(word, ticket))
            return ty_fail(TY_SYSTEM, -1, "the stream finished without delivering the counts");
        if (idle)
            break;
        if (now - asked >= TY_TICK) {
            asked = now;
            if (!ty_health_interrupted(group))
                wanted = now;
            else if (now - wanted > group->ctx.timeout_ns)
                return ty_health_check(group);
        }
        if (word && now - start < KEEP_CORE)
            ty_relax();
        else if (spins)
            sched_yield();
        else
            ty_clock_sleep(TY_MIN((now - start) / 32, TY_MILLISECOND));
    }
    return TY_OK;
}

ty_status ty_group_synchronize(ty_group *group, void *stream)
{
    TY_TRY(ty_health_check_open(group));
    TY_TRY(ty_health_check_eager(group, stream, "wait for a stream"));
    TY_TRY(ty_health_wait(group, stream, NULL, 0));
    return ty_group_check(group);
}
