/* The proxy thread. It waits for its peers' hellos, makes progress until stopped, and closes. */
#ifndef TY_NET_PROXY_THREAD_H
#define TY_NET_PROXY_THREAD_H

#include "net/proxy/setup.h"

/* Does all that can be done without waiting. False if that was nothing. The thread repeats this. */
bool ty_proxy_progress(ty_proxy *proxy);

/* Starts the thread, and waits for all hellos. */
ty_status ty_proxy_start(ty_proxy *proxy, ty_interrupted_fn gives_up, void *context);

/* Between these two the proxy thread sleeps, and the caller calls ty_proxy_progress itself. A CPU
 * rank that shares a core with its proxy does so, to save a context switch for every signal.
 * Without `at_once` the thread stays paused for a while, in case the rank makes another call. */
void ty_proxy_take_over(ty_proxy *proxy);
void ty_proxy_hand_back(ty_proxy *proxy, bool at_once);

/* Whether any rank may be waiting for this proxy to make progress. Needs the progress lock. */
bool ty_proxy_is_needed(const ty_proxy *proxy);

/* Closes the connections in good order, and joins the thread. */
void ty_proxy_stop(ty_proxy *proxy);

#endif
