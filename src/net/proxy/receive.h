/* Counts incoming writes by their immediate data, and delivers a batch or a chunk once all of its
 * writes have arrived. Immediate data is untrusted: a rank that sends nonsense is dropped. */
#ifndef TY_NET_PROXY_RECEIVE_H
#define TY_NET_PROXY_RECEIVE_H

#include "net/proxy/state.h"

/* For each incoming write. False if it came from outside the group, or from a dropped rank. */
bool ty_imm_landed(ty_proxy *proxy, uint64_t bits);
/* Starts a flush if one is due, delivers headers that were held, answers asks for `done`, moves the
 * pipes, and returns credits for chunks that were read. */
bool ty_receive_progress(ty_proxy *proxy);
void ty_flush_finished(ty_proxy *proxy, bool failed);

#endif
