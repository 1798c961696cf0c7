#include "group/bootstrap.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "group/arguments.h"
#include "monitor/heartbeat.h"

typedef struct ty_bootstrap_message {
    int32_t wire_version; /* never zero */
    int32_t rank, ranks;
    int32_t status, culprit;
    uint8_t cause, kind, regrouped, recovers;
    union {
        int32_t payload[TY_PAYLOAD_WORDS];
        char message[TY_PAYLOAD_WORDS * sizeof(int32_t)]; /* unless the status is TY_OK */
    };
} ty_bootstrap_message;

static_assert(sizeof(ty_bootstrap_message) == TY_PAYLOAD_BYTES,
              "all versions must be able to tell each other theirs");

ty_status ty_bootstrap_open(ty_bootstrap *bootstrap, const ty_group_options *options)
{
    if (!options->all_gather && options->ranks != 1)
        return TY_REFUSE("options.all_gather is NULL, but options.ranks is %d", options->ranks);
    /* The all-gather writes one message for each actual rank, even if options.ranks is too
     * small. */
    int32_t capacity = TY_MAX(options->ranks, TY_MAX_RANKS);
    *bootstrap =
        (ty_bootstrap){.rank = options->rank,
                       .ranks = options->ranks,
                       .all_gather = options->all_gather,
                       .context = options->context,
                       .kind = TY_KIND_JOIN,
                       .regrouped = options->joins != 0,
                       .messages = calloc((size_t)capacity, sizeof(ty_bootstrap_message)),
                       .payloads = calloc(TY_MAX_RANKS, TY_PAYLOAD_WORDS * sizeof(int32_t)),
                       .capacity = capacity};
    if (!bootstrap->messages || !bootstrap->payloads)
        return ty_fail(TY_NO_MEMORY, -1, "no host memory to hear from %d ranks", capacity);
    return TY_OK;
}

void ty_bootstrap_close(ty_bootstrap *bootstrap)
{
    free(bootstrap->messages);
    free(bootstrap->payloads);
}

void ty_bootstrap_begin(ty_bootstrap *bootstrap, int kind, ty_exchange_fn exchange, void *context)
{
    bootstrap->kind = kind;
    bootstrap->exchange = exchange;
    bootstrap->exchange_context = context;
}

static int32_t word_at(const ty_bootstrap *bootstrap, int32_t rank, size_t offset)
{
    int32_t word;
    memcpy(&word, (const char *)&bootstrap->messages[rank] + offset, sizeof word);
    return word;
}

/* The rank at an index of the all-gather. During creation its options.rank may be wrong. */
static int32_t rank_at(const ty_bootstrap *bootstrap, int32_t index)
{
    return bootstrap->messages[index].regrouped ? bootstrap->messages[index].rank : index;
}

/* The value that most ranks hold is taken to be right; in a tie, the lowest rank's. */
static ty_status check_word(const ty_bootstrap *bootstrap, size_t offset, const ty_field *field)
{
    int32_t ranks = bootstrap->gathered, common = 0, most = 0;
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
            return ty_fail_mismatch(rank_at(bootstrap, r), field, word_at(bootstrap, r, offset),
                                    common);
    return TY_OK;
}

/* Reports the lowest rank's failure, but prefers any other status to TY_PEER, which is an
 * effect. */
static ty_status first_failure(const ty_bootstrap *bootstrap, int32_t ranks)
{
    const ty_bootstrap_message *messages = bootstrap->messages;
    int32_t reporter = -1;
    for (int32_t r = ranks - 1; r >= 0; r--) {
        int32_t status = messages[r].status;
        bool has_cause = reporter >= 0 && messages[reporter].status != TY_PEER;
        if (status != TY_OK && !(status == TY_PEER && has_cause))
            reporter = r;
    }
    if (reporter < 0)
        return TY_OK;
    const ty_bootstrap_message *report = &messages[reporter];
    int32_t rank = rank_at(bootstrap, reporter);
    return ty_error_because((ty_cause)report->cause,
                            ty_fail((ty_status)report->status,
                                    report->culprit < 0 ? rank : report->culprit, "rank %d: %.*s",
                                    rank, (int)sizeof report->message, report->message));
}

static ty_status check_new_member(const ty_bootstrap_message *message, int32_t index, int32_t count)
{
    if (message->ranks != count)
        return ty_fail(TY_MISMATCH, index, "rank %d has ranks %d, but the all-gather joins %d",
                       index, message->ranks, count);
    if (message->rank != index)
        return ty_fail(TY_MISMATCH, index, "rank %d of the all-gather has options.rank %d", index,
                       message->rank);
    return TY_OK;
}

static ty_status check_old_member(const ty_bootstrap *bootstrap, int32_t index)
{
    const ty_bootstrap_message *message = &bootstrap->messages[index], *first = bootstrap->messages;
    if (!message->regrouped)
        return ty_fail(TY_MISMATCH, message->rank,
                       "rank %d wants a new group, while others want to go on with one; set "
                       "options.joins",
                       message->rank);
    if (message->ranks != first->ranks)
        return ty_fail(TY_MISMATCH, message->rank, "rank %d has ranks %d, but rank %d has %d",
                       message->rank, message->ranks, first->rank, first->ranks);
    if (message->rank < 0 || message->rank >= bootstrap->ranks)
        return ty_fail(TY_MISMATCH, -1, "the all-gather has a rank %d, but there are only %d",
                       message->rank, bootstrap->ranks);
    if (index > 0 && message->rank <= message[-1].rank)
        return ty_fail(TY_MISMATCH, message->rank,
                       "the all-gather has rank %d after rank %d, but its ranks must ascend",
                       message->rank, message[-1].rank);
    return TY_OK;
}

/* Catches one rank starting a recovery while another is in some other exchange, as for a buffer. */
static ty_status check_step(ty_bootstrap *bootstrap, int32_t ranks)
{
    for (int32_t index = 1; bootstrap->exchange && index < ranks; index++) {
        if (bootstrap->messages[index].recovers == bootstrap->messages->recovers)
            continue;
        int32_t rank = rank_at(bootstrap, bootstrap->messages->recovers ? 0 : index);
        bootstrap->out_of_step = true;
        return ty_fail_peer(TY_CAUSE_MISMATCH, rank,
                            "rank %d has begun a recovery that the others must join", rank);
    }
    return TY_OK;
}

static ty_status check_kind(const ty_bootstrap *bootstrap, int32_t ranks)
{
    static const ty_field field = {"the kind of call", {TY_KIND_NAMES}};
    const ty_bootstrap_message *messages = bootstrap->messages;
    int32_t votes[UINT8_MAX + 1] = {0}, common = messages->kind;
    for (int32_t index = 0; index < ranks; index++)
        if (++votes[messages[index].kind] > votes[common])
            common = messages[index].kind;
    for (int32_t index = 0; index < ranks; index++)
        if (messages[index].kind != common)
            return ty_fail_mismatch(rank_at(bootstrap, index), &field, messages[index].kind,
                                    common);
    return TY_OK;
}

static ty_status check_messages(ty_bootstrap *bootstrap, int32_t ranks, size_t bytes)
{
    static const ty_field version = {.name = "the wire version of the library"};
    TY_TRY(check_word(bootstrap, offsetof(ty_bootstrap_message, wire_version), &version));
    TY_TRY(check_step(bootstrap, ranks));
    TY_TRY(check_kind(bootstrap, ranks));
    TY_TRY(first_failure(bootstrap, ranks));
    bool regrouped = false;
    for (int32_t index = 0; index < ranks; index++)
        regrouped |= bootstrap->messages[index].regrouped != 0;
    for (int32_t index = 0; index < ranks; index++)
        TY_TRY(regrouped ? check_old_member(bootstrap, index)
                         : check_new_member(&bootstrap->messages[index], index, ranks));
    memset(bootstrap->present, 0, sizeof bootstrap->present);
    memset(bootstrap->payloads, 0, (size_t)bootstrap->ranks * bytes);
    for (int32_t index = 0; index < ranks; index++) {
        const ty_bootstrap_message *message = &bootstrap->messages[index];
        bootstrap->present[message->rank] = true;
        memcpy((uint8_t *)bootstrap->payloads + (size_t)message->rank * bytes, message->payload,
               bytes);
    }
    if (!bootstrap->present[bootstrap->rank])
        return ty_fail(TY_MISMATCH, bootstrap->rank, "the all-gather has left out rank %d",
                       bootstrap->rank);
    return TY_OK;
}

ty_status ty_bootstrap_exchange(ty_bootstrap *bootstrap, ty_status status, const void *payload,
                                size_t bytes)
{
    ty_bootstrap_message mine = {.wire_version = TY_WIRE_VERSION,
                                 .rank = bootstrap->rank,
                                 .ranks = bootstrap->ranks,
                                 .status = status,
                                 .kind = (uint8_t)bootstrap->kind,
                                 .regrouped = bootstrap->regrouped,
                                 .recovers = bootstrap->recovers};
    if (bytes && status == TY_OK)
        memcpy(mine.payload, payload, bytes);
    if (status != TY_OK) {
        mine.culprit = ty_error_rank();
        mine.cause = (uint8_t)ty_error_cause();
        snprintf(mine.message, sizeof mine.message, "%s", ty_error_message());
    }

    int result = 0;
    memset(bootstrap->messages, 0,
           (size_t)(bootstrap->broken ? bootstrap->capacity : bootstrap->gathered) * sizeof mine);
    bootstrap->recovers = bootstrap->out_of_step = false;
    bootstrap->broken = true;
    if (bootstrap->exchange)
        TY_TRY(bootstrap->exchange(bootstrap->exchange_context, &mine, bootstrap->messages));
    else if (bootstrap->all_gather)
        result = bootstrap->all_gather(bootstrap->context, &mine, bootstrap->messages, sizeof mine);
    else
        bootstrap->messages[0] = mine;
    int32_t gathered = 0;
    while (gathered < bootstrap->capacity && bootstrap->messages[gathered].wire_version != 0)
        gathered++;

    bootstrap->gathered = gathered;
    bootstrap->broken = result != 0 || gathered == 0;
    if (!bootstrap->broken) /* a rank that has failed may have a number of ranks out of range */
        return check_messages(bootstrap, gathered, status == TY_OK ? bytes : 0);
    /* A rank that seemed to have left may only have seen the all-gather fail a step earlier. */
    if (status != TY_OK && mine.cause != TY_CAUSE_EXITED)
        return ty_error_because(
            (ty_cause)mine.cause,
            ty_fail(status, mine.culprit, "%s (and the all-gather failed)", mine.message));
    if (result != 0)
        return ty_fail(TY_SYSTEM, -1, "the all-gather failed: it returned %d", result);
    return ty_fail(TY_SYSTEM, -1, "the all-gather returned 0, but gathered nothing from rank 0");
}

ty_status ty_bootstrap_check_equal(const ty_bootstrap *bootstrap, size_t first,
                                   const ty_field *fields, size_t count)
{
    size_t offset = offsetof(ty_bootstrap_message, payload) + first * sizeof(int32_t);
    for (size_t i = 0; i < count; i++)
        TY_TRY(check_word(bootstrap, offset + i * sizeof(int32_t), &fields[i]));
    return TY_OK;
}
