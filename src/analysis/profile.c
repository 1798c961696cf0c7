/* Reading the device's wait statistics. */

#include "group/health.h"
#include "os/cores.h"

#define TIME_SLICE_NS 1500000

/* With several islands, each rank has a proxy too. */
static bool shares_cores(const ty_group *group)
{
    int32_t threads = group->ranks_on_host * (ty_route(&group->ctx) ? 2 : 1);
    return group->backend->synchronous && threads > ty_cores();
}

/* The caller may have left an array out. */
static ty_status fetch(ty_group *group, void *to, const void *from, size_t bytes)
{
    return to && bytes ? ty_group_copy(group, to, from, bytes) : TY_OK;
}

static ty_record record_of(const ty_call_stats *line, uint64_t number)
{
    uint64_t span = line->end - line->start;
    return (ty_record){.number = number,
                       .start_ns = line->start,
                       .end_ns = line->end,
                       .late_ns = line->late,
                       .moving_ns = span - TY_MIN(line->idle, span),
                       .bytes = line->bytes,
                       .combines = line->kind == TY_KIND_COMBINE,
                       .latest = line->latest};
}

/* The device may be running. Records that it could have overwritten during the copy are left
 * out. */
static ty_status read_records(ty_group *group, ty_profile *profile)
{
    const ty_state *state = group->ctx.state;
    ty_call_stats lines[TY_CALL_RECORDS];
    uint64_t first, end, later;
    TY_TRY(fetch(group, &first, &state->stats.first_call, sizeof first));
    TY_TRY(fetch(group, &end, &state->calls, sizeof end));
    TY_TRY(fetch(group, lines, state->stats.lines, sizeof lines));
    TY_TRY(fetch(group, &later, &state->calls, sizeof later));
    first = TY_MAX(first, end - TY_MIN(end, TY_MAX_RECORDS));
    first = TY_MAX(first, later - TY_MIN(later, TY_CALL_RECORDS - 1));
    for (uint64_t call = first; call < end; call++)
        profile->records[profile->num_records++] =
            record_of(&lines[call % TY_CALL_RECORDS], call + 1);
    return TY_OK;
}

ty_status ty_group_get_profile(ty_group *group, ty_profile *profile)
{
    TY_TRY(ty_health_check_open(group));
    const ty_totals *totals = &group->ctx.state->stats.totals;
    size_t waits_bytes = (size_t)group->ctx.map.ranks * sizeof(ty_wait);
    ty_profile made;
    uint64_t calls[TY_KINDS];
    TY_TRY(ty_read_struct("profile", profile, &made, sizeof made));
    made.num_local_experts = group->info.num_local_experts + group->options.spare_experts;
    made.num_records = 0;
    made.noise_ns = shares_cores(group) ? TIME_SLICE_NS : 0;
    TY_TRY(fetch(group, calls, totals->calls, sizeof calls));
    made.dispatches = calls[TY_KIND_DISPATCH];
    made.combines = calls[TY_KIND_COMBINE];
    TY_TRY(fetch(group, made.dispatch_waits, totals->waits[TY_KIND_DISPATCH], waits_bytes));
    TY_TRY(fetch(group, made.combine_waits, totals->waits[TY_KIND_COMBINE], waits_bytes));
    TY_TRY(fetch(group, made.expert_rows, totals->expert_rows,
                 (size_t)made.num_local_experts * sizeof(uint64_t)));
    if (made.records)
        TY_TRY(read_records(group, &made));
    return ty_write_struct("profile", profile, &made, sizeof made);
}

ty_status ty_group_reset_profile(ty_group *group)
{
    TY_TRY(ty_health_check_open(group));
    ty_state *state = group->ctx.state;
    static ty_totals zeros; /* not const, which would store them in the library */
    TY_TRY(fetch(group, &state->stats.totals, &zeros, sizeof zeros));
    return fetch(group, &state->stats.first_call, &state->calls, sizeof state->calls);
}
