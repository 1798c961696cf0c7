/* Fuzzes all that a proxy reads from the network: immediate data and control messages.
 *
 * The proxy is real, and has no thread. Remote ranks send it valid control messages, and one of
 * them also corrupts its own and invents immediate data, as the input says. Whatever that one does,
 * the inboxes must hold only what a device can safely use, and the other ranks' control messages
 * must all get through. */
#ifndef FUZZ_FUZZ_H
#define FUZZ_FUZZ_H

#include "net/proxy/proxy.h"

#include "seeded.h"

/* The islands are {0, 1} and {2, 3, 4}, and the proxy is rank 0's. */
enum { RANKS = 5, FIRST_REMOTE = 2, LANES = 2, EXPERTS = 6, MOST_LOCAL = 2, TOP_K = 3 };

/* The tokens that a link holds. A home holds as many, or with long chunks, four times that. */
enum { ROOM = 8, LONG_ROOM = 4 * ROOM };

/* ---- host.c: the proxy, with its memory and a network that the fuzzer drives ---- */

typedef struct host {
    ty_transport transport;
    ty_islands islands;
    ty_window_map map;
    ty_ranks readers;
    uint8_t *inboxes[RANKS];
    ty_control_block *control_blocks[RANKS];
    ty_proxy *proxy;
    uint8_t *mailboxes;     /* where control messages land */
    int32_t credits[RANKS]; /* that the proxy has sent to each */
    int32_t dones;          /* and to all together */
    uint64_t secret, queued;
    ty_event events[256];
    int32_t waiting;
} host;

/* TY_ROUTE_* are as in a decode. This is relayed as in a prefill: homes choose the size of their
 * chunks, and rounds do not overlap. */
enum { LONG_CHUNKS = TY_ROUTE_RELAYED + 1 };

void host_open(host *h, int32_t route, bool on_gpu, uint64_t rounds_before);
void host_open_with(host *h, int32_t route, bool on_gpu, uint64_t rounds_before,
                    ty_proxy_pipes pipes);
void host_close(host *h);
/* Each lets the proxy work until it has nothing left to do. */
bool host_settle(host *h); /* false if it had nothing */
void host_land(host *h, uint64_t imm);
void host_command(host *h, ty_command command);

/* Where that rank's writes to the proxy land: its mailbox, and in that a slot's message. */
uint8_t *host_mailbox(const host *h, int32_t rank);
uint8_t *host_message(const host *h, int32_t rank, int32_t lane, int32_t slot);

/* ---- reader.c: one rank's view of one remote rank in one round ---- */

typedef struct reader_view {
    ty_header header;
    uint64_t round;
    int32_t rank, writer, lane;
    bool has_header;
    int32_t counts[MOST_LOCAL];
    int32_t chunks, arrivals, rows[MOST_LOCAL]; /* taken so far */
    int32_t next_token, next_choice;
} reader_view;

/* Takes and frees what has come, as a device whose own header is `own` would. Aborts at anything
 * that a device could not safely use. */
void reader_look(reader_view *r, const host *h, const ty_header *own);

/* ---- control_messages.c, or pipes.c, where a round is a lookup and a token a chunk ---- */

/* For checking a run's coverage. */
typedef struct fuzz_totals {
    uint64_t valid_rounds, tokens, cut_off;
} fuzz_totals;

extern fuzz_totals fuzz_so_far;

#endif
