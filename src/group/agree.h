/* The first stage of a creation or a recovery: the ranks compare their options. */
#ifndef TY_GROUP_AGREE_H
#define TY_GROUP_AGREE_H

#include "group/group.h"

/* Collective. `status` is this rank's outcome so far. Checks that all ranks want the same group,
 * and finds which are present, on which hosts, and from which epoch they go on. */
ty_status ty_agree(ty_group *group, ty_status status);

#endif
