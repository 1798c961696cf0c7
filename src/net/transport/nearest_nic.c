#include "net/transport/nearest_nic.h"

#include <limits.h>
#include <net/if.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A device's folder in sysfs, whose path names every bridge above it. Empty if unknown. */
typedef struct place {
    char path[PATH_MAX];
    long node; /* NUMA */
} place;

static bool locate(const char *link, place *device)
{
    device->node = -1;
    if (!realpath(link, device->path)) {
        device->path[0] = '\0';
        return false;
    }
    char name[PATH_MAX + 16], text[16];
    (void)snprintf(name, sizeof name, "%s/numa_node", device->path);
    FILE *file = fopen(name, "re");
    if (file) {
        if (fgets(text, sizeof text, file))
            device->node = strtol(text, NULL, 10);
        (void)fclose(file);
    }
    return true;
}

/* NVIDIA writes addresses in capitals, and sometimes with a longer domain than Linux does. */
static bool locate_gpu(const char *root, const char *bus, place *gpu)
{
    unsigned long parts[4];
    for (int index = 0; index < 4; index++) {
        char *end;
        parts[index] = strtoul(bus, &end, 16);
        bus = end + (*end != '\0');
    }
    char link[PATH_MAX];
    (void)snprintf(link, sizeof link, "%s/sys/bus/pci/devices/%04lx:%02lx:%02lx.%lx", root,
                   parts[0], parts[1], parts[2], parts[3]);
    return locate(link, gpu);
}

static bool locate_nic(const char *root, const char *name, place *nic)
{
    static const char *const classes[] = {"infiniband", "cxi"};
    for (size_t index = 0; index < sizeof classes / sizeof *classes; index++) {
        char link[PATH_MAX];
        (void)snprintf(link, sizeof link, "%s/sys/class/%s/%s/device", root, classes[index], name);
        if (locate(link, nic))
            return true;
    }
    return false;
}

/* Each shared bridge counts for more than a shared NUMA node. */
static int32_t closeness(const place *gpu, const place *nic)
{
    int32_t shared = 0;
    for (size_t at = 0; gpu->path[at] && gpu->path[at] == nic->path[at]; at++)
        shared += gpu->path[at] == '/';
    return 2 * shared + (gpu->node == nic->node);
}

int32_t ty_nearest_nic(const char *root, const char *const *names, int32_t count, const char *bus,
                       int32_t local_rank)
{
    place gpu, nic;
    bool located = bus && locate_gpu(root, bus, &gpu);
    int32_t nearest[TY_MAX_NICS], ties = 0, best = 0;
    for (int32_t index = 0; index < count && index < TY_MAX_NICS; index++) {
        int32_t score = located && locate_nic(root, names[index], &nic) ? closeness(&gpu, &nic) : 0;
        if (score > best) {
            best = score;
            ties = 0;
        }
        if (score == best)
            nearest[ties++] = index;
    }
    return ties ? nearest[(uint32_t)local_rank % (uint32_t)ties] : -1;
}

/* The interface of the cheapest default route, or "". */
static void find_default_route(const char *root, char interface[IF_NAMESIZE])
{
    enum { NAME = 0, METRIC = 6, MASK = 7, COLUMNS };
    char line[PATH_MAX];
    (void)snprintf(line, sizeof line, "%s/proc/net/route", root);
    interface[0] = '\0';
    FILE *file = fopen(line, "re");
    if (!file)
        return;
    unsigned long least = ULONG_MAX;
    while (fgets(line, sizeof line, file)) {
        char *columns[COLUMNS], *rest = line;
        for (int index = 0; index < COLUMNS; index++)
            columns[index] = strsep(&rest, "\t");
        if (!columns[MASK] || strcmp(columns[MASK], "00000000") != 0)
            continue;
        unsigned long metric = strtoul(columns[METRIC], NULL, 10);
        if (metric < least) {
            least = metric;
            (void)snprintf(interface, IF_NAMESIZE, "%.*s", IF_NAMESIZE - 1, columns[NAME]);
        }
    }
    (void)fclose(file);
}

static bool interface_has(const char *root, const char *name, const char *entry)
{
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/sys/class/net/%s/%s", root, name, entry);
    return access(path, F_OK) == 0;
}

int32_t ty_outward_interface(const char *root, const char *const *names, int32_t count)
{
    enum { LOOPBACK, BRIDGE, VIRTUAL, PHYSICAL, DEFAULT_ROUTE };
    char routed[IF_NAMESIZE];
    find_default_route(root, routed);
    int32_t chosen = -1, best = -1;
    for (int32_t index = 0; index < count; index++) {
        const char *name = names[index];
        int32_t score = strcmp(name, "lo") == 0               ? LOOPBACK
                        : strcmp(name, routed) == 0           ? DEFAULT_ROUTE
                        : interface_has(root, name, "bridge") ? BRIDGE
                        : interface_has(root, name, "device") ? PHYSICAL
                                                              : VIRTUAL;
        if (score > best) {
            best = score;
            chosen = index;
        }
    }
    return chosen;
}
