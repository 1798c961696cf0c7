#include "group/windows.h"

#include "group/announce.h"
#include "group/limits.h"
#include "group/peer_check.h"
#include "group/share.h"

/* After a failure the windows are gone, as after one to share them. */
static ty_status check_links(ty_group *group)
{
    if (group->info.ranks_on_device == group->options.ranks - group->info.num_excluded)
        return TY_OK;
    ty_error error;
    ty_error_keep(&error, ty_check_peer_access(group));
    if (error.status == TY_OK)
        return TY_OK;
    ty_unshare(group, &group->windows);
    return ty_error_raise(&error);
}

static ty_status try_windows(ty_group *group, int32_t memory)
{
    ty_rank_context *ctx = &group->ctx;
    if (!ty_is_founded(group))
        group->epoch_state.shape = ty_net_shape_of(&group->islands);
    group->info.window_bytes =
        ty_limits_lay_out(&group->options, &group->epoch_state.shape, &group->islands, &ctx->map);
    ty_share_request request = {
        .name = "window",
        .memory = memory,
        .bytes = ctx->map.total_bytes,
        .reach = ty_window_bytes(&ctx->map, group->options.lanes, ctx->map.ranks - 1),
        .state_bytes = sizeof(ty_state),
        .sink_bytes = ctx->map.first_lane + (uint64_t)group->options.lanes * ctx->map.lane_bytes,
        .with = ty_neighbours(&group->islands, ctx->rank)};
    TY_TRY(ty_share(group, TY_OK, &request, &group->windows));
    if (memory != TY_MEMORY_HOST && !ty_is_founded(group))
        TY_TRY(check_links(group));
    ctx->window = group->windows.pieces[ctx->rank].address;
    ctx->state = group->windows.state;
    ctx->windows = (uint8_t *const *)(ctx->state + 1);
    group->memory = group->epoch_state.memory = memory;
    group->info.window_memory = memory == TY_MEMORY_FABRIC ? TY_MEMORY_DEVICE : memory;
    return TY_OK;
}

static void merge_hosts(ty_group *group)
{
    static const uint64_t same_labels[TY_MAX_RANKS];
    ty_islands_build(&group->islands, &group->options, same_labels, group->excluded);
}

/* Hosts that share an NVLink domain, as in an NVL72 rack, are one island. Only all can merge: a
 * relay needs its neighbours to share the host's memory too. */
static ty_status try_one_island(ty_group *group)
{
    const ty_group_options *options = &group->options;
    bool spans_hosts = group->ranks_on_host < options->ranks || group->hooks.as_hosts;
    if (!spans_hosts || !group->backend->map_named || options->island_ranks ||
        options->window_memory == TY_MEMORY_HOST)
        return TY_UNAVAILABLE;
    merge_hosts(group);
    ty_status status = try_windows(group, TY_MEMORY_FABRIC);
    if (status == TY_OK)
        return TY_OK;
    group->islands = group->hosts;
    /* A GPU that has made a fabric handle is set up for an NVLink domain. Most cannot. */
    if (!group->device->has_made_name)
        ty_log(&group->logger, TY_LOG_DEBUG, "NVLink does not join the hosts: %s",
               ty_error_message());
    else
        ty_announce_fallback(group,
                             "rows cross the network, since NVLink does not join all hosts: %s",
                             ty_error_message());
    return status;
}

/* All ranks get the same status from an attempt, so all fall back together. */
static ty_status choose_windows(ty_group *group)
{
    const int32_t *memories = group->backend->memories, wanted = group->options.window_memory;
    ty_status status = try_one_island(group);
    if (status == TY_OK || group->bootstrap.broken)
        return status;
    status = try_windows(group, wanted ? wanted : memories[0]);
    bool unshareable = status != TY_OK && status != TY_NO_MEMORY && status != TY_PEER &&
                       status != TY_ABORTED && !group->bootstrap.broken;
    if (!unshareable || wanted || !memories[1])
        return status;
    ty_announce_fallback(group, "windows are in host memory, at the speed of PCIe: %s",
                         ty_error_message());
    return try_windows(group, memories[1]);
}

/* Graphs hold the window's layout, so the new topology has to fit the original layout. */
static ty_status renew_windows(ty_group *group)
{
    const ty_net_shape *shape = &group->epoch_state.shape;
    if (group->epoch_state.memory == TY_MEMORY_FABRIC)
        merge_hosts(group);
    if (!shape->route && group->islands.count > 1)
        return ty_fail(TY_UNAVAILABLE, group->islands.members[group->islands.firsts[1]],
                       "rank %d is on another host, but the group was created on one",
                       group->islands.members[group->islands.firsts[1]]);
    group->islands.route = shape->route;
    if (ty_net_shape_of(&group->islands).fanout > shape->fanout)
        return ty_fail(
            TY_UNAVAILABLE, -1,
            "a host would have %d ranks, but the group was created with at most %d on one",
            ty_net_shape_of(&group->islands).fanout, shape->fanout);
    int32_t memory = group->epoch_state.memory, best = group->backend->memories[0];
    if (!group->started && !group->options.window_memory && memory == TY_MEMORY_HOST &&
        memory != best)
        ty_announce_fallback(group,
                             "windows are in host memory, as they were before this rank came");
    return try_windows(group, memory);
}

ty_status ty_windows_share(ty_group *group)
{
    group->islands = group->hosts;
    return ty_is_founded(group) ? renew_windows(group) : choose_windows(group);
}

/* Sets every rank's `done` to the round before the first. An excluded rank gets signals that
 * satisfy every wait: all rounds done, all chunks freed, and a header with no tokens. */
static ty_status fill_lane(ty_group *group, uint8_t *lane)
{
    const ty_window_map *map = &group->ctx.map;
    const ty_header gone = {.tag = TY_TAG_GONE, .flags = TY_HEADER_GONE};
    uint64_t words[TY_MAX_RANKS], row = (uint64_t)map->ranks * sizeof *words;
    for (int32_t rank = 0; rank < map->ranks; rank++)
        words[rank] = group->epoch_state.round + (group->excluded[rank] ? INT64_MAX / 2 : 0);
    TY_TRY(ty_group_copy(group, ty_done_at(map, lane, 0), words, row));
    if (!group->info.num_excluded)
        return TY_OK;
    for (int32_t rank = 0; rank < map->ranks; rank++)
        words[rank] = group->excluded[rank] ? TY_TAG_GONE : 0;
    for (int32_t slot = 0; slot < TY_RING_SLOTS; slot++)
        TY_TRY(ty_group_copy(group, ty_freed_at(map, lane, 0, slot), words, row));
    for (int32_t rank = 0; rank < map->ranks; rank++)
        if (group->excluded[rank])
            TY_TRY(ty_group_copy(group, ty_header_at(lane, rank), &gone, sizeof gone));
    return TY_OK;
}

ty_status ty_windows_fill(ty_group *group)
{
    const ty_rank_context *ctx = &group->ctx;
    if (!group->epoch_state.round && !group->info.num_excluded)
        return TY_OK;
    for (int32_t lane = 0; lane < group->options.lanes; lane++)
        TY_TRY(fill_lane(group, ty_lane_at(&ctx->map, ctx->window, lane)));
    return TY_OK;
}
