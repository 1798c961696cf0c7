/* The ranks as the caller's all-gather joins them. Every stage of a collective ends in a meeting,
 * to which each rank brings its status, so that all go on together or all fail in the same way. */
#ifndef TY_GROUP_BOOTSTRAP_H
#define TY_GROUP_BOOTSTRAP_H

#include "protocol/base.h"

#define TY_NOTE_WORDS 40

/* An all-gather of the library's own, whose errors are worth passing on. */
typedef ty_status (*ty_meet_fn)(void *context, const void *mine, void *all);

typedef struct ty_team {
    int32_t rank, ranks;
    ty_all_gather_fn all_gather;
    ty_meet_fn meet; /* or else this */
    void *context;
    bool regathered;  /* the group has met before, and some ranks may be missing now */
    bool recovers;    /* the next meeting is the first since then */
    bool out_of_step; /* and the last was that for some ranks only */
    int32_t heard;
    int16_t seat_of[TY_MAX_RANKS]; /* each rank's envelope, or -1 */
    struct ty_envelope *envelopes; /* from the last meeting */
    int32_t capacity;
    bool broken; /* the all-gather has failed, so the ranks may no longer be in step */
} ty_team;

/* Takes the options unchecked: a rank whose options are bad still has to say so. */
ty_status ty_team_open(ty_team *team, const ty_group_options *options);
void ty_team_close(ty_team *team);

/* From now on, whoever one of these two joins is the team. */
void ty_team_regather(ty_team *team, ty_all_gather_fn all_gather, ty_meet_fn meet, void *context);

/* `status` is how the stage went here, and goes with the thread's last message. Returns the same on
 * every rank, unless the all-gather fails. */
ty_status ty_team_meet(ty_team *team, ty_status status, const void *note, size_t bytes);

static inline bool ty_team_has(const ty_team *team, int32_t rank)
{
    return team->seat_of[rank] >= 0;
}

/* What `rank` brought to the last meeting; zeros if it is not in the team. */
void ty_team_read_note(const ty_team *team, int32_t rank, void *note, size_t bytes);

typedef struct ty_dissent {
    int32_t rank; /* the first in a minority, or -1 if all agree */
    int32_t its, others;
} ty_dissent;

/* Compares one 32-bit word of the last meeting's notes. */
ty_dissent ty_team_compare(const ty_team *team, size_t word);

#endif
