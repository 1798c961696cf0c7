/* The back end of each device, and the queries that need no group. */
#ifndef TY_GROUP_DEVICE_H
#define TY_GROUP_DEVICE_H

#include "backend/backend.h"

/* NULL if there is no such TY_DEVICE_*. */
const ty_backend *ty_backend_of(int32_t device);

#endif
