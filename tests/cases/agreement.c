/* Rule 8: when one rank differs, every rank names it and the field, and nobody hangs. */
#include "harness/trip.h"

#define ODD 3

CASE(disagree_at_creation)
{
    static const int32_t placement[16] = {0, 1, 2, 3};
    static const struct {
        test_group group;
        const char *words;
    } odd[] = {
        {{.max_tokens = 64}, "max_tokens 64 32"},
        {{.hidden = 512}, "hidden 512 256"},
        {{.top_k = 4}, "top_k 4 2"},
        {{.dtype = TY_FP16}, "dtype fp16 bf16"},
        {{.num_experts = 20}, "num_experts 20 16"},
        {{.lanes = 1}, "lanes 1 2"},
        {{.placement = placement}, "placement"},
    };
    for (int32_t i = 0; i < COUNT(odd); i++) {
        ty_group_options options = test_options(t, t->rank == ODD ? odd[i].group : (test_group){0});
        test_create(t, &options, (ty_hooks){0});
        EXPECT(t, TY_MISMATCH, ODD, "rank %d %s", ODD, odd[i].words);
        REQUIRE(!t->group);
    }
    /* Ranks that join compare only the placement's hash. */
    ty_group_options options =
        test_options(t, (test_group){.placement = t->rank == ODD ? placement : NULL});
    options.joins = 1;
    test_create(t, &options, (ty_hooks){0});
    EXPECT(t, TY_MISMATCH, ODD, "rank %d another placement", ODD);
    OPEN(t);
    RUN(t);
}

/* Calls have been made. Nothing was delivered, and the next round works. */
static void expect_mismatch(trip *p, bool combine, int32_t rank, const char *words)
{
    test_settle(p->t);
    EXPECT(p->t, TY_MISMATCH, rank, "rank %d %s", rank, words);
    (combine ? trip_check_failed_combine : trip_check_failed_dispatch)(p);
    RUN(p->t);
}

CASE(disagree_in_a_call)
{
    static const struct {
        bool combine;
        const char *words;
        scenario odd, rest;
    } calls[] = {
        {false, "hidden 128 256", {.hidden = 128}, {0}},
        {false, "top_k 1 2", {.top_k = 1}, {0}},
        {false, "dtype fp16 bf16", {.dtype = TY_FP16}, {0}},
        {false, "num_experts 8 16", {.num_experts = 8}, {0}},
        {false, "layout", {.layout = TY_LAYOUT_RANK}, {0}},
        {false, "cast", {.cast = TY_CAST_FP8_PER_128}, {0}},
        {false, "scale_format", {.cast = 1, .scale_format = TY_SCALES_POWER_OF_TWO}, {.cast = 1}},
        {false, "num_scales 3 2", {.num_scales = 3}, {.num_scales = 2}},
        {false, "scale_bytes 1 4", {.num_scales = 4, .scale_bytes = 1}, {.num_scales = 4}},
        {true, "hidden 64 256", {.result_hidden = 64}, {0}},
        {true, "dtype fp16 bf16", {.result_dtype = TY_FP16}, {0}},
        {true, "sum", {.sum = TY_SUM_PER_RANK}, {0}},
        {true, "buffer", {.in_place = true}, {0}},
    };
    OPEN(t, .buffer_bytes = 1 << 20);
    for (int32_t i = 0; i < COUNT(calls); i++) {
        int32_t odd = i % 2 ? 0 : ODD; /* the majority decides, not rank 0 */
        scenario s = t->rank == odd ? calls[i].odd : calls[i].rest;
        s.tokens = i % 3 == 2 && !t->turns ? 100 : 16;
        trip *p = trip_create(t, s);
        test_begin(t);
        (calls[i].combine ? trip_call : trip_dispatch)(p);
        expect_mismatch(p, calls[i].combine, odd, calls[i].words);
        trip_destroy(p);
    }
}

CASE(disagree_about_the_kind)
{
    OPEN(t);
    trip *done = TRIP(t), *fresh = TRIP(t);
    trip_make(done);
    test_begin(t);
    if (t->rank == ODD)
        trip_combine(done);
    else
        trip_dispatch(fresh);
    expect_mismatch(t->rank == ODD ? done : fresh, t->rank == ODD, ODD, "combine dispatch");
}

CASE(disagree_about_the_plan)
{
    OPEN(t);
    trip *plans[] = {TRIP(t), TRIP(t)};
    trip_make(plans[0]);
    trip_make(plans[1]);

    trip *replay = TRIP(t, .replays = plans[t->rank == ODD]);
    test_begin(t);
    trip_dispatch(replay);
    expect_mismatch(replay, false, ODD, "plan");

    test_begin(t);
    trip_combine(plans[t->rank == ODD]);
    expect_mismatch(plans[t->rank == ODD], true, ODD, "plan");

    trip *mixed = TRIP(t, .replays = t->rank == ODD ? plans[0] : NULL);
    test_begin(t);
    trip_dispatch(mixed);
    expect_mismatch(mixed, false, ODD, "plan");

    /* Neither plan is damaged. */
    RUN(t, .replays = plans[0]);
    RUN(t, .replays = plans[1]);
}
