/* Placements: the caller's list of each seat's expert, and the device's table made from it. */
#ifndef TY_GROUP_PLACEMENT_H
#define TY_GROUP_PLACEMENT_H

#include "group/group.h"

/* On all ranks together, spares included. */
static inline int32_t ty_seats_of(const ty_group_options *options)
{
    return options->num_experts + options->ranks * options->spare_experts;
}

/* The part of a ty_seat_table that this group can fill. */
static inline uint64_t ty_seat_table_bytes(const ty_group_options *options)
{
    return offsetof(ty_seat_table, seats) +
           (uint64_t)(options->num_experts + ty_seats_of(options)) * sizeof(ty_seat);
}

/* Rewrites the tables to avoid the ranks that are now excluded. The device must be idle. */
ty_status ty_placements_renew(ty_group *group);

#endif
