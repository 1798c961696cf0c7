/* Rule 5: calls are captured once and replayed. */
#include "harness/recording.h"

static void replay(test *t, recording r, int32_t times)
{
    for (int32_t i = 0; i < times; i++) {
        test_begin(t);
        recording_play(t, &r);
        test_settle(t);
        recording_check(&r);
    }
    recording_discard(t, &r);
}

/* The group's very first call is captured, which it would not survive if it allocated or waited. */
CASE(graphs_replay, .ranks = {1, 4}, .traits = CONCURRENT)
{
    OPEN(t);
    trip *p = TRIP(t, .capacity = WORST_CASE, .choices = ROUGH, .alignment = 8, .side = true,
                   .cast = TY_CAST_FP8_PER_128);
    replay(t, recording_make(t, p, NULL), test_rounds(101, 6));
}

CASE(graphs_of_every_mode, .ranks = {1, 4}, .traits = CONCURRENT)
{
    int32_t times = test_rounds(6, 3);
    OPEN(t, .buffer_bytes = 1 << 20);
    replay(t,
           recording_make(t, TRIP(t, .capacity = WORST_CASE, .in_place = true, .echo = true), NULL),
           times);
    replay(t, recording_make(t, TRIP(t, .tokens = 100, .spare_rows = 800), NULL), times);
    replay(
        t,
        recording_make(
            t, TRIP(t, .expert_stride = 64, .dispatch_mode = SPLIT, .combine_mode = SPLIT), NULL),
        times);

    trip *first = TRIP(t, .capacity = WORST_CASE, .dispatch_mode = LENT, .echo = true);
    trip *second = TRIP(t, .capacity = WORST_CASE, .dispatch_mode = SPLIT, .stream = 1);
    replay(t, recording_make(t, first, second), times);
}

/* A decode step and a stream, each first eagerly and then from a graph. */
CASE(graphs_across_islands, .ranks = {8}, .traits = CONCURRENT | NETWORK)
{
    t->network.islands = 2;
    t->network.scatter = false;
    for (t->network.route = TY_ROUTE_DIRECT; t->network.route <= TY_ROUTE_RELAYED;
         t->network.route++) {
        OPEN(t, .hidden = 1024, .top_k = 8, .num_experts = 64);
        trip *trips[] = {TRIP(t, .capacity = WORST_CASE, .cast = TY_CAST_FP8_PER_128,
                              .dispatch_mode = SPLIT, .combine_mode = SPLIT),
                         TRIP(t, .tokens = 100, .spare_rows = 1600, .sum = TY_SUM_PER_RANK)};
        for (int32_t i = 0; i < COUNT(trips); i++) {
            replay(t, (recording){.trips = {trips[i]}}, 2);
            replay(t, recording_make(t, trips[i], NULL), test_rounds(10, 3));
        }
        test_close(t);
    }
}

CASE(graphs_among_eager_calls, .ranks = {1, 4}, .traits = CONCURRENT)
{
    static const int32_t tokens[] = {1, 8, 32};
    recording graphs[COUNT(tokens)];
    OPEN(t);
    for (int32_t g = 0; g < COUNT(graphs); g++)
        graphs[g] = recording_make(t, TRIP(t, .tokens = tokens[g], .capacity = WORST_CASE), NULL);
    trip *eager = TRIP(t, .tokens = test_size(600, 100), .layout = TY_LAYOUT_RANK);

    for (int32_t round = 0; round < test_rounds(24, 4); round++) {
        int32_t first = rig_below(&t->random, 3), step = 1 + rig_below(&t->random, 2);
        int32_t dispatch_at = rig_below(&t->random, 3);
        test_begin(t);
        for (int32_t i = 0; i < COUNT(graphs); i++) {
            if (i == dispatch_at)
                trip_dispatch(eager);
            recording_play(t, &graphs[(first + i * step) % 3]);
        }
        trip_combine(eager);
        test_settle(t);
        for (int32_t g = 0; g < COUNT(graphs); g++)
            recording_check(&graphs[g]);
        trip_check_repeat(eager);
    }
    for (int32_t g = 0; g < COUNT(graphs); g++)
        recording_discard(t, &graphs[g]);
}

/* The host took no part in the bad replay, and hears of both its calls afterwards. */
CASE(graphs_survive_a_bad_id, .ranks = {1, 4}, .traits = CONCURRENT | CUDA_ONLY)
{
    OPEN(t);
    trip *p = TRIP(t, .capacity = WORST_CASE);
    recording r = recording_make(t, p, NULL);
    ((int32_t *)p->arrays[IN_IDS].host)[6] = t->rank == 0 ? 77 : 0;
    test_array_upload(t, &p->arrays[IN_IDS]);
    test_begin(t);
    recording_play(t, &r);
    test_note(t, ty_group_synchronize(t->group, t->streams[0]));
    EXPECT(t, TY_INVALID, 0, "token 3 slot 0 77");
    test_settle(t);
    EXPECT(t, TY_INVALID, ANY_RANK, "plan");
    trip_check_failed_dispatch(p);
    trip_check_failed_combine(p);
    trip_reseed(p);
    replay(t, r, 2);
}

/* Each refusal leaves the capture intact. */
CASE(graphs_refuse_what_cannot_be_captured, .ranks = {1, 4}, .traits = CONCURRENT | CUDA_ONLY)
{
    OPEN(t);
    trip *p = TRIP(t, .capacity = WORST_CASE);
    ty_group *group = NULL;
    test_begin(t);
    t->device->capture_begin(t->streams[0]);
    test_note(t, ty_group_create(&t->options, &group));
    EXPECT(t, TY_INVALID, ANY_RANK, "group capture");
    trip_dispatch_send(p);
    test_note(t,
              ty_dispatch_counts(p->call, &(ty_counts){.size = sizeof(ty_counts)}, t->streams[0]));
    EXPECT(t, TY_INVALID, ANY_RANK, "counts capture");
    trip_dispatch_receive(p);
    trip_combine(p);
    replay(t, (recording){.trips = {p}, .graph = t->device->capture_end(t->streams[0])}, 2);
}
