/* Giving the windows' memory back, and going on where the group left off. */
#include <stdio.h>
#include <string.h>

#include "group/group.h"
#include "harness/members.h"
#include "harness/recording.h"

static void fall_asleep(test *t)
{
    OK(ty_group_sleep(t->group, t->streams[0]));
    REQUIRE(test_info(t).asleep);
}

static void wake_up(test *t)
{
    OK(ty_group_wake(t->group, t->streams[0]));
    REQUIRE(!test_info(t).asleep);
}

static void play(test *t, const recording *r)
{
    test_begin(t);
    recording_play(t, r);
    test_settle(t);
    recording_check(r);
}

CASE(sleep_keeps_graphs_plans_and_buffers, .ranks = {1, 4}, .traits = CONCURRENT)
{
    OPEN(t, .buffer_bytes = 1 << 20);
    trip *first = TRIP(t, .dispatch_mode = SPLIT, .combine_mode = SPLIT, .stream = 1);
    recording r =
        recording_make(t, TRIP(t, .capacity = WORST_CASE, .in_place = true, .echo = true), NULL);
    for (int32_t i = 0; i < 2; i++) {
        trip_reload(first);
        test_begin(t);
        trip_dispatch(first); /* still running, in another stream */
        fall_asleep(t);
        fall_asleep(t);
        wake_up(t);
        wake_up(t);
        trip_combine(first);
        test_settle(t);
        trip_check(first);
        play(t, &r);
    }
    fall_asleep(t);
    wake_up(t);
    RUN(t, .replays = first);
    RUN(t, .tokens = 100);
    REQUIRE_EQUAL(test_info(t).calls_kept, 0);
    recording_discard(t, &r);
    fall_asleep(t); /* and is destroyed like that */
}

/* Of the windows and the emulator's memory, which are all files in memory. */
static int64_t shared_megabytes(void)
{
    char line[256];
    int64_t bytes = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    REQUIRE(maps);
    while (fgets(line, sizeof line, maps)) {
        char *dash = NULL;
        int64_t start = strtoll(line, &dash, 16), size = strtoll(dash + 1, NULL, 16) - start;
        bytes += strstr(line, "/memfd:") && size > 16 << 20 ? size : 0;
    }
    (void)fclose(maps);
    return bytes >> 20;
}

CASE(sleep_gives_memory_back, .ranks = {2}, .traits = CPU_ONLY)
{
    OPEN(t, .hidden = 8192, .max_tokens = 400);
    REQUIRE(shared_megabytes() >= 24);
    rig_barrier(t->self);
    fall_asleep(t);
    REQUIRE_EQUAL(shared_megabytes(), 0);
    wake_up(t);
    RUN(t, .tokens = 2);
}

CASE(sleep_refuses_calls, .ranks = {2}, .traits = CONCURRENT)
{
    OPEN(t, .buffer_bytes = 1 << 20);
    trip *p = TRIP(t);
    recording r = recording_make(t, TRIP(t, .capacity = WORST_CASE), NULL);
    void *memory = NULL;
    ty_buffer *buffer = NULL;
    fall_asleep(t);
    test_note(t, ty_dispatch(p->plan, &p->routing, &p->input, &p->output, t->streams[0]));
    EXPECT(t, TY_INVALID, ANY_RANK, "asleep");
    test_note(t, ty_barrier(t->group, t->streams[0]));
    EXPECT(t, TY_INVALID, ANY_RANK, "asleep");
    test_note(t, ty_buffer_acquire(t->buffer, t->streams[0], &memory));
    EXPECT(t, TY_INVALID, ANY_RANK, "asleep");
    test_note(t, ty_buffer_create(t->group, 1, &buffer));
    EXPECT(t, TY_INVALID, ANY_RANK, "asleep");

    bool replays = r.graph && t->rank == 1;
    if (replays)
        t->device->graph_launch(r.graph, t->streams[0]);
    test_note(t, ty_group_wake(t->group, t->streams[0]));
    if (replays) {
        EXPECT(t, TY_INVALID, 1, "graph asleep");
        trip_check_failed_combine(r.trips[0]);
    }
    play(t, &r);
    trip_make(p);
    recording_discard(t, &r);
}

CASE(sleep_waits_for_calls_and_messages, .ranks = {2})
{
    OPEN(t, .message_bytes = 512);
    trip *p = TRIP(t, .dispatch_mode = SPLIT);
    test_begin(t);
    trip_dispatch_send(p);
    test_note(t, ty_group_sleep(t->group, t->streams[0]));
    EXPECT(t, TY_BUSY, ANY_RANK, "dispatch receive");
    trip_dispatch_receive(p);
    test_settle(t);
    trip_check_dispatch(p);

    ty_message message =
        TY_INIT(ty_message, .partner = 1 - t->rank, .bytes = 512, .data = p->arrays[IN_ROWS].at);
    for (int32_t i = 0; i < 2; i++) {
        if (t->rank == 0)
            OK(ty_send(t->group, &message, t->streams[0]));
        test_note(t, ty_group_sleep(t->group, t->streams[0]));
        EXPECT(t, TY_BUSY, ANY_RANK, "message");
        if (t->rank == 1)
            OK(ty_receive(t->group, &message, t->streams[0]));
        fall_asleep(t);
        wake_up(t);
    }
}

CASE(sleep_goes_on_while_memory_is_lacking, .ranks = {3}, .traits = CONCURRENT)
{
    OPEN(t);
    recording r = recording_make(t, TRIP(t, .capacity = WORST_CASE), NULL);
    play(t, &r);
    fall_asleep(t);
    t->group->hooks.fail_allocation = t->rank == 2;
    test_note(t, ty_group_wake(t->group, t->streams[0]));
    EXPECT(t, TY_NO_MEMORY, 2, "window");
    REQUIRE(test_info(t).asleep);
    t->group->hooks.fail_allocation = false;
    wake_up(t);
    play(t, &r);
    recording_discard(t, &r);
}
