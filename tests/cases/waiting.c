/* Rule 10: slow ranks are waited for, silent ones are named, and a wait can be called off. */
#include <pthread.h>
#include <signal.h>

#include "harness/trip.h"

#define SLEEPER 2

CASE(waiting_for_a_slow_rank, .traits = CONCURRENT | TIMED)
{
    OPEN(t, .timeout = 10);
    trip *p = TRIP(t);
    test_begin(t);
    rig_sleep(t->rank == SLEEPER ? test_size(3000, 300) * 1e-3 : 0);
    trip_call(p);
    test_settle(t);
    trip_check(p);
}

/* From now on the group refuses everything, at once and for the same reason. */
static void expect_failed_group(trip *p, ty_status status, int32_t rank, const char *words)
{
    test *t = p->t;
    EXPECT(t, status, rank, "%s", words);
    test_note(t, ty_group_check(t->group));
    EXPECT(t, status, rank, "%s", words);
    test_note(t, ty_dispatch(p->plan, &p->routing, &p->input, &p->output, t->streams[0]));
    EXPECT(t, status, rank, "%s", words);
}

/* The sleeper makes only its `part` of the call, and wakes when the others have given up. */
static void wait_for_timeout(trip *p, void (*call)(trip *p), void (*part)(trip *p))
{
    test *t = p->t;
    test_begin(t);
    if (t->rank != SLEEPER)
        call(p);
    else if (part)
        part(p);
    test_settle(t);
    if (t->rank == SLEEPER)
        return;
    expect_failed_group(p, TY_PEER, SLEEPER, "rank 2 timeout");
    (call == trip_combine ? trip_check_failed_combine : trip_check_failed_dispatch)(p);
}

/* Slow tools keep even healthy ranks waiting. */
static double short_timeout(void)
{
    return test_size(1, 2);
}

CASE(waiting_ends_with_a_name, .traits = CONCURRENT | TIMED)
{
    OPEN(t, .timeout = short_timeout());
    trip *p = TRIP(t);
    wait_for_timeout(p, trip_dispatch, NULL);

    /* The latecomer may find a whole batch waiting for it, but gets no further. */
    test_begin(t);
    if (t->rank == SLEEPER)
        trip_call(p);
    test_settle(t);
    EXPECT(t, TY_PEER, SLEEPER, "rank 2");

    /* The device has survived. */
    test_close(t);
    OPEN(t);
    RUN(t);
}

/* Here ranks also wait for each other, and must not blame a rank that is only waiting too. */
CASE(waiting_in_a_dispatch_stream, .traits = CONCURRENT | TIMED)
{
    OPEN(t, .timeout = short_timeout());
    wait_for_timeout(TRIP(t, .tokens = 200), trip_dispatch, trip_dispatch_send);
}

CASE(waiting_in_a_combine_stream, .traits = CONCURRENT | TIMED)
{
    OPEN(t, .timeout = short_timeout());
    trip *p = TRIP(t, .tokens = 200);
    test_begin(t);
    trip_dispatch(p);
    test_settle(t);
    wait_for_timeout(p, trip_combine, trip_combine_send);
}

/* ---- Calling a wait off ---------------------------------------------------------------------- */

typedef struct helper {
    test *t;
    pthread_t waiter;
    void (*act)(const struct helper *h);
} helper;

static void *act_soon(void *argument)
{
    const helper *h = argument;
    rig_sleep(0.05);
    h->act(h);
    return NULL;
}

/* Rank 0 waits alone until `act` ends that. The others then learn of it without a timeout. */
static void call_off(test *t, void (*act)(const helper *h), int32_t capacity)
{
    double timeout = 2 * test_run.timeout;
    OPEN(t, .timeout = timeout);
    trip *p = TRIP(t);
    helper h = {t, pthread_self(), act};
    test_begin(t);
    double start = rig_seconds();
    if (t->rank == 0) {
        pthread_t thread;
        trip_dispatch_send(p);
        REQUIRE(pthread_create(&thread, NULL, act_soon, &h) == 0);
        if (capacity == COUNTED)
            test_note(t, ty_dispatch_counts(p->call, &(ty_counts){.size = sizeof(ty_counts)},
                                            t->streams[0]));
        trip_dispatch_receive(p);
        test_wait(t);
        pthread_join(thread, NULL);
        expect_failed_group(p, TY_ABORTED, 0, "abort");
    }
    test_begin(t);
    if (t->rank != 0) {
        trip_call(p);
        test_wait(t);
        expect_failed_group(p, TY_PEER, 0, "rank 0");
    }
    REQUIRE(rig_seconds() - start < timeout);
}

static void abort_group(const helper *h)
{
    ty_group_abort(h->t->group);
}

CASE(abort_from_a_thread, .traits = CONCURRENT)
{
    call_off(t, abort_group, EXACT);
}

static ty_group *_Atomic signalled_group;

static void on_signal(int number)
{
    (void)number;
    ty_group_abort(signalled_group); /* NOLINT(bugprone-signal-handler): the promise under test */
}

static void send_signal(const helper *h)
{
    signalled_group = h->t->group;
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_signal}, NULL);
    pthread_kill(h->waiter, SIGUSR1);
}

CASE(abort_from_a_signal_handler, .traits = CONCURRENT)
{
    call_off(t, send_signal, EXACT);
}

static void interrupt(const helper *h)
{
    atomic_store(&h->t->interrupt, true);
}

CASE(abort_when_interrupted, .traits = CONCURRENT)
{
    call_off(t, interrupt, EXACT);
}

CASE(abort_while_counting, .traits = CONCURRENT)
{
    call_off(t, interrupt, COUNTED);
}
