/* Rule 12: the survivors go on, and take ranks back. tests/campaign has the faults that need a
 * process to kill. */
#include <string.h>

#include "harness/members.h"
#include "harness/recording.h"

#define EXPECT_CAUSE(t, want) REQUIRE_EQUAL((t)->error.cause, want)

static void run_every_mode(test *t)
{
    RUN(t, .side = true, .side_back = true, .choices = ROUGH, .biases = 1);
    RUN(t, .dispatch_mode = SPLIT, .combine_mode = SPLIT, .capacity = COUNTED,
        .sum = TY_SUM_PER_RANK);
    RUN(t, .tokens = 200, .cast = TY_CAST_FP8_PER_128, .alignment = 4);
    RUN(t, .tokens = 200, .layout = TY_LAYOUT_RANK, .side = true, .side_back = true);
    RUN(t, .layout = TY_LAYOUT_RANK, .side_back = true, .adds_side = true);
    RUN(t, .layout = TY_LAYOUT_RANK, .mask = true);
    RUN(t, .in_place = true);
}

CASE(survival_without_a_sleeper, .traits = CONCURRENT | TIMED)
{
    OPEN(t, .timeout = test_size(1, 2), .buffer_bytes = 1 << 20);
    trip *p = TRIP(t, .tokens = 200);
    test_begin(t);
    if (t->rank != 2)
        trip_dispatch(p);
    test_settle(t);
    if (t->rank != 2) {
        EXPECT_CAUSE(t, TY_CAUSE_ABSENT);
        EXPECT(t, TY_PEER, 2, "dispatch 1 stalled rank 2 alive");
    }
    test_recover(t, NULL, 2);
    if (t->rank == 2) {
        test_note(t, ty_group_check(t->group));
        EXPECT(t, TY_PEER, 2, "left out");
    }
    run_every_mode(t);
    test_admit_all(t);
    run_every_mode(t);
}

/* It sends twice before it receives, which takes another lane than the others' second call. */
CASE(survival_of_calls_in_another_order, .traits = CONCURRENT | TIMED)
{
    OPEN(t, .timeout = test_size(1, 2));
    trip *first = TRIP(t, .dispatch_mode = SPLIT), *second = TRIP(t, .dispatch_mode = SPLIT);
    test_begin(t);
    if (t->rank == 3)
        trip_dispatch_send(first);
    else
        trip_dispatch(first);
    trip_dispatch(second);
    test_settle(t);
    EXPECT_CAUSE(t, TY_CAUSE_MISMATCH);
    EXPECT(t, TY_PEER, 3, "rank 3 order");

    /* Nobody is broken, so nobody is left out. The others had finished one call more. */
    test_recover(t, NULL, -1);
    REQUIRE_EQUAL(test_info(t).calls_ahead, t->rank != 3);
    trip_reload(first);
    trip_make(first);
}

static void combine_after_exclusion(test *t, scenario s, int32_t outcast)
{
    trip *p = trip_create(t, s), *replay = TRIP(t, .replays = p);
    test_begin(t);
    trip_dispatch(p);
    test_exclude(t, outcast);
    trip_apply_exclusions(p);
    if (t->rank != outcast)
        trip_combine(p);
    test_settle(t);
    trip_check_combine(p);

    test_begin(t);
    if (t->rank != outcast)
        trip_dispatch(replay);
    test_settle(t);
    if (t->rank != outcast)
        EXPECT(t, TY_INVALID, ANY_RANK, "plan old");
    test_admit_all(t);
}

CASE(survival_between_dispatch_and_combine, .traits = CONCURRENT)
{
    OPEN(t, .buffer_bytes = 1 << 20);
    combine_after_exclusion(t, (scenario){.side_back = true}, 3);
    combine_after_exclusion(t, (scenario){.tokens = 200, .sum = TY_SUM_PER_RANK}, 0);
    combine_after_exclusion(
        t, (scenario){.layout = TY_LAYOUT_RANK, .side_back = true, .adds_side = true}, 1);
    combine_after_exclusion(t, (scenario){.in_place = true}, 1);
}

/* Its routing memory is half that of the new dispatch, and half that of the old. */
CASE(survival_drops_unfinished_calls, .traits = CONCURRENT)
{
    OPEN(t);
    trip *p = TRIP(t, .dispatch_mode = SPLIT);
    trip_make(p);
    trip_reload(p);
    test_begin(t);
    trip_dispatch_send(p);
    test_recover(t, NULL, -1);
    trip_dispatch_receive(p);
    EXPECT(t, TY_INVALID, ANY_RANK, "recovery dropped");
    trip_combine(p);
    test_settle(t);
    EXPECT(t, TY_INVALID, ANY_RANK, "plan unusable");
    trip_reload(p);
    trip_make(p);
}

static void play_all(test *t, const recording *recordings, int32_t count)
{
    for (const recording *r = recordings; r < recordings + count; r++) {
        trip_reseed(r->trips[0]);
        test_begin(t);
        recording_play(t, r);
        test_settle(t);
        recording_check(r);
    }
}

/* With several islands, relays take over each other's links on the way. */
CASE(survival_of_graphs, .ranks = {4, 7}, .traits = CONCURRENT)
{
    OPEN(t, .buffer_bytes = 1 << 20);
    const recording recordings[] = {
        recording_make(t, TRIP(t, .capacity = WORST_CASE, .in_place = true, .echo = true), NULL),
        recording_make(t, TRIP(t, .tokens = 100, .spare_rows = 800, .sum = TY_SUM_PER_RANK), NULL),
    };
    play_all(t, recordings, COUNT(recordings));
    test_exclude(t, 3);
    play_all(t, recordings, COUNT(recordings));
    test_admit_all(t);
    play_all(t, recordings, COUNT(recordings));
    for (int32_t left = t->ranks; left > 1; left--) {
        int32_t outcast = rig_below(&t->random, t->ranks);
        while (test_is_gone(t, outcast))
            outcast = (outcast + 1) % t->ranks;
        test_exclude(t, outcast);
        play_all(t, recordings, COUNT(recordings));
    }
    test_admit_all(t);
    play_all(t, recordings, COUNT(recordings));
    for (int32_t i = 0; i < COUNT(recordings); i++)
        recording_discard(t, &recordings[i]);
}

CASE(survival_of_a_replacement, .traits = CONCURRENT)
{
    OPEN(t, .buffer_bytes = 1 << 20);
    trip *p = TRIP(t);
    test_begin(t);
    trip_dispatch(p);
    ty_group_options options = t->options;
    options.joins = 1;
    OK(test_replace(t, 1, options));
    test_require_members(t);
    if (t->rank == 1) {
        void *memory = NULL;
        test_note(t, ty_buffer_create(t->group, 1 << 30, &t->buffer));
        EXPECT(t, TY_INVALID, ANY_RANK, "1073741824 joins");
        OK(ty_buffer_create(t->group, t->buffer_bytes, &t->buffer));
        OK(ty_buffer_acquire(t->buffer, t->streams[0], &memory));
        t->buffer_memory = memory;
        ty_plan_destroy(p->plan);
        OK(ty_plan_create(t->group, &p->plan));
        OK(ty_plan_restore(p->plan, &p->routing, &p->output));
    }
    test_begin(t);
    trip_combine(p);
    test_settle(t);
    EXPECT(t, TY_INVALID, ANY_RANK, "plan old");
    trip_check_failed_combine(p);
    run_every_mode(t);

    ty_buffer *another = NULL;
    OK(ty_buffer_create(t->group, 100, &another));
}

/* A newcomer that does not fit fails all, and the others can still go on without it. */
CASE(survival_refuses_a_misfit, .traits = CONCURRENT)
{
    OPEN(t);
    ty_group_options options = t->options;
    test_note(t, test_replace(t, 3, options));
    EXPECT(t, TY_MISMATCH, 3, "rank 3 joins");
    options.joins = 1;
    options.hidden = 512;
    t->gone = 1 << 3;
    t->has_failed = false;
    test_note(t, t->rank == 3 ? ty_group_create(&options, &t->group)
                              : ty_group_admit(t->group, rig_all_gather, t->self));
    EXPECT(t, TY_MISMATCH, 3, "rank 3 hidden 512 256");
    if (t->rank != 3) {
        OK(ty_group_recover(t->group, NULL));
        test_require_members(t);
    }
    test_settle(t);

    ty_group *stray = NULL;
    test_note(t, ty_group_create(&(ty_group_options){.size = sizeof options,
                                                     .ranks = 1,
                                                     .hidden = 1,
                                                     .num_experts = 1,
                                                     .top_k = 1,
                                                     .max_tokens = 1,
                                                     .joins = 1},
                                 &stray));
    EXPECT(t, TY_INVALID, ANY_RANK, "joins no rank");
}

/* Buffers are then made with no all-gather of the caller's. */
CASE(survival_makes_buffers, .traits = CONCURRENT)
{
    OPEN(t);
    test_exclude(t, 0);
    ty_buffer *buffer = NULL;
    if (t->rank != 0)
        OK(ty_buffer_create(t->group, 1 << 20, &buffer));
    test_admit_all(t);
    if (t->rank == 0) /* it was away, and is given one as a newcomer is */
        OK(ty_buffer_create(t->group, 1 << 20, &buffer));
    void *memory = NULL;
    OK(ty_buffer_acquire(buffer, t->streams[0], &memory));
    t->buffer = buffer;
    t->buffer_memory = memory;
    t->buffer_bytes = 1 << 20;
    RUN(t, .in_place = true);
}

CASE(survival_checks_its_arguments, .ranks = {2})
{
    OPEN(t);
    const int32_t stranger = 2;
    test_note(t, ty_group_recover(t->group,
                                  &TY_INIT(ty_recovery, .num_excluded = 1, .excluded = &stranger)));
    EXPECT(t, TY_INVALID, ANY_RANK, "excluded 2");
    test_note(t, ty_group_recover(t->group, &TY_INIT(ty_recovery, .num_excluded = 1)));
    EXPECT(t, TY_INVALID, ANY_RANK, "excluded NULL");
    test_note(t, ty_group_recover(t->group, &TY_INIT(ty_recovery, .timeout = -1)));
    EXPECT(t, TY_INVALID, ANY_RANK, "timeout -1");
    test_note(t, ty_group_admit(t->group, NULL, NULL));
    EXPECT(t, TY_INVALID, ANY_RANK, "all_gather NULL");
    RUN(t);
}

typedef struct flaky {
    rig_rank *self;
    int32_t left; /* all-gathers that work */
    bool holed;   /* the one that fails has gathered all but rank 2 */
} flaky;

static int flaky_gather(void *context, const void *mine, void *all, size_t bytes)
{
    flaky *f = context;
    int result = rig_all_gather(f->self, mine, all, bytes);
    if (f->left-- != 0)
        return result;
    if (f->holed)
        memset((char *)all + 2 * bytes, 0, bytes);
    return 1;
}

CASE(survival_of_an_admission_that_fails_at_any_stage, .ranks = {3}, .traits = CONCURRENT)
{
    OPEN(t, .buffer_bytes = 1 << 20);
    for (int32_t stage = 0;; stage++) {
        test_settle(t);
        ty_status status = ty_group_admit(t->group, flaky_gather, &(flaky){t->self, stage, false});
        if (status == TY_OK)
            break;
        REQUIRE_EQUAL(status, TY_SYSTEM);
        test_recover(t, NULL, -1);
        RUN(t, .in_place = true);
    }
}

CASE(survival_of_half_an_all_gather, .ranks = {4}, .traits = CONCURRENT)
{
    OPEN(t);
    test_settle(t);
    REQUIRE_EQUAL(ty_group_admit(t->group, flaky_gather, &(flaky){t->self, 0, true}), TY_SYSTEM);
    test_exclude(t, 2);
    RUN(t, .side = true);
}

CASE(survival_joins_a_recovery_from_making_a_buffer, .ranks = {3}, .traits = CONCURRENT)
{
    OPEN(t);
    RUN(t, .side = true);
    test_recover(t, NULL, -1);
    REQUIRE_EQUAL(test_info(t).calls_kept, 2);
    ty_buffer *buffer = NULL;
    if (t->rank != 1) {
        REQUIRE_EQUAL(ty_buffer_create(t->group, 4096, &buffer), TY_PEER);
        REQUIRE_EQUAL(ty_error_rank(), 1);
    }
    OK(ty_group_recover(t->group, NULL));
    test_require_members(t);
    RUN(t, .side = true);
}

/* The first agreement fails at once, as a rank has left. The timeout asked for must still hold. */
CASE(survival_waits_as_long_as_asked, .ranks = {4}, .traits = CONCURRENT | TIMED)
{
    OPEN(t);
    test_settle(t);
    double began = rig_seconds();
    if (t->rank == 3) {
        ty_group_destroy(t->group);
        t->group = NULL;
    }
    if (t->rank < 2) {
        OK(ty_group_recover(t->group, &TY_INIT(ty_recovery, .timeout = 1.5)));
        REQUIRE_EQUAL(test_info(t).num_excluded, 2);
        REQUIRE(rig_seconds() - began < test_run.timeout + 10);
    }
    rig_barrier(t->self);
}
