/* Turns the device's commands into RDMA writes. Commands, and all they refer to, are trusted. */
#ifndef TY_NET_PROXY_SEND_H
#define TY_NET_PROXY_SEND_H

#include "net/proxy/state.h"

const ty_command *ty_next_command(const ty_proxy *proxy); /* or NULL */
/* Carries out some. False if there was none. */
bool ty_take_commands(ty_proxy *proxy);

#endif
