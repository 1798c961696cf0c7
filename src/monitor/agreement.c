/* How survivors agree on who they are, with no leader and no all-gather of the caller's.
 *
 * Each has a roll, from which it strikes whoever it will not wait for, and whoever a rank on it has
 * struck. Rolls only shrink, so they converge. A meeting ends when every rank on the roll has
 * brought a note for that very roll. If the roll shrinks meanwhile, all start again from the first.
 */
#include <string.h>

#include "monitor/state.h"
#include "os/clock.h"
#include "os/error.h"

static bool may_recur(const ty_verdict *verdict)
{
    ty_cause cause = ty_cause_of(verdict);
    return cause == TY_CAUSE_FROZEN || cause == TY_CAUSE_ABSENT || cause == TY_CAUSE_LINK;
}

void ty_watch_strike(ty_watch *watch, const int32_t *ranks, int32_t count)
{
    pthread_mutex_lock(&watch->lock);
    const ty_verdict *verdict = &watch->own.verdict;
    const int32_t *host_of = watch->hosts.of;
    bool is_cut_off =
        verdict->finding == TY_FOUND_CUT_OFF && host_of[verdict->root] == host_of[watch->rank];
    if (ty_has_verdict(&watch->own, watch->evidence.epoch) && may_recur(verdict))
        ty_strike_off(watch, is_cut_off ? watch->rank : verdict->root);
    for (int32_t i = 0; i < count && !watch->outcast; i++)
        ty_strike_off(watch, ranks[i]);
    pthread_mutex_unlock(&watch->lock);
}

static bool has_shrunk(const ty_watch *watch)
{
    return !ty_same_roll(&watch->roll, &watch->sitting);
}

bool ty_watch_has_lost_ranks(ty_watch *watch)
{
    pthread_mutex_lock(&watch->lock);
    for (int32_t rank = 0; rank < watch->ranks; rank++)
        if (ty_shows(&watch->evidence, rank, TY_PULSE_EXITED))
            ty_strike_off(watch, rank);
    bool has_lost = watch->meeting && !watch->outcast && has_shrunk(watch);
    pthread_mutex_unlock(&watch->lock);
    return has_lost;
}

void ty_watch_strike_all(ty_watch *watch)
{
    pthread_mutex_lock(&watch->lock);
    for (int32_t rank = 0; rank < watch->ranks; rank++)
        if (rank != watch->rank)
            ty_strike_off(watch, rank);
    pthread_mutex_unlock(&watch->lock);
}

void ty_watch_heed_rolls(ty_watch *watch, bool heeds)
{
    pthread_mutex_lock(&watch->lock);
    watch->ignores_rolls = !heeds;
    pthread_mutex_unlock(&watch->lock);
}

static void bring_note(ty_watch *watch, const void *bytes)
{
    ty_note note = {.roll = ty_checksum(1, watch->sitting.bits, sizeof watch->sitting.bits),
                    .meeting = ++watch->meeting};
    memcpy(note.bytes, bytes, sizeof note.bytes);
    ty_seal_record(watch->board->job, watch->rank, ++watch->notes, &note, sizeof note);
    *ty_note_in(watch->gazette, watch->ranks, watch->rank, note.meeting) = note;
    watch->note_news++;
}

static const ty_note *note_of(const ty_watch *watch, int32_t rank)
{
    const ty_note *own = ty_note_in(watch->gazette, watch->ranks, watch->rank, watch->meeting);
    const ty_note *its = ty_note_in(watch->gazette, watch->ranks, rank, watch->meeting);
    return its->roll == own->roll && its->meeting == own->meeting ? its : NULL;
}

/* A rank that brings other notes than these is only behind with its roll. */
static bool is_still_expected(const ty_watch *watch, int32_t rank, bool patient)
{
    return ty_is_lively(&watch->evidence, rank) &&
           (patient || watch->evidence.pulses[rank].flags & TY_PULSE_MEETING);
}

/* The first rank whose note is missing, or -1. */
static int32_t call_roll(ty_watch *watch, ty_time waited, ty_time patience)
{
    int32_t missing = -1;
    for (int32_t rank = watch->ranks - 1; rank >= 0; rank--) {
        if (!ty_on_roll(&watch->sitting, rank) || note_of(watch, rank))
            continue;
        missing = rank;
        if (!is_still_expected(watch, rank, waited < patience) || waited > 2 * patience)
            ty_strike_off(watch, ty_is_outnumbered(&watch->evidence) ? watch->rank : rank);
    }
    return missing;
}

static ty_status hold_meeting(ty_watch *watch, ty_meeting *meeting)
{
    ty_time began = watch->now;
    bring_note(watch, meeting->mine);
    ty_watch_pause(watch, true);
    for (int32_t missing; (missing = call_roll(watch, watch->now - began,
                                               meeting->patience_ns / TY_MILLISECOND)) >= 0;) {
        if (watch->outcast)
            return ty_watch_fail(watch);
        if (has_shrunk(watch))
            return ty_fail_peer(TY_CAUSE_ABSENT, missing, "rank %d did not come to a meeting",
                                missing);
        if (ty_watch_gives_up(watch, meeting->gives_up, meeting->context)) {
            ty_strike_off(watch, watch->rank); /* its note stands, and it will not bring the next */
            return ty_fail(TY_ABORTED, -1, "interrupted while waiting for rank %d", missing);
        }
        ty_watch_pause(watch, false);
    }
    uint8_t *to = meeting->all;
    for (int32_t rank = 0; rank < watch->ranks; rank++)
        if (ty_on_roll(&watch->sitting, rank))
            to = mempcpy(to, ty_note_in(watch->gazette, watch->ranks, rank, watch->meeting)->bytes,
                         TY_NOTE_BYTES);
    return TY_OK;
}

ty_status ty_watch_meet(ty_watch *watch, ty_meeting *meeting)
{
    pthread_mutex_lock(&watch->lock);
    ty_status status = TY_OK;
    if (watch->evidence.blind) {
        status = ty_fail(TY_UNAVAILABLE, -1,
                         "these hosts share only NVLink, and need libfabric to agree without an "
                         "all-gather: install it, or use ty_group_admit");
    } else if (watch->outcast) {
        status = ty_watch_fail(watch);
    } else {
        if (meeting->is_first && has_shrunk(watch)) {
            watch->sitting = watch->roll;
            watch->meeting = 0;
        }
        watch->own.flags |= TY_PULSE_MEETING;
        status = hold_meeting(watch, meeting);
        watch->own.flags &= ~TY_PULSE_MEETING;
        watch->notes_until = watch->now + 4 * ty_post_period(watch);
    }
    pthread_mutex_unlock(&watch->lock);
    return status;
}

void ty_watch_renew(ty_watch *watch, uint32_t epoch)
{
    pthread_mutex_lock(&watch->lock);
    for (int32_t rank = 0; rank < watch->ranks; rank++)
        if (watch->meeting && !ty_on_roll(&watch->sitting, rank))
            ty_acquaintances(watch->board)[rank].island = -1;
    watch->evidence.epoch = epoch;
    watch->own = (ty_pulse){.seal = watch->own.seal, .epoch = epoch, .verdict = watch->own.verdict};
    watch->stall = 0;
    watch->failed = 0;
    watch->looks_away = false;
    pthread_mutex_unlock(&watch->lock);
}
