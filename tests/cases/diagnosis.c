/* ty_diagnose, on the profiles of a simulated job: each rank works, sends, and waits for all. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "harness/test.h"
#include "rig/numbers.h"

#define MOST_RANKS 16
#define EXPERTS 4 /* of a rank */
#define MICROSECOND 1000.0
#define MOVING (30 * MICROSECOND)
#define DELAY (400 * MICROSECOND)

typedef struct job {
    int32_t ranks, calls;
    double network, jitter;
    double work[TY_KINDS][MOST_RANKS];   /* before a call, beyond the usual */
    double slow[MOST_RANKS][MOST_RANKS]; /* [from][to] */
    uint32_t excluded;                   /* bits */
    bool takes_turns;                    /* ranks 0 and 1 are late in alternate layers */
    bool hiccups;                        /* rank 1 stops once, for very long */

    int32_t island_of[MOST_RANKS];
    ty_profile profiles[MOST_RANKS];
    ty_wait waits[MOST_RANKS][TY_KINDS][MOST_RANKS];
    uint64_t rows[MOST_RANKS][EXPERTS];
    ty_record records[MOST_RANKS][TY_MAX_RECORDS];
    ty_finding findings[2 * MOST_RANKS];
    int32_t count;
} job;

static job *job_of(int32_t ranks, int32_t islands, double network)
{
    job *j = rig_calloc(1, sizeof *j);
    j->ranks = ranks;
    j->calls = 200;
    j->network = network;
    j->jitter = 100 * MICROSECOND;
    for (int32_t r = 0; r < ranks; r++) {
        j->island_of[r] = r * islands / ranks;
        for (int32_t e = 0; e < EXPERTS; e++)
            j->rows[r][e] = (uint64_t)(30 + (r + e) % 5) * (uint64_t)j->calls / 2;
    }
    return j;
}

static void simulate_call(job *j, int32_t call, double *clocks, uint64_t seed)
{
    int kind = call % 2;
    double starts[MOST_RANKS];
    for (int32_t r = 0; r < j->ranks; r++) {
        double chance =
            (double)(rig_derive(seed, (uint64_t)call * MOST_RANKS + (uint64_t)r) % 1000);
        starts[r] = clocks[r] + j->work[kind][r] + j->jitter * chance / 1000;
        starts[r] += j->takes_turns && r == call / 2 % 2 ? DELAY : 0;
        starts[r] += j->hiccups && r == 1 && call == 20 ? 1e4 * DELAY : 0;
    }
    for (int32_t r = 0; r < j->ranks; r++) {
        ty_record *record = &j->records[r][call];
        *record =
            (ty_record){(uint64_t)call + 1, .start_ns = (uint64_t)starts[r] + 12345U * (uint64_t)r,
                        .moving_ns = (uint64_t)MOVING, .combines = kind, .latest = -1};
        for (int32_t s = 0; s < j->ranks; s++) {
            double way = j->slow[s][r] + (j->island_of[r] != j->island_of[s] ? j->network : 0);
            uint64_t wait =
                j->excluded >> s & 1 ? 0 : (uint64_t)fmax(0, starts[s] + way - starts[r]);
            j->waits[r][kind][s].late_ns += wait;
            record->latest = wait > record->late_ns ? s : record->latest;
            record->late_ns = TY_MAX(record->late_ns, wait);
        }
        clocks[r] = starts[r] + (double)record->late_ns + MOVING;
    }
}

static void diagnose(job *j, uint64_t seed)
{
    double clocks[MOST_RANKS] = {0};
    for (int32_t call = 0; call < j->calls; call++)
        simulate_call(j, call, clocks, seed);
    for (int32_t r = 0; r < j->ranks; r++) {
        uint64_t calls = (uint64_t)j->calls / 2;
        j->profiles[r] = TY_INIT(ty_profile, .num_local_experts = EXPERTS, .num_records = j->calls,
                                 .dispatches = calls, .combines = calls,
                                 .dispatch_waits = j->waits[r][0], .combine_waits = j->waits[r][1],
                                 .expert_rows = j->rows[r], .records = j->records[r]);
        if (j->excluded >> r & 1)
            j->profiles[r] = (ty_profile){.size = sizeof(ty_profile)};
    }
    OK(ty_diagnose(j->profiles, j->island_of, j->ranks, j->findings, &j->count));
}

/* Requires that all findings are of this kind, and returns the bits of their ranks. Ends the job.
 */
static uint32_t accused(job *j, int32_t kind, double least_delay, double most_delay)
{
    uint32_t ranks = 0;
    for (int32_t i = 0; i < j->count; i++) {
        REQUIRE_EQUAL(j->findings[i].kind, kind);
        REQUIRE(j->findings[i].delay_ns >= least_delay && j->findings[i].delay_ns <= most_delay);
        ranks |= 1U << j->findings[i].rank;
    }
    free(j);
    return ranks;
}

CASE(diagnosis_accuses_nobody_healthy, .traits = STANDALONE | PURE)
{
    for (int32_t seed = 0; seed < 400; seed++) {
        job *j = job_of(3 + seed % 14, 1 + seed % 3, seed % 5 * DELAY);
        j->calls = seed % 4 ? 200 : 40;
        j->takes_turns = seed % 7 == 0;
        j->hiccups = seed % 11 == 0;
        diagnose(j, (uint64_t)seed);
        REQUIRE_EQUAL(j->count, 0);
        free(j);
    }
}

CASE(diagnosis_names_late_ranks, .traits = STANDALONE | PURE)
{
    const struct {
        int32_t ranks, islands;
        double network;
        uint32_t late, excluded;
    } jobs[] = {{3, 1, 0, 0x1, 0},           {3, 1, 0, 0x4, 0},          {8, 1, 0, 0xF0, 0},
                {8, 2, DELAY / 20, 0xF, 0},  {8, 2, 9 * DELAY, 0xF0, 0}, {8, 2, 9 * DELAY, 0x20, 0},
                {12, 3, 9 * DELAY, 0xF0, 0}, {5, 1, 0, 0x8, 0x3}};
    for (int32_t i = 0; i < COUNT(jobs); i++) {
        job *j = job_of(jobs[i].ranks, jobs[i].islands, jobs[i].network);
        j->excluded = jobs[i].excluded;
        for (int32_t r = 0; r < j->ranks; r++)
            j->work[i % 2][r] = jobs[i].late >> r & 1 ? DELAY : 0;
        diagnose(j, 1);
        REQUIRE_EQUAL(j->findings[0].combines, i % 2);
        REQUIRE_EQUAL(accused(j, TY_FINDING_LATE_RANK, 0.8 * DELAY, 1.2 * DELAY), jobs[i].late);
    }
}

CASE(diagnosis_names_a_slow_link, .traits = STANDALONE | PURE)
{
    for (int32_t ranks = 3; ranks <= 8; ranks++)
        for (int32_t both_ways = 0; both_ways < 2; both_ways++) {
            job *j = job_of(ranks, 1 + ranks % 2, 20 * MICROSECOND);
            j->slow[0][2] = 4 * DELAY;
            j->slow[2][0] = both_ways * 4 * DELAY;
            diagnose(j, 1);
            REQUIRE_EQUAL(j->findings[0].rank + j->findings[0].other, 2);
            REQUIRE_EQUAL(accused(j, TY_FINDING_SLOW_LINK, DELAY, 5 * DELAY), both_ways ? 5 : 1);
        }

    job *j = job_of(8, 2, 50 * MICROSECOND); /* the NIC of rank 5 */
    for (int32_t far = 0; far < 4; far++)
        j->slow[5][far] = j->slow[far][5] = 4 * DELAY;
    diagnose(j, 1);
    REQUIRE_EQUAL(accused(j, TY_FINDING_SLOW_LINK, DELAY, 5 * DELAY), 1U << 5);

    j = job_of(4, 1, 0); /* in a stream */
    j->waits[3][TY_KIND_COMBINE][1].chunk_ns = (uint64_t)(100 * DELAY);
    diagnose(j, 1);
    REQUIRE_EQUAL(j->findings[0].other, 3);
    REQUIRE_EQUAL(accused(j, TY_FINDING_SLOW_LINK, DELAY, DELAY), 1U << 1);
}

CASE(diagnosis_names_a_busy_expert, .traits = STANDALONE | PURE)
{
    for (int kind = 0; kind < TY_KINDS; kind++) {
        job *j = job_of(3, 1, 0);
        j->rows[1][2] *= 4;
        j->work[kind][1] = DELAY;
        diagnose(j, 1);
        REQUIRE_EQUAL(j->findings[0].other, kind ? 2 : -1);
        REQUIRE(j->findings[0].load > 1.5 && j->findings[0].load < 2);
        int32_t finding = kind ? TY_FINDING_BUSY_EXPERT : TY_FINDING_LATE_RANK;
        REQUIRE_EQUAL(accused(j, finding, 0.8 * DELAY, 1.2 * DELAY), 1U << 1);
    }
}

CASE(diagnosis_checks_its_arguments, .traits = STANDALONE | PURE)
{
    job *j = job_of(3, 1, 0);
    diagnose(j, 1);
    REQUIRE_EQUAL(ty_diagnose(j->profiles, NULL, 0, j->findings, &j->count), TY_INVALID);
    REQUIRE(strstr(ty_error_message(), "ranks is 0"));
    j->profiles[2].records = NULL;
    REQUIRE_EQUAL(ty_diagnose(j->profiles, NULL, 3, j->findings, &j->count), TY_INVALID);
    REQUIRE(strstr(ty_error_message(), "profiles[2].records is NULL"));
    j->profiles[1].num_records = 999;
    REQUIRE_EQUAL(ty_diagnose(j->profiles, NULL, 3, j->findings, &j->count), TY_INVALID);
    REQUIRE(strstr(ty_error_message(), "num_records is 999"));
    free(j);
}
