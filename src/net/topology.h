/* Which ranks share an island, and who relays for whom. Every rank works out the same answers. */
#ifndef TY_NET_TOPOLOGY_H
#define TY_NET_TOPOLOGY_H

#include "protocol/remote.h"

typedef struct ty_islands {
    int32_t ranks, count;
    int32_t route;                    /* zero for one island */
    int32_t of[TY_MAX_RANKS];         /* in the order of their lowest ranks; -1 if excluded */
    int32_t position[TY_MAX_RANKS];   /* of each rank within its island */
    int32_t members[TY_MAX_RANKS];    /* island by island */
    int32_t firsts[TY_MAX_RANKS + 1]; /* each island's first in `members` */
} ty_islands;

typedef struct ty_ranks {
    const int32_t *at;
    int32_t count;
} ty_ranks;

/* Ranks with equal `labels` share an island. Chooses the route, unless the options do.
 * `excluded` may be NULL. */
void ty_islands_sort(ty_islands *islands, const ty_group_options *options, const uint64_t *labels,
                     const uint8_t *excluded);

/* Whether the network lies between `rank` and `peer`. An excluded peer is nowhere. */
static inline bool ty_crosses_network(const ty_islands *islands, int32_t rank, int32_t peer)
{
    return islands->of[peer] >= 0 && islands->of[peer] != islands->of[rank];
}

/* `rank` and those it shares memory with. */
ty_ranks ty_neighbours(const ty_islands *islands, int32_t rank);

/* The rank at whose NIC buffer the tokens of `home` land for `reader`, which is on another island.
 */
int32_t ty_relay_of(const ty_islands *islands, int32_t home, int32_t reader);

/* The neighbour of `reader` that gets the shard of `rank` in an all-gather, on either route: that
 * rank itself if it is one, and -1 if it is excluded. */
int32_t ty_holder_of(const ty_islands *islands, int32_t rank, int32_t reader);

/* The readers that `relay` receives for, by their numbers. */
ty_ranks ty_relay_readers(const ty_islands *islands, int32_t relay);

/* The number of `home` among the remote ranks of `relay`. */
int32_t ty_link_of(const ty_islands *islands, int32_t home, int32_t relay);

ty_peer ty_peer_of(const ty_islands *islands, int32_t rank, int32_t peer);

#endif
