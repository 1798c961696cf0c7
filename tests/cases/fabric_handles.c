/* Hosts in one NVLink domain. Few drivers grant fabric handles; the emulator does on request. */
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "group/group.h"
#include "harness/members.h"
#include "harness/transfers.h"
#include "harness/trip.h"

/* Hosts that NVLink joins have no way to each other's own memory. */
static void sum_in_storage(test *t)
{
    store s = store_create(t, 50000, 0);
    store_fill(&s, TY_BF16);
    collective_case m;
    collective_case_prepare(&m, &s, ALL_REDUCE, 1, 8);
    test_begin(t);
    collective_case_call(&m, t->streams[0]);
    test_settle(t);
    collective_case_check(&m);
    store_forget(&s);
    if (t->islands > 1)
        return;
    void *memory = NULL;
    test_note(t, ty_storage_create(t->group, &TY_INIT(ty_storage_options, .memory = TY_MEMORY_HOST),
                                   &s.storage, &memory));
    EXPECT(t, TY_UNAVAILABLE, ANY_RANK, "NVLink");
}

static void open_on_two_hosts(test *t, bool one_cannot_map)
{
    t->network.islands = 0;
    OPEN(t, .buffer_bytes = 1 << 20, .uses = TY_USE_COLLECTIVES, .message_bytes = 1,
         .hooks = {.island = t->rank / 2,
                   .as_hosts = true,
                   .fail_peer_access = one_cannot_map && t->rank == 3});
    RUN(t, .cast = TY_CAST_FP8_PER_128, .side = true, .side_back = true);
    RUN(t, .in_place = true, .tokens = 100);
    sum_in_storage(t);
}

CASE(fabric_handles_join_hosts, .traits = CUDA_ONLY | NETWORK | CONCURRENT)
{
    const char *granted = getenv("TY_EMULATOR_FABRIC");
    open_on_two_hosts(t, false);
    if (granted && !test_run.hosts && !test_run.host_windows)
        REQUIRE_EQUAL(test_info(t).islands, *granted == '1' ? 1 : 2);
    test_close(t);

    open_on_two_hosts(t, true);
    REQUIRE(test_info(t).islands >= 2);
}

/* Whether rank 0 leaves a notice in the window of the second host, which is stopped meanwhile. */
static bool notifies_a_silent_host(test *t, uint64_t buffer_bytes)
{
    pid_t mine = getpid(), pids[4];
    REQUIRE(rig_all_gather(t->self, &mine, pids, sizeof mine) == 0);
    OPEN(t, .timeout = 1, .buffer_bytes = buffer_bytes,
         .hooks = {.island = t->rank / 2, .as_hosts = true});
    REQUIRE_EQUAL(test_info(t).islands, 1);
    trip *p = TRIP(t);
    test_begin(t);
    if (t->rank < 2) {
        REQUIRE(kill(pids[t->rank + 2], SIGSTOP) == 0);
        trip_dispatch(p);
        test_wait(t);
        rig_sleep(0.2); /* for the neighbour to fail too */
        REQUIRE(kill(pids[t->rank + 2], SIGCONT) == 0);
        EXPECT(t, TY_PEER, ANY_RANK, " ");
    }
    rig_barrier(t->self);
    ty_notices notices, all[4];
    OK(ty_group_copy(t->group, &notices, ty_notices_at(t->group->ctx.window, 0), sizeof notices));
    REQUIRE(rig_all_gather(t->self, &notices, all, sizeof notices) == 0);
    REQUIRE(all[1].failed);
    t->has_failed = true;
    test_close(t);
    return all[2].failed;
}

/* Its memory may be gone. But a rank that reads in place relies on the notice. */
CASE(fabric_handles_leave_a_silent_host_alone, .traits = CUDA_ONLY | NETWORK | CONCURRENT | SLOW)
{
    t->network.islands = 0;
    REQUIRE(test_run.processes);
    REQUIRE(!notifies_a_silent_host(t, 0));
    REQUIRE(notifies_a_silent_host(t, 1 << 20));
}

/* Their monitors cannot hear each other, so every meeting takes the caller's all-gather. */
CASE(fabric_handles_without_a_network, .traits = CUDA_ONLY | CONCURRENT)
{
    const char *granted = getenv("TY_EMULATOR_FABRIC");
    t->network.islands = 0;
    ty_group_options options = test_options(t, (test_group){.uses = TY_USE_COLLECTIVES});
    options.network_provider = "none";
    test_create(t, &options, (ty_hooks){.island = t->rank / 2, .as_hosts = true});
    if (!t->group) {
        REQUIRE(!granted || *granted != '1' || test_run.host_windows);
        EXPECT(t, TY_UNAVAILABLE, ANY_RANK, "libfabric");
        return;
    }
    sum_in_storage(t);
    test_admit_all(t);
    sum_in_storage(t);
}
