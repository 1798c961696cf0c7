/* A watch's turn: hear the others, look at the device, judge, and renew the pulse. Ticks are slow
 * and gazettes rare while all is well, and both quicken as soon as any rank is in trouble. */
#include <poll.h>
#include <sys/eventfd.h>

#include "monitor/state.h"
#include "os/clock.h"

#define CALM_TICK_MS 100
#define ALARM_TICK_MS 50
#define HURRIED_TICK_MS 4
#define LONGEST_STEP_MS 200 /* of the clock: more than that, and this process was not running */
#define CALM_PERIODS 40     /* between gazettes while all is well */
#define ALARM_MS 150        /* a wait that is worth telling of */
#define STALL_LAPSE_MS 250  /* a stall that has not been renewed for so long is over */
#define MARGIN_MS 100       /* for news on its way */
#define LAST_WORDS_MS 100

/* ---- This rank ------------------------------------------------------------------------------ */

/* A wait that a notice has ended was for the notice's writer. */
static void note_failure(ty_watch *watch, const ty_fault *fault)
{
    bool first_hand = fault->code == TY_FAULT_ABORTED ||
                      (fault->code == TY_FAULT_TIMEOUT && fault->values[2] == watch->rank);
    watch->own.flags |= TY_PULSE_FAILED;
    watch->own.fault = (uint8_t)fault->code;
    watch->own.what = (uint8_t)fault->values[0];
    watch->own.culprit = (int16_t)fault->rank;
    watch->own.awaited = (int16_t)(first_hand ? fault->rank : fault->values[2]);
}

void ty_watch_look(ty_watch *watch)
{
    const ty_report *report = watch->report;
    ty_pulse *own = &watch->own;
    /* With the back end's release of `failed`, which follows the failure and its stall. */
    bool failed = __atomic_load_n(&report->failed, __ATOMIC_ACQUIRE);
    ty_stall stall = {.word = __atomic_load_n(&report->stall, __ATOMIC_RELAXED)};
    if (stall.word != watch->stall)
        watch->stalled = watch->now;
    watch->stall = stall.word;
    bool waits =
        stall.wait.milliseconds >= ALARM_MS && watch->now - watch->stalled < STALL_LAPSE_MS;
    own->flags = (own->flags & ~TY_PULSE_WAITING) | (waits && !failed ? TY_PULSE_WAITING : 0);
    own->calls = __atomic_load_n(&report->calls, __ATOMIC_RELAXED);
    own->waited_ms = stall.wait.milliseconds;
    own->awaited = stall.wait.peer;
    own->what = stall.wait.what;
    own->kind = stall.wait.kind;
    if (failed)
        note_failure(watch, &report->failure);
    else if (__atomic_load_n(&report->abort, __ATOMIC_RELAXED))
        note_failure(watch, &(ty_fault){.code = TY_FAULT_ABORTED, .rank = watch->rank});
}

static void publish(ty_watch *watch)
{
    uint64_t job = watch->board->job, version = watch->own.seal.version + 1;
    ty_seal_record(job, watch->rank, version, &watch->own, sizeof watch->own);
    ty_seal_record(job, watch->rank, version, &watch->roll, sizeof watch->roll);
    ty_keep_pulse(watch, watch->rank, &watch->own);
    watch->news += !ty_same_roll(&watch->gazette->roll, &watch->roll);
    watch->gazette->roll = watch->roll;
}

/* Rows that a far rank sent before it exited may still be on their way. */
static void tell_device_of_exits(ty_watch *watch)
{
    ty_report *report = watch->report;
    for (int32_t rank = 0; rank < watch->ranks; rank++) {
        bool is_due = watch->boards[rank] || watch->now - watch->stirred[rank] >= MARGIN_MS;
        if (report->exited[rank] || !ty_shows(&watch->evidence, rank, TY_PULSE_EXITED) || !is_due)
            continue;
        __atomic_store_n(&report->exited[rank], 1, __ATOMIC_RELAXED);
        /* With the acquire in the cold part of the device's wait. */
        __atomic_store_n(&report->news, report->news + 1, __ATOMIC_RELEASE);
    }
}

/* ---- The group ------------------------------------------------------------------------------ */

static ty_time since(const ty_watch *watch, ty_time start, bool goes_on)
{
    return !goes_on ? 0 : start ? start : watch->now;
}

/* Far ranks are seldom heard of while all is well, so their quiet counts only from an alarm. */
static void take_stock(ty_watch *watch)
{
    const ty_testimony *evidence = &watch->evidence;
    bool trouble = watch->now < watch->hurry, failure = false;
    watch->anyone_meets = watch->now < watch->notes_until;
    for (int32_t rank = 0; rank < watch->ranks; rank++) {
        ty_time overdue = watch->boards[rank] ? watch->stirred[rank]
                          : watch->alarmed    ? TY_MAX(watch->stirred[rank], watch->alarmed)
                                              : watch->now;
        ty_acquaintances(watch->board)[rank].quiet_ms = (uint32_t)(watch->now - overdue);
        bool lively = ty_is_lively(evidence, rank);
        failure |= ty_shows(evidence, rank, TY_PULSE_FAILED);
        trouble |= lively && ty_shows(evidence, rank, TY_PULSE_WAITING | TY_PULSE_RECOVERING);
        watch->anyone_meets |= lively && evidence->pulses[rank].flags & TY_PULSE_MEETING;
    }
    watch->alarmed = since(watch, watch->alarmed, trouble || failure || watch->anyone_meets);
    watch->failed = since(watch, watch->failed, failure);

    ty_time silence = watch->transport ? ty_post_silence(watch) : 0;
    bool deaf = watch->alarmed && TY_MIN(silence, watch->now - watch->alarmed) > evidence->stale_ms;
    watch->own.silent_ms = (uint32_t)silence;
    watch->own.flags = (watch->own.flags & ~TY_PULSE_DEAF) | (deaf ? TY_PULSE_DEAF : 0);
}

static bool is_settled(const ty_watch *watch)
{
    ty_time margin = MARGIN_MS + (watch->transport ? 2 * ty_post_period(watch) : 0);
    if (watch->transport && watch->now - watch->alarmed < watch->evidence.stale_ms + margin)
        return false; /* a dead link would not show yet */
    for (int32_t rank = 0; rank < watch->ranks; rank++)
        if (ty_is_lively(&watch->evidence, rank) && watch->stirred[rank] < watch->failed + margin)
            return false;
    return true;
}

/* The lowest lively rank judges, so that all get one answer. Any other does so only if that answer
 * is long overdue. */
static void judge(ty_watch *watch)
{
    ty_testimony *evidence = &watch->evidence;
    int32_t judge = -1;
    for (int32_t rank = 0; rank < watch->ranks; rank++) {
        const ty_pulse *pulse = &evidence->pulses[rank];
        if (evidence->known[rank].island >= 0 && ty_has_verdict(pulse, evidence->epoch)) {
            watch->own.verdict = pulse->verdict;
            return;
        }
        if (judge < 0 && ty_is_lively(evidence, rank) && pulse->epoch == evidence->epoch)
            judge = rank;
    }
    if (!watch->failed)
        return;
    ty_time waited = watch->now - watch->failed, patience = 2 * (ty_time)evidence->stale_ms;
    evidence->settled = is_settled(watch);
    evidence->overdue = waited > patience;
    if (judge == watch->rank || waited > 2 * patience) {
        ty_verdict verdict = ty_find_verdict(evidence);
        watch->own.verdict = verdict.finding ? verdict : watch->own.verdict;
    }
}

/* Whether somebody is waiting for a verdict or a meeting. */
static bool is_hurried(const ty_watch *watch)
{
    bool awaits_verdict = watch->failed && !ty_has_verdict(&watch->own, watch->evidence.epoch) &&
                          watch->now - watch->failed <= 5 * (ty_time)watch->evidence.stale_ms;
    return watch->now < watch->hurry || awaits_verdict || watch->anyone_meets;
}

static void send_if_due(ty_watch *watch)
{
    ty_time period = ty_post_period(watch) * (watch->alarmed ? 1 : CALM_PERIODS);
    ty_post_send(watch, watch->now - watch->sent >= period);
}

static void take_turn(ty_watch *watch)
{
    if (watch->transport)
        ty_post_receive(watch);
    ty_hear_neighbours(watch);
    if (!watch->looks_away) {
        ty_watch_look(watch);
        tell_device_of_exits(watch);
    }
    publish(watch);
    take_stock(watch);
    if (!ty_has_verdict(&watch->own, watch->evidence.epoch)) {
        judge(watch);
        if (ty_has_verdict(&watch->own, watch->evidence.epoch))
            watch->hurry = watch->now + MARGIN_MS;
    }
    publish(watch);
    if (watch->transport)
        send_if_due(watch);
}

/* ---- The thread ----------------------------------------------------------------------------- */

static ty_time tick_of(const ty_watch *watch)
{
    if (is_hurried(watch) || (watch->transport && ty_post_stranger(watch) >= 0))
        return HURRIED_TICK_MS + (ty_time)watch->ranks / 16;
    return watch->alarmed ? ALARM_TICK_MS : CALM_TICK_MS;
}

/* Without the lock: only this thread uses the transport. */
static void rest(ty_watch *watch, ty_time milliseconds)
{
    pthread_mutex_unlock(&watch->lock);
    if (watch->transport)
        watch->transport->sleep(watch->transport, watch->bell, milliseconds * TY_MILLISECOND);
    else
        poll(&(struct pollfd){.fd = watch->bell, .events = POLLIN}, 1, (int)milliseconds);
    eventfd_t rings = 0;
    bool rung = eventfd_read(watch->bell, &rings) == 0;
    pthread_mutex_lock(&watch->lock);
    watch->due = rung ? 0 : watch->due;

    uint64_t now = ty_clock_now(), before = watch->board->tick_ns;
    watch->now += TY_MIN(now / TY_MILLISECOND - before / TY_MILLISECOND, LONGEST_STEP_MS);
    watch->board->tick_ns = now;
}

static void say_last_words(ty_watch *watch)
{
    ty_time end = watch->now + LAST_WORDS_MS;
    watch->own.flags |= TY_PULSE_CLOSED;
    publish(watch);
    for (int flight = 0; watch->transport && flight < 2; flight++) {
        ty_post_send(watch, true); /* the first leaves out those with a gazette on its way */
        for (ty_post_receive(watch); ty_post_is_busy(watch) && watch->now < end;
             ty_post_receive(watch))
            rest(watch, 1);
    }
}

void *ty_watch_run(void *argument)
{
    ty_watch *watch = argument;
    pthread_mutex_lock(&watch->board->life);
    pthread_mutex_lock(&watch->lock);
    while (!watch->stops) {
        if (watch->now >= watch->due) {
            take_turn(watch);
            watch->due = watch->now + tick_of(watch);
        } else if (watch->transport) {
            uint64_t news = watch->news;
            ty_post_receive(watch);
            if (watch->now < watch->hurry || watch->news != news)
                watch->due = TY_MIN(watch->due, watch->now + HURRIED_TICK_MS);
        }
        rest(watch, watch->due - watch->now);
    }
    say_last_words(watch);
    pthread_mutex_unlock(&watch->lock);
    pthread_mutex_unlock(&watch->board->life);
    return NULL;
}

void ty_watch_pause(ty_watch *watch, bool ring)
{
    if (ring)
        eventfd_write(watch->bell, 1);
    pthread_mutex_unlock(&watch->lock);
    ty_clock_sleep(TY_MILLISECOND * (1 + (uint64_t)watch->ranks / 16));
    pthread_mutex_lock(&watch->lock);
}
