/* What a proxy is told about the pipes to remote ranks, and about the tables that they may read. */
#ifndef TY_NET_PROXY_PIPE_CONFIG_H
#define TY_NET_PROXY_PIPE_CONFIG_H

#include <pthread.h>

#include "protocol/pipe.h"

/* Chunks cross the network in bursts, each of which is counted like any control message. */
#define TY_BURSTS 16       /* of a pipe, that may be without an ack */
#define TY_BURST_CHUNKS 32 /* the most in a burst, and that one immediate value frees */

/* This rank's ends of the two pipes of one kind with one rank. */
typedef struct ty_pipe_config {
    ty_pipe out, in;
    uint64_t there; /* the other ring of `out`, in that rank's region */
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

/* A storage that far ranks may look rows up in. */
typedef struct ty_registry_entry {
    struct ty_registry_entry *next;
    uint32_t number;
    bool on_gpu;
    uint8_t *at;
    uint64_t bytes;
} ty_registry_entry;

/* It outlasts proxies. One holds the lock while it reads a storage. */
typedef struct ty_storage_registry {
    pthread_mutex_t lock;
    ty_registry_entry *first;
} ty_storage_registry;

void ty_registry_add(ty_storage_registry *registry, ty_registry_entry *entry);
/* Harmless if it is not there. */
void ty_registry_remove(ty_storage_registry *registry, const ty_registry_entry *entry);

#endif
