/* The sizes and offsets of the window, the NIC buffer and the control block. */
#ifndef TY_NET_LAYOUT_H
#define TY_NET_LAYOUT_H

#include "net/topology.h"

/* All that a layout takes from the islands. A group keeps the one that it was created with. */
typedef struct ty_net_shape {
    int32_t route, links, fanout; /* as in ty_remote_map */
} ty_net_shape;

ty_net_shape ty_net_shape_of(const ty_islands *islands);

/* Lays out the window, and with a route the NIC buffer and the control block. `links` is how many
 * the relays need now, and changes only the regions' sizes. A device that `has_inbox` cannot take
 * signals from the host in its window. */
void ty_islands_lay_out(const ty_net_shape *shape, int32_t links, const ty_group_options *options,
                        bool has_inbox, ty_window_map *map);

/* The most that the two can grow to, when one relay is left for all remote ranks. */
uint64_t ty_window_reach(const ty_window_map *map, int32_t lanes);
uint64_t ty_nic_buffer_reach(const ty_window_map *map, int32_t lanes);

#endif
