/* From a group's options to its limits and its memory layout, with no device involved. */
#ifndef TY_GROUP_LIMITS_H
#define TY_GROUP_LIMITS_H

#include "group/group.h"

/* Checks the options, and fills in their defaults. */
ty_status ty_limits_resolve(ty_group_options *options);

/* Fills in all of `map` but its chunking, and returns the bytes that a rank needs. */
uint64_t ty_limits_lay_out(const ty_group_options *options, const ty_net_shape *shape,
                           const ty_islands *islands, ty_window_map *map);

int32_t ty_expert_rank(const ty_group_options *options, int32_t expert);

#endif
