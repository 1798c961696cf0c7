/* The sizes and offsets of the window, the NIC buffer and the control block. */
#ifndef TY_NET_LAYOUT_H
#define TY_NET_LAYOUT_H

#include "net/topology.h"

/* What the layout depends on of the topology. It is fixed at creation, and survives recoveries. */
typedef struct ty_net_shape {
    int32_t route, links, fanout; /* as in ty_remote_map */
} ty_net_shape;

ty_net_shape ty_net_shape_of(const ty_islands *islands);

/* Lays out the window and, for several islands, the NIC buffer and the control block. `links` is
 * the most remote ranks that a relay has now; it changes the regions' sizes but no offset. With
 * `has_inbox` (a GPU), the proxy cannot write to the window, so the control block gets an inbox. */
void ty_islands_lay_out(const ty_net_shape *shape, int32_t links, const ty_group_options *options,
                        bool has_inbox, ty_window_map *map);

/* The size of each with that many links. After recoveries one relay may serve all remote ranks. */
uint64_t ty_window_bytes(const ty_window_map *map, int32_t lanes, int32_t links);
uint64_t ty_nic_buffer_bytes(const ty_remote_map *remote, int32_t lanes, int32_t links);

#endif
