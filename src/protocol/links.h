/* How rows are packed on a link, which joins a home to its relay on another island. The rows that
 * one chunk has for one link lie together at both ends, and cross in one write.
 *
 * A relay has many links, and each gets few of its home's tokens. So a link has room for only some
 * of a chunk, and the home, which knows its routing, chooses the longest chunks that fit. */
#ifndef TY_PROTOCOL_LINKS_H
#define TY_PROTOCOL_LINKS_H

#include "protocol/remote.h"

/* The most links that one token can take. */
TY_INLINE int32_t ty_spread(const ty_window_map *map, int32_t top_k)
{
    return TY_MAX(1, TY_MIN(top_k, map->ranks - 1));
}

/* A home's links in order, by their relays. No two homes start with the same one. */
TY_INLINE int32_t ty_link_turn(const ty_window_map *map, int32_t home, int32_t relay)
{
    return relay > home ? relay - home : relay - home + map->ranks;
}

/* The tokens that a home's own memory holds at once. A token takes one row in a dispatch, and one
 * more for each link. In a combine it takes a return slot for each of its choices. */
TY_INLINE int32_t ty_home_tokens(const ty_window_map *map, int kind, uint64_t pitch, int32_t top_k)
{
    uint64_t token_bytes = kind == TY_KIND_COMBINE ? pitch * (uint64_t)top_k : pitch;
    int32_t most =
        kind == TY_KIND_COMBINE || map->remote.route ? map->max_tokens : map->listed_tokens;
    uint64_t tokens = TY_MIN((uint64_t)most, map->rows_bytes / token_bytes);
    if (!map->remote.route)
        return (int32_t)tokens;
    if (kind == TY_KIND_COMBINE)
        return pitch <= map->remote.widest_result ? (int32_t)tokens : 0;
    return (int32_t)TY_MIN(tokens,
                           map->remote.outbox_bytes / pitch / (uint64_t)ty_spread(map, top_k));
}

/* The tokens that a lane holds at once, even if all their choices are on one link. */
TY_INLINE int32_t ty_lane_tokens(const ty_window_map *map, int kind, uint64_t pitch, int32_t top_k)
{
    const ty_remote_map *remote = &map->remote;
    uint64_t tokens = (uint64_t)TY_MIN(ty_home_tokens(map, kind, pitch, top_k), map->listed_tokens);
    if (remote->route && kind == TY_KIND_DISPATCH)
        tokens = TY_MIN(tokens, remote->link_token_bytes / pitch);
    else if (remote->route == TY_ROUTE_RELAYED)
        tokens = TY_MIN(tokens, remote->relay_rows_bytes / pitch / (uint64_t)top_k);
    return (int32_t)tokens;
}

/* ---- Chunks of a home's choosing ---- */

/* The size for a home to try first, or zero if it has no choice. It then halves that until each
 * link has room for its part of every chunk. Sizes are powers of two, so shorter chunks nest in
 * longer ones, and parts of a batch can be tried apart. */
TY_INLINE int32_t ty_longest_chunk(const ty_window_map *map, int kind, uint64_t pitch,
                                   int32_t top_k, int32_t tokens)
{
    int32_t home = ty_home_tokens(map, kind, pitch, top_k), chunk = 1;
    int32_t lane = ty_lane_tokens(map, kind, pitch, top_k);
    if (map->remote.route != TY_ROUTE_RELAYED || tokens <= lane || home <= lane || lane < 2)
        return 0;
    while (tokens <= home ? chunk < tokens : 4 * chunk <= home)
        chunk *= 2;
    return chunk;
}

/* Two slots, because longer chunks vary less in what they have for a link, and so waste less. */
TY_INLINE ty_ring ty_chosen_ring(int32_t lane_tokens, int32_t tokens, int32_t chunk_tokens)
{
    int32_t chunks = (int32_t)ty_div_up((uint32_t)tokens, (uint32_t)chunk_tokens);
    ty_ring ring = {tokens, chunk_tokens, chunks, 2, chunks > 1 ? lane_tokens / 2 : lane_tokens};
    return ring;
}

/* The ring of a home whose header has these flags. */
TY_INLINE ty_ring ty_home_ring(const ty_window_map *map, int kind, int32_t lane_tokens,
                               int32_t tokens, uint32_t flags)
{
    int32_t chosen = (int32_t)(flags >> TY_HEADER_CHUNK_SHIFT);
    if (!TY_ONE_ISLAND && map->remote.returns_at_once && kind == TY_KIND_COMBINE &&
        tokens <= lane_tokens)
        chosen = lane_tokens;
    return chosen ? ty_chosen_ring(lane_tokens, tokens, chosen)
                  : ty_ring_of(map, kind, lane_tokens, tokens);
}

/* ---- Results ---- */

/* For the slot `index` of `home`, in a chunk that is being returned. `earlier` counts the rows that
 * the chunk has for that home already, in any order. Each slot of the ring has an equal part of the
 * link's packed results, and a row that is beyond it travels alone, by way of the send ring. */
TY_INLINE ty_command ty_result_command(const ty_remote_map *remote, int32_t lane, int32_t home,
                                       const ty_chunk *chunk, int32_t index, ty_slot_flag result,
                                       uint32_t pitch, uint32_t earlier)
{
    uint32_t lines = result.has & TY_HAS_ROW ? pitch / TY_LINE : 0;
    uint32_t part = (uint32_t)(remote->link_result_bytes / TY_LINE) / (uint32_t)chunk->slots;
    bool is_packed = (uint64_t)(earlier + 1) * lines <= part;
    ty_command command = ty_chunk_command(TY_COMMAND_RESULT, lane, home, chunk, 0);
    command.index = index;
    command.has = (uint8_t)result.has;
    command.lines = is_packed ? 0 : lines;
    command.result.side = result.side;
    command.result.packed_first = (uint32_t)(chunk->slot % TY_BATCH_SLOT) * part + earlier * lines;
    command.result.packed_end = command.result.packed_first + (is_packed ? lines : 0);
    return command;
}

#endif
