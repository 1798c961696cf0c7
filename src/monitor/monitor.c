/* Making a watch, asking it why the group has failed, and taking it apart. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <unistd.h>

#include "monitor/state.h"
#include "os/clock.h"
#include "os/error.h"
#include "os/thread.h"

/* A busy machine can keep a thread waiting for some tenths of a second. */
#define LEAST_STALE_MS 600
#define MOST_STALE_MS 5000

static void set_up_board(ty_watch *watch)
{
    ty_board *board = watch->board;
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&board->life, &attributes);
    pthread_mutexattr_destroy(&attributes);
    board->rank = watch->rank;
    board->ranks = watch->ranks;
    board->pid = getpid();
    for (int32_t rank = 0; rank < watch->ranks; rank++) {
        ty_acquaintances(board)[rank].island = watch->hosts.of[rank];
        watch->roll.bits[rank / 64] |= (uint64_t)(watch->hosts.of[rank] >= 0) << rank % 64;
    }
}

static ty_testimony evidence_of(const ty_watch *watch, uint32_t epoch)
{
    uint64_t timeout_ms = watch->timeout_ns / TY_MILLISECOND;
    uint64_t stale_ms = TY_MIN(TY_MAX(timeout_ms / 2, LEAST_STALE_MS), MOST_STALE_MS);
    return (ty_testimony){.ranks = watch->ranks,
                          .rank = watch->rank,
                          .epoch = epoch,
                          .pulses = ty_pulse_in(watch->gazette, 0),
                          .known = ty_acquaintances(watch->board),
                          .stale_ms = (uint32_t)TY_MAX(stale_ms, 8 * ty_post_period(watch)),
                          .stuck_ms = (uint32_t)TY_MIN(timeout_ms / 2, UINT32_MAX),
                          .blind = watch->hosts.count > 1 && !watch->transport};
}

ty_status ty_watch_create(const ty_watch_setup *setup, ty_transport *transport,
                          ty_watch_greeting *greeting, ty_watch **made)
{
    ty_watch *watch = *made = calloc(1, sizeof *watch);
    if (!watch) {
        if (transport)
            transport->close(transport);
        return ty_fail(TY_NO_MEMORY, -1, "no host memory for a watch");
    }
    pthread_mutex_init(&watch->lock, NULL);
    watch->hosts = *setup->hosts;
    watch->rank = setup->rank;
    watch->ranks = setup->hosts->ranks;
    watch->timeout_ns = setup->timeout_ns;
    watch->report = setup->report;
    memcpy(watch->boards, setup->boards, (size_t)watch->ranks * sizeof(ty_board *));
    watch->board = watch->boards[watch->rank];
    watch->gazette = ty_gazette_on(watch->board, watch->ranks);
    watch->now = 1;
    watch->own.epoch = setup->epoch;
    watch->looks_away = true;
    watch->transport = transport;
    set_up_board(watch);

    watch->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    uint64_t secrets[2];
    if (watch->bell < 0 || getrandom(secrets, sizeof secrets, 0) < 0)
        return ty_fail(TY_SYSTEM, -1, "cannot set up a watch: %s", strerror(errno));
    *greeting = (ty_watch_greeting){.secret = secrets[0], .job = secrets[1]};
    gethostname(greeting->host, sizeof greeting->host - 1); /* a long name is cut short */
    if (transport)
        TY_TRY(ty_post_open(watch, greeting));
    watch->evidence = evidence_of(watch, setup->epoch);
    return TY_OK;
}

static ty_status await_correspondents(ty_watch *watch, ty_interrupted_fn gives_up, void *context)
{
    uint64_t since = 0;
    for (int32_t last = -1, stranger; (stranger = ty_post_stranger(watch)) >= 0; last = stranger) {
        since = stranger == last ? since : ty_clock_now();
        if (ty_clock_now() - since > watch->timeout_ns)
            return ty_fail_peer(TY_CAUSE_LINK, stranger,
                                "no pulse came from rank %d within %g s, over %s on %s", stranger,
                                (double)watch->timeout_ns / TY_SECOND, watch->transport->provider,
                                watch->transport->nic);
        if (ty_watch_gives_up(watch, gives_up, context))
            return ty_fail(TY_ABORTED, -1, "interrupted while connecting to other hosts");
        ty_watch_pause(watch, false);
    }
    return TY_OK;
}

ty_status ty_watch_start(ty_watch *watch, const ty_watch_greeting *greetings,
                         ty_interrupted_fn gives_up, void *context)
{
    ty_board *board = watch->board;
    for (int32_t rank = 0; rank < watch->ranks; rank++)
        memcpy(ty_acquaintances(board)[rank].host, greetings[rank].host, TY_HOST_NAME_BYTES - 1);
    board->job = greetings[watch->hosts.members[0]].job;
    board->stale_ms = watch->evidence.stale_ms;
    board->tick_ns = ty_clock_now();
    board->magic = TY_BOARD_MAGIC;
    if (watch->transport)
        TY_TRY(ty_post_introduce(watch, greetings));
    TY_TRY(ty_thread_start(&watch->thread, "ty-watch", ty_watch_run, watch));
    watch->started = true;

    pthread_mutex_lock(&watch->lock);
    while (!watch->stirred[watch->rank]) { /* only then does it hold `life` */
        pthread_mutex_unlock(&watch->lock);
        ty_clock_sleep(TY_MILLISECOND / 10);
        pthread_mutex_lock(&watch->lock);
    }
    ty_status status = watch->transport ? await_correspondents(watch, gives_up, context) : TY_OK;
    pthread_mutex_unlock(&watch->lock);
    return status;
}

void ty_watch_destroy(ty_watch *watch)
{
    if (!watch)
        return;
    if (watch->started) {
        pthread_mutex_lock(&watch->lock);
        watch->stops = true;
        pthread_mutex_unlock(&watch->lock);
        eventfd_write(watch->bell, 1);
        pthread_join(watch->thread, NULL);
    }
    watch->board->magic = 0;
    ty_post_close(watch);
    if (watch->bell >= 0)
        close(watch->bell);
    pthread_mutex_destroy(&watch->lock);
    free(watch);
}

/* The others may hear of it from the device before they do from the pulse, but wait for both. */
void ty_watch_look_away(ty_watch *watch, bool recovers)
{
    pthread_mutex_lock(&watch->lock);
    if (!watch->looks_away)
        ty_watch_look(watch);
    watch->looks_away = true;
    watch->own.flags &= ~TY_PULSE_WAITING;
    watch->own.flags |= recovers ? TY_PULSE_RECOVERING : 0;
    eventfd_write(watch->bell, 1);
    pthread_mutex_unlock(&watch->lock);
}

ty_status ty_watch_fail(const ty_watch *watch)
{
    const ty_verdict *verdict = &watch->own.verdict;
    char words[TY_MESSAGE_BYTES] = "";
    bool judged = ty_has_verdict(&watch->own, watch->evidence.epoch);
    if (judged)
        ty_word_verdict(verdict, watch->evidence.known, words, sizeof words);
    if (!watch->outcast && ty_cause_of(verdict) == TY_CAUSE_ABSENT)
        return ty_fail_peer(TY_CAUSE_ABSENT, verdict->root, "%s (the timeout is %g s)", words,
                            (double)watch->timeout_ns / TY_SECOND);
    if (!watch->outcast)
        return ty_fail_peer(ty_cause_of(verdict), verdict->root, "%s", words);
    bool is_blamed = judged && verdict->root == watch->rank;
    return ty_fail_peer(is_blamed ? ty_cause_of(verdict) : TY_CAUSE_ABSENT, watch->rank,
                        "rank %d has been left out of the group%s%s", watch->rank,
                        judged ? ", after " : "", words);
}

/* The thread judges by itself in the end, and its clock runs whenever this one's does. */
ty_status ty_watch_explain(ty_watch *watch)
{
    pthread_mutex_lock(&watch->lock);
    ty_watch_pause(watch, true);
    while (!ty_has_verdict(&watch->own, watch->evidence.epoch) && !watch->outcast)
        ty_watch_pause(watch, false);
    ty_status status = ty_watch_fail(watch);
    pthread_mutex_unlock(&watch->lock);
    return status;
}

bool ty_watch_gives_up(ty_watch *watch, ty_interrupted_fn gives_up, void *context)
{
    if (watch->now - watch->asked < TY_TICK / TY_MILLISECOND)
        return false;
    watch->asked = watch->now;
    pthread_mutex_unlock(&watch->lock);
    bool answer = gives_up(context);
    pthread_mutex_lock(&watch->lock);
    return answer;
}
