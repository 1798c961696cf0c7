#include "net/proxy/thread.h"

#include <sched.h>
#include <sys/eventfd.h>

#include "net/proxy/credits.h"
#include "net/proxy/pipes.h"
#include "net/proxy/receive.h"
#include "net/proxy/send.h"
#include "net/proxy/writes.h"
#include "os/thread.h"

#define EVENTS_PER_PASS 64
#define SPIN (20 * TY_MILLISECOND) /* longer than the gap between the calls of a running model */
#define MIN_SLEEP (TY_MILLISECOND / 50)
#define RESUME_DELAY (10 * TY_MILLISECOND) /* before the thread resumes after a hand-back */
#define LINGER (2 * TY_SECOND)             /* the longest wait for acks without progress */
#define LINGER_FAILED (TY_SECOND / 10)     /* after a failure, when a peer may never answer */

static void send_close_message(ty_proxy *proxy, int which, uint64_t notice)
{
    for (ty_remote_rank *to = proxy->peers; to < proxy->peers + proxy->num_peers; to++) {
        if (to->closed)
            continue;
        ty_peer_mailbox *mailbox = (ty_peer_mailbox *)ty_mailbox_with(proxy, TY_MAILBOXES_OUT, to);
        mailbox->closes[which] = (ty_close_message){notice, to->written};
        ty_send_from_mailbox(proxy, (ty_slot_ref){to, 0, which}, TY_IMM_CLOSE,
                             (uint64_t)which * sizeof(ty_close_message), sizeof(ty_close_message));
    }
}

/* The device's failure notice, unless already announced. Pairs with the device's release of it. */
static uint64_t unannounced_failure(const ty_proxy *proxy)
{
    return proxy->failed ? 0 : __atomic_load_n(&proxy->control->notice, __ATOMIC_ACQUIRE);
}

/* Writes from outside the group do not count as progress, or they could delay closing for ever. */
static bool take_events(ty_proxy *proxy)
{
    ty_event events[EVENTS_PER_PASS];
    int32_t count = proxy->transport->poll(proxy->transport, events, EVENTS_PER_PASS);
    int32_t ignored = 0;
    for (const ty_event *event = events; event < events + count; event++) {
        if (event->kind == TY_EVENT_LANDED)
            ignored += !ty_imm_landed(proxy, event->imm);
        else if (event->write == &proxy->flush)
            ty_flush_finished(proxy, event->kind == TY_EVENT_FAILED);
        else
            ty_request_finished(proxy, event->write, event->kind == TY_EVENT_FAILED);
    }
    return count > ignored;
}

bool ty_proxy_progress(ty_proxy *proxy)
{
    /* Read before the commands, so that all that preceded a failure is sent before its notice. */
    uint64_t failure = unannounced_failure(proxy);
    bool moved = ty_take_commands(proxy);
    if (failure && !moved) {
        send_close_message(proxy, TY_CLOSE_FAILED, failure);
        proxy->failed = ty_clock_now();
    }
    moved |= ty_receive_progress(proxy);
    moved |= ty_requests_post(proxy);
    moved |= take_events(proxy);
    ty_requests_report(proxy);
    return moved;
}

/* Whether work can appear without the doorbell ringing. Only this rank's own CPU rings it.
 * That a neighbour has been asked for `done` can wait for the tick: it matters only while this rank
 * and all that it relays for are late with their next call. */
static bool must_poll(const ty_proxy *proxy)
{
    bool awaits_readers = proxy->unfreed.count;
    for (int32_t lane = 0; lane < proxy->setup.lanes; lane++)
        awaits_readers |= proxy->held[lane].any && proxy->held[lane].round != proxy->rounds[lane];
    return !proxy->setup.wake || proxy->num_busy || proxy->flushing.count ||
           (awaits_readers && proxy->readers.count > 1);
}

static void wait_for_work(ty_proxy *proxy, uint64_t idle)
{
    if (proxy->setup.has_core && idle < (proxy->setup.wake ? MIN_SLEEP : SPIN)) {
        sched_yield();
        return;
    }
    __atomic_store_n(&proxy->control->asleep, 1, __ATOMIC_RELAXED);
    __atomic_thread_fence(__ATOMIC_SEQ_CST); /* pairs with the fence in ty_cpu_wake_proxy */
    if (!ty_next_command(proxy) && !unannounced_failure(proxy) && !ty_receive_progress(proxy)) {
        uint64_t duration = TY_MIN(TY_MAX(idle / 8, MIN_SLEEP), TY_MILLISECOND);
        proxy->transport->sleep(proxy->transport, proxy->doorbell,
                                must_poll(proxy) ? duration : TY_TICK);
    }
    __atomic_store_n(&proxy->control->asleep, 0, __ATOMIC_RELAXED);
    eventfd_t rings;
    eventfd_read(proxy->doorbell, &rings);
}

/* The doorbell ends a sleep that began before the thread could see `wanted`. */
void ty_proxy_take_over(ty_proxy *proxy)
{
    __atomic_store_n(&proxy->wanted, 1, __ATOMIC_RELAXED);
    if (pthread_mutex_trylock(&proxy->progress_lock) == 0)
        return;
    eventfd_write(proxy->doorbell, 1);
    pthread_mutex_lock(&proxy->progress_lock);
}

void ty_proxy_hand_back(ty_proxy *proxy, bool at_once)
{
    proxy->resume_time = at_once ? 0 : ty_clock_now() + RESUME_DELAY;
    __atomic_store_n(&proxy->wanted, 0, __ATOMIC_RELAXED);
    pthread_mutex_unlock(&proxy->progress_lock);
    if (at_once)
        pthread_cond_signal(&proxy->handed_back);
}

bool ty_proxy_is_needed(const ty_proxy *proxy)
{
    bool in_call = false;
    for (int32_t lane = 0; lane < proxy->setup.lanes; lane++)
        in_call |= proxy->header_round[lane] == proxy->rounds[lane];
    return in_call || proxy->posted || proxy->num_busy || proxy->unfreed.count ||
           proxy->setup.pipes.configs || proxy->readers.count > 1 || ty_next_command(proxy) ||
           unannounced_failure(proxy);
}

static void await_progress_lock(ty_proxy *proxy)
{
    while (__atomic_load_n(&proxy->wanted, __ATOMIC_RELAXED) || proxy->resume_time) {
        uint64_t now = ty_clock_now(),
                 end = proxy->resume_time ? proxy->resume_time : now + RESUME_DELAY;
        struct timespec time = {(time_t)(end / TY_SECOND), (long)(end % TY_SECOND)};
        if (now >= end)
            proxy->resume_time = 0;
        else
            pthread_cond_timedwait(&proxy->handed_back, &proxy->progress_lock, &time);
    }
}

/* False if nothing moved for `idle_limit`, or `limit` passed first. */
static bool work_until(ty_proxy *proxy, bool (*reached)(ty_proxy *proxy), uint64_t idle_limit,
                       uint64_t limit)
{
    ty_stopwatch watch = {0};
    for (uint64_t moved = ty_stopwatch_read(&watch), now = moved; !reached(proxy);) {
        if (now - moved >= idle_limit || now >= limit)
            return false;
        await_progress_lock(proxy);
        bool busy = ty_proxy_progress(proxy);
        now = ty_stopwatch_read(&watch);
        if (busy)
            moved = now;
        else if (!reached(proxy))
            wait_for_work(proxy, now - moved);
    }
    return true;
}

/* Pairs with the release in ty_proxy_stop, which follows the device's last command. */
static bool is_stopped(ty_proxy *proxy)
{
    return __atomic_load_n(&proxy->stopping, __ATOMIC_ACQUIRE) && !ty_next_command(proxy) &&
           !unannounced_failure(proxy);
}

/* Also if this rank has failed and waits for its queue to drain, which a peer is holding up. */
static bool should_exit(ty_proxy *proxy)
{
    return is_stopped(proxy) ||
           (proxy->failed && proxy->has_zero_copied && !TAILQ_EMPTY(&proxy->holders) &&
            ty_clock_now() - proxy->failed > LINGER_FAILED);
}

static bool is_connected(ty_proxy *proxy)
{
    int32_t awaited = -1;
    for (int32_t i = 0; i < proxy->num_peers && awaited < 0; i++)
        if (!proxy->peers[i].connected)
            awaited = proxy->peers[i].rank;
    __atomic_store_n(&proxy->awaited, awaited, __ATOMIC_RELAXED);
    return awaited < 0 || is_stopped(proxy);
}

/* A peer that has closed sends no ack. It only waits for this rank's final write. */
static bool has_acks(ty_proxy *proxy)
{
    for (const ty_remote_rank *to = proxy->peers; to < proxy->peers + proxy->num_peers; to++) {
        bool settled =
            to->closed ? to->final_write == TY_FINAL_SENT : to->acks >> proxy->close_message & 1;
        if (!to->lost && !settled)
            return false;
    }
    return true;
}

static void serve(ty_proxy *proxy)
{
    work_until(proxy, is_connected, UINT64_MAX, UINT64_MAX);
    work_until(proxy, should_exit, UINT64_MAX, UINT64_MAX);
    if (proxy->zero_copy_writes || !is_stopped(proxy))
        return;
    for (int32_t lane = 0; lane < proxy->setup.lanes; lane++) /* nobody can ask afterwards */
        ty_tell_done(proxy, lane);
    uint64_t timeout = proxy->setup.timeout_ns;
    bool orderly =
        !proxy->failed && proxy->awaited < 0 &&
        !__atomic_load_n(&proxy->hurries, __ATOMIC_RELAXED) &&
        work_until(proxy, ty_pipes_are_delivered, TY_MIN(LINGER, timeout), timeout + LINGER);
    for (proxy->close_message = TY_CLOSE_BEGUN; proxy->close_message < TY_CLOSE_KINDS;
         proxy->close_message++) {
        send_close_message(proxy, proxy->close_message, ty_notice_closed(proxy->setup.rank));
        uint64_t idle_limit = TY_MIN(orderly ? LINGER : LINGER_FAILED, timeout);
        orderly &= work_until(proxy, has_acks, idle_limit, timeout + idle_limit);
    }
}

static void *run(void *argument)
{
    ty_proxy *proxy = argument;
    pthread_mutex_lock(&proxy->progress_lock);
    serve(proxy);
    /* A posted write over TCP cannot be cancelled, but it reads nothing once polling stops. So the
     * device may then have all of its queue back, and the transport must never be polled again. */
    if (proxy->has_zero_copied) {
        TAILQ_INIT(&proxy->holders);
        ty_requests_report(proxy);
    }
    pthread_mutex_unlock(&proxy->progress_lock);
    return NULL;
}

ty_status ty_proxy_start(ty_proxy *proxy, ty_interrupted_fn gives_up, void *context)
{
    TY_TRY(ty_thread_start(&proxy->thread, "ty-proxy", run, proxy));
    proxy->started = true;
    int32_t last = -1, awaited;
    ty_stopwatch watch = {0};
    uint64_t since = 0;
    while ((awaited = __atomic_load_n(&proxy->awaited, __ATOMIC_RELAXED)) >= 0) {
        uint64_t now = ty_stopwatch_read(&watch);
        since = awaited == last ? since : now;
        last = awaited;
        if (gives_up(context))
            return ty_fail(TY_ABORTED, -1, "interrupted while connecting to other islands");
        if (now - since > proxy->setup.timeout_ns)
            return ty_fail_peer(
                TY_CAUSE_LINK, awaited,
                "nothing came from rank %d within %g s, over %s on %s; check the firewall, "
                "or name another interface in TOKENYARD_INTERFACE",
                awaited, (double)proxy->setup.timeout_ns / TY_SECOND, proxy->transport->provider,
                proxy->transport->nic);
        ty_clock_sleep(TY_MIN(TY_MILLISECOND + (now - since) / 4, TY_TICK));
    }
    return TY_OK;
}

void ty_proxy_stop(ty_proxy *proxy)
{
    if (!proxy->started)
        return;
    __atomic_store_n(&proxy->stopping, 1, __ATOMIC_RELEASE); /* pairs with is_stopped */
    eventfd_write(proxy->doorbell, 1);
    pthread_join(proxy->thread, NULL);
}
