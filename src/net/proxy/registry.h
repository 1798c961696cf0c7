/* The storages in which remote ranks may look rows up. */
#ifndef TY_NET_PROXY_REGISTRY_H
#define TY_NET_PROXY_REGISTRY_H

#include <pthread.h>

#include "protocol/base.h"

typedef struct ty_registry_entry {
    struct ty_registry_entry *next;
    uint32_t number;
    bool on_gpu;
    uint8_t *at;
    uint64_t bytes;
} ty_registry_entry;

/* It survives recoveries. A proxy holds the lock while it reads a storage. */
typedef struct ty_storage_registry {
    pthread_mutex_t lock;
    ty_registry_entry *first;
} ty_storage_registry;

void ty_registry_add(ty_storage_registry *registry, ty_registry_entry *entry);
/* Harmless if it is not there. */
void ty_registry_remove(ty_storage_registry *registry, const ty_registry_entry *entry);

#endif
