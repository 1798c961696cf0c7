/* What the library does for the deep_ep package alone. random.c also adds side values up. */
#include "compat/drop_in.h"
#include "harness/trip.h"

CASE(drop_in_adds_side, .ranks = {1, 4})
{
    OPEN(t, .top_k = 5, .hooks.chunking = {.batch_tokens = 20, .chunk_tokens = {3, 5}});
    scenario s = {.layout = TY_LAYOUT_RANK, .choices = ROUGH, .side_back = true, .adds_side = true};
    for (s.combine_mode = WHOLE; s.combine_mode <= LENT; s.combine_mode++)
        trip_run(t, s);
    s.combine_mode = WHOLE;
    s.tokens = t->turns ? 20 : 100;
    trip_run(t, s);
    s.result_hidden = 7;
    trip_run(t, s);
}

CASE(drop_in_disagrees_about_side, .ranks = {3})
{
    OPEN(t);
    trip *p = TRIP(t, .layout = TY_LAYOUT_RANK, .side_back = true, .adds_side = t->rank == 1);
    test_begin(t);
    trip_call(p);
    test_settle(t);
    EXPECT(t, TY_MISMATCH, 1, "sum per_rank");
    trip_check_failed_combine(p);
}

/* Ranks 0 and 1 have three experts each, and the others two. */
enum { EXPERTS = 12, RANKS = 5, ISLANDS = 2, COUNTERS = EXPERTS + RANKS + ISLANDS, TOP_K = 7 };
static const int32_t rank_of[EXPERTS] = {0, 0, 0, 1, 1, 1, 2, 2, 3, 3, 4, 4};

static void check_histogram(const ty_routing_histogram *histogram, const int64_t *ids,
                            const int32_t *counts, const uint8_t *in_rank)
{
    int32_t want[COUNTERS] = {0};
    for (int32_t token = 0; token < histogram->tokens; token++) {
        bool reached[RANKS + ISLANDS] = {false};
        for (int32_t slot = 0; slot < TOP_K; slot++, ids++) {
            if (*ids < 0 || *ids >= EXPERTS)
                continue;
            want[*ids]++;
            reached[rank_of[*ids]] = reached[RANKS + histogram->island_of[rank_of[*ids]]] = true;
        }
        for (int32_t i = 0; i < RANKS + ISLANDS; i++)
            want[EXPERTS + i] += reached[i];
        for (int32_t rank = 0; rank < RANKS; rank++)
            REQUIRE_EQUAL(*in_rank++, reached[rank]);
    }
    for (int32_t i = 0; i < COUNTERS; i++)
        REQUIRE_EQUAL(counts[i], want[i]);
}

static void count_and_check(test *t, int32_t tokens)
{
    size_t choices = (size_t)tokens * TOP_K;
    test_array arrays[] = {test_array_create(t, choices * sizeof(int64_t), 0, 0xA5, true),
                           test_array_create(t, COUNTERS * sizeof(int32_t), 4, 0xA5, false),
                           test_array_create(t, (size_t)tokens * RANKS, 1, 0xA5, false)};
    for (int32_t i = 0; i < COUNT(arrays); i++)
        test_array_poison(&arrays[i]);
    int64_t *ids = arrays[0].host;
    for (size_t i = 0; i < choices; i++) /* some are out of range, in either half */
        ids[i] = rig_below(&t->random, EXPERTS + 4) - 2 + (i % 11 ? 0 : 1LL << 32);
    for (int32_t i = 0; i < COUNT(arrays); i++)
        test_array_upload(t, &arrays[i]);

    ty_routing_histogram histogram = {tokens,       TOP_K,          TY_IDS_INT64, EXPERTS,
                                      RANKS,        ISLANDS,        arrays[0].at, arrays[1].at,
                                      arrays[2].at, {0, 1, 0, 1, 1}};
    OK(ty_count_routing(t->kind, 0, &histogram, t->streams[0]));
    for (int32_t i = 1; i < COUNT(arrays); i++) {
        test_array_download(t, &arrays[i]);
        REQUIRE(test_array_guards_hold(&arrays[i]));
    }
    check_histogram(&histogram, ids, arrays[1].host, arrays[2].host);
    for (int32_t i = COUNT(arrays) - 1; i >= 0; i--)
        test_array_destroy(t, &arrays[i]);
}

CASE(drop_in_histogram, .ranks = {1})
{
    static const int32_t batches[] = {0, 1, 130, 5001};
    for (int32_t i = 0; i < COUNT(batches); i++)
        count_and_check(t, batches[i]);
}
