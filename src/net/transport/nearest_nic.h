/* Which NIC a rank should use. The answers depend only on the arguments and on the files under
 * `root`, which is "" outside tests. */
#ifndef TY_NET_TRANSPORT_NEAREST_NIC_H
#define TY_NET_TRANSPORT_NEAREST_NIC_H

#include <stdint.h>

#define TY_MAX_NICS 64

/* Of `count` RDMA devices, the index of the nearest to the PCI device at `bus`, which may be NULL.
 * `local_rank` picks among those that are equally near. */
int32_t ty_nearest_nic(const char *root, const char *const *names, int32_t count, const char *bus,
                       int32_t local_rank);

/* Of `count` network interfaces, the index of the likeliest to reach other hosts. */
int32_t ty_outward_interface(const char *root, const char *const *names, int32_t count);

#endif
