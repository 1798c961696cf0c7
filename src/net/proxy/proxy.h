/* A rank's proxy: the host thread that carries its rows and signals to and from other islands. It
 * makes no call to a GPU's driver, since one could block behind a kernel that is waiting for it. */
#ifndef TY_NET_PROXY_PROXY_H
#define TY_NET_PROXY_PROXY_H

#include "net/proxy/pipe_config.h"
#include "net/topology.h"
#include "net/transport/transport.h"

typedef struct ty_proxy ty_proxy;

/* All that it points to must outlast the proxy. */
typedef struct ty_proxy_setup {
    ty_window_map map;
    const ty_islands *islands;
    int32_t rank, lanes;
    uint64_t rounds_before, timeout_ns;
    const int16_t *held; /* [ranks]: experts, if there is a placement table */
    uint8_t *nic_buffer;
    bool nic_buffer_on_gpu;
    uint8_t *const *inboxes;                 /* [ranks]: those of the ranks behind this one */
    ty_control_block *const *control_blocks; /* likewise */
    /* Called after a signal from `writer`, a rank or a TY_WAKE_*. NULL for a GPU, which polls. */
    void (*wake)(uint8_t *inbox, int32_t writer);
    bool has_core; /* it may spin while it waits for a GPU's commands */
    /* If there are remote pipes. The data rings lies where the NIC buffer does, and the lookup
     * rings with the host. */
    const ty_pipe_config *pipe_configs; /* [ranks][TY_PIPES] */
    uint8_t *data_rings, *lookup_rings;
    uint64_t data_rings_bytes, lookup_rings_bytes;
    ty_storage_registry *registry;
} ty_proxy_setup;

/* How to reach a proxy. It must travel by a way that only the group can read. */
typedef struct ty_proxy_address {
    ty_address address;
    ty_key mailboxes, nic_buffer, recv_buffer, data_rings, lookup_rings;
    uint64_t secret;
} ty_proxy_address;

/* The most writes that can be on their way to one rank, however long its proxy stays away. */
int32_t ty_proxy_max_incoming(const ty_window_map *map, int32_t lanes);

/* Its own host memory that the network reaches. */
uint64_t ty_proxy_bytes(const ty_window_map *map, int32_t lanes);

/* Takes over the transport, even if it fails. */
ty_status ty_proxy_create(const ty_proxy_setup *setup, ty_transport *transport,
                          ty_proxy_address *address_info, ty_proxy **made);

/* `address_infos` is [ranks]. Says hello to every rank that this one will write to or hear from. */
ty_status ty_proxy_connect(ty_proxy *proxy, const ty_proxy_address *address_infos,
                           int32_t imm_bits);

/* Does all that can be done without waiting. False if that was nothing. The thread repeats this. */
bool ty_proxy_progress(ty_proxy *proxy);

/* Starts the thread, and waits for all hellos. */
ty_status ty_proxy_start(ty_proxy *proxy, ty_interrupted_fn gives_up, void *context);

/* Between these two the thread sleeps, and the caller takes the turns. A CPU rank that shares a
 * core with its proxy does so, unless it has failed, and spares them a context switch for every
 * signal. Without `at_once` the thread sleeps on for a while, in case the rank comes back. */
void ty_proxy_take_over(ty_proxy *proxy);
void ty_proxy_hand_back(ty_proxy *proxy, bool at_once);

/* Whether some rank may be waiting for its next turn. Only for whoever takes the turns. */
bool ty_proxy_is_needed(const ty_proxy *proxy);

/* Lets the NIC read a storage in a GPU's memory, if it can. That memory must then outlast the
 * proxy. For the rank's own thread, like the second, which tells whether it has worked. */
void ty_proxy_register(ty_proxy *proxy, const ty_registry_entry *entry);
bool ty_proxy_holds(const ty_proxy *proxy, uint32_t storage);

/* An eventfd that wakes the proxy. */
int ty_proxy_doorbell(const ty_proxy *proxy);

/* Rows sent so far, by TY_KIND_*. */
uint64_t ty_proxy_rows(const ty_proxy *proxy, int kind);

/* After the device has stopped. Waits briefly until the other proxies, not their ranks, have all
 * that was sent. NULL is allowed. */
void ty_proxy_destroy(ty_proxy *proxy);

#endif
