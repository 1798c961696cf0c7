/* What lets a sender use memory again: a credit for half a ring of chunks, and `done` for a lane.
 */
#ifndef TY_NET_PROXY_CREDITS_H
#define TY_NET_PROXY_CREDITS_H

#include "net/proxy/state.h"

/* Call it when chunks have been delivered. If the next credit is due once they have been read, this
 * puts the lane in the proxy's `unfreed`. */
void ty_watch_readers(ty_proxy *proxy, ty_slot_ref from);
/* For such a lane: sends that credit if the readers have freed its chunks, and returns whether. */
bool ty_return_credit(ty_proxy *proxy, ty_slot_ref to);
/* Turns the next credit into `freed` signals. False if none is due. */
bool ty_take_credit(const ty_proxy *proxy, ty_slot_ref from);

/* Tells its relays that this rank has finished its last round, unless they have been told. That
 * also asks their islands for the same. */
void ty_tell_done(ty_proxy *proxy, int32_t lane);
/* Does so if this relay, or another for the same readers, has been asked. Returns whether. */
bool ty_answer_asks(ty_proxy *proxy, int32_t lane);
/* That rank has finished `round`. */
void ty_deliver_done(const ty_proxy *proxy, ty_slot_ref from, uint64_t round);
/* For a TY_IMM_DONE. False if it is malformed. */
bool ty_take_done(ty_proxy *proxy, ty_slot_ref from);

#endif
