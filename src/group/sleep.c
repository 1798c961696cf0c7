/* Giving the windows' memory back for a while. Waking makes it afresh as a recovery does, but among
 * the same ranks and in the same epoch, so a rank that is lost meanwhile fails the group. */
#include "group/connect.h"
#include "group/create.h"
#include "group/health.h"
#include "group/meeting.h"
#include "group/pipes.h"
#include "group/resume.h"
#include "group/share.h"
#include "os/nvtx.h"

/* An empty copy is a step like any other, so it follows the group's calls in all streams. */
static ty_status finish_calls(ty_group *group, void *stream)
{
    TY_TRY(ty_health_check_eager(group, stream, "put a group to sleep"));
    for (const ty_call *call = group->calls; call < group->calls + group->options.lanes; call++)
        if (call->pending)
            return ty_fail(TY_BUSY, -1, "the group cannot sleep: a %s awaits its receive half",
                           call->kind == TY_KIND_DISPATCH ? "dispatch" : "combine");
    ty_transfer_job nothing = {.transfer.copy = {group->ctx.state, group->ctx.state, 0}};
    TY_TRY(group->backend->transfer(group->device, TY_STEP_COPY, &nothing, stream, false));
    return ty_group_synchronize(group, stream);
}

/* Collective. Succeeds once no rank has work left, and no message would be lost with its ring. */
static ty_status come_to_rest(ty_group *group, void *stream)
{
    int64_t surplus = 0, unreceived = 0;
    ty_status status = finish_calls(group, stream);
    if (status == TY_OK)
        status = ty_pipes_message_surplus(group, &surplus);
    if (status == TY_OK)
        status = ty_resume_save(group);
    TY_TRY(TY_ALL_GATHER(&group->bootstrap, status, surplus));
    for (int32_t rank = 0; rank < group->options.ranks; rank++)
        unreceived += ((const int64_t *)group->bootstrap.payloads)[rank];
    if (unreceived)
        return ty_fail(TY_BUSY, -1, "the group cannot sleep: a message has yet to be received");
    return TY_OK;
}

/* Collective, since memory is free only once the neighbours have unmapped it. */
static ty_status vacate(ty_group *group)
{
    ty_status status = ty_health_disable_device(group);
    ty_disconnect(group);
    if (status == TY_OK) {
        ty_pipes_free_rings(group);
        status = ty_share_vacate(group, &group->windows);
    }
    if (status == TY_OK)
        status = ty_share_vacate(group, &group->network.nic_buffers);
    return ty_bootstrap_barrier(&group->bootstrap, status);
}

static void set_asleep(ty_group *group, bool asleep)
{
    group->info.asleep = asleep;
    ty_monitor_show_sleep(group->monitoring.monitor, asleep);
}

ty_status ty_group_sleep(ty_group *group, void *stream)
{
    TY_RANGE("sleep");
    TY_TRY(ty_health_check(group));
    if (group->info.asleep)
        return TY_OK;
    ty_meeting_begin(group, group->monitoring.monitor, TY_KIND_SLEEP);
    ty_status status = come_to_rest(group, stream);
    set_asleep(group, status == TY_OK);
    return ty_meeting_end(group, status == TY_OK ? vacate(group) : status);
}

/* Collective. After a failure no rank keeps what it has got so far. */
static ty_status wake(ty_group *group, ty_status status)
{
    TY_TRY(ty_bootstrap_barrier(&group->bootstrap, status));
    ty_error error;
    ty_error_keep(&error, ty_group_assemble_again(group));
    set_asleep(group, error.status != TY_OK);
    if (error.status == TY_OK)
        return TY_OK;
    if (error.status == TY_PEER || error.status == TY_ABORTED) { /* a recovery has to follow */
        (void)ty_health_disable_device(group);
        ty_disconnect(group);
    } else {
        ty_status vacated = vacate(group);
        if (vacated == TY_PEER)
            return vacated;
    }
    return ty_error_raise(&error);
}

ty_status ty_group_wake(ty_group *group, void *stream)
{
    TY_RANGE("wake");
    TY_TRY(ty_health_check(group));
    if (!group->info.asleep)
        return TY_OK;
    uint32_t was_called = false;
    ty_status status = ty_group_synchronize(group, stream);
    if (status == TY_OK)
        status = ty_group_copy(group, &was_called, &group->ctx.state->has_failed_calls,
                               sizeof was_called);
    ty_meeting_begin(group, group->monitoring.monitor, TY_KIND_WAKE);
    TY_TRY(ty_meeting_end(group, wake(group, status)));
    if (was_called)
        return ty_fail(TY_INVALID, group->ctx.rank,
                       "rank %d launched a graph while the group was asleep, whose calls moved no "
                       "rows; the group is awake now",
                       group->ctx.rank);
    return TY_OK;
}
