#include "net/topology.h"

#include <string.h>

void ty_islands_build(ty_islands *islands, const ty_group_options *options, const uint64_t *labels,
                      const uint8_t *excluded)
{
    int32_t ranks = options->ranks, placed = 0;
    *islands = (ty_islands){.ranks = ranks};
    memset(islands->of, -1, sizeof islands->of);
    for (int32_t lowest = 0; lowest < ranks; lowest++) {
        if (islands->of[lowest] >= 0 || (excluded && excluded[lowest]))
            continue;
        for (int32_t rank = lowest; rank < ranks; rank++) {
            if (labels[rank] != labels[lowest] || (excluded && excluded[rank]))
                continue;
            islands->of[rank] = islands->count;
            islands->position[rank] = placed - islands->firsts[islands->count];
            islands->members[placed++] = rank;
        }
        islands->firsts[++islands->count] = placed;
    }
    islands->are_equal = true;
    for (int32_t island = 1; island < islands->count; island++)
        islands->are_equal &= islands->firsts[island + 1] == (island + 1) * islands->firsts[1];
    bool large = options->max_tokens > TY_MAX_DECODE_TOKENS;
    if (islands->count > 1)
        islands->route = options->route ? options->route
                         : large        ? TY_ROUTE_RELAYED
                                        : TY_ROUTE_DIRECT;
}

ty_ranks ty_neighbours(const ty_islands *islands, int32_t rank)
{
    const int32_t *first = &islands->firsts[islands->of[rank]];
    return (ty_ranks){islands->members + first[0], first[1] - first[0]};
}

/* The same position on every island is usually the same rail of the network. The homes whose
 * position a smaller island lacks are spread over all of its ranks. */
static int32_t counterpart(const ty_islands *islands, int32_t home, ty_ranks candidates)
{
    int32_t position = islands->position[home];
    if (position >= candidates.count)
        position = (position + islands->of[home]) % candidates.count;
    return candidates.at[position];
}

int32_t ty_relay_of(const ty_islands *islands, int32_t home, int32_t reader)
{
    return counterpart(islands, home, ty_relay_readers(islands, reader));
}

int32_t ty_holder_of(const ty_islands *islands, int32_t rank, int32_t reader)
{
    return islands->of[rank] < 0 ? -1 : counterpart(islands, rank, ty_neighbours(islands, reader));
}

ty_ranks ty_relay_readers(const ty_islands *islands, int32_t relay)
{
    ty_ranks island = ty_neighbours(islands, relay);
    return islands->route == TY_ROUTE_RELAYED ? island
                                              : (ty_ranks){island.at + islands->position[relay], 1};
}

/* The number of the island of `rank`, among all but that of `other`. */
static int32_t remote_island(const ty_islands *islands, int32_t rank, int32_t other)
{
    return islands->of[rank] - (islands->of[rank] > islands->of[other]);
}

/* Only relays between unequal islands have to count. */
int32_t ty_link_of(const ty_islands *islands, int32_t home, int32_t relay)
{
    if (islands->route == TY_ROUTE_DIRECT)
        return islands->firsts[islands->of[home]] + islands->position[home] -
               (islands->of[home] > islands->of[relay] ? ty_neighbours(islands, relay).count : 0);
    if (islands->are_equal)
        return remote_island(islands, home, relay);
    int32_t link = 0;
    for (int32_t other = 0; other < home; other++)
        link += ty_crosses_network(islands, relay, other) &&
                ty_relay_of(islands, other, relay) == relay;
    return link;
}

int32_t ty_return_link_of(const ty_islands *islands, int32_t from, int32_t to)
{
    return islands->route == TY_ROUTE_DIRECT ? ty_link_of(islands, from, to)
                                             : remote_island(islands, from, to);
}

ty_peer ty_peer_of(const ty_islands *islands, int32_t rank, int32_t peer)
{
    ty_peer seen = {.island = (int16_t)islands->of[peer], .relay = -1, .our_relay = -1};
    /* The device treats an excluded rank as a neighbour. */
    if (!ty_crosses_network(islands, rank, peer)) {
        seen.number = (int16_t)(islands->route == TY_ROUTE_RELAYED ? islands->position[peer] : 0);
        return seen;
    }
    seen.relay = (int16_t)ty_relay_of(islands, peer, rank);
    seen.number = (int16_t)ty_link_of(islands, peer, seen.relay);
    seen.our_relay = (int16_t)ty_relay_of(islands, rank, peer);
    return seen;
}
