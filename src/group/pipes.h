/* The memory of a group's pipes, and the tables through which device and proxy find them. A pipe is
 * a one-way ring of chunks between two ranks; see protocol/pipe.h. */
#ifndef TY_GROUP_PIPES_H
#define TY_GROUP_PIPES_H

#include "group/group.h"

static inline bool ty_is_partner(const ty_partners *partners, int32_t rank)
{
    return partners->bits[rank / 64] >> rank % 64 & 1;
}

/* Checks the options on transfers, and fills in their defaults. */
ty_status ty_pipes_resolve(ty_group_options *options);

ty_partners ty_partners_of(const ty_group_options *options);

/* The bytes that a rank needs for its pipes. The options' defaults must be filled in. */
uint64_t ty_pipes_bytes(const ty_group_options *options, const ty_islands *islands);

/* Collective, in this order, with the second only between islands. Each replaces what an earlier
 * epoch had. */
ty_status ty_pipes_share(ty_group *group);
ty_status ty_pipes_share_remote(ty_group *group, int32_t memory);
/* After both: writes the device's table. */
ty_status ty_pipes_upload(ty_group *group);

/* What the remote pipes add to a transport's request. */
uint64_t ty_pipes_max_incoming(const ty_group *group);

/* The chunks of messages that this rank has sent, less those that it has received. The device must
 * be idle. */
ty_status ty_pipes_message_surplus(ty_group *group, int64_t *surplus);

/* After the proxy has ended: only the memory that the collective functions make again, or all. */
void ty_pipes_free_rings(ty_group *group);
void ty_pipes_free(ty_group *group);

#endif
