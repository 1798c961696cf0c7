/* Rule 13: teardown waits for nobody, harms nobody, and leaves nothing behind. */
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "harness/trip.h"

#define LEAVER 3

/* Between barriers, since it drains. The leaver's plans outlive its group. */
static void leave(test *t)
{
    test_settle(t);
    if (t->rank == LEAVER) {
        ty_group_destroy(t->group);
        t->group = NULL;
    }
    test_begin(t);
}

/* The leaver receives first and goes. The others have yet to read from it. */
static void receive_around(trip *p, void (*receive)(trip *p), void (*go)(test *t))
{
    test *t = p->t;
    test_settle(t);
    if (t->rank == LEAVER)
        receive(p);
    go(t);
    if (t->rank != LEAVER)
        receive(p);
    test_settle(t);
}

/* No kernel in these cases waits for another, so they need no turns. */

CASE(teardown_while_peers_gather)
{
    t->turns = false;
    OPEN(t, .timeout = 2 * test_run.timeout);
    trip *p = TRIP(t, .dispatch_mode = SPLIT);
    test_begin(t);
    trip_dispatch_send(p);
    receive_around(p, trip_dispatch_receive, leave);
    trip_check_dispatch(p);
    if (test_run.turns)
        return;

    /* Whoever still needs the leaver is told so, long before the timeout. */
    double start = rig_seconds();
    test_begin(t);
    trip_combine(p);
    test_settle(t);
    REQUIRE(rig_seconds() - start < t->options.timeout);
    if (t->rank == LEAVER)
        EXPECT(t, TY_INVALID, ANY_RANK, "group destroyed");
    else
        EXPECT(t, TY_PEER, LEAVER, "rank 3 destroyed");
}

static void drop_buffer(test *t)
{
    test_settle(t);
    if (t->rank == LEAVER)
        ty_buffer_destroy(t->buffer);
    test_begin(t);
}

static void read_in_place_around(test *t, void (*go)(test *t))
{
    t->turns = false;
    t->network.route = TY_ROUTE_DIRECT; /* the leaver receives alone, which no relay would serve */
    OPEN(t, .buffer_bytes = 1 << 20);
    trip *p = TRIP(t, .in_place = true, .dispatch_mode = SPLIT, .combine_mode = SPLIT);
    test_begin(t);
    trip_dispatch_send(p);
    test_settle(t);
    trip_dispatch_receive(p);
    test_settle(t);
    trip_combine_send(p);
    receive_around(p, trip_combine_receive, go);
    trip_check(p);
}

CASE(teardown_of_a_group_read_in_place)
{
    read_in_place_around(t, leave);
}

CASE(teardown_of_a_buffer_read_in_place)
{
    read_in_place_around(t, drop_buffer);
    if (!test_run.turns)
        RUN(t);
}

/* The other rank never comes. On a GPU, a kernel is waiting for it at the time. */
CASE(teardown_abandons_calls, .ranks = {2}, .traits = CONCURRENT)
{
    OPEN(t, .timeout = 2 * test_run.timeout);
    trip *split = TRIP(t, .dispatch_mode = SPLIT), *whole = TRIP(t);
    test_begin(t);
    double start = rig_seconds();
    if (t->rank == 0) {
        trip_dispatch_send(split);
        if (t->kind == TY_DEVICE_CUDA)
            trip_dispatch(whole);
        ty_group_destroy(t->group);
        t->group = NULL;
        t->device->synchronize(t->streams[0]);
    }
    test_settle(t);
    REQUIRE(rig_seconds() - start < t->options.timeout);
}

/* ---- What a process holds ------------------------------------------------------------------- */

typedef struct holdings {
    int32_t descriptors, shared_mappings, threads;
    int32_t files; /* those of either that have a name, and so would outlast the process */
} holdings;

static bool is_lasting(const char *path)
{
    return path[0] == '/' && !strstr(path, "(deleted)") && !strstr(path, "/memfd:") &&
           !strstr(path, "/dev/nvidia") && !strstr(path, "/dev/shm/cuda");
}

static holdings count_holdings(void)
{
    holdings held = {0};
    char text[PATH_MAX + 128];
    DIR *folder = opendir("/proc/self/fd");
    REQUIRE(folder);
    for (const struct dirent *entry; (entry = readdir(folder));) {
        ssize_t length = readlinkat(dirfd(folder), entry->d_name, text, sizeof text - 1);
        text[length > 0 ? length : 0] = '\0';
        held.descriptors += length > 0;
        held.files += is_lasting(text);
    }
    closedir(folder);

    folder = opendir("/proc/self/task");
    REQUIRE(folder);
    for (const struct dirent *entry; (entry = readdir(folder));)
        held.threads += entry->d_name[0] != '.';
    closedir(folder);

    FILE *maps = fopen("/proc/self/maps", "r");
    REQUIRE(maps);
    while (fgets(text, sizeof text, maps)) {
        if (!strstr(text, " rw-s "))
            continue;
        held.shared_mappings++;
        held.files += strchr(text, '/') && is_lasting(strchr(text, '/'));
    }
    (void)fclose(maps);
    return held;
}

/* One rank at a time, since looking takes a descriptor. */
static holdings holdings_of(test *t)
{
    holdings held = {0};
    for (int32_t r = 0; r <= t->ranks; r++) {
        rig_barrier(t->self);
        if (r == t->rank)
            held = count_holdings();
    }
    return held;
}

static void use_a_group(test *t)
{
    OPEN(t, .buffer_bytes = 1 << 20);
    RUN(t, .in_place = true);
}

/* One life that goes well, and one that ends half-way through creation. */
static void live_and_die(test *t)
{
    use_a_group(t);
    test_close(t);
    ty_group_options options = test_options(t, (test_group){0});
    test_create(t, &options, (ty_hooks){.fail_allocation = t->rank == 1});
    EXPECT(t, TY_NO_MEMORY, 1, " ");
}

static void expect_nothing_left(test *t)
{
    enum { LIVES = 3 };
    live_and_die(t);
    holdings before = holdings_of(t);
    for (int32_t life = 0; life < LIVES; life++)
        live_and_die(t);
    holdings after = holdings_of(t);
    /* A driver may keep a thing or two, but a leak grows with every life. */
    int32_t slack = t->kind == TY_DEVICE_CUDA ? LIVES - 1 : 0;
    if (after.descriptors > before.descriptors + slack ||
        after.shared_mappings > before.shared_mappings + slack ||
        after.threads > before.threads + slack)
        rig_fail("descriptors went from %d to %d, shared mappings from %d to %d, and threads from "
                 "%d to %d",
                 before.descriptors, after.descriptors, before.shared_mappings,
                 after.shared_mappings, before.threads, after.threads);
}

CASE(teardown_leaves_nothing, .ranks = {2})
{
    expect_nothing_left(t);
}

CASE(teardown_of_islands_leaves_nothing, .ranks = {3}, .traits = NETWORK | CONCURRENT)
{
    t->network.islands = 2;
    for (t->network.route = TY_ROUTE_DIRECT; t->network.route <= TY_ROUTE_RELAYED;
         t->network.route++)
        expect_nothing_left(t);
}

static void die_with_a_group(test *t)
{
    holdings before = holdings_of(t);
    use_a_group(t);
    REQUIRE_EQUAL(holdings_of(t).files, before.files);
    test_settle(t); /* no kernel runs from here on, as MPS requires */
    (void)raise(SIGKILL);
}

static void perform_death(rig_rank *self)
{
    test_perform(self, &(test_case){.name = "killed", .body = die_with_a_group}, NULL);
}

/* Nothing that the ranks held has a name, and their folder for temporary files stays empty. */
CASE(teardown_by_kill_9, .traits = STANDALONE | CONCURRENT)
{
    char folder[] = P_tmpdir "/suite-XXXXXX", message[RIG_MESSAGE_BYTES];
    REQUIRE(mkdtemp(folder));
    REQUIRE(setenv("TMPDIR", folder, 1) == 0 && setenv("XDG_RUNTIME_DIR", folder, 1) == 0);
    bool survived = rig_run(2, true, perform_death, NULL, message);
    bool empty = rmdir(folder) == 0;
    if (survived || !strstr(message, "signal 9"))
        rig_fail("the ranks did not get as far as being killed: %s", message);
    if (!empty)
        rig_fail("something is left in %s", folder);
}
