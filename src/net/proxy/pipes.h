/* Copies chunks from this rank's end of each remote pipe to the other end. The proxy reads the
 * outgoing ring as a neighbour would, but frees a slot only when the remote reader has. So `freed`
 * is an end-to-end credit, and a chunk that is ready always has room at the other end. For the
 * pipes of lookups the proxy is itself the reader of requests (ty_ask) and the writer of rows. */
#ifndef TY_NET_PROXY_PIPES_H
#define TY_NET_PROXY_PIPES_H

#include "net/proxy/state.h"

/* Answers lookups, and sends the chunks that are ready and the acks and credits that are due. */
bool ty_pipes_progress(ty_proxy *proxy);
/* Whether every live peer has acknowledged all that the device has sent. */
bool ty_pipes_are_delivered(ty_proxy *proxy);

/* Each returns false if what has arrived is malformed. */
bool ty_read_bursts(const ty_proxy *proxy, ty_slot_ref from);
bool ty_take_freed(const ty_proxy *proxy, ty_slot_ref from);
bool ty_take_acks(ty_slot_ref from);

#endif
