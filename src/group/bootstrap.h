/* The ranks as the caller's all-gather joins them. Every stage of a collective ends in an exchange,
 * to which each rank brings its status, so that all go on together or all fail in the same way. */
#ifndef TY_GROUP_BOOTSTRAP_H
#define TY_GROUP_BOOTSTRAP_H

#include "protocol/base.h"

#define TY_PAYLOAD_WORDS 40

/* An all-gather of the library's own, whose errors are worth passing on. */
typedef ty_status (*ty_exchange_fn)(void *context, const void *mine, void *all);

typedef struct ty_bootstrap {
    int32_t rank, ranks;
    ty_all_gather_fn all_gather;
    ty_exchange_fn exchange; /* or else this */
    void *context;
    bool regrouped;   /* the group has met before, and some ranks may be missing now */
    bool recovers;    /* the next exchange is the first since then */
    bool out_of_step; /* and the last was that for some ranks only */
    int32_t gathered;
    int16_t index_of[TY_MAX_RANKS]; /* each rank's envelope, or -1 */
    struct ty_envelope *envelopes;  /* from the last exchange */
    int32_t capacity;
    bool broken; /* the all-gather has failed, so the ranks may no longer be in step */
} ty_bootstrap;

/* Takes the options unchecked: a rank whose options are bad still has to say so. */
ty_status ty_bootstrap_open(ty_bootstrap *bootstrap, const ty_group_options *options);
void ty_bootstrap_close(ty_bootstrap *bootstrap);

/* From now on, whoever one of these two joins is the team. */
void ty_bootstrap_regroup(ty_bootstrap *bootstrap, ty_all_gather_fn all_gather,
                          ty_exchange_fn exchange, void *context);

/* `status` is how the stage went here, and goes with the thread's last message. Returns the same on
 * every rank, unless the all-gather fails. */
ty_status ty_bootstrap_exchange(ty_bootstrap *bootstrap, ty_status status, const void *payload,
                                size_t bytes);

static inline bool ty_bootstrap_has(const ty_bootstrap *bootstrap, int32_t rank)
{
    return bootstrap->index_of[rank] >= 0;
}

/* What `rank` brought to the last exchange; zeros if it is not in the team. */
void ty_bootstrap_read(const ty_bootstrap *bootstrap, int32_t rank, void *payload, size_t bytes);

typedef struct ty_outlier {
    int32_t rank; /* the first in a minority, or -1 if all agree */
    int32_t its, others;
} ty_outlier;

/* Compares one 32-bit word of the last exchange's payloads. */
ty_outlier ty_bootstrap_compare(const ty_bootstrap *bootstrap, size_t word);

#endif
