/* Dispatches that drop what does not fit, and the calls that follow their plans. */
#include "harness/recording.h"

/* Every kind of combine, or in a quick run one, on a plan that has dropped something on rank 0. */
static void run_dropping(test *t, scenario s)
{
    s.drops = s.side = true;
    for (int32_t turn = rig_below(&t->random, 3), left = test_size(3, 1); left; left--) {
        int32_t i = (turn + left) % 3;
        s.sum = i == 1 ? TY_SUM_PER_RANK : TY_SUM_EXACT;
        s.side_back = i > 0;
        s.combine_mode = i == 2 && s.tokens <= 32 ? SPLIT : WHOLE;
        trip *p = trip_create(t, s);
        REQUIRE(t->rank != 0 || p->expected.dropped > 0);
        trip_make(p);
        trip_destroy(p);
    }
}

CASE(dropping_beyond_the_capacity, .ranks = {1, 4})
{
    OPEN(t, .top_k = 4);
    run_dropping(t, (scenario){.tokens = 24, .room = 30, .choices = ROUGH});
    run_dropping(t, (scenario){.tokens = 24, .room = 45, .alignment = 8, .dispatch_mode = SPLIT});
    run_dropping(t, (scenario){.tokens = 24, .room = 40, .alignment = 3, .misaligned = true});
    run_dropping(t, (scenario){.tokens = 9, .room = 0});
    run_dropping(t,
                 (scenario){.tokens = 9, .room = 9, .alignment = 8, .cast = TY_CAST_FP8_PER_128});
    RUN(t, .drops = true, .room = 512, .alignment = 4); /* all fit */
}

CASE(dropping_beyond_an_expert_stride, .ranks = {1, 4})
{
    OPEN(t, .top_k = 4);
    run_dropping(t, (scenario){.tokens = 32, .expert_stride = 5, .choices = SKEWED});
    run_dropping(t, (scenario){.tokens = 32,
                               .expert_stride = 6,
                               .alignment = 4,
                               .capacity = COUNTED,
                               .choices = FIRST,
                               .cast = TY_CAST_MXFP8,
                               .scales_out = BLOCKED});
}

CASE(dropping_in_chunks, .traits = CONCURRENT)
{
    OPEN(t, .top_k = 4, .num_experts = 160);
    run_dropping(t, (scenario){.tokens = 150, .room = 384, .alignment = 4});
    run_dropping(t, (scenario){.tokens = 150,
                               .room = 200,
                               .choices = SKEWED,
                               .cast = TY_CAST_NVFP4,
                               .scales_out = BLOCKED});
    run_dropping(t,
                 (scenario){.tokens = 30, .room = 70, .alignment = 2}); /* over a warp of experts */
}

/* A home would look for a dropped row beyond the expert's last. */
CASE(dropping_with_a_buffer)
{
    OPEN(t, .buffer_bytes = 1 << 20);
    run_dropping(t, (scenario){.room = 11, .in_place = true});
}

CASE(dropping_again_in_a_replay)
{
    OPEN(t);
    trip *first = TRIP(t, .drops = true, .room = 20, .alignment = 4);
    trip_make(first);
    RUN(t, .replays = first, .side = true, .side_back = true);

    trip *other = TRIP(t, .replays = first);
    other->output.capacity = 16;
    test_begin(t);
    trip_dispatch(other);
    test_settle(t);
    EXPECT(t, TY_INVALID, t->rank, "capacity 16 20");
    RUN(t, .replays = first, .sum = TY_SUM_PER_RANK);
}

CASE(dropping_in_a_graph, .traits = CONCURRENT)
{
    OPEN(t);
    recording r = recording_make(t, TRIP(t, .drops = true, .room = 32, .side_back = true), NULL);
    for (int32_t i = 0; i < test_rounds(20, 4); i++) {
        test_begin(t);
        recording_play(t, &r);
        test_settle(t);
        recording_check(&r);
    }
    recording_discard(t, &r);
}

CASE(dropping_from_too_many_tokens, .ranks = {2}, .traits = CONCURRENT)
{
    static const int32_t batches[] = {1, 100};
    OPEN(t);
    trip *p = TRIP(t, .drops = true, .room = 8, .batches = batches, .choices = FIRST);
    test_begin(t);
    trip_dispatch(p);
    test_settle(t);
    if (t->rank == 0) {
        EXPECT(t, TY_OVERFLOW, 0, "101 64 max_tokens");
        trip_check_failed_dispatch(p);
    }
    RUN(t);
}
