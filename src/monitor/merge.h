/* Merging other ranks' gossip tables into this rank's, and detecting that a neighbour has died. */
#ifndef TY_MONITOR_MERGE_H
#define TY_MONITOR_MERGE_H

#include "monitor/state.h"

/* Takes the newer records from the table of `sender`: of `all` ranks, or only the sender's own. */
void ty_merge_table(ty_monitor *monitor, int32_t sender, const ty_gossip_table *table, bool all,
                    bool payloads);
void ty_merge_neighbours(ty_monitor *monitor);
/* Stores a newer heartbeat in this rank's table. */
void ty_keep_heartbeat(ty_monitor *monitor, int32_t rank, const ty_heartbeat *heartbeat);
void ty_mark_exited(ty_monitor *monitor, int32_t rank);
/* Removes `rank` from this rank's member set. Gossip then removes it from all the others. */
void ty_remove_member(ty_monitor *monitor, int32_t rank);

#endif
