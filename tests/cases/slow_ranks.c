/* What each rank measures of its waits. Delays are long, and
 * the bounds wide, so that a busy machine changes nothing. */

#include "harness/trip.h"

#define DELAY 0.4
#define DELAY_NS (DELAY * 1e9)
#define MOST_RANKS 40
#define MOST_EXPERTS 32 /* of a rank */

typedef struct measured {
    ty_profile profile;
    ty_wait waits[2][MOST_RANKS];
    uint64_t expert_rows[MOST_EXPERTS];
    ty_record records[TY_MAX_RECORDS];
} measured;

static void measure(test *t, measured *m)
{
    *m = (measured){.profile = TY_INIT(ty_profile, .dispatch_waits = m->waits[0],
                                       .combine_waits = m->waits[1], .expert_rows = m->expert_rows,
                                       .records = m->records)};
    OK(ty_group_get_profile(t->group, &m->profile));
}

/* Returns the nanoseconds that the call took this rank. */
static double call_after(trip *p, void (*call)(trip *p), double seconds)
{
    test_begin(p->t);
    rig_sleep(seconds);
    double start = rig_seconds();
    call(p);
    test_wait(p->t);
    double took = rig_seconds() - start;
    test_settle(p->t);
    return took * 1e9;
}

static test_array zeroed_waits(test *t)
{
    test_array waits = test_array_create(t, (size_t)t->ranks * sizeof(int64_t), 0, 0, false);
    test_array_poison(&waits);
    test_array_upload(t, &waits);
    return waits;
}

static void time_one_late_source(test *t, int32_t local_experts, int32_t capacity)
{
    OPEN(t, .num_experts = local_experts * t->ranks);
    trip *p = TRIP(t, .capacity = capacity, .dispatch_mode = capacity == COUNTED ? SPLIT : WHOLE);
    test_array given = zeroed_waits(t);
    p->output.waits = p->sums.waits = given.at;
    double took[2] = {call_after(p, trip_dispatch, t->rank == 1 ? DELAY : 0),
                      call_after(p, trip_combine, t->rank == 2 ? DELAY : 0)};
    trip_check(p);

    measured m;
    measure(t, &m);
    REQUIRE_EQUAL(m.profile.num_records, 2);
    for (int32_t kind = 0; kind < 2; kind++) {
        const ty_record *call = &m.records[kind];
        int32_t late = kind + 1;
        for (int32_t peer = 0; peer < t->ranks; peer++) {
            double wait = (double)m.waits[kind][peer].late_ns;
            REQUIRE(wait <= took[kind]);
            REQUIRE((wait > DELAY_NS / 2) == (peer == late && t->rank != late));
            REQUIRE_EQUAL(m.waits[kind][peer].longest_ns, m.waits[kind][peer].late_ns);
        }
        REQUIRE_EQUAL(call->combines, kind);
        REQUIRE(t->rank == late || (call->latest == late && call->late_ns > DELAY_NS / 2));
        REQUIRE(call->moving_ns > 0 && call->moving_ns < DELAY_NS / 2);
        REQUIRE(call->late_ns + call->moving_ns <= call->end_ns - call->start_ns);
    }
    test_array_download(t, &given);
    for (int32_t peer = 0; peer < t->ranks; peer++)
        REQUIRE_EQUAL(((int64_t *)given.host)[peer],
                      m.waits[0][peer].late_ns + m.waits[0][peer].chunk_ns +
                          m.waits[1][peer].late_ns + m.waits[1][peer].chunk_ns);
    REQUIRE(test_array_guards_hold(&given));
    test_array_destroy(t, &given);
    test_close(t);
}

CASE(slow_ranks_wait_is_never_a_sum, .traits = CONCURRENT | TIMED)
{
    time_one_late_source(t, 1, EXACT);
    time_one_late_source(t, MOST_EXPERTS, COUNTED);
}

/* An emulated block has four warps, so one of them awaits both of the late ranks. */
CASE(slow_ranks_hide_nobody, .ranks = {6}, .traits = CONCURRENT | TIMED)
{
    OPEN(t, .num_experts = t->ranks, .hidden = 16);
    trip *p = TRIP(t, .tokens = 1);
    int32_t second = t->ranks - 2;
    call_after(p, trip_dispatch, t->rank == 0 ? 4 * DELAY : t->rank == second ? 2 * DELAY : 0);
    trip_check_dispatch(p);

    measured m;
    measure(t, &m);
    for (int32_t peer = 0; peer < t->ranks && t->rank != 0 && t->rank != second; peer++) {
        double delays = (double)m.waits[0][peer].late_ns / DELAY_NS;
        REQUIRE(peer == 0 ? delays > 3 : peer == second ? delays > 1 && delays < 3 : delays < 1);
    }
}

/* The slow rank's header comes in time, and its chunks do not. */
CASE(slow_ranks_in_a_stream, .traits = CONCURRENT | TIMED)
{
    OPEN(t, .hidden = 16, .max_tokens = 512, .hooks.chunking.batch_tokens = 8);
    trip *p = TRIP(t, .tokens = 24, .dispatch_mode = LENT);
    test_begin(t);
    trip_dispatch_send(p);
    test_settle(t);
    double took = call_after(p, trip_dispatch_receive, t->rank == 1 ? DELAY : 0);
    trip_check_dispatch(p);

    measured m;
    measure(t, &m);
    for (int32_t peer = 0; peer < t->ranks && t->rank != 1; peer++) {
        const ty_wait *wait = &m.waits[0][peer];
        REQUIRE(wait->chunk_ns <= took && wait->late_ns < DELAY_NS / 2);
        REQUIRE((wait->chunk_ns > DELAY_NS / 2) == (peer == 1));
    }
}

CASE(slow_ranks_profile_counts_replays, .ranks = {1, 3}, .traits = CONCURRENT)
{
    OPEN(t, .hidden = 16, .num_experts = 7);
    trip *p = TRIP(t, .tokens = 5, .choices = SKEWED);
    trip_make(p);
    const int32_t *counts = trip_host_output(p).counts;
    OK(ty_group_reset_profile(t->group));
    measured m;
    measure(t, &m);
    REQUIRE_EQUAL(m.profile.dispatches + m.profile.combines + (uint64_t)m.profile.num_records, 0);

    rig_graph *graph = NULL;
    test_begin(t);
    if (t->device->capture_begin) {
        t->device->capture_begin(t->streams[0]);
        trip_call(p);
        graph = t->device->capture_end(t->streams[0]);
    }
    int32_t trips = TY_MAX_RECORDS + 3;
    test_begin(t);
    for (int32_t i = 0; i < trips; i++)
        graph ? t->device->graph_launch(graph, t->streams[0]) : trip_call(p);
    test_settle(t);
    if (graph)
        t->device->graph_destroy(graph);

    measure(t, &m);
    REQUIRE_EQUAL(m.profile.dispatches, trips);
    REQUIRE_EQUAL(m.profile.combines, trips);
    int64_t slots = 0, tokens = 0;
    for (int32_t e = 0; e < m.profile.num_local_experts; e++) {
        REQUIRE_EQUAL(m.expert_rows[e], trips * counts[e]);
        slots += counts[e];
    }
    for (int32_t source = 0; source < t->ranks; source++)
        tokens += trip_host_output(p).source_counts[source];
    REQUIRE_EQUAL(m.profile.num_records, TY_MAX_RECORDS);
    for (int32_t i = 0; i < TY_MAX_RECORDS; i++) {
        const ty_record *call = &m.records[i];
        REQUIRE_EQUAL(call->number, 2 * (trips + 1) - TY_MAX_RECORDS + i + 1);
        REQUIRE_EQUAL(call->combines, i % 2);
        REQUIRE_EQUAL(call->bytes, (i % 2 ? slots : tokens) * 16 * 2);
        REQUIRE(call->start_ns < call->end_ns && (i == 0 || call[-1].end_ns <= call->start_ns));
    }
}
