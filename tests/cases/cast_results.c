/* Combines whose rows go home in MXFP8. */
#include "harness/trip.h"

static void run_sums(test *t, scenario s)
{
    s.result_cast = TY_CAST_MXFP8;
    s.hidden = 16;
    s.biases = 3;
    trip_run(t, s);
    s.biases = 0;
    s.side_back = true;
    s.sum = TY_SUM_PER_RANK;
    trip_run(t, s);
    s.layout = TY_LAYOUT_RANK;
    trip_run(t, s);
}

CASE(cast_results_of_strange_rows, .ranks = {1, 4})
{
    OPEN(t, .hidden = 1184, .top_k = 11);
    run_sums(t, (scenario){.tokens = 12, .choices = ROUGH, .exotic = true});
    run_sums(t, (scenario){.tokens = 1, .combine_mode = SPLIT});
}

CASE(cast_results_in_chunks, .traits = CONCURRENT)
{
    OPEN(t, .hidden = 2336, .top_k = 3, .max_tokens = 16);
    run_sums(t, (scenario){.tokens = 50});
}

/* Such a row takes as many lines cast as not, which must not pass for being ready to send. */
CASE(cast_results_as_long_as_their_rows)
{
    OPEN(t);
    for (int32_t hidden = 64; hidden <= 128; hidden += 64)
        RUN(t, .result_cast = TY_CAST_MXFP8, .layout = TY_LAYOUT_RANK, .result_hidden = hidden,
            .tokens = 100);
}

CASE(cast_results_that_cannot_be_read_in_place)
{
    OPEN(t, .buffer_bytes = 1 << 20);
    RUN(t, .result_cast = TY_CAST_MXFP8, .in_place = true, .result_hidden = 32);
    RUN(t, .result_cast = TY_CAST_MXFP8, .drops = true, .room = 20, .side_back = true);
}

CASE(cast_results_need_agreement, .traits = CONCURRENT)
{
    OPEN(t);
    trip *p = TRIP(t, .result_cast = t->rank == 1 ? TY_CAST_MXFP8 : TY_CAST_NONE);
    test_begin(t);
    trip_call(p);
    test_settle(t);
    EXPECT(t, TY_MISMATCH, 1, "cast mxfp8 none");
    trip_check_failed_combine(p);
    RUN(t);
}
