/* Also has the barrier, which is a round with no steps. */
#include "transfer/transfer.h"

#include <string.h>

#include "ep/call.h"
#include "os/clock.h"
#include "os/hash.h"
#include "os/nvtx.h"

/* Lists the call for `tokenyard status`, which tolerates a half-written entry. */
static void list_transfer(const ty_transfer_call *call)
{
    ty_status_page *page = call->group->monitoring.page;
    page->calls[page->listed++ % TY_LISTED_CALLS] =
        (ty_listed_call){.began_ns = ty_clock_now(), .kind = call->kind};
}

ty_status ty_transfer_begin(ty_transfer_call *call, ty_group *group, int kind, void *stream)
{
    int32_t lane = 0;
    TY_TRY(ty_health_check_awake(group));
    if (kind < TY_ROUND_KINDS)
        TY_TRY(ty_call_find_lane(group, &lane));
    call->group = group;
    call->storage = NULL;
    call->kind = kind;
    call->stream = stream;
    call->job.round = (ty_round){.ctx = group->ctx, .lane = lane};
    call->job.round.params[TY_PARAM_KIND] = (uint32_t)kind;
    memset(&call->job.transfer, 0, sizeof call->job.transfer);
    call->job.transfer.link_table = group->pipes.link_table;
    return TY_OK;
}

ty_status ty_transfer_begin_in(ty_transfer_call *call, const ty_storage *storage, int kind,
                               void *stream)
{
    TY_TRY(ty_check_given("storage", storage));
    TY_TRY(ty_transfer_begin(call, storage->buffer.group, kind, stream));
    call->storage = storage;
    call->job.round.params[TY_PARAM_BUFFER] = storage->buffer.number;
    call->job.transfer.storages = ty_buffer_memories(storage->buffer.shared.state);
    return TY_OK;
}

ty_status ty_transfer_check_use(const ty_transfer_call *call, uint32_t use)
{
    if (call->group->options.uses & use)
        return TY_OK;
    return TY_REFUSE("this call needs a group with %s in options.uses",
                     use == TY_USE_LOOKUPS ? "TY_USE_LOOKUPS" : "TY_USE_COLLECTIVES");
}

ty_status ty_transfer_check_flags(const char *name, uint32_t flags)
{
    if (flags & ~(uint32_t)TY_ABANDON)
        return TY_REFUSE("%s is %#x, but only TY_ABANDON is allowed", name, flags);
    return flags ? TY_REFUSE("the caller abandoned the call (TY_ABANDON)") : TY_OK;
}

ty_status ty_transfer_set_budget(ty_transfer_call *call, const char *name, int32_t sms)
{
    const ty_group *group = call->group;
    ty_round *round = &call->job.round;
    TY_TRY(ty_check_range(name, sms, 0, INT32_MAX));
    int32_t budget = sms ? TY_MIN(sms, group->most_sms) : group->info.sms;
    round->sms = TY_MAX(round->sms, budget);
    round->has_budget |= sms || group->options.sms;
    return TY_OK;
}

ty_status ty_transfer_run(ty_transfer_call *call, ty_transfer_step step)
{
    bool is_last = step == TY_STEP_CLOSE || step == TY_STEP_PASS || step == TY_STEP_LOOKUP;
    return call->group->backend->transfer(call->group->device, step, &call->job, call->stream,
                                          !is_last);
}

static ty_status end(ty_transfer_call *call)
{
    ty_status_page *page = call->group->monitoring.page;
    page->calls[(page->listed - 1) % TY_LISTED_CALLS].has_returned = true;
    return ty_health_after_step(call->group);
}

ty_status ty_transfer_finish(ty_transfer_call *call, ty_transfer_step step)
{
    list_transfer(call);
    TY_TRY(ty_transfer_run(call, step));
    return end(call);
}

ty_status ty_transfer_round(ty_transfer_call *call, ty_status checked,
                            ty_status (*steps)(ty_transfer_call *call))
{
    ty_round *round = &call->job.round;
    ty_error refusal;
    if (checked != TY_OK) {
        ty_error_keep(&refusal, checked);
        refusal.rank = round->ctx.rank;
        round->refusal = ty_fault_of(TY_FAULT_ARGUMENT, round->ctx.rank, 0, 0, 0);
        round->host_reports = true;
    }
    list_transfer(call);
    TY_TRY(ty_transfer_run(call, TY_STEP_OPEN));
    ty_status status = checked == TY_OK && steps ? steps(call) : TY_OK;
    if (status == TY_OK)
        status = ty_transfer_run(call, TY_STEP_CLOSE);
    if (status != TY_OK) /* the round cannot be completed, so the group fails */
        return ty_health_fail(call->group, status);
    TY_TRY(end(call));
    return checked == TY_OK ? TY_OK : ty_error_raise(&refusal);
}

void ty_transfer_name_extents(ty_transfer_call *call, const ty_extent *extents, int32_t count)
{
    uint32_t *params = call->job.round.params;
    uint64_t bytes = 0, hash = ty_hash(TY_EMPTY_HASH, extents, (size_t)count * sizeof *extents);
    for (int32_t i = 0; i < count; i++)
        bytes += extents[i].bytes;
    params[TY_PARAM_COUNT] = (uint32_t)count;
    params[TY_PARAM_BYTES] = (uint32_t)TY_MIN(bytes, UINT32_MAX);
    params[TY_PARAM_EXTENTS] = (uint32_t)(hash ^ hash >> 32);
}

ty_status ty_barrier_of_step(ty_group *group, uint32_t step, void *stream)
{
    TY_RANGE("barrier");
    ty_transfer_call call;
    TY_TRY(ty_transfer_begin(&call, group, TY_KIND_BARRIER, stream));
    call.job.round.params[TY_PARAM_STEP] = step;
    return ty_transfer_round(&call, TY_OK, NULL);
}

ty_status ty_barrier(ty_group *group, void *stream)
{
    return ty_barrier_of_step(group, 0, stream);
}
