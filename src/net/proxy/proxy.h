/* A rank's courier: the host thread that carries its rows and signals to and from other islands. It
 * makes no call to a GPU's driver, since one could block behind a kernel that is waiting for it. */
#ifndef TY_NET_PROXY_PROXY_H
#define TY_NET_PROXY_PROXY_H

#include "net/proxy/pipe_config.h"
#include "net/topology.h"
#include "net/transport/transport.h"

typedef struct ty_courier ty_courier;

/* All that it points to must outlast the courier. */
typedef struct ty_courier_setup {
    ty_window_map map;
    const ty_islands *islands;
    int32_t rank, lanes;
    uint64_t rounds_before, timeout_ns;
    const int16_t *held; /* [ranks]: experts, if there is a placement table */
    uint8_t *dock;
    bool dock_on_gpu;
    uint8_t *const *inboxes; /* [ranks]: those of the ranks behind this one */
    ty_desk *const *desks;   /* likewise */
    /* Called after a signal from `writer`, a rank or a TY_WAKE_*. NULL for a GPU, which polls. */
    void (*wake)(uint8_t *inbox, int32_t writer);
    bool has_core; /* it may spin while it waits for a GPU's orders */
    /* If there are far pipes. The cargo lies where the dock does, and the errands with the host. */
    const ty_haul *hauls; /* [ranks][TY_PIPES] */
    uint8_t *cargo, *errands;
    uint64_t cargo_bytes, errands_bytes;
    ty_shelf *shelf;
} ty_courier_setup;

/* How to reach a courier. It must travel by a way that only the group can read. */
typedef struct ty_greeting {
    ty_address address;
    ty_key folders, dock, landing, cargo, errands;
    uint64_t secret;
} ty_greeting;

/* The most writes that can be on their way to one rank, however long its courier stays away. */
int32_t ty_courier_landings(const ty_window_map *map, int32_t lanes);

/* Its own host memory that the network reaches. */
uint64_t ty_courier_bytes(const ty_window_map *map, int32_t lanes);

/* Takes over the transport, even if it fails. */
ty_status ty_courier_create(const ty_courier_setup *setup, ty_transport *transport,
                            ty_greeting *greeting, ty_courier **made);

/* `greetings` is [ranks]. Says hello to every rank that this one will write to or hear from. */
ty_status ty_courier_introduce(ty_courier *courier, const ty_greeting *greetings,
                               int32_t stamp_bits);

/* Does all that can be done without waiting. False if that was nothing. The thread repeats this. */
bool ty_courier_turn(ty_courier *courier);

/* Starts the thread, and waits for all hellos. */
ty_status ty_courier_start(ty_courier *courier, ty_interrupted_fn gives_up, void *context);

/* Between these two the thread sleeps, and the caller takes the turns. A CPU rank that shares a
 * core with its courier does so, unless it has failed, and spares them a context switch for every
 * signal. Without `at_once` the thread sleeps on for a while, in case the rank comes back. */
void ty_courier_take_over(ty_courier *courier);
void ty_courier_hand_back(ty_courier *courier, bool at_once);

/* Whether some rank may be waiting for its next turn. Only for whoever takes the turns. */
bool ty_courier_is_needed(const ty_courier *courier);

/* Lets the NIC read a storage in a GPU's memory, if it can. That memory must then outlast the
 * courier. For the rank's own thread, like the second, which tells whether it has worked. */
void ty_courier_enrol(ty_courier *courier, const ty_stock *stock);
bool ty_courier_holds(const ty_courier *courier, uint32_t storage);

/* An eventfd that wakes the courier. */
int ty_courier_bell(const ty_courier *courier);

/* Rows sent so far, by TY_KIND_*. */
uint64_t ty_courier_rows(const ty_courier *courier, int kind);

/* After the device has stopped. Waits briefly until the other couriers, not their ranks, have all
 * that was sent. NULL is allowed. */
void ty_courier_destroy(ty_courier *courier);

#endif
