/* Turns a remote rank's control messages into signals and entries in its readers' inboxes. The
 * readers are this rank on the direct route, and all of its island on the relayed one. A device
 * uses the numbers in its inbox as indices, so all of them are checked or recomputed here. The
 * sender can overwrite its mailbox at any time, so each byte is copied once, then checked. */
#ifndef TY_NET_PROXY_INBOX_H
#define TY_NET_PROXY_INBOX_H

#include "net/proxy/state.h"

/* How the sender of a valid header chunks its tokens. Their results return in the same chunks. */
ty_chunk_sequence ty_chunk_sequence_of(const ty_window_map *map, const uint32_t *params,
                                       int32_t tokens, uint32_t flags, uint64_t round);

/* Whether all of this relay's readers have finished that round. */
bool ty_readers_are_done(const ty_proxy *proxy, int32_t lane, uint64_t round);

/* Each returns false if the control message is malformed. */
bool ty_read_header(ty_proxy *proxy, ty_slot_ref from);
bool ty_read_chunk(ty_proxy *proxy, ty_slot_ref from, const ty_chunk *chunk, int32_t items);

void ty_deliver_notice(const ty_proxy *proxy, const ty_remote_rank *from, uint64_t notice);
/* Ends all traffic with a rank. Whoever waits for it fails at once, with this TY_FAULT_*. */
void ty_drop_peer(ty_proxy *proxy, ty_remote_rank *rank, int32_t code);

#endif
