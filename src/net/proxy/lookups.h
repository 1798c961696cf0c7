/* Serves remote ranks' lookups: the proxy reads their requests (ty_ask) and sends the rows. */
#ifndef TY_NET_PROXY_LOOKUPS_H
#define TY_NET_PROXY_LOOKUPS_H

#include "net/proxy/state.h"

/* False if there was nothing to do. */
bool ty_serve_lookups(ty_proxy *proxy, ty_remote_rank *rank);

#endif
