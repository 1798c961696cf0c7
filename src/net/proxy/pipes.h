/* Copies chunks from this rank's end of each remote pipe to the other end. The proxy reads the
 * outgoing ring as a neighbour would, but frees a slot only when the remote reader has. So `freed`
 * is an end-to-end credit, and a chunk that is ready always has room at the other end. */
#ifndef TY_NET_PROXY_PIPES_H
#define TY_NET_PROXY_PIPES_H

#include "net/proxy/state.h"

static inline bool ty_has_open_pipes(const ty_remote_rank *rank)
{
    return rank->pipe_states && !rank->lost && !rank->closed;
}

/* Sends the chunks that are ready, and the acks and credits that are due. */
bool ty_pipes_progress(ty_proxy *proxy, ty_remote_rank *rank);
/* Whether every live peer has acknowledged all that the device has sent. */
bool ty_pipes_are_delivered(ty_proxy *proxy);

/* Open a burst, which fails if too many are unacknowledged. Then add the pipe's next chunks, each
 * with its first `bytes`. Then close it, unless it is empty. */
bool ty_open_burst(ty_remote_rank *rank, int kind, ty_slot_ref *to);
void ty_send_chunk(ty_proxy *proxy, ty_slot_ref to, uint64_t bytes);
void ty_close_burst(ty_proxy *proxy, ty_slot_ref to, ty_commit commit);

/* Each returns false if what has arrived is malformed. */
bool ty_read_bursts(const ty_proxy *proxy, ty_slot_ref from);
bool ty_take_freed(const ty_proxy *proxy, ty_slot_ref from);
bool ty_take_acks(ty_slot_ref from);

#endif
