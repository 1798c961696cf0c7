/* What DeepEP's interfaces need, and ours does not. It is for the deep_ep package, and no part of
 * the public interface. */
#ifndef TY_COMPAT_DROP_IN_H
#define TY_COMPAT_DROP_IN_H

#include "compat/histogram.h"
#include "compat/routing_map.h"

/* A flag of a combine in layout rank, without a buffer. Each slot's side value is summed over all
 * of the token's ranks, and not taken from that slot's alone. All ranks must agree on it. Every row
 * takes one more line of the window, so a split call holds fewer tokens. */
#define TY_ADD_SIDE (1U << 31)

/* Not collective: `stream` waits until every rank has finished the calls that this one has. */
ty_status ty_await_peers(ty_group *group, void *stream);

/* In the order of `stream`, and from any thread: see ty_blame. */
ty_status ty_show_failure(const ty_group *group, int32_t *mask, int32_t *shown, void *stream);

/* While a group hurries, neither a call nor a recovery waits long for a rank that is silent. */
void ty_hurry(ty_group *group, bool hurries);

/* Not collective, while it hurries: ty_monitor_probe, with an entry for each rank. */
void ty_probe_excluded(ty_group *group, uint8_t *ranks);

#endif
