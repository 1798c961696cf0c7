/* What windows take, and what happens when they cannot be had. */
#include <inttypes.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>

#include "harness/trip.h"
#include "net/layout.h"
#include "protocol/rules.h"

static uint64_t window_size(test *t, int32_t ranks, test_group group)
{
    ty_group_options options = test_options(t, group);
    options.ranks = ranks;
    uint64_t bytes = 0;
    OK(ty_window_size(&options, &bytes));
    return bytes;
}

CASE(memory_decode_window, .ranks = {1})
{
    test_group decode = {
        .hidden = 7168, .top_k = 8, .num_experts = 256, .max_tokens = 128, .lanes = 2};
    REQUIRE(window_size(t, 8, decode) <= 35000000);
    REQUIRE(window_size(t, 8, decode) >= 2 * 128 * 8 * 7168 * 2);
}

/* Against the latency of a link, a ring of a decode window's 128 tokens would be too short. */
CASE(memory_ring_covers_a_link, .ranks = {1}, .traits = PURE)
{
    ty_window_map map = {.ranks = 8, .max_tokens = 128, .top_k = 8, .local_experts = 32};
    map.chunking = (ty_chunking){.chunk_tokens = {32, 32}, .ring_tokens = {2048, 2048}};
    ty_islands_lay_out(&(ty_net_shape){0}, 0, &(ty_group_options){.hidden = 7168, .dtype = TY_BF16},
                       false, &map);
    int32_t room = ty_lane_tokens(&map, TY_KIND_DISPATCH, 7424, 8);
    ty_ring ring = ty_ring_of(&map, TY_KIND_DISPATCH, room, 4096);
    REQUIRE(ring.slots * ring.chunk_tokens * 7424 >= 4000000);
    REQUIRE_EQUAL(ty_lane_tokens(&map, TY_KIND_DISPATCH, 4 * 7168, 8), 512);
    REQUIRE_EQUAL(ty_lane_tokens(&map, TY_KIND_COMBINE, 2 * 7168, 8), 128);
}

static bool has_mapping_of(uint64_t bytes)
{
    FILE *maps = fopen("/proc/self/maps", "r");
    REQUIRE(maps);
    bool found = false;
    for (char line[512], *rest; fgets(line, sizeof line, maps);) {
        uint64_t start = strtoull(line, &rest, 16);
        found |= *rest == '-' && strtoull(rest + 1, NULL, 16) - start == bytes;
    }
    (void)fclose(maps);
    return found;
}

CASE(memory_size_is_what_is_allocated, .ranks = {16})
{
    t->network.scatter = false; /* the size query knows of islands only from island_ranks */
    test_group group = {.hidden = 5120,
                        .top_k = 8,
                        .num_experts = 448,
                        .timeout = 30,
                        .lanes = 1,
                        .max_tokens = test_size(t->network.islands > 1 ? 256 : 2048, 64)};
    uint64_t bytes = window_size(t, t->ranks, group);
    test_open(t, group);
    REQUIRE_EQUAL(test_info(t).window_bytes, bytes);
    REQUIRE(t->kind != TY_DEVICE_CPU || t->islands > 1 || has_mapping_of(bytes));

    /* More experts add counters, which at most tip the size over to its next round number. */
    group.num_experts = TY_MAX_EXPERTS;
    REQUIRE(window_size(t, t->ranks, group) - bytes <= 2 << 20);
}

CASE(memory_allocation_fails)
{
    t->network.scatter = false;
    ty_group_options options = test_options(t, (test_group){0});
    test_create(t, &options, (ty_hooks){.fail_allocation = t->rank == 2});
    options.island_ranks =
        t->ranks; /* the window is the first to fail, without the network's part */
    uint64_t bytes = 0;
    OK(ty_window_size(&options, &bytes));
    EXPECT(t, TY_NO_MEMORY, 2, "rank 2 window %" PRIu64, bytes);
    REQUIRE(!t->group);

    OPEN(t);
    ty_buffer *buffer = NULL;
    uint64_t too_much = 1ULL << (test_info(t).window_memory == TY_MEMORY_DEVICE ? 40 : 46);
    test_note(t, ty_buffer_create(t->group, t->rank == 2 ? too_much : 4096, &buffer));
    EXPECT(t, TY_NO_MEMORY, 2, "rank 2 %" PRIu64, too_much);
    REQUIRE(!buffer);
    test_settle(t);
    RUN(t);
}

/* On a GPU, graphs_replay shows the same by making a group's first call inside a capture. */
CASE(memory_first_call_allocates_nothing, .ranks = {1})
{
    OPEN(t);
    trip *p = TRIP(t, .tokens = 100, .cast = TY_CAST_FP8_PER_128);
    test_begin(t);
    struct mallinfo2 before = mallinfo2();
    trip_call(p);
    struct mallinfo2 after = mallinfo2();
    test_settle(t);
    trip_check(p);
    if (t->kind == TY_DEVICE_CPU) /* a driver has its own reasons */
        REQUIRE_EQUAL(after.uordblks + after.hblkhd, before.uordblks + before.hblkhd);
}

CASE(install_without_peer_access, .traits = CUDA_ONLY)
{
    ty_hooks hooks = {.fail_peer_access = t->rank == 1};
    ty_group_options options = test_options(t, (test_group){.window_memory = TY_MEMORY_DEVICE});
    test_create(t, &options, hooks);
    EXPECT(t, TY_UNAVAILABLE, 1, "peer access");

    OPEN(t, .hooks = hooks, .buffer_bytes = 1 << 20);
    REQUIRE_EQUAL(test_info(t).window_memory, TY_MEMORY_HOST);
    RUN(t, .cast = TY_CAST_FP8_PER_128, .side = true, .side_back = true);
    RUN(t, .in_place = true, .tokens = t->turns ? 32 : 100);
}

CASE(install_without_the_device)
{
    ty_group_options options = test_options(t, (test_group){0});
    if (t->kind == TY_DEVICE_CUDA) {
        options.device_index = t->rank == 2 ? 99 : options.device_index;
        test_create(t, &options, (ty_hooks){0});
        EXPECT(t, TY_UNAVAILABLE, 2, "GPU 99");
    } else {
        options.window_memory = TY_MEMORY_DEVICE;
        test_create(t, &options, (ty_hooks){0});
        EXPECT(t, TY_UNAVAILABLE, ANY_RANK, "window_memory");
    }
    OPEN(t);
    RUN(t);
}

/* Whether there is no back end, no driver or no GPU, the message says what to do. */
CASE(install_without_a_gpu, .traits = STANDALONE)
{
    REQUIRE(setenv("CUDA_VISIBLE_DEVICES", "", 1) == 0);
    ty_group_options options =
        TY_INIT(ty_group_options, .ranks = 1, .device = TY_DEVICE_CUDA, .device_index = 99,
                .hidden = 1, .num_experts = 1, .top_k = 1, .max_tokens = 1);
    test alone = {0};
    test_note(&alone, ty_group_create(&options, &alone.group));
    EXPECT(&alone, TY_UNAVAILABLE, ANY_RANK, "CUDA|GPU|driver install|check|use|update");
    options.device = TY_DEVICE_CPU;
    options.device_index = 0;
    OK(ty_group_create(&options, &alone.group));
    ty_group_destroy(alone.group);
}
