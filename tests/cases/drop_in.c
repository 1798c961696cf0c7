/* What the library does for the deep_ep package alone. random.c also adds side values up. */
#include <string.h>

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

enum { MAP_TOKENS = 37, MAP_EXPERTS = 70, MAP_TOP_K = 6, MAP_CELLS = MAP_TOKENS * MAP_EXPERTS };
enum { GIVEN, MAP, PROBS, IDS, WEIGHTS, MAP_ARRAYS };

static void convert(test *t, test_array *arrays, bool packs, bool by_ids)
{
    for (int i = 0; i < MAP_ARRAYS; i++)
        test_array_upload(t, &arrays[i]);
    ty_routing_map routing = {.tokens = MAP_TOKENS,
                              .experts = MAP_EXPERTS,
                              .top_k = MAP_TOP_K,
                              .id_bytes = sizeof(int16_t),
                              .given_ids = by_ids ? arrays[GIVEN].at : NULL,
                              .map = arrays[MAP].at,
                              .probs = arrays[PROBS].at,
                              .ids = arrays[IDS].at,
                              .weights = arrays[WEIGHTS].at};
    OK(ty_convert_routing(t->kind, 0, &routing, packs, t->streams[0]));
    for (int i = 0; i < MAP_ARRAYS; i++) {
        test_array_download(t, &arrays[i]);
        REQUIRE(test_array_guards_hold(&arrays[i]));
    }
}

/* From ids with repeats to a map, and from that to ids again. Each prob is its cell's number. */
CASE(drop_in_routing_map, .ranks = {1})
{
    const size_t slots = (size_t)MAP_TOKENS * MAP_TOP_K;
    const size_t bytes[] = {2 * slots, MAP_CELLS, sizeof(float) * MAP_CELLS, 4 * slots, 4 * slots};
    test_array arrays[MAP_ARRAYS];
    for (int i = 0; i < MAP_ARRAYS; i++) {
        arrays[i] = test_array_create(t, bytes[i], 0, 0xA5, false);
        test_array_poison(&arrays[i]);
    }
    int16_t *given = arrays[GIVEN].host;
    uint8_t *map = arrays[MAP].host, want[MAP_CELLS] = {0};
    float *probs = arrays[PROBS].host, *weights = arrays[WEIGHTS].host;
    int32_t *ids = arrays[IDS].host;
    for (size_t i = 0; i < slots; i++) {
        given[i] = (int16_t)(i % 7 ? rig_below(&t->random, 10) * 7 + 6 : -1);
        if (given[i] >= 0)
            want[i / MAP_TOP_K * MAP_EXPERTS + (size_t)given[i]] = 1;
    }
    for (int32_t i = 0; i < MAP_CELLS; i++)
        probs[i] = (float)i;
    convert(t, arrays, true, true);
    convert(t, arrays, false, false);
    for (int32_t i = 0; i < MAP_CELLS; i++)
        REQUIRE(map[i] == want[i] && probs[i] == (float)(want[i] * i));

    memset(map + MAP_CELLS - MAP_EXPERTS, 1, MAP_EXPERTS);
    convert(t, arrays, true, false);
    REQUIRE_EQUAL(ids[slots - MAP_TOP_K], -MAP_EXPERTS);
    for (int32_t token = 0; token < MAP_TOKENS - 1; token++) {
        int32_t slot = token * MAP_TOP_K, first = token * MAP_EXPERTS;
        for (int32_t cell = first; cell < first + MAP_EXPERTS; cell++)
            if (want[cell]) {
                REQUIRE(ids[slot] == cell - first && weights[slot] == (float)cell);
                slot++;
            }
        for (; slot < (token + 1) * MAP_TOP_K; slot++)
            REQUIRE(ids[slot] == -1 && weights[slot] == 0);
    }
    for (int i = MAP_ARRAYS - 1; i >= 0; i--)
        test_array_destroy(t, &arrays[i]);
}

/* A remote rank's `done` does not come unasked, and a lane may not have been used yet. */
CASE(drop_in_awaits_peers, .ranks = {4})
{
    OPEN(t);
    for (int32_t i = 0; i < 2 && !t->turns; i++) {
        trip_run(t, (scenario){0});
        OK(ty_await_peers(t->group, t->streams[0]));
        OK(ty_group_synchronize(t->group, t->streams[0]));
    }
}
