/* A warp for each token, and in it a thread for each slot. */
#ifndef TY_COMPAT_ROUTING_MAP_CUH
#define TY_COMPAT_ROUTING_MAP_CUH

#include "backend/cuda/device/ptx.cuh"
#include "compat/routing_map.h"

DEVICE int64_t token_of_warp(void)
{
    return ((int64_t)blockIdx.x * blockDim.x + threadIdx.x) / 32;
}

/* Returns how many experts the token has chosen. */
DEVICE int32_t fill_slots(const ty_routing_map *r, int64_t token, int32_t lane)
{
    int32_t chosen = 0;
    for (int32_t expert = lane; expert - lane < r->experts; expert += 32) {
        bool mine = expert < r->experts && r->map[token * r->experts + expert];
        uint32_t votes = __ballot_sync(~0U, mine);
        int32_t slot = chosen + __popc(votes & ((1U << lane) - 1));
        if (mine && slot < r->top_k)
            ty_map_set_slot(r, token, slot, expert);
        chosen += __popc(votes);
    }
    return chosen;
}

DEVICE void pack_routing(const ty_routing_map *r)
{
    int64_t token = token_of_warp();
    int32_t lane = (int32_t)threadIdx.x % 32;
    if (token >= r->tokens)
        return;
    if (r->given_ids) {
        if (lane < r->top_k)
            ty_map_copy_slot(r, token, lane);
        return;
    }
    int32_t chosen = fill_slots(r, token, lane);
    __syncwarp(); /* the first slot may be written again */
    if (lane < r->top_k)
        ty_map_close_slot(r, token, lane, chosen);
}

DEVICE void unpack_routing(const ty_routing_map *r)
{
    int64_t token = token_of_warp();
    int32_t lane = (int32_t)threadIdx.x % 32;
    if (token >= r->tokens)
        return;
    for (int32_t expert = lane; expert < r->experts; expert += 32)
        ty_map_set_expert(r, token, expert, false, 0.0F);
    __syncwarp();
    if (lane < r->top_k)
        ty_map_unpack_slot(r, token, lane);
}

#endif
