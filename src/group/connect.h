/* Joins a group's islands: gives each rank a NIC buffer, a control block and a proxy. */
#ifndef TY_GROUP_CONNECT_H
#define TY_GROUP_CONNECT_H

#include "group/group.h"
#include "net/proxy/proxy.h"

ty_transport_request ty_transport_request_of(const ty_group *group);

/* Collective, once the windows are shared. */
ty_status ty_connect(ty_group *group);
/* After the device has stopped. The first ends the proxy, and the second also frees its memory.
 * Both are harmless without a network. */
void ty_disconnect(ty_group *group);
void ty_network_free(ty_group *group);

#endif
