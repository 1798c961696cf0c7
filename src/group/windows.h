/* Choosing the memory for the windows, sharing them, and initialising them. */
#ifndef TY_GROUP_WINDOWS_H
#define TY_GROUP_WINDOWS_H

#include "group/group.h"

/* Collective, after ty_agree: decides the islands, and shares fresh windows. */
ty_status ty_windows_share(ty_group *group);
/* Writes the initial signals. No rank may have made a call yet. */
ty_status ty_windows_fill(ty_group *group);

#endif
