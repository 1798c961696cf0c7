/* What all transfers do on the host, and the barrier, which is a round and no more. */
#include "transfer/transfer.h"

#include <string.h>

#include "ep/call.h"
#include "group/arguments.h"
#include "os/clock.h"
#include "os/hash.h"

/* For `tokenyard status`, which can do with a line that it catches half written. */
static void list_transfer(const ty_group *group, int kind)
{
    ty_board *board = group->lookout.board;
    board->calls[board->listed++ % TY_LISTED_CALLS] =
        (ty_listed_call){.began_ns = ty_clock_now(), .kind = kind};
}

ty_status ty_errand_begin(ty_errand *errand, ty_group *group, const ty_storage *storage, int kind,
                          void *stream)
{
    int32_t lane = 0;
    TY_TRY(ty_health_check(group));
    if (kind < TY_ROUND_KINDS)
        TY_TRY(ty_call_find_lane(group, &lane));
    errand->group = group;
    errand->stream = stream;
    errand->job.round = (ty_round){.site = group->site, .lane = lane};
    errand->job.round.terms[TY_TERM_KIND] = (uint32_t)kind;
    memset(&errand->job.transfer, 0, sizeof errand->job.transfer);
    errand->job.transfer.hub = group->pipes.hub;
    if (storage) {
        errand->job.round.terms[TY_TERM_BUFFER] = storage->buffer.number;
        errand->job.transfer.storages = ty_buffer_memories(storage->buffer.shared.state);
    }
    return TY_OK;
}

ty_status ty_errand_check_use(const ty_errand *errand, uint32_t use)
{
    if (errand->group->options.uses & use)
        return TY_OK;
    return TY_REFUSE("this call needs a group with %s in options.uses",
                     use == TY_USE_LOOKUPS ? "TY_USE_LOOKUPS" : "TY_USE_COLLECTIVES");
}

ty_status ty_errand_check_flags(const char *name, uint32_t flags)
{
    if (flags & ~(uint32_t)TY_ABANDON)
        return TY_REFUSE("%s is %#x, but only TY_ABANDON is allowed", name, flags);
    return flags ? TY_REFUSE("the caller abandoned the call (TY_ABANDON)") : TY_OK;
}

ty_status ty_errand_set_budget(ty_errand *errand, const char *name, int32_t sms)
{
    const ty_group *group = errand->group;
    ty_round *round = &errand->job.round;
    TY_TRY(ty_check_range(name, sms, 0, INT32_MAX));
    int32_t budget =
        sms ? TY_MIN(sms, group->most_sms) : TY_MIN(group->info.sms, group->waiting_sms);
    round->sms = TY_MAX(round->sms, budget);
    return TY_OK;
}

static ty_status run(ty_errand *errand, ty_transfer_step step, bool more)
{
    const ty_group *group = errand->group;
    return group->backend->transfer(group->device, step, &errand->job, errand->stream, more);
}

ty_status ty_errand_step(ty_errand *errand, ty_transfer_step step)
{
    return run(errand, step, true);
}

static ty_status end(ty_errand *errand)
{
    ty_board *board = errand->group->lookout.board;
    board->calls[(board->listed - 1) % TY_LISTED_CALLS].has_returned = true;
    return ty_health_after_step(errand->group);
}

ty_status ty_errand_finish(ty_errand *errand, ty_transfer_step step)
{
    list_transfer(errand->group, (int)errand->job.round.terms[TY_TERM_KIND]);
    TY_TRY(run(errand, step, false));
    return end(errand);
}

ty_status ty_errand_round(ty_errand *errand, ty_status verdict, ty_errand_steps steps,
                          const ty_storage *storage)
{
    ty_round *round = &errand->job.round;
    ty_error refusal;
    if (verdict != TY_OK) {
        ty_error_keep(&refusal, verdict);
        refusal.rank = round->site.rank;
        round->refusal = ty_fault_of(TY_FAULT_ARGUMENT, round->site.rank, 0, 0, 0);
        round->quiet = true;
    }
    list_transfer(errand->group, (int)round->terms[TY_TERM_KIND]);
    TY_TRY(ty_errand_step(errand, TY_STEP_OPEN));
    ty_status status = verdict == TY_OK && steps ? steps(errand, storage) : TY_OK;
    if (status == TY_OK)
        status = run(errand, TY_STEP_CLOSE, false);
    if (status != TY_OK) /* this rank is now part of a round behind for ever */
        return ty_health_fail(errand->group, status);
    TY_TRY(end(errand));
    return verdict == TY_OK ? TY_OK : ty_error_raise(&refusal);
}

void ty_errand_name_extents(ty_errand *errand, const ty_extent *extents, int32_t count)
{
    uint32_t *terms = errand->job.round.terms;
    uint64_t bytes = 0, hash = ty_hash(TY_EMPTY_HASH, extents, (size_t)count * sizeof *extents);
    for (int32_t i = 0; i < count; i++)
        bytes += extents[i].bytes;
    terms[TY_TERM_COUNT] = (uint32_t)count;
    terms[TY_TERM_BYTES] = (uint32_t)TY_MIN(bytes, UINT32_MAX);
    terms[TY_TERM_EXTENTS] = (uint32_t)(hash ^ hash >> 32);
}

ty_status ty_barrier(ty_group *group, void *stream)
{
    ty_errand errand;
    TY_TRY(ty_errand_begin(&errand, group, NULL, TY_KIND_BARRIER, stream));
    return ty_errand_round(&errand, TY_OK, NULL, NULL);
}
