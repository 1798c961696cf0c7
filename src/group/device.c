/* What can be asked without a group. */
#include "compat/drop_in.h"
#include "group/arguments.h"
#include "group/group.h"

const char *ty_version(void)
{
    return TY_VERSION;
}

const ty_backend *ty_backend_of(int32_t device)
{
    switch (device) {
    case TY_DEVICE_CPU: return &ty_cpu_backend;
    case TY_DEVICE_CUDA: return &ty_cuda_backend;
    default: return NULL;
    }
}

ty_status ty_device_query(int32_t device, int32_t index, ty_device_info *info)
{
    TY_TRY(ty_check_range("device", device, TY_DEVICE_CPU, TY_DEVICE_CUDA));
    ty_device_info found = {.size = sizeof found};
    TY_TRY(ty_backend_of(device)->query(index, &found));
    return ty_write_struct("info", info, &found, sizeof found);
}

ty_status ty_count_routing(int32_t device, int32_t index, const ty_routing_histogram *histogram,
                           void *stream)
{
    TY_TRY(ty_check_range("the number of tokens", histogram->tokens, 0, TY_MAX_TOKENS));
    TY_TRY(ty_check_range("top_k", histogram->top_k, 0, TY_MAX_TOP_K));
    TY_TRY(ty_check_range("num_experts", histogram->num_experts, 1, TY_MAX_EXPERTS));
    return ty_backend_of(device)->count_routing(index, histogram, stream);
}
