/* What a proxy is told about the pipes to remote ranks, and about the tables that they may read. */
#ifndef TY_NET_PROXY_SETUP_H
#define TY_NET_PROXY_SETUP_H

#include "net/proxy/registry.h"
#include "net/topology.h"
#include "protocol/pipe.h"

/* Chunks cross the network in bursts, each of which is counted like any control message. */
#define TY_BURSTS 16       /* of a pipe, that may be without an ack */
#define TY_BURST_CHUNKS 32 /* the most in a burst, and that one immediate value frees */

/* This rank's ends of the two pipes of one kind with one rank. */
typedef struct ty_pipe_config {
    ty_pipe out, in;
    uint64_t remote_offset; /* the other ring of `out`, in that rank's region */
} ty_pipe_config;

/* Such rings lie where the NIC buffer does. The proxy itself reads or writes the others. */
static inline bool ty_uses_data_ring(int kind)
{
    return kind == TY_PIPE_SHARDS || kind == TY_PIPE_MESSAGES;
}

/* The most writes that can be on their way to a rank for two such pipes, with its close messages.
 */
static inline uint64_t ty_pipe_max_incoming(uint32_t slots)
{
    return slots + TY_MIN(slots, TY_BURSTS * TY_BURST_CHUNKS) + 3 * TY_BURSTS;
}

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

#endif
