/* Which ranks share an island, and who relays for whom. Every rank works out the same answers. */
#ifndef TY_NET_TOPOLOGY_H
#define TY_NET_TOPOLOGY_H

#include "protocol/remote.h"

/* Beyond this, saving network bytes is worth an extra hop. Saving writes is no reason for the
 * default to relay a decode, whose split calls would then wait for other ranks' receive halves. */
#define TY_MAX_DECODE_TOKENS 512

typedef struct ty_islands {
    int32_t ranks, count;
    int32_t route;                    /* zero for one island */
    bool are_equal;                   /* in size */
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
void ty_islands_build(ty_islands *islands, const ty_group_options *options, const uint64_t *labels,
                      const uint8_t *excluded);

/* Whether `peer` is on another island than `rank`. False for an excluded peer. */
static inline bool ty_crosses_network(const ty_islands *islands, int32_t rank, int32_t peer)
{
    return islands->of[peer] >= 0 && islands->of[peer] != islands->of[rank];
}

/* The ranks of the island of `rank`, itself included. */
ty_ranks ty_neighbours(const ty_islands *islands, int32_t rank);

/* The rank whose NIC buffer receives the tokens that `home` sends to `reader`, on another island.
 * On the direct route that is `reader` itself. */
int32_t ty_relay_of(const ty_islands *islands, int32_t home, int32_t reader);

/* The neighbour of `reader` that gets the shard of `rank` in an all-gather, on either route: that
 * rank itself if it is one, and -1 if it is excluded. */
int32_t ty_holder_of(const ty_islands *islands, int32_t rank, int32_t reader);

/* The ranks that read tokens from the NIC buffer of `relay`: its island, or if direct only
 * itself. */
ty_ranks ty_relay_readers(const ty_islands *islands, int32_t relay);

/* The link of `home` at `relay`: its index among the remote ranks that `relay` receives from. */
int32_t ty_link_of(const ty_islands *islands, int32_t home, int32_t relay);

/* The index of `from` among the ranks that return results to `to`. There are never more of those
 * than some relay has links. */
int32_t ty_return_link_of(const ty_islands *islands, int32_t from, int32_t to);

ty_peer ty_peer_of(const ty_islands *islands, int32_t rank, int32_t peer);

#endif
