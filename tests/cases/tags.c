/* Ranks cannot be out of step unnoticed. */
#include "ep/layer.h"
#include "group/resume.h"
#include "harness/members.h"
#include "harness/trip.h"

CASE(tags_name_the_rank_in_another_layer)
{
    OPEN(t);
    for (int32_t tokens = 16; tokens <= 300; tokens += 284) { /* a batch, and chunks */
        trip *p = TRIP(t, .tokens = tokens);
        p->routing.tag = t->rank == 1 ? 4000000000U : 7;
        test_begin(t);
        trip_dispatch(p);
        test_settle(t);
        EXPECT(t, TY_MISMATCH, 1, "rank 1 tag 4000000000 7");
        trip_check_failed_dispatch(p);

        p->routing.tag = 7;
        trip_reload(p);
        trip_make(p);
    }
}

CASE(tags_are_absent_from_a_shorter_routing, .ranks = {2})
{
    OPEN(t);
    trip *p = TRIP(t);
    p->routing.size = offsetof(ty_routing, tag);
    p->routing.tag = (uint32_t)t->rank;
    trip_make(p);
}

/* Rank 1 makes two passes where the others make one. From its next layer on, the headers agree
 * again, with that rank a layer behind. A GPU's host has queued those before it hears of a fault.
 */
CASE(tags_stop_layers_that_differ_in_their_passes, .traits = CONCURRENT)
{
    OPEN(t);
    trip *passes[] = {TRIP(t), TRIP(t), TRIP(t)};
    trip *counted = TRIP(t, .dispatch_mode = LENT);
    test_begin(t);
    for (int32_t pass = 0; pass < COUNT(passes); pass++) {
        if (t->rank != 1 || pass != 1)
            ty_layer_begin(t->group, t->rank == 1 && pass == 0 ? 64 : 32, false);
        trip_call(passes[pass]);
    }
    ty_layer_end(t->group);
    trip_dispatch_send(counted);
    if (counted->call)
        test_note(t,
                  ty_dispatch_counts(counted->call, &TY_INIT(ty_counts, .rows = 0), t->streams[0]));
    t->error.count = 1; /* the group repeats it */
    EXPECT(t, TY_MISMATCH, 1, "most_tokens 64 32 failed");
    test_settle(t);
    if (t->kind == TY_DEVICE_CUDA) /* a CPU refuses the call */
        trip_check_failed_combine(passes[2]);
    test_recover(t, NULL, -1);
    RUN(t);
}

static void expect_rank_0_ahead(test *t)
{
    trip *p = TRIP(t);
    test_begin(t);
    trip_dispatch(p);
    test_settle(t);
    EXPECT(t, TY_MISMATCH, 0, "rank 0 ahead calls_ahead");
    trip_check_failed_dispatch(p);
}

CASE(tags_or_asking_let_a_rank_that_was_ahead_go_on, .traits = CONCURRENT)
{
    t->network.route = TY_ROUTE_DIRECT; /* a relay forwards results only in its receive half */
    OPEN(t);
    trip *p = TRIP(t, .combine_mode = SPLIT);
    test_begin(t);
    trip_dispatch(p);
    trip_combine_send(p);
    if (t->rank == 0)
        trip_combine_receive(p);
    test_settle(t);
    EXPECT_NO_ERROR(t);
    ty_resume_add_steps(t->group, 5 + t->rank);

    for (int recovery = 0; recovery < 2; recovery++) {
        REQUIRE_EQUAL(ty_group_recover(t->group, NULL), TY_OK);
        REQUIRE_EQUAL(ty_resume_add_steps(t->group, 0), 5);
        REQUIRE_EQUAL(ty_resume_is_ahead(t->group), t->rank == 0);
        expect_rank_0_ahead(t);
    }
    p->s.combine_mode = WHOLE;
    test_begin(t);
    trip_combine(p); /* only the device checks this, as it would in a graph */
    test_settle(t);
    EXPECT(t, TY_MISMATCH, 0, "rank 0 ahead");

    trip *tagged = TRIP(t);
    tagged->routing.tag = 1;
    test_begin(t);
    trip_call(tagged);
    test_settle(t);
    trip_check(tagged);
    expect_rank_0_ahead(t);

    (void)test_info(t);
    RUN(t);
}

CASE(tags_are_not_needed_by_a_rank_that_is_a_dispatch_ahead, .traits = CONCURRENT)
{
    OPEN(t);
    RUN(t);
    trip *p = TRIP(t, .dispatch_mode = SPLIT);
    test_begin(t);
    trip_dispatch_send(p);
    if (t->rank == 0)
        trip_dispatch_receive(p);
    test_settle(t);
    REQUIRE_EQUAL(ty_group_recover(t->group, NULL), TY_OK);
    REQUIRE(!ty_resume_is_ahead(t->group));
    REQUIRE_EQUAL(test_info(t).calls_ahead, t->rank == 0);
    RUN(t);
}
