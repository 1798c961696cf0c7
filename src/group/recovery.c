/* Excluding ranks, and admitting new ones. Both repeat the group's creation with new memory. An
 * excluded rank keeps the old memory, where its late writes do no harm. The new memory is mapped at
 * the old addresses, and kernels find their peers through tables, so graphs stay valid. */
#include "group/agree.h"
#include "group/connect.h"
#include "group/create.h"
#include "group/health.h"
#include "group/late_writes.h"
#include "group/limits.h"
#include "group/resume.h"
#include "os/clock.h"
#include "os/nvtx.h"

#define NEWS_OF_AN_EXIT (800 * TY_MILLISECOND) /* the longest that it takes between hosts */

static uint64_t joining_time(const ty_group *group)
{
    ty_timeouts timeouts = ty_timeouts_of(&group->options, &group->hooks);
    return timeouts.timeout_ns + timeouts.grace_ns;
}

static void drop_calls(ty_group *group)
{
    for (ty_call *call = group->calls; call < group->calls + TY_MAX_LANES; call++) {
        if (call->pending && !call->reuses_plan && call->plan)
            call->plan->state = TY_PLAN_FAILED;
        call->pending = false;
    }
}

/* Stops this rank's device and proxy. */
static ty_status halt(ty_group *group)
{
    ty_monitor_ignore_device(group->monitoring.monitor, true);
    group->backend->stop(group->device, &group->ctx);
    ty_disconnect(group);
    drop_calls(group);
    group->halts++;
    __atomic_store_n(&group->storage_moved, false, __ATOMIC_RELAXED);
    __atomic_store_n(&group->ctx.report->abort, 0, __ATOMIC_RELAXED);
    /* Graphs may be replayed at any time, and must touch nothing that a recovery takes away. */
    TY_TRY(ty_health_disable_device(group));
    if (!group->halted) {
        TY_TRY(ty_late_writes_note(group));
        TY_TRY(ty_resume_save(group));
    }
    group->halted = true;
    return TY_OK;
}

static ty_status regroup(ty_group *group, ty_monitoring *fresh)
{
    ty_status status = halt(group);
    ty_epoch_state before = group->epoch_state;
    bool was_ahead = group->is_ahead;
    status = ty_agree(group, status);
    if (status == TY_OK) {
        /* An excluded rank may still be reading this rank's buffers, which will now be reused
         * without waiting for it. It checks for this notice after reading, and so discards what it
         * read. An error is ignored: no rank may fail alone here. */
        (void)ty_health_notify_neighbours(group, ty_notice_of(TY_FAULT_ABORTED, group->ctx.rank));
        status = ty_group_assemble(group, fresh);
    }
    if (status == TY_OK)
        return TY_OK;
    ty_error_keep(&group->failure, status); /* until a later attempt succeeds */
    (void)ty_health_disable_device(group);
    ty_disconnect(group);
    group->epoch_state = before;
    group->is_ahead = was_ahead;
    return ty_error_raise(&group->failure);
}

static ty_status gather_by_monitor(void *context, const void *mine, void *all)
{
    ty_group *group = context;
    ty_agreement *agreement = &group->agreement;
    agreement->mine = mine;
    agreement->all = all;
    agreement->gives_up = ty_health_interrupted;
    agreement->context = group;
    ty_status status = ty_monitor_agree(group->monitoring.monitor, agreement);
    agreement->is_first = false;
    /* All ranks have joined. Later stages may have to wait out the group's timeout. */
    if (status == TY_OK)
        agreement->timeout_ns = TY_MAX(agreement->timeout_ns, joining_time(group));
    return status;
}

/* Retries if a rank was lost meanwhile. An aborted rank evicts itself, so that the rest can
 * retry. */
static bool should_retry(ty_group *group, ty_status status)
{
    ty_monitor *monitor = group->monitoring.monitor;
    if (!ty_health_is_aborted(group))
        return status == TY_ABORTED || group->bootstrap.out_of_step ||
               ty_monitor_has_lost_ranks(monitor);
    ty_monitor_evict(monitor, &group->ctx.rank, 1);
    return false;
}

static ty_status read_recovery(const ty_group *group, const ty_recovery *given,
                               ty_recovery *recovery)
{
    *recovery = (ty_recovery){0};
    if (given)
        TY_TRY(ty_read_grown_struct("recovery", given, recovery, sizeof *recovery,
                                    offsetof(ty_recovery, allow_minority)));
    TY_TRY(ty_check_range("recovery.num_excluded", recovery->num_excluded, 0, TY_MAX_RANKS));
    TY_TRY(ty_check_array("recovery.excluded", recovery->excluded, recovery->num_excluded,
                          sizeof(int32_t)));
    for (int32_t i = 0; i < recovery->num_excluded; i++)
        TY_TRY(ty_check_range("a rank in recovery.excluded", recovery->excluded[i], 0,
                              group->options.ranks - 1));
    TY_TRY(ty_check_range("recovery.allow_minority", recovery->allow_minority, 0, 1));
    if (!(recovery->timeout >= 0 && recovery->timeout <= TY_LONGEST_TIMEOUT))
        return TY_REFUSE("recovery.timeout is %g, but must be from 0 to %g", recovery->timeout,
                         TY_LONGEST_TIMEOUT);
    return TY_OK;
}

ty_status ty_group_recover(ty_group *group, const ty_recovery *recovery)
{
    TY_RANGE("recover");
    ty_recovery request;
    TY_TRY(ty_health_check_open(group));
    TY_TRY(read_recovery(group, recovery, &request));
    if (ty_health_check(group) != TY_OK) /* waits for the verdict */
        ty_log(&group->logger, TY_LOG_WARNING, "rank %d recovers from a failure: %s",
               group->ctx.rank, ty_error_message());
    ty_monitor_allow_minority(group->monitoring.monitor, request.allow_minority);
    ty_monitor_evict(group->monitoring.monitor, request.excluded, request.num_excluded);
    group->agreement.timeout_ns =
        request.timeout > 0 ? (uint64_t)(request.timeout * TY_SECOND) : joining_time(group);
    group->agreement.is_patient = request.timeout == 0;
    ty_status status;
    do {
        ty_bootstrap_begin(&group->bootstrap, TY_KIND_JOIN, gather_by_monitor, group);
        group->bootstrap.recovers = group->agreement.is_first = true;
        status = regroup(group, NULL);
    } while (status != TY_OK && should_retry(group, status));
    ty_bootstrap_begin(&group->bootstrap, TY_KIND_JOIN, NULL, NULL);
    if (status != TY_OK)
        ty_log(&group->logger, TY_LOG_WARNING, "rank %d has not recovered: %s", group->ctx.rank,
               ty_error_message());
    return status;
}

/* ---- Admission ---- */

/* The caller's all-gather cannot say why it has failed, but the group's monitor may. */
static ty_status blame_exit(ty_group *group, const uint8_t *before, ty_status status)
{
    const ty_group_options *options = &group->options;
    uint8_t presences[TY_MAX_RANKS];
    for (uint64_t end = ty_clock_now() + NEWS_OF_AN_EXIT; ty_clock_now() < end;
         ty_clock_sleep(TY_TICK / 5)) {
        ty_monitor_survey(group->monitoring.monitor, presences);
        for (int32_t rank = 0; rank < options->ranks; rank++)
            if (presences[rank] == TY_PRESENCE_EXITED && before[rank] != TY_PRESENCE_EXITED)
                return ty_fail_peer(TY_CAUSE_EXITED, rank, "rank %d has exited: %s", rank,
                                    ty_error_message());
        if (options->interrupted && options->interrupted(options->context))
            break;
    }
    return status;
}

/* The members that an admission would have left out or replaced. False if any member's group had
 * failed: the caller is then yet to recover it. */
static bool plan_way_back(const ty_group *group, int32_t *absent, int32_t *count)
{
    const int32_t *standings = group->bootstrap.payloads;
    bool all_healthy = group->failure.status == TY_OK;
    for (int32_t rank = 0; rank < group->options.ranks; rank++) {
        if (group->excluded[rank])
            continue;
        all_healthy &= standings[rank] != TY_STANDING_FAILED;
        if (standings[rank] == TY_STANDING_NONE)
            absent[(*count)++] = rank;
    }
    return all_healthy;
}

/* After an admission that had halted the group: the old members recover it, on their old monitor.
 * Returns `status` with its message. */
static ty_status go_back(ty_group *group, ty_status status, const ty_recovery *recovery)
{
    ty_error error;
    ty_error_keep(&error, status);
    if (ty_health_is_aborted(group))
        ty_monitor_evict(group->monitoring.monitor, &group->ctx.rank, 1);
    else
        (void)ty_group_recover(group, recovery); /* it leaves its error with the group */
    return ty_error_raise(&error);
}

/* Nothing of the group changes before all ranks have met on a new monitor. */
static ty_status admit(ty_group *group)
{
    ty_monitoring fresh = {0};
    uint8_t before[TY_MAX_RANKS];
    int32_t absent[TY_MAX_RANKS];
    ty_recovery way_back = TY_INIT(ty_recovery, .excluded = absent);
    ty_monitor_survey(group->monitoring.monitor, before);
    /* Halting ends an abort, which would otherwise interrupt every wait. */
    ty_status status = ty_health_check(group) == TY_OK ? TY_OK : halt(group);
    status = ty_group_introduce(group, status, &fresh);
    if (status != TY_OK) {
        status = ty_group_end_joining(group, status, &fresh);
        return status == TY_SYSTEM && group->bootstrap.broken ? blame_exit(group, before, status)
                                                              : status;
    }
    bool can_go_back = plan_way_back(group, absent, &way_back.num_excluded);
    ty_monitor_accept_evictions(group->monitoring.monitor, false);
    status = ty_group_end_joining(group, regroup(group, &fresh), &fresh);
    ty_monitor_accept_evictions(group->monitoring.monitor, true);
    return status != TY_OK && can_go_back ? go_back(group, status, &way_back) : status;
}

ty_status ty_group_admit(ty_group *group, ty_all_gather_fn all_gather, void *context)
{
    TY_RANGE("admit");
    TY_TRY(ty_health_check_open(group));
    if (group->info.asleep)
        return TY_REFUSE("the group is asleep: wake it or recover it first, on every rank");
    if (!all_gather)
        return TY_REFUSE("all_gather is NULL");
    ty_bootstrap *bootstrap = &group->bootstrap;
    ty_all_gather_fn old_all_gather = bootstrap->all_gather;
    void *old_context = bootstrap->context;
    bootstrap->all_gather = all_gather;
    bootstrap->context = context;
    ty_status status = admit(group);
    if (status != TY_OK) {
        bootstrap->all_gather = old_all_gather;
        bootstrap->context = old_context;
    }
    return status;
}
