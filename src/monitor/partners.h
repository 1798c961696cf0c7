/* Whom a rank sends its gossip table to. It chooses *partners*, and asks them to answer.
 *
 * They are on the hosts a power of two away, so news reaches all ranks in a few hops and by many
 * paths. They have the same position on their hosts, which is usually the same rail: some networks
 * join no others. All functions need the lock, and do nothing without a transport. */
#ifndef TY_MONITOR_PARTNERS_H
#define TY_MONITOR_PARTNERS_H

#include "monitor/state.h"

/* Adds the partners that this rank would have in a group of just these ranks. Returns how many
 * those are. They choose this rank too. */
int32_t ty_choose_partners(ty_monitor *monitor, const ty_member_set *members);
/* The same, and drops all others. */
void ty_replace_partners(ty_monitor *monitor, const ty_member_set *members);
/* Adds one. Nothing happens for a neighbour. */
void ty_add_partner(ty_monitor *monitor, int32_t rank);

/* A rank that hears none of its partners cannot tell its own dead link from theirs. It then asks
 * some ranks on other rails too, until they are no longer `wanted`. They are no partners: the
 * network may not reach them, so nothing waits for them. */
void ty_seek_witnesses(ty_monitor *monitor, bool wanted);

/* If many ranks are lost at once, no partners may be left between the survivors. So during a stall
 * each rank adds the quiet ranks that follow its host, up to the first that it hears. That joins
 * all survivors in a ring. */
void ty_seek_partners(ty_monitor *monitor);

#endif
