#include "cli/lateness.h"

#include <math.h>
#include <stdlib.h>

#include "cli/timing.h"

#define MOST_RUNS (TY_MAX_RECORDS / 2)

/* One rank's profile. Its barriers are rewritten as calls of the other kind, with no waits. */
typedef struct rank_profile {
    int32_t runs;
    ty_record records[MOST_RUNS][2]; /* the barrier, then the call */
    ty_wait waits[];                 /* [ranks] */
} rank_profile;

static size_t profile_bytes(int32_t ranks)
{
    return sizeof(rank_profile) + (size_t)ranks * sizeof(ty_wait);
}

static rank_profile *profile_at(uint8_t *all, int32_t ranks, int32_t index)
{
    return (rank_profile *)(all + (size_t)index * profile_bytes(ranks));
}

static void fill_in(cli_rank *rank, int kind, rank_profile *mine)
{
    ty_profile profile = TY_INIT(ty_profile, .records = (ty_record *)mine->records);
    *(kind == TY_KIND_COMBINE ? &profile.combine_waits : &profile.dispatch_waits) = mine->waits;
    rig_require(ty_group_get_profile(rank->group, &profile), "reading the profile");
    mine->runs = profile.num_records / 2;
    for (int32_t run = 0; run < mine->runs; run++)
        mine->records[run][0].combines = kind != TY_KIND_COMBINE;
}

/* A barrier ends everywhere at once, so the gaps after it compare without a common clock. Unlike
 * the waits, they leave the network's time out. */
static void time_runs(uint8_t *all, int32_t ranks, cli_lateness *lateness)
{
    double skews[MOST_RUNS], waits[MOST_RUNS];
    int32_t runs = profile_at(all, ranks, 0)->runs;
    for (int32_t run = 0; run < runs; run++) {
        double first = INFINITY, last = 0, longest = 0;
        for (int32_t index = 0; index < ranks; index++) {
            const ty_record *pair = profile_at(all, ranks, index)->records[run];
            double pause = (double)(pair[1].start_ns - pair[0].end_ns);
            first = fmin(first, pause);
            last = fmax(last, pause);
            longest = fmax(longest, (double)pair[1].late_ns);
        }
        skews[run] = (last - first) * 1e-9;
        waits[run] = longest * 1e-9;
    }
    lateness->skew = cli_times_of(skews, runs).median;
    lateness->longest_wait = cli_times_of(waits, runs).median;
}

static void name_late_ranks(const cli_rank *rank, int kind, uint8_t *all, cli_lateness *lateness)
{
    static ty_wait none[TY_MAX_RANKS];
    bool combines = kind == TY_KIND_COMBINE;
    int32_t ranks = rank->self->ranks, count = 0;
    ty_profile *profiles = rig_calloc((size_t)ranks, sizeof *profiles);
    ty_finding *findings = rig_calloc(2 * (size_t)ranks, sizeof *findings);
    for (int32_t index = 0; index < ranks; index++) {
        rank_profile *its = profile_at(all, ranks, index);
        profiles[index] = TY_INIT(
            ty_profile, .num_records = 2 * its->runs, .dispatches = (uint64_t)its->runs,
            .combines = (uint64_t)its->runs, .dispatch_waits = combines ? none : its->waits,
            .combine_waits = combines ? its->waits : none, .records = (ty_record *)its->records);
    }
    rig_require(ty_diagnose(profiles, rank->info.island_of, ranks, findings, &count), "diagnosing");
    for (int32_t i = 0; i < count; i++)
        lateness->is_late[findings[i].rank] |= findings[i].kind == TY_FINDING_LATE_RANK;
    free(findings);
    free(profiles);
}

void cli_lateness_find(cli_rank *rank, int kind, cli_lateness *lateness)
{
    rig_rank *self = rank->self;
    size_t bytes = profile_bytes(self->ranks);
    rank_profile *mine = rig_calloc(1, bytes);
    uint8_t *all = rig_calloc((size_t)self->ranks, bytes);
    fill_in(rank, kind, mine);
    if (rig_all_gather(self, mine, all, bytes) != 0)
        rig_fail("another rank failed");
    if (self->rank == 0) {
        *lateness = (cli_lateness){0};
        time_runs(all, self->ranks, lateness);
        name_late_ranks(rank, kind, all, lateness);
    }
    free(all);
    free(mine);
}
