/* Rule 4: shapes are arguments, and counters survive wrapping. */
#include "harness/trip.h"

/* The main ways through the library, for whatever group is open. */
static void tour(test *t, scenario s)
{
    s.side = s.side_back = true;
    trip_run(t, s);
    s.cast = TY_CAST_FP8_PER_128;
    s.sum = TY_SUM_PER_RANK;
    s.alignment = 4;
    trip_run(t, s);
    s.cast = TY_CAST_FP8_PER_TOKEN;
    s.layout = TY_LAYOUT_RANK;
    s.alignment = 0;
    s.biases = 3;
    trip_run(t, s);
}

CASE(shapes_hidden)
{
    static const int32_t sizes[] = {1, 72, 2880};
    for (int32_t i = 0; i < COUNT(sizes); i++) {
        OPEN(t, .hidden = sizes[i]);
        tour(t, (scenario){0});
        test_close(t);
    }
}

/* Rows of every length up to a few vectors, at every alignment. */
CASE(shapes_row_tails, .ranks = {2})
{
    OPEN(t, .hidden = 160, .dtype = TY_FP32);
    for (int32_t hidden = 1; hidden <= 160; hidden += hidden < 20 ? 1 : test_size(3, 23))
        RUN(t, .tokens = 5, .hidden = hidden, .dtype = hidden % 3 ? TY_BF16 : TY_BYTES,
            .cast = hidden % 3 == 1, .result_hidden = hidden, .result_dtype = 1 + hidden / 2 % 3,
            .sum = hidden % 5 == 0, .biases = hidden % 4);
}

/* Longer than any stage in shared memory. */
CASE(shapes_long_rows, .ranks = {2})
{
    int32_t hidden = test_size(300000, 40000);
    OPEN(t, .hidden = hidden, .max_tokens = 4);
    tour(t, (scenario){.tokens = 3});
    RUN(t, .tokens = 2, .hidden = hidden - 1, .result_hidden = hidden - 3, .misaligned = true);
    RUN(t, .tokens = 2, .dtype = TY_BYTES, .num_scales = hidden / 16, .scale_bytes = 1);
}

CASE(shapes_top_k)
{
    OPEN(t, .top_k = 1);
    tour(t, (scenario){0});
    test_close(t);
    OPEN(t, .top_k = TY_MAX_TOP_K, .num_experts = 64);
    tour(t, (scenario){.top_k = 22});
    tour(t, (scenario){.choices = ROUGH});
    tour(t, (scenario){.num_experts = 2}); /* two ranks have none, and two have 16 slots a token */
}

CASE(shapes_60_experts, .ranks = {3, 6, 8})
{
    OPEN(t, .num_experts = 60, .top_k = 4);
    tour(t, (scenario){0});
    RUN(t, .num_experts = 16);
}

CASE(shapes_most_experts, .ranks = {1, 3})
{
    OPEN(t, .num_experts = TY_MAX_EXPERTS, .top_k = 8, .hidden = 16);
    tour(t, (scenario){.tokens = 32});
    RUN(t, .capacity = COUNTED);
}

CASE(shapes_element_alignment)
{
    OPEN(t, .dtype = TY_FP32, .buffer_bytes = 1 << 20);
    tour(t, (scenario){.misaligned = true, .dtype = TY_BF16, .result_dtype = TY_BF16});
    RUN(t, .misaligned = t->rank % 2, .id_type = TY_IDS_INT64, .in_place = true, .biases = 3);
    RUN(t, .misaligned = true, .dtype = TY_BYTES, .num_scales = 8, .scale_bytes = 1,
        .result_dtype = TY_FP16);
}

CASE(shapes_two_sms)
{
    OPEN(t, .num_experts = 288, .top_k = 8, .sms = 2);
    tour(t, (scenario){.tokens = 32});
    for (int32_t sms = 1; !t->turns && sms <= 2; sms++)
        RUN(t, .tokens = test_size(400, 80), .sms = sms, .cast = TY_CAST_FP8_PER_128);

    REQUIRE_EQUAL(test_info(t).sms, t->kind == TY_DEVICE_CUDA ? 2 : 0);
}

/* A call's rows may be longer than the group's. Fewer then fit, and the rest stream. */
CASE(shapes_wider_than_the_group, .traits = CONCURRENT)
{
    OPEN(t);
    RUN(t, .tokens = 32, .hidden = 1024, .dtype = TY_FP32, .result_hidden = 2048);
    RUN(t, .tokens = 3, .hidden = 16384, .result_hidden = 8192); /* room for one token */
}

/* One CUDA context has 32 queues, too few for this many ranks to wait for each other in. */
CASE(shapes_64_ranks, .ranks = {64})
{
    t->turns |= t->kind == TY_DEVICE_CUDA;
    OPEN(t, .num_experts = 128, .top_k = 8, .max_tokens = 1, .timeout = 30);
    RUN(t, .tokens = 1, .side = true, .side_back = true);
    RUN(t, .tokens = 1, .layout = TY_LAYOUT_RANK, .mask = true);
}

/* Where plan names, 32-bit halves, signal tags, signed differences and whole words wrap. */
CASE(shapes_round_numbers_wrap)
{
    static const int32_t widths[] = {64, 44, 32, 28, 63};
    for (int32_t i = 0; i < test_size(COUNT(widths), 2); i++) {
        OPEN(t, .hooks.rounds_before = (UINT64_MAX >> (64 - widths[i])) - 3,
             .buffer_bytes = 1 << 20);
        for (int32_t round = 0; round < 10; round += 2)
            RUN(t, .tokens = t->turns || i % 2 ? 16 : 70, .in_place = round % 4 == 0);
        test_close(t);
    }
}

/* The benchmark's shapes, which reach whatever is tuned for them. */
CASE(shapes_decode, .ranks = {8})
{
    int32_t tokens = test_size(128, 4);
    OPEN(t, .hidden = 7168, .top_k = 8, .num_experts = 256, .max_tokens = tokens);
    RUN(t, .tokens = tokens, .cast = TY_CAST_FP8_PER_128, .dispatch_mode = SPLIT,
        .combine_mode = SPLIT, .scales_out = COLUMN_MAJOR, .side = true);
    RUN(t, .tokens = 1, .cast = TY_CAST_FP8_PER_128, .scale_format = TY_SCALES_UE8M0);
}

CASE(shapes_prefill, .ranks = {1, 8}, .traits = CONCURRENT)
{
    int32_t tokens = test_size(1100, 300), hidden = test_size(1024, 64);
    OPEN(t, .hidden = hidden, .top_k = 6, .num_experts = 64, .max_tokens = tokens - 40,
         .buffer_bytes = (uint64_t)tokens * 8 * (uint64_t)hidden * 2);
    RUN(t, .tokens = tokens, .cast = TY_CAST_FP8_PER_128, .alignment = 128, .capacity = COUNTED);
    RUN(t, .tokens = tokens - 40, .layout = TY_LAYOUT_RANK, .side = true, .side_back = true);
    RUN(t, .tokens = tokens, .layout = TY_LAYOUT_RANK, .in_place = true, .echo = true);
}

/* More tokens than 16 bits count, for each rank and for one expert. */
CASE(shapes_many_tokens, .ranks = {2}, .traits = CONCURRENT)
{
    OPEN(t, .hidden = 8, .max_tokens = 2048);
    RUN(t, .tokens = test_size(70000, 5000), .choices = SKEWED, .num_experts = 4, .side = true);
}

/* A GPU's streams write these by way of tiles of 32 rows. */
CASE(shapes_column_major_streams, .ranks = {1, 3}, .traits = CONCURRENT)
{
    OPEN(t, .hidden = 1024);
    RUN(t, .tokens = 150, .cast = TY_CAST_FP8_PER_128, .scales_out = COLUMN_MAJOR, .alignment = 24,
        .choices = ROUGH, .spare_rows = 70);
    RUN(t, .tokens = 150, .cast = TY_CAST_FP8_PER_128, .scales_out = COLUMN_MAJOR,
        .layout = TY_LAYOUT_RANK, .capacity = COUNTED);
    const int32_t counts[] = {2, 7, 33, 64, 200};
    for (int32_t i = 0; i < COUNT(counts); i++)
        RUN(t, .batches = (int32_t[]){90, 5, 0}, .dtype = TY_BYTES, .hidden = 256,
            .result_dtype = TY_BF16, .num_scales = counts[i], .scales_out = COLUMN_MAJOR);
}
