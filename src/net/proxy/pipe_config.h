/* What a courier is told about the pipes to far ranks, and about the tables that they may read. */
#ifndef TY_NET_PROXY_PIPE_CONFIG_H
#define TY_NET_PROXY_PIPE_CONFIG_H

#include <pthread.h>

#include "protocol/pipe.h"

/* Chunks cross the network in runs, each of which is counted like any letter. */
#define TY_RUNS 16       /* of a pipe, that may be without a receipt */
#define TY_RUN_CHUNKS 32 /* the most in a run, and that one stamp frees */

/* This rank's ends of the two pipes of one kind with one rank. */
typedef struct ty_haul {
    ty_pipe out, in;
    uint64_t there; /* the other ring of `out`, in that rank's region */
} ty_haul;

/* Such rings lie where the dock does. The courier itself reads or writes the others. */
static inline bool ty_is_cargo(int kind)
{
    return kind == TY_PIPE_SHARDS || kind == TY_PIPE_MESSAGES;
}

/* The most writes that can be on their way to a rank for two such pipes, with its farewells. */
static inline uint64_t ty_haul_landings(uint32_t slots)
{
    return slots + TY_MIN(slots, TY_RUNS * TY_RUN_CHUNKS) + 3 * TY_RUNS;
}

/* A storage that far ranks may look rows up in. */
typedef struct ty_stock {
    struct ty_stock *next;
    uint32_t number;
    bool on_gpu;
    uint8_t *at;
    uint64_t bytes;
} ty_stock;

/* It outlasts couriers. One holds the lock while it reads a storage. */
typedef struct ty_shelf {
    pthread_mutex_t lock;
    ty_stock *first;
} ty_shelf;

void ty_shelf_put(ty_shelf *shelf, ty_stock *stock);
/* Harmless if it is not there. */
void ty_shelf_take(ty_shelf *shelf, const ty_stock *stock);

#endif
