/* The queries that need no group. */
#include "group/group.h"

const char *ty_version(void)
{
    return TY_VERSION;
}

ty_status ty_device_query(int32_t device, int32_t index, ty_device_info *info)
{
    TY_TRY(ty_check_range("device", device, TY_DEVICE_CPU, TY_DEVICE_CUDA));
    ty_device_info found = {.size = sizeof found};
    TY_TRY(ty_backend_of(device)->query(index, &found));
    return ty_write_struct("info", info, &found, sizeof found);
}
