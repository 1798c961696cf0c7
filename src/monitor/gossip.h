/* Sends gossip tables between hosts: to this rank's partners, and to those that have chosen it. */
#ifndef TY_MONITOR_GOSSIP_H
#define TY_MONITOR_GOSSIP_H

#include "monitor/state.h"

#define TY_IDLE_PERIODS 40 /* between gossip tables while all is well */
/* Any rank may write to any other, at its number modulo this. A slot for each would take 1.2 GB in
 * the largest group. It is prime, so that ranks a power of two apart seldom share one. */
#define TY_GOSSIP_SLOTS 37

ty_status ty_gossip_open(ty_monitor *monitor, ty_monitor_address *contact);
ty_status ty_gossip_connect(ty_monitor *monitor, const ty_monitor_address *contacts);
void ty_gossip_close(ty_monitor *monitor);

/* The rest do nothing without a transport, since there are then no peers. */

/* The time between sends while some rank is stalled. It grows with the table's size. */
ty_time ty_gossip_period(const ty_monitor *monitor);
void ty_gossip_receive(ty_monitor *monitor);
/* To all those, or only to the ones that lack a recent change. */
void ty_gossip_send(ty_monitor *monitor, bool to_all);
/* The time since a table came from any peer that is still a member; 0 if there is no such peer. */
ty_time ty_gossip_silence(const ty_monitor *monitor);
/* A partner that has not yet been both heard from and written to, or -1. */
int32_t ty_gossip_unconnected(const ty_monitor *monitor);
bool ty_gossip_is_busy(const ty_monitor *monitor);

#endif
