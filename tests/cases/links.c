/* Rows on the links between islands: how they are packed, and what is not sent. */
#include <stdlib.h>

#include "harness/members.h"
#include "harness/trip.h"

#define ISLANDS (NETWORK | CONCURRENT)

typedef struct writes {
    uint64_t dispatch, combine;
} writes;

static writes writes_so_far(const test *t)
{
    ty_group_stats stats = {.size = sizeof stats};
    OK(ty_group_get_stats(t->group, &stats));
    return (writes){stats.dispatch_network_writes, stats.combine_network_writes};
}

/* This rank's, for one trip. The trip before it makes sure that none is left over. */
static writes writes_of(test *t, scenario s)
{
    trip_run(t, s);
    writes before = writes_so_far(t);
    trip_run(t, s);
    writes after = writes_so_far(t);
    return (writes){after.dispatch - before.dispatch, after.combine - before.combine};
}

#define WRITES(t, ...) writes_of(t, (scenario){.given = true, __VA_ARGS__})

/* The test transport would cut large writes up, and add receipts. */
static void pair_up(test *t, int32_t route)
{
    t->network.islands = t->ranks / 2;
    t->network.scatter = false;
    t->network.shuffle = 0;
    t->network.route = route;
}

CASE(links_take_two_writes_in_a_decode_call, .ranks = {6}, .traits = ISLANDS)
{
    pair_up(t, TY_ROUTE_DIRECT);
    OPEN(t, .top_k = 4, .num_experts = 24, .max_tokens = 128);
    for (int32_t layout = TY_LAYOUT_EXPERT; layout <= TY_LAYOUT_RANK; layout++) {
        writes got = WRITES(t, .tokens = 128, .layout = layout, .side = true, .side_back = true);
        REQUIRE_EQUAL(got.dispatch, 2 * (t->ranks - 2));
        REQUIRE_EQUAL(got.combine, 2 * (t->ranks - 2));
    }
}

/* The third is `done`, which a decode leaves to the next header. */
CASE(links_take_three_writes_in_a_relayed_prefill, .ranks = {6}, .traits = ISLANDS)
{
    pair_up(t, TY_ROUTE_RELAYED);
    OPEN(t, .top_k = 4, .num_experts = 24, .max_tokens = 600);
    REQUIRE_EQUAL(WRITES(t, .tokens = 300).dispatch, 3 * (t->islands - 1));
}

/* A combine's header goes ahead of its one chunk. */
CASE(links_take_five_writes_in_a_relayed_decode, .ranks = {18}, .traits = ISLANDS | CPU_ONLY)
{
    pair_up(t, TY_ROUTE_RELAYED);
    OPEN(t, .top_k = 4, .num_experts = 36, .max_tokens = 128);
    for (int32_t mode = WHOLE; mode <= SPLIT; mode++) {
        writes got = WRITES(t, .tokens = 128, .dispatch_mode = mode, .combine_mode = mode);
        REQUIRE_EQUAL(got.dispatch, 2 * (t->islands - 1));
        REQUIRE_EQUAL(got.combine, 3 * (t->islands - 1));
    }
}

/* Some homes' batches return in one chunk, beside others that go round their rings. */
CASE(links_return_a_batch_at_once, .ranks = {10}, .traits = ISLANDS)
{
    static const int32_t batches[] = {16, 0, 40, 1, 15, 17, 16, 3, 70, 9};
    t->network.islands = 9;
    t->network.route = TY_ROUTE_RELAYED;
    OPEN(t, .hidden = 128, .top_k = 3, .num_experts = 30, .max_tokens = 16);
    RUN(t, .tokens = 16, .choices = FIRST, .side_back = true, .combine_mode = t->rank % 2);
    RUN(t, .batches = batches, .choices = SKEWED, .side_back = true);
    RUN(t, .batches = batches, .layout = TY_LAYOUT_RANK);
}

enum { LONG = 96 };

/* All ranks' tokens choose the first expert of rank 0, but for a few that choose rank 2's. */
static const int32_t *mostly_rank_0(int32_t ids[4 * LONG], int32_t period)
{
    for (int32_t token = 0; token < 4 * LONG; token++)
        ids[token] = period && token % period == 1 ? 8 : 0;
    return ids;
}

/* A ring has 8 slots of one token each, so its halves are 24 in a call. Rank 2's results for rank 0
 * take the same chunks as rank 0's tokens for it. */
CASE(links_carry_nothing_for_empty_chunks, .traits = ISLANDS)
{
    enum { HALVES = LONG / 4, CREDITS = HALVES - 2, HEADER = 1 };
    int32_t ids[4 * LONG];
    pair_up(t, TY_ROUTE_RELAYED);
    OPEN(t, .top_k = 1, .max_tokens = 8, .hooks = {.chunking = {.chunk_tokens = {1, 1}}});
    writes idle = WRITES(t, .tokens = LONG, .ids = mostly_rank_0(ids, 0));
    writes sparse = WRITES(t, .tokens = LONG, .ids = mostly_rank_0(ids, LONG));
    if (t->rank < 2) { /* they free the other island's chunks */
        REQUIRE_EQUAL(idle.dispatch, HEADER + CREDITS);
        REQUIRE_EQUAL(sparse.dispatch - idle.dispatch, 2 + HALVES);
    } else {
        REQUIRE_EQUAL(idle.combine, HEADER + CREDITS);
        REQUIRE_EQUAL(sparse.combine - idle.combine, 2 + HALVES);
    }
}

/* Rank 0 finishes, and leaves, before rank 1 has begun to receive. */
static void leave_an_idle_link(test *t, int32_t route, bool combines)
{
    int32_t ids[2 * LONG];
    for (int32_t token = 0; token < COUNT(ids); token++)
        ids[token] = token < LONG ? 0 : 8;
    t->network.islands = 2;
    t->network.route = route;
    OPEN(t, .top_k = 1, .max_tokens = 8);
    int32_t mode = t->rank == 0 ? WHOLE : LENT;
    trip *p = TRIP(t, .tokens = LONG, .ids = ids, .dispatch_mode = mode, .combine_mode = mode);
    test_begin(t);
    if (combines)
        trip_dispatch(p);
    if (t->rank == 0)
        (combines ? trip_combine : trip_dispatch)(p);
    else
        (combines ? trip_combine_send : trip_dispatch_send)(p);
    test_settle(t);
    if (t->rank == 0) {
        trip_destroy(p);
        ty_group_destroy(t->group);
        t->group = NULL;
    }
    test_begin(t);
    if (t->rank == 1) {
        (combines ? trip_combine_receive : trip_dispatch_receive)(p);
        test_wait(t);
        (combines ? trip_check_combine : trip_check_dispatch)(p);
    }
    test_close(t);
}

CASE(links_without_rows_need_no_peer, .ranks = {2}, .traits = ISLANDS)
{
    for (int32_t route = TY_ROUTE_DIRECT; route <= TY_ROUTE_RELAYED; route++) {
        leave_an_idle_link(t, route, false);
        leave_an_idle_link(t, route, true);
    }
}

/* A link holds 12 tokens, and its home 64. */
static void open_short_links(test *t)
{
    t->network.islands = 4;
    t->network.route = TY_ROUTE_RELAYED;
    OPEN(t, .hidden = 128, .top_k = 3, .num_experts = 48, .max_tokens = 64,
         .hooks = {.chunking = {.link_tokens = 12}});
    REQUIRE_EQUAL(test_info(t).split_tokens, 12);
}

/* Homes choose different sizes, from one token to the whole batch. */
CASE(links_hold_part_of_a_chunk, .ranks = {6}, .traits = ISLANDS)
{
    static const int32_t batches[] = {150, 13, 0, 64, 12, 40};
    open_short_links(t);
    for (int32_t choices = DISTINCT; choices <= FIRST; choices++) {
        RUN(t, .batches = batches, .choices = choices, .side = true, .side_back = true,
            .layout = choices % 2, .cast = choices == ROUGH ? TY_CAST_FP8_PER_128 : 0);
        RUN(t, .tokens = 40, .choices = choices, .sum = TY_SUM_PER_RANK, .top_k = 1 + choices % 3,
            .result_hidden = 128 << choices % 2, .capacity = COUNTED, .dispatch_mode = LENT);
    }
    RUN(t, .tokens = 12, .choices = FIRST, .dispatch_mode = SPLIT, .combine_mode = t->rank % 2);
    trip *first = TRIP(t, .batches = batches, .choices = SKEWED);
    trip_make(first);
    RUN(t, .replays = first, .hidden = 384);
}

/* Tokens 0 and 12 are all that is left on a link of 12 rows, where they had the same row. */
CASE(links_hold_a_plan_from_before_a_recovery, .traits = ISLANDS)
{
    enum { TOKENS = 24, OUTCAST = 3 };
    int32_t ids[4 * TOKENS];
    for (int32_t token = 0; token < COUNT(ids); token++)
        ids[token] = token % 12 ? 12 : 8;
    pair_up(t, TY_ROUTE_RELAYED);
    OPEN(t, .top_k = 1, .max_tokens = 64, .hooks = {.chunking = {.link_tokens = 12}});
    trip *p = TRIP(t, .tokens = TOKENS, .ids = ids);
    test_begin(t);
    trip_dispatch(p);
    test_exclude(t, OUTCAST);
    trip_apply_exclusions(p);
    if (t->rank != OUTCAST)
        trip_combine(p);
    test_settle(t);
    trip_check_combine(p);
}

/* A quarter of a home's tokens take each link, so its chunks can be longer than a link. */
CASE(links_lengthen_chunks, .ranks = {8}, .traits = ISLANDS)
{
    enum { CHUNKS = 128 / 16, LINKS = 3 };
    int32_t ids[8 * 128];
    for (int32_t token = 0; token < COUNT(ids); token++)
        ids[token] = token % 4 * 12;
    pair_up(t, TY_ROUTE_RELAYED);
    open_short_links(t);
    writes got = WRITES(t, .tokens = 128, .top_k = 1, .ids = ids);
    REQUIRE_EQUAL(got.dispatch, LINKS * (1 + 2 * CHUNKS + CHUNKS - 2));
    REQUIRE_EQUAL(got.combine, got.dispatch);
}

/* Each link gets 8 of a chunk's 512 tokens at most, so three chunks and one credit carry a batch.
 */
CASE(links_lengthen_a_dispatch_when_many, .ranks = {66}, .traits = ISLANDS | SLOW | CPU_ONLY)
{
    enum { TOKENS = 3 * 512, RANKS = 66 };
    int32_t *ids = rig_calloc((size_t)RANKS * TOKENS, sizeof *ids);
    for (int32_t token = 0; token < RANKS * TOKENS; token++)
        ids[token] = token % RANKS;
    pair_up(t, TY_ROUTE_RELAYED);
    t->network.islands = RANKS;
    OPEN(t, .hidden = 128, .top_k = 2, .num_experts = RANKS, .max_tokens = TOKENS, .timeout = 120,
         .hooks = {.chunking = {.link_tokens = 16}});
    writes got = WRITES(t, .tokens = TOKENS, .top_k = 1, .ids = ids, .hidden = 64);
    REQUIRE_EQUAL(got.dispatch, (RANKS - 1) * (2 + 2 * 3 + 1));
    free(ids);
}

/* Such results are more than their link has room to pack. */
CASE(links_overflow_to_return_slots, .ranks = {6}, .traits = ISLANDS)
{
    for (int32_t route = TY_ROUTE_DIRECT; route <= TY_ROUTE_RELAYED; route++) {
        t->network.islands = 3;
        t->network.route = route;
        OPEN(t, .top_k = 4, .num_experts = 24);
        RUN(t, .tokens = 32, .choices = FIRST, .side_back = true, .combine_mode = SPLIT);
        RUN(t, .tokens = 100, .choices = FIRST, .side_back = true);
        test_close(t);
    }
}

/* The other rank's send half gets through, and only its receive half fails. */
CASE(links_give_done_on_closing, .ranks = {2}, .traits = ISLANDS | CPU_ONLY)
{
    t->network.islands = 2;
    t->network.route = TY_ROUTE_DIRECT;
    OPEN(t);
    trip *first = TRIP(t), *second = TRIP(t, .dispatch_mode = SPLIT);
    test_begin(t);
    trip_dispatch(first);
    test_settle(t);
    if (t->rank == 0) {
        trip_destroy(second);
        trip_destroy(first);
        ty_group_destroy(t->group);
        t->group = NULL;
    }
    test_begin(t);
    if (t->rank == 1) {
        trip_dispatch_send(second);
        EXPECT_NO_ERROR(t);
        OK(ty_group_check(t->group));
        trip_dispatch_receive(second);
        EXPECT(t, TY_PEER, 0, "rank 0");
    }
    t->has_failed = true;
}

/* Such a call has to ask for `done`, which ranks that make no call give, even behind a relay. */
static void dispatch_twice_in_turns(test *t, int32_t route)
{
    t->network.islands = 2;
    t->network.route = route;
    OPEN(t);
    trip *first = TRIP(t), *second = TRIP(t, .dispatch_mode = SPLIT);
    test_begin(t);
    trip_dispatch(first);
    test_settle(t);
    for (int32_t turn = 0; turn < t->ranks; turn++) {
        test_begin(t);
        if (turn == t->rank)
            trip_dispatch_send(second);
        test_settle(t);
    }
    test_begin(t);
    trip_dispatch_receive(second);
    trip_combine(first);
    trip_combine(second);
    test_settle(t);
    trip_check(first);
    trip_check(second);
}

CASE(links_give_done_when_asked, .traits = ISLANDS)
{
    dispatch_twice_in_turns(t, TY_ROUTE_DIRECT);
}

CASE(links_give_done_when_a_relay_is_asked, .traits = ISLANDS)
{
    dispatch_twice_in_turns(t, TY_ROUTE_RELAYED);
}
