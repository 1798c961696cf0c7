/* What `enable_shrink` needs of a group. */
#include "compat/blame.h"
#include "compat/drop_in.h"
#include "compat/launch.h"
#include "group/health.h"
#include "net/proxy/proxy.h"

ty_status ty_await_peers(ty_group *group, void *stream)
{
    TY_TRY(ty_health_check(group));
    ty_acquire_job job = {.round = {.ctx = group->ctx, .params[TY_PARAM_KIND] = TY_KIND_COMBINE}};
    for (; job.round.lane < group->options.lanes; job.round.lane++)
        TY_TRY(group->backend->run(group->device, TY_STEP_ACQUIRE, &job, stream, false));
    return ty_health_after_step(group);
}

/* The outputs are written through `blame`. NOLINTNEXTLINE(readability-non-const-parameter) */
ty_status ty_show_failure(const ty_group *group, int32_t *mask, int32_t *shown, void *stream)
{
    ty_blame blame = {group->ctx.report, group->options.ranks, mask, shown};
    ty_compat_launch launch = {.kernel = "tokenyard_blame", .threads = 1, .argument = &blame};
    if (group->options.device == TY_DEVICE_CUDA)
        return ty_compat_run(group->options.device_index, &launch, stream);
    ty_blame_ranks(&blame, 0, 1);
    return TY_OK;
}

void ty_hurry(ty_group *group, bool hurries)
{
    ty_monitor_hurry(group->monitoring.monitor, hurries);
    ty_proxy_hurry(group->network.proxy, hurries);
}

void ty_probe_excluded(ty_group *group, uint8_t *ranks)
{
    ty_monitor_probe(group->monitoring.monitor, ranks);
}
