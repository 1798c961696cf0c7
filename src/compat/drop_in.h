/* Two things that DeepEP's first interface needs, and ours does not. They are for the deep_ep
 * package, and no part of the public interface. */
#ifndef TY_COMPAT_DROP_IN_H
#define TY_COMPAT_DROP_IN_H

#include "compat/histogram.h"

/* A flag of a combine in layout rank, without a buffer. Each slot's side value is summed over all
 * of the token's ranks, and not taken from that slot's alone. All ranks must agree on it. Every row
 * takes one more line of the window, so a split call holds fewer tokens. */
#define TY_ADD_SIDE (1U << 31)

/* Local, and needs no group. On a GPU it is queued in `stream`. */
ty_status ty_count_routing(int32_t device, int32_t index, const ty_routing_histogram *histogram,
                           void *stream);

#endif
