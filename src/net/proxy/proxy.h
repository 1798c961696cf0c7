/* A rank's proxy: the host thread that carries its rows and signals to and from other islands. It
 * makes no call to a GPU's driver, since one could block behind a kernel that is waiting for it. */
#ifndef TY_NET_PROXY_PROXY_H
#define TY_NET_PROXY_PROXY_H

#include "net/proxy/control_message.h"
#include "net/proxy/thread.h"

/* How to reach a proxy. It holds memory keys, so only the group may see it. */
typedef struct ty_proxy_address {
    ty_address address;
    ty_proxy_keys keys;
    uint64_t secret;
    uint64_t allowance; /* of unread writes from each peer, or 0 for any number */
} ty_proxy_address;

/* The most writes that the rings let be in flight to one rank. */
int32_t ty_proxy_max_incoming(const ty_window_map *map, int32_t lanes);

/* The size of a proxy's mailboxes. */
uint64_t ty_proxy_bytes(const ty_window_map *map);

/* Takes over the transport, even if it fails. */
ty_status ty_proxy_create(const ty_proxy_setup *setup, ty_transport *transport,
                          ty_proxy_address *own, ty_proxy **made);

/* `all` is [ranks]. Queues a hello to every rank that this one exchanges writes with. */
ty_status ty_proxy_connect(ty_proxy *proxy, const ty_proxy_address *all, int32_t imm_bits);

/* Tries to register a storage in GPU memory with the NIC. If that sets `nic_reads`, the entry and
 * its memory must outlast the proxy. Call it from the rank's thread. */
void ty_proxy_register(ty_proxy *proxy, ty_registry_entry *entry);

/* An eventfd that wakes the proxy. */
int ty_proxy_doorbell(const ty_proxy *proxy);

/* While it hurries, its end waits for acks only as long as after a failure. NULL is allowed. */
void ty_proxy_hurry(ty_proxy *proxy, bool hurries);

/* Call it after the device has stopped. Waits briefly for the peers' proxies to acknowledge all
 * that was sent, but not for their ranks. NULL is allowed. */
void ty_proxy_destroy(ty_proxy *proxy);

#endif
