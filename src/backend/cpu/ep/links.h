/* A home's tokens by link: see protocol/links.h. These need the plan's choices. */
#ifndef TY_BACKEND_CPU_EP_LINKS_H
#define TY_BACKEND_CPU_EP_LINKS_H

#include "backend/cpu/common/round.h"
#include "backend/cpu/common/zero_copy.h"

/* The links of a token's top-k slots, as ty_link_to has them. In a dispatch, each only once.
 * Returns how many. */
int32_t ty_cpu_links_of(const ty_cpu_lane *lane, int32_t token, int32_t links[TY_MAX_TOP_K]);

/* Leaves in each link's `packed` the first of its rows in a chunk of a dispatch, unless they
 * can go from the input.  */
void ty_cpu_place_links(const ty_cpu_lane *lane, const ty_dispatch_job *job, const ty_chunk *chunk);

/* Sets the peers' `has_tokens`. */
void ty_cpu_find_busy_links(const ty_cpu_lane *lane);

/* After that: whether `peer` lies behind a link that none of this rank's tokens take, and so has
 * nothing to do with its chunks. */
static inline bool ty_cpu_is_idle(const ty_cpu_lane *lane, int32_t peer)
{
    return ty_is_remote(lane->ctx, peer) &&
           !lane->cpu->peers[lane->ctx->peers[peer].our_relay].has_tokens;
}

/* The size of this rank's chunks, as flags for its header. */
uint32_t ty_cpu_choose_chunks(const ty_cpu_lane *lane);

#endif
