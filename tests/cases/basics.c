/* Each feature by itself, so that a failure names it. random.c mixes them. */
#include "harness/trip.h"

CASE(basics_whole, .ranks = {1, 2, 4})
{
    OPEN(t);
    RUN(t, .side = true, .side_back = true);
    RUN(t, .unweighted = true, .id_type = TY_IDS_INT64);
    RUN(t, .echo = true, .biases = 3);
    RUN(t, .sum = TY_SUM_PER_RANK, .side_back = true);
    RUN(t, .layout = TY_LAYOUT_RANK, .side = true, .side_back = true);
    RUN(t, .layout = TY_LAYOUT_RANK, .mask = true, .biases = 2);
}

CASE(basics_halves)
{
    OPEN(t);
    for (int32_t mode = SPLIT; mode <= LENT; mode++) {
        RUN(t, .dispatch_mode = mode, .combine_mode = mode, .side = true, .side_back = true);
        RUN(t, .dispatch_mode = mode, .combine_mode = mode, .sum = TY_SUM_PER_RANK);
        RUN(t, .dispatch_mode = mode, .combine_mode = mode, .layout = TY_LAYOUT_RANK);
        RUN(t, .dispatch_mode = mode, .capacity = COUNTED, .alignment = 4);
    }
    RUN(t, .dispatch_mode = t->rank % 3, .combine_mode = (t->rank + 1) % 3);
}

/* Batches that fit the window, and batches that go round its ring many times. */
CASE(basics_streams, .ranks = {1, 4}, .traits = CONCURRENT)
{
    OPEN(t, .hooks.chunking = {.batch_tokens = 4, .chunk_tokens = {3, 5}});
    for (int32_t tokens = 31; tokens < 200; tokens *= 5) {
        RUN(t, .tokens = tokens, .side = true, .side_back = true);
        RUN(t, .tokens = tokens, .cast = TY_CAST_FP8_PER_128, .sum = TY_SUM_PER_RANK);
        RUN(t, .tokens = tokens, .layout = TY_LAYOUT_RANK, .side = true, .side_back = true);
        RUN(t, .tokens = tokens, .capacity = COUNTED, .combine_mode = LENT);
    }
    RUN(t, .tokens = 31, .dispatch_mode = t->rank % 3, .combine_mode = (t->rank + 1) % 3);
}

CASE(basics_in_place, .ranks = {1, 4})
{
    OPEN(t, .buffer_bytes = 1 << 20);
    RUN(t, .in_place = true, .side_back = true);
    RUN(t, .in_place = true, .echo = true, .alignment = 8, .biases = 1);
    RUN(t, .in_place = true, .layout = TY_LAYOUT_RANK, .combine_mode = SPLIT);
    RUN(t, .in_place = true, .sum = TY_SUM_PER_RANK);
    RUN(t, .in_place = true, .expert_stride = FITTED, .misaligned = true);
    if (t->turns)
        return;
    /* With nothing to push, any number fit a split call. Rows for other islands are pushed. */
    RUN(t, .in_place = true, .tokens = 150, .combine_mode = t->islands == 1 ? SPLIT : LENT);
    RUN(t, .in_place = true, .tokens = 150, .side_back = true);
}

CASE(basics_scales)
{
    OPEN(t, .hidden = 640);
    for (int32_t order = ROW_MAJOR; order <= WITH_GAPS; order++) {
        RUN(t, .dtype = TY_BYTES, .num_scales = 5, .scales_in = order, .scales_out = order);
        RUN(t, .dtype = TY_BYTES, .hidden = 320, .num_scales = 21, .scale_bytes = 1,
            .scales_in = (order + 1) % 3, .scales_out = order, .alignment = 4);
        RUN(t, .cast = TY_CAST_FP8_PER_128, .scale_format = order, .scales_out = order,
            .expert_stride = 64, .alignment = 8);
    }
}

CASE(basics_placement)
{
    /* Rank 2 has no expert, and rank 0 has most. */
    static const int32_t placement[] = {3, 0, 0, 1, 0, 3, 0, 0, 1, 0};
    OPEN(t, .num_experts = COUNT(placement), .placement = placement, .top_k = 3);
    RUN(t, .side = true, .side_back = true);
    RUN(t, .sum = TY_SUM_PER_RANK, .expert_stride = FITTED);
    RUN(t, .layout = TY_LAYOUT_RANK, .side = true);

    ty_group_info info = test_info(t);
    int32_t local = 0;
    for (int32_t e = 0; e < COUNT(placement); e++)
        if (placement[e] == t->rank)
            REQUIRE_EQUAL(info.local_experts[local++], e);
    REQUIRE_EQUAL(info.num_local_experts, local);
}

/* A training step: every layer forwards, then every layer backwards through the plan it left. */
CASE(basics_replays)
{
    OPEN(t, .top_k = 4);
    enum { LAYERS = 12 };
    trip *forward[LAYERS];
    for (int32_t i = 0; i < LAYERS; i++) {
        forward[i] = TRIP(t, .tokens = 32 - 2 * i, .layout = i % 2, .alignment = i % 2 ? 0 : i,
                          .choices = ROUGH, .side = true);
        trip_make(forward[i]);
    }
    for (int32_t i = LAYERS - 1; i >= 0; i--)
        RUN(t, .replays = forward[i], .cast = i % 3, .dispatch_mode = i % 3, .side = i > 5,
            .side_back = true);
    RUN(t, .replays = forward[0], .hidden = 7, .dtype = TY_FP32, .capacity = COUNTED);
}

/* A new routing replaces what a plan held. */
CASE(basics_plan_reuse)
{
    OPEN(t);
    trip *p = TRIP(t, .capacity = WORST_CASE);
    for (int32_t i = 0; i < 3; i++) {
        trip_make(p);
        trip_reseed(p);
    }
}

/* With the whole GPU to itself, a rank's kernels have many more blocks. */
CASE(basics_taking_turns)
{
    t->turns = true;
    int32_t tokens = test_size(128, 40);
    OPEN(t, .hidden = test_size(2048, 256), .top_k = 6, .num_experts = 64, .max_tokens = tokens,
         .buffer_bytes = 8 << 20);
    RUN(t, .tokens = tokens, .cast = TY_CAST_FP8_PER_128, .side = true, .side_back = true);
    RUN(t, .tokens = tokens, .layout = TY_LAYOUT_RANK, .in_place = true);
    RUN(t, .tokens = 1, .sum = TY_SUM_PER_RANK);
}

/* Rule 1. Every trip checks the counters; here the numbers are plain to see. */
CASE(basics_link_rows)
{
    OPEN(t, .top_k = 4);
    RUN(t, .choices = FIRST, .sum = TY_SUM_PER_RANK); /* all four choices are rank 0's */
    ty_group_stats stats = {.size = sizeof stats};
    OK(ty_group_get_stats(t->group, &stats));
    REQUIRE_EQUAL(stats.dispatch_link_rows, t->rank == 0 ? 3 * 16 : 0);
    REQUIRE_EQUAL(stats.combine_link_rows, t->rank == 0 ? 3 * 16 : 0);
}
