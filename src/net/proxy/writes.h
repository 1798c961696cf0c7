/* Outgoing RDMA writes, each held in a request until it completes. Each peer has its own queue, so
 * a dead one holds up no other. */
#ifndef TY_NET_PROXY_WRITES_H
#define TY_NET_PROXY_WRITES_H

#include "net/proxy/state.h"

void ty_requests_free(ty_proxy *proxy);

/* Queues bytes for `to.rank`, with a TY_IMM_*. They are merged into the last write if possible. */
void ty_send_piece(ty_proxy *proxy, ty_slot_ref to, int what, const ty_piece *piece);
/* The same, from the outgoing mailbox for that rank to the same offset in its incoming one. Nothing
 * more is merged into this write. */
void ty_send_from_mailbox(ty_proxy *proxy, ty_slot_ref to, int what, uint64_t offset,
                          uint64_t bytes);
/* A write that carries only immediate data. */
void ty_send_signal(ty_proxy *proxy, ty_slot_ref to, int what);
/* Both are false if the peer has broken the rules of flow control: see TY_RECEIPT_SLOT. */
bool ty_send_receipt(ty_proxy *proxy, ty_remote_rank *to);
bool ty_take_receipt(ty_remote_rank *from);
/* Ends a slot's writes with `commit`, which it completes with their number. `body_bytes` that
 * follow the record in the mailbox go in the same write. */
void ty_send_commit(ty_proxy *proxy, ty_slot_ref to, ty_commit commit, uint64_t body_bytes);

/* Posts as many writes as the transport takes. False if that was none. */
bool ty_requests_post(ty_proxy *proxy);
void ty_request_finished(ty_proxy *proxy, ty_write *write, bool failed);
/* Tells the device how much of its command queue and send ring it may reuse. */
void ty_requests_report(ty_proxy *proxy);

#endif
