#include "group/bootstrap.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "group/arguments.h"
#include "group/faults.h"
#include "monitor/heartbeat.h"

typedef struct ty_envelope {
    int32_t wire_version; /* never zero */
    int32_t rank, ranks;
    int32_t status, culprit;
    int16_t cause;
    uint8_t regathered, recovers;
    int32_t note[TY_NOTE_WORDS];
    char message[328];
} ty_envelope;

static_assert(sizeof(ty_envelope) == TY_NOTE_BYTES,
              "all versions must be able to tell each other theirs");

ty_status ty_team_open(ty_team *team, const ty_group_options *options)
{
    if (!options->all_gather && options->ranks != 1)
        return TY_REFUSE("options.all_gather is NULL, but options.ranks is %d", options->ranks);
    /* The all-gather writes as many envelopes as there really are ranks, whatever this one thinks.
     */
    int32_t capacity = TY_MAX(options->ranks, TY_MAX_RANKS);
    *team = (ty_team){.rank = options->rank,
                      .ranks = options->ranks,
                      .all_gather = options->all_gather,
                      .context = options->context,
                      .regathered = options->joins != 0,
                      .envelopes = calloc((size_t)capacity, sizeof(ty_envelope)),
                      .capacity = capacity};
    if (!team->envelopes)
        return ty_fail(TY_NO_MEMORY, -1, "no host memory to hear from %d ranks", capacity);
    return TY_OK;
}

void ty_team_close(ty_team *team)
{
    free(team->envelopes);
    team->envelopes = NULL;
}

void ty_team_regather(ty_team *team, ty_all_gather_fn all_gather, ty_meet_fn meet, void *context)
{
    team->all_gather = all_gather;
    team->meet = meet;
    team->context = context;
    team->regathered = true;
    team->recovers = true;
}

static int32_t word_at(const ty_team *team, int32_t rank, size_t offset)
{
    int32_t word;
    memcpy(&word, (const char *)&team->envelopes[rank] + offset, sizeof word);
    return word;
}

/* The rank in a seat. Before a group exists, its own word for it may be wrong. */
static int32_t name_of(const ty_team *team, int32_t seat)
{
    return team->envelopes[seat].regathered ? team->envelopes[seat].rank : seat;
}

/* The value that most ranks hold wins; among equals, the lowest rank's. */
static ty_dissent vote(const ty_team *team, int32_t ranks, size_t offset)
{
    int32_t common = 0, most = 0;
    for (int32_t r = 0; most < ranks - r; r++) {
        int32_t candidate = word_at(team, r, offset), votes = 0;
        for (int32_t other = r; other < ranks; other++)
            votes += word_at(team, other, offset) == candidate;
        if (votes > most) {
            most = votes;
            common = candidate;
        }
    }
    for (int32_t r = 0; r < ranks; r++)
        if (word_at(team, r, offset) != common)
            return (ty_dissent){name_of(team, r), word_at(team, r, offset), common};
    return (ty_dissent){-1, common, common};
}

/* A rank that only saw a peer give up has less to tell than that peer. */
static ty_status first_failure(const ty_team *team, int32_t ranks)
{
    const ty_envelope *envelopes = team->envelopes;
    int32_t teller = -1;
    for (int32_t r = ranks - 1; r >= 0; r--) {
        int32_t status = envelopes[r].status;
        bool has_cause = teller >= 0 && envelopes[teller].status != TY_PEER;
        if (status != TY_OK && !(status == TY_PEER && has_cause))
            teller = r;
    }
    if (teller < 0)
        return TY_OK;
    const ty_envelope *told = &envelopes[teller];
    int32_t rank = name_of(team, teller);
    return ty_error_because((ty_cause)told->cause,
                            ty_fail((ty_status)told->status,
                                    told->culprit < 0 ? rank : told->culprit, "rank %d: %.*s", rank,
                                    (int)sizeof told->message, told->message));
}

static ty_status check_founder(const ty_envelope *envelope, int32_t seat, int32_t seats)
{
    if (envelope->ranks != seats)
        return ty_fail(TY_MISMATCH, seat, "rank %d has ranks %d, but the all-gather joins %d", seat,
                       envelope->ranks, seats);
    if (envelope->rank != seat)
        return ty_fail(TY_MISMATCH, seat, "rank %d of the all-gather has options.rank %d", seat,
                       envelope->rank);
    return TY_OK;
}

static ty_status check_regathered(const ty_team *team, int32_t seat)
{
    const ty_envelope *envelope = &team->envelopes[seat], *first = team->envelopes;
    if (!envelope->regathered)
        return ty_fail(TY_MISMATCH, envelope->rank,
                       "rank %d wants a new group, while others want to go on with one; set "
                       "options.joins",
                       envelope->rank);
    if (envelope->ranks != first->ranks)
        return ty_fail(TY_MISMATCH, envelope->rank, "rank %d has ranks %d, but rank %d has %d",
                       envelope->rank, envelope->ranks, first->rank, first->ranks);
    if (envelope->rank < 0 || envelope->rank >= team->ranks)
        return ty_fail(TY_MISMATCH, -1, "the all-gather has a rank %d, but there are only %d",
                       envelope->rank, team->ranks);
    if (seat > 0 && envelope->rank <= envelope[-1].rank)
        return ty_fail(TY_MISMATCH, envelope->rank,
                       "the all-gather has rank %d after rank %d, but its ranks must ascend",
                       envelope->rank, envelope[-1].rank);
    return TY_OK;
}

/* The library's own all-gather may join a rank that recovers with one that makes a buffer. */
static ty_status check_step(ty_team *team, int32_t ranks)
{
    for (int32_t seat = 1; team->meet && seat < ranks; seat++) {
        if (team->envelopes[seat].recovers == team->envelopes->recovers)
            continue;
        int32_t rank = name_of(team, team->envelopes->recovers ? 0 : seat);
        team->out_of_step = true;
        return ty_fail_peer(TY_CAUSE_MISMATCH, rank,
                            "rank %d has begun a recovery that the others must join", rank);
    }
    return TY_OK;
}

static ty_status judge(ty_team *team, int32_t ranks)
{
    static const ty_field version = {.name = "the wire version of the library"};
    ty_dissent odd = vote(team, ranks, offsetof(ty_envelope, wire_version));
    if (odd.rank >= 0)
        return ty_fail_mismatch(odd.rank, &version, odd.its, odd.others);
    TY_TRY(check_step(team, ranks));
    TY_TRY(first_failure(team, ranks));
    bool regathered = false;
    for (int32_t seat = 0; seat < ranks; seat++)
        regathered |= team->envelopes[seat].regathered != 0;
    for (int32_t seat = 0; seat < ranks; seat++)
        TY_TRY(regathered ? check_regathered(team, seat)
                          : check_founder(&team->envelopes[seat], seat, ranks));
    memset(team->seat_of, -1, sizeof team->seat_of);
    for (int32_t seat = 0; seat < ranks; seat++)
        team->seat_of[team->envelopes[seat].rank] = (int16_t)seat;
    if (!ty_team_has(team, team->rank))
        return ty_fail(TY_MISMATCH, team->rank, "the all-gather has left out rank %d", team->rank);
    return TY_OK;
}

ty_status ty_team_meet(ty_team *team, ty_status status, const void *note, size_t bytes)
{
    ty_envelope mine = {.wire_version = TY_WIRE_VERSION,
                        .rank = team->rank,
                        .ranks = team->ranks,
                        .status = status,
                        .regathered = team->regathered,
                        .recovers = team->recovers};
    if (bytes)
        memcpy(mine.note, note, bytes);
    if (status != TY_OK) {
        mine.culprit = ty_error_rank();
        mine.cause = (int16_t)ty_error_cause();
        snprintf(mine.message, sizeof mine.message, "%s", ty_error_message());
    }

    int result = 0;
    memset(team->envelopes, 0, (size_t)(team->broken ? team->capacity : team->heard) * sizeof mine);
    team->recovers = team->out_of_step = false;
    team->broken = true;
    if (team->meet)
        TY_TRY(team->meet(team->context, &mine, team->envelopes));
    else if (team->all_gather)
        result = team->all_gather(team->context, &mine, team->envelopes, sizeof mine);
    else
        team->envelopes[0] = mine;
    int32_t heard = 0;
    while (heard < team->capacity && team->envelopes[heard].wire_version != 0)
        heard++;

    team->heard = heard;
    team->broken = result != 0 || heard == 0;
    if (!team->broken)
        return judge(team, heard);
    if (status != TY_OK)
        return ty_fail(status, mine.culprit, "%s (and the all-gather failed)", mine.message);
    if (result != 0)
        return ty_fail(TY_SYSTEM, -1, "the all-gather failed: it returned %d", result);
    return ty_fail(TY_SYSTEM, -1, "the all-gather returned 0, but gathered nothing from rank 0");
}

void ty_team_read_note(const ty_team *team, int32_t rank, void *note, size_t bytes)
{
    if (ty_team_has(team, rank))
        memcpy(note, team->envelopes[team->seat_of[rank]].note, bytes);
    else
        memset(note, 0, bytes);
}

ty_dissent ty_team_compare(const ty_team *team, size_t word)
{
    return vote(team, team->heard, offsetof(ty_envelope, note) + word * sizeof(int32_t));
}
