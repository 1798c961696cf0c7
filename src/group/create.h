/* Creating and destroying a group. The stages are: agree on the options, share the windows, connect
 * the islands, start the monitor, start the device. After each, all ranks exchange their status. */
#ifndef TY_GROUP_CREATE_H
#define TY_GROUP_CREATE_H

#include "group/group.h"

/* Collective: the stages after ty_agree. `admits` is false if no rank can be new. */
ty_status ty_group_assemble(ty_group *group, bool admits);

#endif
