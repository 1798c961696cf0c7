/* Taking news from other ranks' gazettes, and finding out that a neighbour has died. */
#include <errno.h>

#include "monitor/state.h"

#define POSTHUMOUS (1ULL << 63) /* in the version of a pulse that says its rank has exited */
#define HURRY_MS 500

void ty_keep_pulse(ty_watch *watch, int32_t rank, const ty_pulse *pulse)
{
    ty_pulse *kept = ty_pulse_in(watch->gazette, rank);
    watch->news += pulse->flags != kept->flags || pulse->epoch != kept->epoch ||
                   ty_has_verdict(pulse, pulse->epoch) != ty_has_verdict(kept, kept->epoch);
    if (pulse->flags & ~kept->flags & (TY_PULSE_EXITED | TY_PULSE_FAILED))
        watch->hurry = watch->now + HURRY_MS;
    *kept = *pulse;
    uint32_t epoch = watch->evidence.epoch;
    if (watch->evidence.known[rank].island >= 0 && ty_has_verdict(pulse, epoch) &&
        !ty_has_verdict(&watch->own, epoch))
        watch->own.verdict =
            pulse->verdict; /* at once: the same gazette may strike this rank off */
    watch->stirred[rank] = watch->now;
}

void ty_pronounce_exited(ty_watch *watch, int32_t rank)
{
    ty_pulse last = *ty_pulse_in(watch->gazette, rank);
    if (last.flags & (TY_PULSE_CLOSED | TY_PULSE_EXITED))
        return;
    last.flags |= TY_PULSE_EXITED;
    ty_seal_record(watch->board->job, rank, last.seal.version | POSTHUMOUS, &last, sizeof last);
    ty_keep_pulse(watch, rank, &last);
}

static bool is_newer(const ty_seal *theirs, const ty_seal *ours)
{
    return __atomic_load_n(&theirs->version, __ATOMIC_RELAXED) > ours->version;
}

/* A rank that has been struck off may still pass news on. But its own connections are the likeliest
 * to break, so it is not believed when it says that another has exited. */
static void hear_of(ty_watch *watch, int32_t rank, int32_t teller, const ty_gazette *gazette,
                    bool notes)
{
    uint64_t job = watch->board->job;
    const ty_seal *ours = &ty_pulse_in(watch->gazette, rank)->seal;
    ty_pulse pulse;
    if (is_newer(&ty_pulse_in(gazette, rank)->seal, ours) &&
        ty_copy_pulse(job, watch->ranks, rank, &pulse, gazette) && is_newer(&pulse.seal, ours) &&
        (!(pulse.flags & TY_PULSE_EXITED) || ty_on_roll(&watch->roll, teller)))
        ty_keep_pulse(watch, rank, &pulse);
    for (uint64_t meeting = 0; notes && meeting < 2; meeting++) {
        const ty_note *theirs = ty_note_in(gazette, watch->ranks, rank, meeting);
        ty_note *kept = ty_note_in(watch->gazette, watch->ranks, rank, meeting), note;
        if (is_newer(&theirs->seal, &kept->seal) &&
            ty_copy_record(job, rank, &note, theirs, sizeof note) &&
            is_newer(&note.seal, &kept->seal)) {
            *kept = note;
            watch->note_news++;
        }
    }
}

void ty_strike_off(ty_watch *watch, int32_t rank)
{
    if (rank == watch->rank)
        watch->outcast = true;
    watch->roll.bits[rank / 64] &= ~(1ULL << rank % 64);
}

/* Only a rank on the roll has a say, and none that has left itself off can take others with it. */
static void hear_roll(ty_watch *watch, int32_t rank, const ty_gazette *gazette)
{
    ty_roll theirs;
    if (watch->outcast || watch->ignores_rolls || !ty_on_roll(&watch->roll, rank) ||
        !ty_copy_record(watch->board->job, rank, &theirs, &gazette->roll, sizeof theirs))
        return;
    if (!ty_on_roll(&theirs, rank))
        ty_strike_off(watch, rank);
    else if (!ty_on_roll(&theirs, watch->rank))
        ty_strike_off(watch, watch->rank);
    else
        for (int32_t word = 0; word < TY_MAX_RANKS / 64; word++)
            watch->roll.bits[word] &= theirs.bits[word];
}

/* Neighbours speak for themselves. */
void ty_hear(ty_watch *watch, int32_t teller, const ty_gazette *gazette, bool all, bool notes)
{
    hear_roll(watch, teller, gazette);
    hear_of(watch, teller, teller, gazette, notes);
    for (int32_t other = 0; all && other < watch->ranks; other++)
        if (!watch->boards[other])
            hear_of(watch, other, teller, gazette, notes);
}

/* The lock is taken before the first pulse, and let go only after the last. */
static bool has_ended(ty_board *board)
{
    if (__atomic_load_n(&board->ended, __ATOMIC_ACQUIRE)) /* with the store below */
        return true;
    int outcome = pthread_mutex_trylock(&board->life);
    if (outcome == EOWNERDEAD) {
        __atomic_store_n(&board->ended, 1, __ATOMIC_RELEASE);
        pthread_mutex_consistent(&board->life);
    }
    if (outcome == 0 || outcome == EOWNERDEAD)
        pthread_mutex_unlock(&board->life);
    return outcome == EOWNERDEAD;
}

void ty_hear_neighbours(ty_watch *watch)
{
    ty_ranks near = ty_neighbours(&watch->hosts, watch->rank);
    for (const int32_t *rank = near.at; rank < near.at + near.count; rank++) {
        if (*rank == watch->rank)
            continue;
        const ty_gazette *gazette = ty_gazette_on(watch->boards[*rank], watch->ranks);
        bool ended = watch->stirred[*rank] && has_ended(watch->boards[*rank]);
        ty_hear(watch, *rank, gazette, watch->transport != NULL, watch->anyone_meets);
        if (ended)
            ty_pronounce_exited(watch, *rank);
    }
}
