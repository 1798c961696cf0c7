#include "net/proxy/registry.h"

void ty_registry_add(ty_storage_registry *registry, ty_registry_entry *entry)
{
    pthread_mutex_lock(&registry->lock);
    entry->next = registry->first;
    registry->first = entry;
    pthread_mutex_unlock(&registry->lock);
}

void ty_registry_remove(ty_storage_registry *registry, const ty_registry_entry *entry)
{
    pthread_mutex_lock(&registry->lock);
    ty_registry_entry **link = &registry->first;
    while (*link && *link != entry)
        link = &(*link)->next;
    if (*link)
        *link = entry->next;
    pthread_mutex_unlock(&registry->lock);
}
