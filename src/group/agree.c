#include "group/agree.h"

#include <stdio.h>
#include <string.h>

#include "group/limits.h"
#include "os/descriptors.h"
#include "os/hash.h"

/* The names of join_info.limits, in order. */
static const ty_field limits[] = {
    {"device", {"cpu", "cuda"}},
    {.name = "hidden"},
    {"dtype", {TY_DTYPE_NAMES}},
    {.name = "num_experts"},
    {.name = "spare_experts"},
    {.name = "top_k"},
    {.name = "max_tokens"},
    {.name = "lanes"},
    {"window_memory", {"the default", "device", "host"}},
    {"route", {"the default", "direct", "relayed"}},
    {.name = "island_ranks"},
    {.name = "chunking (tokens in a batch)"},
    {.name = "chunking (tokens in a dispatch's chunk)"},
    {.name = "chunking (tokens in a combine's chunk)"},
    {.name = "chunking (tokens in a dispatch's ring)"},
    {.name = "chunking (tokens in a combine's ring)"},
    {.name = "chunking (tokens on a link)"},
};

#define LIMITS (sizeof limits / sizeof *limits)

/* What each rank tells the others first. */
typedef struct join_info {
    int32_t limits[LIMITS];
    int32_t island;           /* ty_hooks.island */
    uint64_t host, placement; /* hashes */
    uint8_t identity[16];
    ty_epoch_state epoch_state;
} join_info;

#define WORD_OF(member) (offsetof(join_info, member) / sizeof(int32_t))

static uint64_t hash_placement(const ty_group_options *options)
{
    uint64_t hash = TY_EMPTY_HASH;
    for (int32_t e = 0; e < options->num_experts; e++) {
        int32_t holder = ty_expert_rank(options, e);
        hash = ty_hash(hash, &holder, sizeof holder);
    }
    return hash;
}

static join_info join_info_of(const ty_group *group)
{
    const ty_group_options *o = &group->options;
    const ty_chunking *chunking = &group->ctx.map.chunking;
    join_info mine = {.limits = {o->device, o->hidden, o->dtype, o->num_experts, o->spare_experts,
                                 o->top_k, o->max_tokens, o->lanes, o->window_memory, o->route,
                                 o->island_ranks, chunking->batch_tokens, chunking->chunk_tokens[0],
                                 chunking->chunk_tokens[1], chunking->ring_tokens[0],
                                 chunking->ring_tokens[1], chunking->link_tokens},
                      .island = group->hooks.island,
                      .host = ty_host_hash(),
                      .placement = group->placement,
                      .epoch_state = group->epoch_state};
    memcpy(mine.identity, group->device->identity, sizeof mine.identity);
    return mine;
}

/* The hashes differ, so the ranks go through their tables together to find out where. */
static ty_status fail_placement(ty_group *group)
{
    const ty_group_options *options = &group->options;
    if (group->bootstrap.regrouped) { /* the original ranks no longer have the table */
        static const ty_field halves[] = {{.name = "placement"}, {.name = "placement"}};
        (void)ty_bootstrap_check_equal(&group->bootstrap, WORD_OF(placement), halves, 2);
        int32_t rank = ty_error_rank();
        return ty_fail(TY_MISMATCH, rank, "rank %d has another placement than the others", rank);
    }
    for (int32_t first = 0; first < options->num_experts; first += TY_PAYLOAD_WORDS) {
        int32_t holders[TY_PAYLOAD_WORDS] = {0};
        int32_t count = TY_MIN(TY_PAYLOAD_WORDS, options->num_experts - first);
        for (int32_t i = 0; i < count; i++)
            holders[i] = ty_expert_rank(options, first + i);
        TY_TRY(TY_ALL_GATHER(&group->bootstrap, TY_OK, holders));
        for (int32_t i = 0; i < count; i++) {
            char name[32];
            snprintf(name, sizeof name, "placement[%d]", first + i);
            TY_TRY(ty_bootstrap_check_equal(&group->bootstrap, (size_t)i, &(ty_field){.name = name},
                                            1));
        }
    }
    return ty_fail(TY_INVALID, -1, "a placement table changed while the group was being created");
}

static uint64_t island_label(const ty_group_options *options, const join_info *its, int32_t rank)
{
    int32_t block = options->island_ranks ? rank / options->island_ranks : 0;
    return ty_hash(ty_hash(its->host, &block, sizeof block), &its->island, sizeof its->island);
}

/* The group continues from the ranks with the latest epoch: after the highest round that any of
 * them has begun, and from the first call that not all of them have finished. */
static ty_status merge_epoch_states(ty_group *group)
{
    const join_info *all = group->bootstrap.payloads;
    ty_epoch_state merged = {0};
    for (int32_t r = 0; r < group->bootstrap.ranks; r++) {
        const ty_epoch_state *its = &all[r].epoch_state;
        if (!its->memory || (merged.memory && its->epoch < merged.epoch))
            continue;
        if (!merged.memory || its->epoch > merged.epoch)
            merged = *its;
        merged.round = ty_reached(its->round, merged.round) ? its->round : merged.round;
        merged.calls = TY_MIN(merged.calls, its->calls);
        merged.steps = TY_MIN(merged.steps, its->steps);
    }
    /* In a recovery, a rank from the epoch before has only missed the end of the last one. */
    bool recovers = group->bootstrap.exchange && !group->meeting.monitor;
    for (int32_t r = 0; recovers && r < group->bootstrap.ranks; r++)
        if (all[r].epoch_state.memory)
            merged.steps = TY_MIN(merged.steps, all[r].epoch_state.steps);
    if (!merged.memory && group->info.num_excluded)
        return TY_OK; /* a new group, which the missing ranks may join later */
    if (!merged.memory)
        return TY_REFUSE("options.joins is set, but no rank in the all-gather has a group to join");
    group->is_current = group->epoch_state.memory && group->epoch_state.epoch == merged.epoch;
    group->epoch_state = merged;
    group->epoch_state.epoch++;
    return TY_OK;
}

static bool read_topology(ty_group *group, const join_info *mine)
{
    const ty_bootstrap *bootstrap = &group->bootstrap;
    bool same_placement = true;
    uint64_t labels[TY_MAX_RANKS];
    group->ranks_on_host = group->info.ranks_on_device = 0;
    group->info.num_excluded = bootstrap->ranks - bootstrap->gathered;
    for (int32_t r = 0; r < bootstrap->ranks; r++) {
        const join_info *theirs = (const join_info *)bootstrap->payloads + r;
        labels[r] = island_label(&group->options, theirs, r);
        group->excluded[r] = !bootstrap->present[r];
        if (group->excluded[r])
            continue;
        same_placement &= theirs->placement == mine->placement;
        bool same_device = !memcmp(theirs->identity, mine->identity, sizeof mine->identity);
        bool same_host = theirs->host == mine->host;
        group->ranks_on_host += same_host;
        group->info.ranks_on_device +=
            group->options.device == TY_DEVICE_CPU ? same_host : same_device;
    }
    ty_islands_build(&group->hosts, &group->options, labels, group->excluded);
    return same_placement;
}

ty_status ty_agree(ty_group *group, ty_status status)
{
    ty_bootstrap *bootstrap = &group->bootstrap;
    if (status == TY_OK && !group->started)
        group->placement = hash_placement(&group->options);
    join_info mine = status == TY_OK ? join_info_of(group) : (join_info){0};
    TY_TRY(TY_ALL_GATHER(bootstrap, status, mine));
    TY_TRY(ty_bootstrap_check_equal(bootstrap, WORD_OF(limits), limits, LIMITS));
    if (!read_topology(group, &mine))
        return fail_placement(group);
    return bootstrap->regrouped ? merge_epoch_states(group) : TY_OK;
}
