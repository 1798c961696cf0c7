#include "compat/drop_in.h"

#include "group/arguments.h"
#include "group/device.h"

ty_status ty_count_routing(int32_t device, int32_t index, const ty_routing_histogram *histogram,
                           void *stream)
{
    TY_TRY(ty_check_range("the number of tokens", histogram->tokens, 0, TY_MAX_TOKENS));
    TY_TRY(ty_check_range("top_k", histogram->top_k, 0, TY_MAX_TOP_K));
    TY_TRY(ty_check_range("num_experts", histogram->num_experts, 1, TY_MAX_EXPERTS));
    return ty_backend_of(device)->count_routing(index, histogram, stream);
}
