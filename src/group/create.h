/* Creating and destroying a group. The stages are: agree on the options, start the monitor, share
 * the windows, connect the islands, start the device. After each, all ranks exchange their status:
 * over the caller's all-gather until the monitors run, and through those from then on. */
#ifndef TY_GROUP_CREATE_H
#define TY_GROUP_CREATE_H

#include "group/group.h"

/* What a rank brings to an admission. */
enum { TY_STANDING_NONE, TY_STANDING_HEALTHY, TY_STANDING_FAILED };

/* Collective: the first two stages of a creation or an admission, which begin a meeting on the
 * `fresh` monitor. They leave a running group as it is. In an admission, the bootstrap's payloads
 * are then each rank's TY_STANDING_*, and ty_agree has to follow. */
ty_status ty_group_introduce(ty_group *group, ty_status status, ty_monitoring *fresh);

/* Collective: the stages after ty_agree. `fresh` is NULL in a recovery. Otherwise it changes places
 * with the group's own, if this succeeds. */
ty_status ty_group_assemble(ty_group *group, ty_monitoring *fresh);

/* Collective: those stages for a group that wakes, in a meeting on its own monitor. */
ty_status ty_group_assemble_again(ty_group *group);

/* Follows ty_group_introduce, whatever has failed. Returns `status` with its message. */
ty_status ty_group_end_joining(ty_group *group, ty_status status, ty_monitoring *unused);

#endif
