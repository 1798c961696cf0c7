#include "net/layout.h"

#include "protocol/format.h"
#include "protocol/links.h"

/* A relay has rows for each of its remote ranks, so its links shorten as they grow in number. */
#define RELAYED_LANE_BYTES (368U << 20)
#define MIN_RELAYED_TOKENS 8

/* A home's own ring does not, or a chunk would have too few rows for each link. This is for rows of
 * the group's size; it has places for twice as many of half that. */
#define MIN_HOME_TOKENS 256

/* A chunk costs each link three writes, whatever it carries. Beyond this many links a dispatch's
 * ring is therefore twice as long. A combine's would take far more memory. */
#define LINKS_OF_SHORT_RING 64

/* The most that a lane's links get for whole batches of a decode. That is for rows of half the
 * group's width, as after an FP8 cast. */
#define DECODE_BATCHES_BYTES (128U << 20)

/* With this many links, a relay forwards to one while it writes to another, and needs no chunks. */
#define LINKS_WITHOUT_CHUNKS 8

/* A link has room for more than an even share of its home's results, and for these besides. */
#define SPARE_RESULTS 12
#define LINK_OVERHEAD_ROWS 56 /* those at both ends, and its lists */

/* For all links together. It lets small groups send rows much wider than options.hidden. */
#define RECV_BUFFER_FLOOR_BYTES (4U << 20)
#define MAX_SEND_RING_BYTES (8U << 20)
#define MAX_COMMANDS (1U << 15)

/* The least power of two that is at least `value`, which is more than 1. */
static uint64_t power_above(uint64_t value)
{
    return 1ULL << (64 - __builtin_clzll(value - 1));
}

ty_net_shape ty_net_shape_of(const ty_islands *islands)
{
    ty_net_shape shape = {.route = islands->route};
    int32_t links[TY_MAX_RANKS] = {0}, members = islands->firsts[islands->count];
    int32_t different = islands->are_equal ? 1 : islands->count;
    for (int32_t island = 0; shape.route && island < different; island++) {
        int32_t first = islands->members[islands->firsts[island]];
        shape.fanout = TY_MAX(shape.fanout, ty_relay_readers(islands, first).count);
        for (const int32_t *home = islands->members; home < islands->members + members; home++) {
            int32_t *count = &links[ty_relay_of(islands, *home, first)];
            *count += islands->of[*home] != island;
            shape.links = TY_MAX(shape.links, *count);
        }
    }
    return shape;
}

/* An eighth is added for the row's scales. */
static uint64_t recv_buffer_pitch(uint64_t pitch)
{
    return ty_align(pitch + pitch / 8, TY_LINE);
}

static bool has_long_ring(const ty_window_map *map, uint64_t links)
{
    return links > LINKS_OF_SHORT_RING && map->max_tokens > 2 * MIN_HOME_TOKENS;
}

/* The tokens that a relay's link holds, whatever their routing, if its receive buffer has at least
 * `batch_bytes`. */
static uint64_t relayed_tokens(const ty_window_map *map, uint64_t links, uint64_t pitch,
                               uint64_t batch_bytes)
{
    uint64_t top_k = (uint64_t)map->top_k, slots = (2 + links) * top_k * pitch;
    uint64_t spare = links * LINK_OVERHEAD_ROWS * pitch;
    if (has_long_ring(map, links)) /* its second half, and each link's flags for all of it */
        spare +=
            MIN_HOME_TOKENS * top_k * (recv_buffer_pitch(pitch) + 4 * links * sizeof(ty_slot_flag));
    uint64_t bytes = RELAYED_LANE_BYTES - TY_MIN(spare, RELAYED_LANE_BYTES / 2);
    uint64_t tokens = TY_MIN(bytes / (slots + links * recv_buffer_pitch(pitch)),
                             (bytes - links * batch_bytes) / slots);
    return TY_MIN(TY_MAX(tokens, MIN_RELAYED_TOKENS), (uint64_t)map->max_tokens);
}

/* Sets the sizes of a home's ring, and of what a link holds of it. */
static void size_rings(ty_window_map *map, uint64_t links, uint64_t pitch)
{
    ty_remote_map *remote = &map->remote;
    uint64_t top_k = (uint64_t)map->top_k, most = (uint64_t)map->max_tokens;
    bool relayed = remote->route == TY_ROUTE_RELAYED, decodes = most <= TY_MAX_DECODE_TOKENS;
    uint64_t batch_bytes = ty_align(most * recv_buffer_pitch(pitch) / 2, TY_LINE);
    remote->overlaps = !relayed || (decodes && links * batch_bytes <= DECODE_BATCHES_BYTES);
    remote->returns_at_once = relayed && decodes && links >= LINKS_WITHOUT_CHUNKS;
    batch_bytes = remote->overlaps ? batch_bytes : 0;

    uint64_t link_tokens = relayed ? relayed_tokens(map, links, pitch, batch_bytes) : most;
    if (relayed && map->chunking.link_tokens)
        link_tokens = TY_MIN(link_tokens, (uint64_t)map->chunking.link_tokens);
    uint64_t least_outbox = (uint64_t)MIN_HOME_TOKENS << has_long_ring(map, links);
    uint64_t home_tokens = TY_MAX(link_tokens, TY_MIN(most, MIN_HOME_TOKENS));
    uint64_t outbox_tokens = TY_MAX(link_tokens, TY_MIN(most, least_outbox));
    map->max_tokens = (int32_t)TY_MAX(link_tokens, TY_MIN(most, 2 * least_outbox));
    map->split_tokens = (int32_t)link_tokens;
    map->rows_bytes = home_tokens * top_k * pitch;

    uint64_t link_slots_bytes = link_tokens * top_k * pitch;
    uint64_t floor = TY_MIN(link_slots_bytes, ty_align(RECV_BUFFER_FLOOR_BYTES / links, TY_LINE));
    uint64_t tokens = TY_MAX(link_tokens * recv_buffer_pitch(pitch), TY_MAX(floor, batch_bytes));
    uint64_t choices = home_tokens * top_k;
    uint64_t share = relayed ? 5 * choices / (4 * (links + 1)) : 2 * choices / (uint64_t)map->ranks;
    uint64_t results = TY_MIN(link_slots_bytes, (share + SPARE_RESULTS) * pitch);
    remote->relay_rows_bytes = relayed ? link_slots_bytes : 0;
    remote->outbox_bytes = TY_MAX(outbox_tokens * recv_buffer_pitch(pitch), tokens) *
                           (uint64_t)ty_spread(map, map->top_k);
    remote->link_result_bytes = results;
    remote->link_bytes = remote->overlaps ? tokens + 2 * results : TY_MAX(tokens, 2 * results);
    remote->link_token_bytes = remote->overlaps ? tokens : remote->link_bytes;
    uint64_t listed =
        map->chunking.link_tokens ? link_tokens : 2 * remote->link_token_bytes / pitch;
    map->listed_tokens =
        relayed ? (int32_t)TY_MIN((uint64_t)map->max_tokens, listed) : (int32_t)most;
}

static void lay_out_relay_slots(ty_window_map *map)
{
    ty_remote_map *remote = &map->remote;
    uint64_t slots = (uint64_t)map->max_tokens * (uint64_t)map->top_k;
    ty_carve(&remote->relay_slots_bytes,
             TY_RING_SLOTS * (uint64_t)remote->fanout * sizeof(uint64_t));
    remote->slot_flags = ty_carve(&remote->relay_slots_bytes, slots * sizeof(ty_slot_flag));
    remote->relay_rows = ty_carve(&remote->relay_slots_bytes, remote->relay_rows_bytes);
}

uint64_t ty_window_bytes(const ty_window_map *map, int32_t lanes, int32_t links)
{
    uint64_t lane = map->lane_bytes + (uint64_t)links * map->remote.relay_slots_bytes;
    return ty_align(map->first_lane + (uint64_t)lanes * lane, TY_WINDOW_GRANULE);
}

/* A result's line may be stale, from a call with narrower rows, so there is room for one more. */
uint64_t ty_nic_buffer_bytes(const ty_remote_map *remote, int32_t lanes, int32_t links)
{
    uint64_t buffers = (uint64_t)lanes * (uint64_t)TY_MAX(links, 1);
    return ty_align(remote->link_buffers + buffers * remote->link_bytes + remote->widest_result,
                    TY_WINDOW_GRANULE);
}

static void lay_out_nic_buffer(ty_window_map *map, int32_t lanes, uint64_t pitch)
{
    ty_remote_map *remote = &map->remote;
    remote->nic_buffer_lane_bytes =
        TY_MAX(remote->outbox_bytes, ty_nic_slot_offset(remote, 0, 0, 0) + map->rows_bytes);

    uint64_t top_k = (uint64_t)map->top_k, end = (uint64_t)lanes * remote->nic_buffer_lane_bytes;
    uint64_t wanted = TY_MIN(map->rows_bytes + map->rows_bytes / 4, MAX_SEND_RING_BYTES);
    uint64_t send_ring_bytes = power_above(TY_MAX(wanted, 2 * top_k * pitch));
    remote->send_ring_lines = (uint32_t)(send_ring_bytes / TY_LINE);
    remote->widest_result = (remote->send_ring_lines - 1) / top_k * TY_LINE;
    remote->send_ring = ty_carve(&end, send_ring_bytes + remote->widest_result);
    remote->probe = ty_carve(&end, TY_LINE);
    remote->link_buffers = end;
    remote->nic_buffer_bytes = ty_nic_buffer_bytes(remote, lanes, remote->links);
}

static void lay_out_control(ty_window_map *map, int32_t lanes, bool has_inbox)
{
    ty_remote_map *remote = &map->remote;
    uint64_t slots = (uint64_t)map->max_tokens * (uint64_t)map->top_k, end = 0;
    uint64_t readers = (uint64_t)map->ranks * (uint64_t)remote->fanout;
    remote->commands = (uint32_t)TY_MIN(power_above(2 * slots + TY_RING_SLOTS), MAX_COMMANDS);
    for (int parity = 0; parity < 2; parity++)
        ty_carve(&end, sizeof(ty_header) + (uint64_t)ty_bins(map) * sizeof(int32_t));
    remote->route_entries = ty_carve(&end, slots * sizeof(ty_route_entry));
    remote->freed = ty_carve(&end, TY_RING_SLOTS * readers * sizeof(uint64_t));
    remote->control_lane_bytes = end;

    end = sizeof(ty_control_block) + remote->commands * sizeof(ty_command);
    remote->first_control_lane = ty_carve(&end, (uint64_t)lanes * remote->control_lane_bytes);
    remote->inbox_lane_bytes = has_inbox ? map->rows : map->lane_bytes;
    if (has_inbox)
        remote->inbox =
            ty_carve(&end, map->first_lane + (uint64_t)lanes * remote->inbox_lane_bytes);
    remote->control_bytes = ty_align(end, TY_WINDOW_GRANULE);
}

void ty_islands_lay_out(const ty_net_shape *shape, int32_t links, const ty_group_options *options,
                        bool has_inbox, ty_window_map *map)
{
    uint64_t pitch = ty_plain_format(options->hidden, options->dtype).pitch;
    bool relayed = shape->route == TY_ROUTE_RELAYED;
    map->entry_bytes = (uint32_t)(sizeof(ty_entry) + (size_t)map->top_k * sizeof(ty_entry_slot));
    if (shape->route) {
        map->remote = (ty_remote_map){.route = shape->route,
                                      .links = links,
                                      .fanout = shape->fanout,
                                      .lanes = options->lanes};
        size_rings(map, (uint64_t)shape->links, pitch);
    } else {
        map->split_tokens = map->max_tokens;
        map->rows_bytes = (uint64_t)map->max_tokens * (uint64_t)map->top_k * pitch;
        map->listed_tokens = (int32_t)ty_listed_tokens(map, pitch);
    }
    ty_window_lay_out(map);
    if (relayed)
        lay_out_relay_slots(map);
    map->total_bytes = ty_window_bytes(map, options->lanes, links);
    if (shape->route) {
        lay_out_nic_buffer(map, options->lanes, pitch);
        lay_out_control(map, options->lanes, has_inbox);
    }
}
