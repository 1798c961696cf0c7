/* A courier's working life: hellos, turns with rests between them, and farewells. */
#include <sched.h>
#include <string.h>
#include <sys/eventfd.h>

#include "net/proxy/state.h"
#include "os/clock.h"
#include "os/thread.h"

#define EVENTS_PER_TURN 64
#define SPIN (20 * TY_MILLISECOND) /* longer than the gap between the calls of a running model */
#define SHORTEST_NAP 20000U
#define LEAVE (10 * TY_MILLISECOND)    /* that the thread takes after the rank has done its work */
#define LINGER (2 * TY_SECOND)         /* for receipts, since anything last moved */
#define LINGER_FAILED (TY_SECOND / 10) /* some rank may well be silent then */

static void send_farewell(ty_courier *courier, int which, uint64_t notice)
{
    for (ty_far_rank *to = courier->contacts; to < courier->contacts + courier->num_contacts;
         to++) {
        ty_farewell farewell = {notice, to->written};
        uint64_t offset = (uint64_t)which * sizeof farewell;
        if (to->closed)
            continue;
        memcpy(ty_folder_with(courier, TY_FOLDERS_OUT, to) + offset, &farewell, sizeof farewell);
        ty_send_from_folder(courier, (ty_spot){to, 0, which}, TY_STAMP_FAREWELL, offset,
                            sizeof farewell);
        ty_seal(to);
    }
}

/* The notice, if the device has failed and that is news. With the device's release of it. */
static uint64_t fresh_failure(const ty_courier *courier)
{
    return courier->failed ? 0 : __atomic_load_n(&courier->desk->notice, __ATOMIC_ACQUIRE);
}

/* A stranger's stamps are no progress, or they could keep a courier from leaving. */
static bool take_events(ty_courier *courier)
{
    ty_event events[EVENTS_PER_TURN];
    int32_t count = courier->transport->poll(courier->transport, events, EVENTS_PER_TURN);
    int32_t ignored = 0;
    for (const ty_event *event = events; event < events + count; event++) {
        if (event->kind == TY_EVENT_LANDED)
            ignored += !ty_stamp_landed(courier, event->stamp);
        else if (event->write == &courier->flush)
            ty_flush_finished(courier, event->kind == TY_EVENT_FAILED);
        else
            ty_parcel_finished(courier, event->write, event->kind == TY_EVENT_FAILED);
    }
    return count > ignored;
}

bool ty_courier_turn(ty_courier *courier)
{
    uint64_t failure = fresh_failure(courier); /* before the orders that came before it */
    bool moved = ty_take_orders(courier);
    if (failure && !moved) {
        send_farewell(courier, TY_FAREWELL_FAILED, failure);
        courier->failed = ty_clock_now();
    }
    moved |= ty_tend_arrivals(courier);
    moved |= ty_parcels_post(courier);
    moved |= take_events(courier);
    ty_parcels_report(courier);
    return moved;
}

/* A CPU rings for its own orders and releases. A GPU cannot, nor can a neighbour. */
static bool must_look_again(const ty_courier *courier)
{
    return !courier->setup.wake || courier->num_busy || courier->flushing.count ||
           (courier->watched.count && courier->behind.count > 1);
}

static void rest(ty_courier *courier, uint64_t idle)
{
    if (courier->setup.has_core && idle < (courier->setup.wake ? SHORTEST_NAP : SPIN)) {
        sched_yield();
        return;
    }
    __atomic_store_n(&courier->desk->asleep, 1, __ATOMIC_RELAXED);
    __atomic_thread_fence(__ATOMIC_SEQ_CST); /* with the fence in ty_cpu_ring_courier */
    if (!ty_has_orders(courier) && !fresh_failure(courier) && !ty_tend_arrivals(courier)) {
        uint64_t nap = TY_MIN(TY_MAX(idle / 8, SHORTEST_NAP), TY_MILLISECOND);
        courier->transport->sleep(courier->transport, courier->bell,
                                  must_look_again(courier) ? nap : TY_TICK);
    }
    __atomic_store_n(&courier->desk->asleep, 0, __ATOMIC_RELAXED);
    eventfd_t rings;
    eventfd_read(courier->bell, &rings);
}

/* The bell ends a rest that began before the thread could see `wanted`. */
void ty_courier_take_over(ty_courier *courier)
{
    __atomic_store_n(&courier->wanted, 1, __ATOMIC_RELAXED);
    if (pthread_mutex_trylock(&courier->reins) == 0)
        return;
    eventfd_write(courier->bell, 1);
    pthread_mutex_lock(&courier->reins);
}

void ty_courier_hand_back(ty_courier *courier, bool at_once)
{
    courier->resumes = at_once ? 0 : ty_clock_now() + LEAVE;
    __atomic_store_n(&courier->wanted, 0, __ATOMIC_RELAXED);
    pthread_mutex_unlock(&courier->reins);
    if (at_once)
        pthread_cond_signal(&courier->handed_back);
}

bool ty_courier_is_needed(const ty_courier *courier)
{
    bool in_call = false;
    for (int32_t lane = 0; lane < courier->setup.lanes; lane++)
        in_call |= courier->announced[lane] == courier->rounds[lane];
    return in_call || courier->posted || courier->num_busy || courier->watched.count ||
           courier->conduits || courier->behind.count > 1 || ty_has_orders(courier) ||
           fresh_failure(courier);
}

static void await_reins(ty_courier *courier)
{
    while (__atomic_load_n(&courier->wanted, __ATOMIC_RELAXED) || courier->resumes) {
        uint64_t now = ty_clock_now(), end = courier->resumes ? courier->resumes : now + LEAVE;
        struct timespec time = {(time_t)(end / TY_SECOND), (long)(end % TY_SECOND)};
        if (now >= end)
            courier->resumes = 0;
        else
            pthread_cond_clockwait(&courier->handed_back, &courier->reins, CLOCK_MONOTONIC, &time);
    }
}

typedef bool (*goal)(ty_courier *courier);

/* False if nothing moved for `patience`, or the `deadline` passed first. */
static bool work_until(ty_courier *courier, goal reached, uint64_t patience, uint64_t deadline)
{
    for (uint64_t moved = ty_clock_now(), now = moved; !reached(courier);) {
        if (now - moved >= patience || now >= deadline)
            return false;
        await_reins(courier);
        bool busy = ty_courier_turn(courier);
        now = ty_clock_now();
        if (busy)
            moved = now;
        else if (!reached(courier))
            rest(courier, now - moved);
    }
    return true;
}

/* A failed rank is waiting for rows that it has lent, and some peer is not taking them. */
static bool is_in_default(const ty_courier *courier)
{
    return courier->failed && courier->borrowing &&
           ty_clock_now() - courier->failed > LINGER_FAILED;
}

/* With the release in ty_courier_stop, which follows the device's last order. */
static bool is_dismissed(ty_courier *courier)
{
    return __atomic_load_n(&courier->stops, __ATOMIC_ACQUIRE) && !ty_has_orders(courier) &&
           !fresh_failure(courier);
}

static bool is_through(ty_courier *courier)
{
    return is_dismissed(courier) || is_in_default(courier);
}

static bool is_greeted(ty_courier *courier)
{
    int32_t awaited = -1;
    for (int32_t i = 0; i < courier->num_contacts && awaited < 0; i++)
        if (!courier->contacts[i].greeted)
            awaited = courier->contacts[i].rank;
    __atomic_store_n(&courier->awaited, awaited, __ATOMIC_RELAXED);
    return awaited < 0 || is_dismissed(courier);
}

/* A rank that has closed gives none, and is itself waiting for this one's last word. */
static bool has_receipts(ty_courier *courier)
{
    for (const ty_far_rank *to = courier->contacts; to < courier->contacts + courier->num_contacts;
         to++) {
        bool settled =
            to->closed ? to->last_word == TY_SAID : to->receipts >> courier->farewell & 1;
        if (!to->lost && !settled)
            return false;
    }
    return true;
}

static void serve(ty_courier *courier)
{
    work_until(courier, is_greeted, UINT64_MAX, UINT64_MAX);
    work_until(courier, is_through, UINT64_MAX, UINT64_MAX);
    if (courier->borrowing) { /* a write cannot be called back, but nothing moves unless polled */
        ty_parcels_forsake(courier);
        return;
    }
    uint64_t timeout = courier->setup.timeout_ns;
    bool orderly = !courier->failed && courier->awaited < 0 &&
                   work_until(courier, ty_pipes_are_delivered, TY_MIN(LINGER, timeout),
                              ty_clock_now() + timeout + LINGER);
    for (courier->farewell = TY_FAREWELL_CLOSING; courier->farewell < TY_FAREWELLS;
         courier->farewell++) {
        send_farewell(courier, courier->farewell, ty_notice_closed(courier->setup.rank));
        uint64_t patience = TY_MIN(orderly ? LINGER : LINGER_FAILED, timeout);
        orderly &= work_until(courier, has_receipts, patience, ty_clock_now() + timeout + patience);
    }
}

static void *run(void *argument)
{
    ty_courier *courier = argument;
    pthread_mutex_lock(&courier->reins);
    serve(courier);
    pthread_mutex_unlock(&courier->reins);
    return NULL;
}

ty_status ty_courier_start(ty_courier *courier, ty_interrupted_fn gives_up, void *context)
{
    TY_TRY(ty_thread_start(&courier->thread, "ty-courier", run, courier));
    courier->started = true;
    int32_t last = -1, awaited;
    uint64_t since = 0;
    while ((awaited = __atomic_load_n(&courier->awaited, __ATOMIC_RELAXED)) >= 0) {
        uint64_t now = ty_clock_now();
        since = awaited == last ? since : now;
        last = awaited;
        if (gives_up(context))
            return ty_fail(TY_ABORTED, -1, "interrupted while connecting to other islands");
        if (now - since > courier->setup.timeout_ns)
            return ty_fail_peer(
                TY_CAUSE_LINK, awaited,
                "nothing came from rank %d within %g s, over %s on %s; check the firewall, "
                "or name another interface in TOKENYARD_INTERFACE",
                awaited, (double)courier->setup.timeout_ns / TY_SECOND,
                courier->transport->provider, courier->transport->nic);
        ty_clock_sleep(TY_MIN(TY_MILLISECOND + (now - since) / 4, TY_TICK));
    }
    return TY_OK;
}

void ty_courier_stop(ty_courier *courier)
{
    if (!courier->started)
        return;
    __atomic_store_n(&courier->stops, 1, __ATOMIC_RELEASE); /* with the acquire in is_dismissed */
    eventfd_write(courier->bell, 1);
    pthread_join(courier->thread, NULL);
}
