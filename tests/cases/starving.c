/* A rank that waits for a late one leaves its SMs to the kernels that the late one is waiting for.
 */
#include "group/group.h"
#include "harness/trip.h"

enum { WHOLE_SHARE = 1000, LATE = 0, SMALL = 16, LARGE = TY_SMALL_BATCH + 1 };

/* Like NCCL's kernels, or a GEMM in clusters, this call needs all of its blocks at once. They take
 * all of each rank's share but the few SMs that a grid may wait on without a gate. */
static trip *crowding_trip(test *t)
{
    t->network.islands = 0;
    OPEN(t, .hidden = 16, .max_tokens = 8, .sms = WHOLE_SHARE);
    int32_t share = test_info(t).sms;
    return TRIP(t, .tokens = 40, .stream = 1, .sms = TY_MAX(1, share - 1 - share / 16));
}

static uint64_t stall_of(const test *t)
{
    return __atomic_load_n(&t->group->ctx.report->stall, __ATOMIC_RELAXED);
}

/* The others make their `call` first. The late rank makes it once the `crowd` has ended, and after
 * `first`, if it has that to catch up on. */
static void overtake(trip *crowd, void (*call)(trip *p), trip *p, trip *first)
{
    test *t = p->t;
    test_begin(t);
    if (t->rank != LATE) {
        uint64_t before = stall_of(t);
        call(p);
        for (double end = rig_seconds() + test_run.timeout; stall_of(t) == before; rig_sleep(1e-3))
            REQUIRE(rig_seconds() < end);
    }
    rig_barrier(t->self);
    trip_dispatch(crowd);
    t->device->synchronize(t->streams[1]);
    if (t->rank == LATE && first)
        trip_dispatch_receive(first);
    if (t->rank == LATE)
        call(p);
    test_settle(t);
    trip_check_dispatch(crowd);
    trip_reload(crowd);
}

static const scenario calls[] = {
    {.tokens = SMALL, .cast = TY_CAST_FP8_PER_128},
    {.tokens = SMALL, .in_place = true, .dispatch_mode = SPLIT, .combine_mode = SPLIT},
    {.tokens = SMALL, .side = true, .side_back = true, .misaligned = true},
    {.tokens = LARGE, .hidden = 16},
    {.tokens = LARGE, .hidden = 16, .dispatch_mode = SPLIT, .combine_mode = SPLIT},
};

static void open_for_calls(test *t)
{
    OPEN(t, .lanes = 1, .max_tokens = LARGE, .sms = WHOLE_SHARE, .buffer_bytes = 1 << 20);
}

CASE(starving_no_rank_that_is_late_with_its_header, .traits = CONCURRENT | CUDA_ONLY)
{
    trip *crowd = crowding_trip(t);
    open_for_calls(t);
    for (int32_t i = 0; i < COUNT(calls); i++) {
        trip *p = trip_create(t, calls[i]);
        overtake(crowd, trip_dispatch, p, NULL);
        trip_check_dispatch(p);
        overtake(crowd, trip_combine, p, NULL);
        trip_check_combine(p);
        trip_destroy(p);
    }
}

/* Leaves the late rank with a receive half to make, so the lane's next send halves wait for it. */
static void get_ahead(trip *p)
{
    trip_reload(p);
    test_begin(p->t);
    trip_dispatch_send(p);
    if (p->t->rank != LATE)
        trip_dispatch_receive(p);
    test_settle(p->t);
}

CASE(starving_no_rank_that_is_late_with_its_done, .traits = CONCURRENT | CUDA_ONLY)
{
    trip *crowd = crowding_trip(t);
    open_for_calls(t);
    trip *first = TRIP(t, .tokens = 1, .dispatch_mode = SPLIT);
    for (int32_t i = 0; i < COUNT(calls); i++) {
        trip *p = trip_create(t, calls[i]);
        get_ahead(first);
        overtake(crowd, trip_dispatch, p, first);
        trip_check_dispatch(first);
        trip_check_dispatch(p);
        get_ahead(first);
        overtake(crowd, trip_combine, p, first);
        trip_check_dispatch(first);
        trip_check_combine(p);
        trip_destroy(p);
    }
}

/* The late rank's `done` comes, and much later its header. The kernel after the one that waits for
 * both must stay out meanwhile; only a GPU would start it early. */
CASE(starving_no_rank_that_is_late_twice, .traits = CONCURRENT | CUDA_ONLY)
{
    trip *crowd = crowding_trip(t);
    open_for_calls(t);
    trip *first = TRIP(t, .tokens = 1, .dispatch_mode = SPLIT), *p = TRIP(t);
    get_ahead(first);
    test_begin(t);
    if (t->rank != LATE)
        trip_call(p);
    rig_sleep(0.2);
    if (t->rank == LATE)
        trip_dispatch_receive(first);
    rig_sleep(0.1);
    trip_dispatch(crowd);
    t->device->synchronize(t->streams[1]);
    if (t->rank == LATE)
        trip_call(p);
    test_settle(t);
    trip_check_dispatch(crowd);
    trip_check(p);
}

/* Chunks keep a grid until every peer's has run, so two groups' default grids must fit together. */
CASE(starving_neither_of_two_groups, .ranks = {2, 4}, .traits = CONCURRENT | CUDA_ONLY)
{
    trip *trips[2];
    t->network.islands = 0;
    for (int32_t group = 0; group < 2; group++) {
        OPEN(t, .hidden = 16, .max_tokens = 8);
        REQUIRE(2 * test_info(t).sms <= TY_MAX(2, t->group->most_sms));
        trips[group] = TRIP(t, .tokens = 40, .stream = group);
    }
    for (int32_t round = 0; round < test_rounds(20, 2); round++) {
        test_begin(t);
        for (int32_t i = 0; i < 2; i++)
            trip_call(trips[(t->rank + i) % 2]);
        test_settle(t);
        for (int32_t i = 0; i < 2; i++)
            trip_check_repeat(trips[i]);
    }
}
