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
    uint8_t regrouped, recovers;
    int32_t payload[TY_PAYLOAD_WORDS];
    char message[328];
} ty_envelope;

static_assert(sizeof(ty_envelope) == TY_PAYLOAD_BYTES,
              "all versions must be able to tell each other theirs");

ty_status ty_bootstrap_open(ty_bootstrap *bootstrap, const ty_group_options *options)
{
    if (!options->all_gather && options->ranks != 1)
        return TY_REFUSE("options.all_gather is NULL, but options.ranks is %d", options->ranks);
    /* The all-gather writes as many envelopes as there really are ranks, whatever this one thinks.
     */
    int32_t capacity = TY_MAX(options->ranks, TY_MAX_RANKS);
    *bootstrap = (ty_bootstrap){.rank = options->rank,
                                .ranks = options->ranks,
                                .all_gather = options->all_gather,
                                .context = options->context,
                                .regrouped = options->joins != 0,
                                .envelopes = calloc((size_t)capacity, sizeof(ty_envelope)),
                                .capacity = capacity};
    if (!bootstrap->envelopes)
        return ty_fail(TY_NO_MEMORY, -1, "no host memory to hear from %d ranks", capacity);
    return TY_OK;
}

void ty_bootstrap_close(ty_bootstrap *bootstrap)
{
    free(bootstrap->envelopes);
    bootstrap->envelopes = NULL;
}

void ty_bootstrap_regroup(ty_bootstrap *bootstrap, ty_all_gather_fn all_gather,
                          ty_exchange_fn exchange, void *context)
{
    bootstrap->all_gather = all_gather;
    bootstrap->exchange = exchange;
    bootstrap->context = context;
    bootstrap->regrouped = true;
    bootstrap->recovers = true;
}

static int32_t word_at(const ty_bootstrap *bootstrap, int32_t rank, size_t offset)
{
    int32_t word;
    memcpy(&word, (const char *)&bootstrap->envelopes[rank] + offset, sizeof word);
    return word;
}

/* The rank in a seat. Before a group exists, its own word for it may be wrong. */
static int32_t rank_at(const ty_bootstrap *bootstrap, int32_t index)
{
    return bootstrap->envelopes[index].regrouped ? bootstrap->envelopes[index].rank : index;
}

/* The value that most ranks hold wins; among equals, the lowest rank's. */
static ty_outlier vote(const ty_bootstrap *bootstrap, int32_t ranks, size_t offset)
{
    int32_t common = 0, most = 0;
    for (int32_t r = 0; most < ranks - r; r++) {
        int32_t candidate = word_at(bootstrap, r, offset), votes = 0;
        for (int32_t other = r; other < ranks; other++)
            votes += word_at(bootstrap, other, offset) == candidate;
        if (votes > most) {
            most = votes;
            common = candidate;
        }
    }
    for (int32_t r = 0; r < ranks; r++)
        if (word_at(bootstrap, r, offset) != common)
            return (ty_outlier){rank_at(bootstrap, r), word_at(bootstrap, r, offset), common};
    return (ty_outlier){-1, common, common};
}

/* A rank that only saw a peer give up has less to tell than that peer. */
static ty_status first_failure(const ty_bootstrap *bootstrap, int32_t ranks)
{
    const ty_envelope *envelopes = bootstrap->envelopes;
    int32_t reporter = -1;
    for (int32_t r = ranks - 1; r >= 0; r--) {
        int32_t status = envelopes[r].status;
        bool has_cause = reporter >= 0 && envelopes[reporter].status != TY_PEER;
        if (status != TY_OK && !(status == TY_PEER && has_cause))
            reporter = r;
    }
    if (reporter < 0)
        return TY_OK;
    const ty_envelope *report = &envelopes[reporter];
    int32_t rank = rank_at(bootstrap, reporter);
    return ty_error_because((ty_cause)report->cause,
                            ty_fail((ty_status)report->status,
                                    report->culprit < 0 ? rank : report->culprit, "rank %d: %.*s",
                                    rank, (int)sizeof report->message, report->message));
}

static ty_status check_new_member(const ty_envelope *envelope, int32_t index, int32_t count)
{
    if (envelope->ranks != count)
        return ty_fail(TY_MISMATCH, index, "rank %d has ranks %d, but the all-gather joins %d",
                       index, envelope->ranks, count);
    if (envelope->rank != index)
        return ty_fail(TY_MISMATCH, index, "rank %d of the all-gather has options.rank %d", index,
                       envelope->rank);
    return TY_OK;
}

static ty_status check_old_member(const ty_bootstrap *bootstrap, int32_t index)
{
    const ty_envelope *envelope = &bootstrap->envelopes[index], *first = bootstrap->envelopes;
    if (!envelope->regrouped)
        return ty_fail(TY_MISMATCH, envelope->rank,
                       "rank %d wants a new group, while others want to go on with one; set "
                       "options.joins",
                       envelope->rank);
    if (envelope->ranks != first->ranks)
        return ty_fail(TY_MISMATCH, envelope->rank, "rank %d has ranks %d, but rank %d has %d",
                       envelope->rank, envelope->ranks, first->rank, first->ranks);
    if (envelope->rank < 0 || envelope->rank >= bootstrap->ranks)
        return ty_fail(TY_MISMATCH, -1, "the all-gather has a rank %d, but there are only %d",
                       envelope->rank, bootstrap->ranks);
    if (index > 0 && envelope->rank <= envelope[-1].rank)
        return ty_fail(TY_MISMATCH, envelope->rank,
                       "the all-gather has rank %d after rank %d, but its ranks must ascend",
                       envelope->rank, envelope[-1].rank);
    return TY_OK;
}

/* The library's own all-gather may join a rank that recovers with one that makes a buffer. */
static ty_status check_step(ty_bootstrap *bootstrap, int32_t ranks)
{
    for (int32_t index = 1; bootstrap->exchange && index < ranks; index++) {
        if (bootstrap->envelopes[index].recovers == bootstrap->envelopes->recovers)
            continue;
        int32_t rank = rank_at(bootstrap, bootstrap->envelopes->recovers ? 0 : index);
        bootstrap->out_of_step = true;
        return ty_fail_peer(TY_CAUSE_MISMATCH, rank,
                            "rank %d has begun a recovery that the others must join", rank);
    }
    return TY_OK;
}

static ty_status check_envelopes(ty_bootstrap *bootstrap, int32_t ranks)
{
    static const ty_field version = {.name = "the wire version of the library"};
    ty_outlier outlier = vote(bootstrap, ranks, offsetof(ty_envelope, wire_version));
    if (outlier.rank >= 0)
        return ty_fail_mismatch(outlier.rank, &version, outlier.its, outlier.others);
    TY_TRY(check_step(bootstrap, ranks));
    TY_TRY(first_failure(bootstrap, ranks));
    bool regrouped = false;
    for (int32_t index = 0; index < ranks; index++)
        regrouped |= bootstrap->envelopes[index].regrouped != 0;
    for (int32_t index = 0; index < ranks; index++)
        TY_TRY(regrouped ? check_old_member(bootstrap, index)
                         : check_new_member(&bootstrap->envelopes[index], index, ranks));
    memset(bootstrap->index_of, -1, sizeof bootstrap->index_of);
    for (int32_t index = 0; index < ranks; index++)
        bootstrap->index_of[bootstrap->envelopes[index].rank] = (int16_t)index;
    if (!ty_bootstrap_has(bootstrap, bootstrap->rank))
        return ty_fail(TY_MISMATCH, bootstrap->rank, "the all-gather has left out rank %d",
                       bootstrap->rank);
    return TY_OK;
}

ty_status ty_bootstrap_exchange(ty_bootstrap *bootstrap, ty_status status, const void *payload,
                                size_t bytes)
{
    ty_envelope mine = {.wire_version = TY_WIRE_VERSION,
                        .rank = bootstrap->rank,
                        .ranks = bootstrap->ranks,
                        .status = status,
                        .regrouped = bootstrap->regrouped,
                        .recovers = bootstrap->recovers};
    if (bytes)
        memcpy(mine.payload, payload, bytes);
    if (status != TY_OK) {
        mine.culprit = ty_error_rank();
        mine.cause = (int16_t)ty_error_cause();
        snprintf(mine.message, sizeof mine.message, "%s", ty_error_message());
    }

    int result = 0;
    memset(bootstrap->envelopes, 0,
           (size_t)(bootstrap->broken ? bootstrap->capacity : bootstrap->gathered) * sizeof mine);
    bootstrap->recovers = bootstrap->out_of_step = false;
    bootstrap->broken = true;
    if (bootstrap->exchange)
        TY_TRY(bootstrap->exchange(bootstrap->context, &mine, bootstrap->envelopes));
    else if (bootstrap->all_gather)
        result =
            bootstrap->all_gather(bootstrap->context, &mine, bootstrap->envelopes, sizeof mine);
    else
        bootstrap->envelopes[0] = mine;
    int32_t gathered = 0;
    while (gathered < bootstrap->capacity && bootstrap->envelopes[gathered].wire_version != 0)
        gathered++;

    bootstrap->gathered = gathered;
    bootstrap->broken = result != 0 || gathered == 0;
    if (!bootstrap->broken)
        return check_envelopes(bootstrap, gathered);
    if (status != TY_OK)
        return ty_fail(status, mine.culprit, "%s (and the all-gather failed)", mine.message);
    if (result != 0)
        return ty_fail(TY_SYSTEM, -1, "the all-gather failed: it returned %d", result);
    return ty_fail(TY_SYSTEM, -1, "the all-gather returned 0, but gathered nothing from rank 0");
}

void ty_bootstrap_read(const ty_bootstrap *bootstrap, int32_t rank, void *payload, size_t bytes)
{
    if (ty_bootstrap_has(bootstrap, rank))
        memcpy(payload, bootstrap->envelopes[bootstrap->index_of[rank]].payload, bytes);
    else
        memset(payload, 0, bytes);
}

ty_outlier ty_bootstrap_compare(const ty_bootstrap *bootstrap, size_t word)
{
    return vote(bootstrap, bootstrap->gathered,
                offsetof(ty_envelope, payload) + word * sizeof(int32_t));
}
