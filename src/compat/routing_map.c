#include "compat/routing_map.h"

#include "compat/launch.h"
#include "group/arguments.h"

static void pack_token(const ty_routing_map *r, int64_t token)
{
    int32_t chosen = 0;
    for (int32_t expert = 0; !r->given_ids && expert < r->experts; expert++)
        if (r->map[token * r->experts + expert] && chosen++ < r->top_k)
            ty_map_set_slot(r, token, chosen - 1, expert);
    for (int32_t slot = 0; slot < r->top_k; slot++)
        if (r->given_ids)
            ty_map_copy_slot(r, token, slot);
        else
            ty_map_close_slot(r, token, slot, chosen);
}

static void unpack_token(const ty_routing_map *r, int64_t token)
{
    for (int32_t expert = 0; expert < r->experts; expert++)
        ty_map_set_expert(r, token, expert, false, 0.0F);
    for (int32_t slot = 0; slot < r->top_k; slot++)
        ty_map_unpack_slot(r, token, slot);
}

ty_status ty_convert_routing(int32_t device, int32_t index, const ty_routing_map *routing,
                             bool packs, void *stream)
{
    TY_TRY(ty_check_range("the number of tokens", routing->tokens, 0, TY_MAX_TOKENS));
    TY_TRY(ty_check_range("top_k", routing->top_k, 1, TY_MAX_TOP_K));
    TY_TRY(ty_check_range("the number of experts", routing->experts, 1, TY_MAX_EXPERTS));
    ty_compat_launch launch = {.kernel =
                                   packs ? "tokenyard_pack_routing" : "tokenyard_unpack_routing",
                               .threads = (uint32_t)routing->tokens * 32,
                               .argument = routing};
    if (device == TY_DEVICE_CUDA)
        return ty_compat_run(index, &launch, stream);
    for (int64_t token = 0; token < routing->tokens; token++)
        (packs ? pack_token : unpack_token)(routing, token);
    return TY_OK;
}
