#ifndef TY_COMPAT_HISTOGRAM_CUH
#define TY_COMPAT_HISTOGRAM_CUH

#include "backend/cuda/device/warp.cuh"
#include "compat/histogram.h"

/* By a whole warp, with a thread for each choice. A token's first choice on a rank, or on an
 * island, answers for its others there. */
DEVICE void count_choices(const ty_routing_histogram *h, int32_t *counts, int32_t token,
                          int32_t slot, int32_t expert)
{
    int32_t rank = ty_histogram_rank(h, max(expert, 0));
    int32_t island = h->islands > 1 ? h->island_of[rank] : 0;
    uint32_t earlier = __ballot_sync(ALL, expert >= 0) & bits_below(slot) << (warp_lane() - slot);
    uint32_t on_rank = earlier & threads_matching((uint32_t)rank, (uint32_t)h->ranks);
    uint32_t on_island = earlier & threads_matching((uint32_t)island, (uint32_t)h->islands);
    if (expert < 0)
        return;
    atomicAdd(&counts[expert], 1);
    if (!on_rank) {
        h->in_rank[(int64_t)token * h->ranks + rank] = 1;
        atomicAdd(&counts[h->num_experts + rank], 1);
    }
    if (!on_island)
        atomicAdd(&counts[h->num_experts + h->ranks + island], 1);
}

/* A block's tokens are its own, so it can clear their rows first. A warp takes as many whole tokens
 * at a time as it has threads for, and loads the next meanwhile. */
DEVICE void count_tokens(const ty_routing_histogram *h, int32_t *counts, int32_t first, int32_t end)
{
    int32_t top_k = max(h->top_k, 1), each = ty_div_small(WARP, top_k), stride = each * warps();
    int32_t own = ty_div_small(warp_lane(), top_k), slot = warp_lane() - own * top_k;
    int32_t token = first + warp() * each + own, own_end = own < each && h->top_k ? end : 0;
    int32_t next = token < own_end ? ty_histogram_expert(h, token, slot) : -1;
    for (int64_t i = (int64_t)first * h->ranks + threadIdx.x; i < (int64_t)end * h->ranks;
         i += blockDim.x)
        h->in_rank[i] = 0;
    __syncthreads();
    for (; token - own < end; token += stride) {
        int32_t expert = next;
        next = token + stride < own_end ? ty_histogram_expert(h, token + stride, slot) : -1;
        count_choices(h, counts, token, slot, expert);
    }
}

/* Each block counts in shared memory, and then adds to the totals, which start as zeros. A lone
 * block overwrites them instead. */
DEVICE void count_batch(const ty_routing_histogram *histogram)
{
    int32_t *counts = (int32_t *)shared_memory(), counters = ty_histogram_counters(histogram);
    int32_t each = (int32_t)ty_div_up((uint32_t)histogram->tokens, gridDim.x);
    int32_t first = min((int32_t)blockIdx.x * each, histogram->tokens);
    for (int32_t i = (int32_t)threadIdx.x; i < counters; i += (int32_t)blockDim.x)
        counts[i] = 0;
    await_previous_kernel();
    count_tokens(histogram, counts, first, min(first + each, histogram->tokens));
    __syncthreads();
    for (int32_t i = (int32_t)threadIdx.x; i < counters; i += (int32_t)blockDim.x)
        if (gridDim.x == 1)
            histogram->counts[i] = counts[i];
        else if (counts[i])
            atomicAdd(&histogram->counts[i], counts[i]);
}

#endif
